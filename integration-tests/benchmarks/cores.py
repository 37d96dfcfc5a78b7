"""How gets from memory scale when a node and its client share more and more cores, at their default settings."""

import argparse
import os
from functools import partial

from cells import GIB, KIB, MIB, even
from gpu import repeat
from lone_node import start_node
from python_overhead import import_built_package
from report import Report
from rounds import THROUGHPUT, Contender, Setup

SECONDS, ROUNDS = 0.3, 3
BENCH_CELLS = [even(4 * KIB, 256), even(MIB, 64)]
WORKING_SET_BYTES = 128 * MIB


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    import_built_package(setup.binaries)
    import headrace

    every_core = sorted(os.sched_getaffinity(0))
    counts = [1 << power for power in range(1, len(every_core).bit_length())]
    for count in (count for count in counts if setup.only in f"{count} cores"):
        # The node, the command and the client's threads inherit it.
        os.sched_setaffinity(0, every_core[:count])
        with start_node(setup, 8 * GIB, 3 * GIB) as node:
            node.cli("bucket", "create", "job")
            os.environ.update(node.as_job.env)
            contenders: dict[str, Contender] = {}
            for name, transport in setup.transports.items():
                client = headrace.Client(transport=transport)
                bucket, memory = client.bucket("job"), client.allocate(GIB)
                bucket.put("large", [os.urandom(MIB)] * (GIB // MIB), if_absent=True)
                get = partial(bucket.get_into, "large", memory)
                contenders[f"one Python get of 1 GiB, {name}"] = partial(repeat, GIB, setup.seconds, get)
            results = setup.interleave(contenders, f"{count} cores")
            for cell in BENCH_CELLS:
                with node.holding(cell, WORKING_SET_BYTES) as flags:
                    for name, figures in setup.interleave(node.as_job.benches(cell, *flags), cell.name).items():
                        results[name.replace("Headrace", f"`bench`, {cell.name}")] = figures
        for name, figures in results.items():
            report.add(f"Gets from memory, {THROUGHPUT}", name, f"{count} cores", figures[THROUGHPUT])
