"""Large puts, which are on the drive before they are acknowledged, beside fio and iperf3."""

import argparse

from cells import CELLS, GIB, MIB, even
from limits import Fio, iperf3, lower_limit
from lone_node import start_node
from report import Report
from rounds import THROUGHPUT, Setup

SECONDS = 0.3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--capacity-mib", type=int, default=4096, help="of the node's drive and of fio's file")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    capacity, new_keys = arguments.capacity_mib * MIB, ["--writes=100", "--new-keys"]
    fio = Fio(setup, capacity)
    with start_node(setup, capacity, GIB) as node, iperf3(setup, to_server=True) as network:
        # A file's first write is slower than later ones, and fio's file has had it.
        while node.status()["drives"][0]["written_bytes"] < capacity:
            node.bench(even(MIB, 16), *new_keys, "--keep=first")
        node.cli("bucket", "rm", "--force", "bench-first")
        for cell in setup.chosen(cell for cell in CELLS if cell.reaches(MIB)):
            overwrites = node.benches(cell, "--writes=100", f"--working-set={max(capacity // 16, 32 * MIB)}")
            contenders = {
                **node.benches(cell, *new_keys),
                **{f"Headrace, {name}, overwrites": overwrites[f"Headrace, {name}"] for name in setup.networks()},
                "fio": fio.alone(fio.job(cell, "write")),
                **fio.beside_busy_cores(fio.job(cell, "write")),
                "iperf3": network,
            }
            results = setup.interleave(contenders, cell.name)
            title = report.compare("puts to the drive", cell.name, results)
            report.plot(title, results)
            for name in setup.networks():
                share = results[f"Headrace, {name}"][THROUGHPUT] / lower_limit(results)
                report.judge(title, f"{name} / the lower of fio and iperf3", cell.name, share, 0.85)
