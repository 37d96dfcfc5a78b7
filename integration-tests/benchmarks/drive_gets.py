"""Random gets from the drive, beside fio, iperf3, nginx and MinIO."""

import argparse
import itertools
import os
import random
from collections.abc import Mapping
from functools import partial

from cells import CELLS, KIB, MIB, Cell, even
from files import make_file
from limits import Fio, iperf3, lower_limit
from lone_node import COPYING, Node, start_drive_node
from minio import start_minio
from processes import BenchmarkError
from report import Report
from rounds import CALLS, FROM_MEMORY, SAME_HOST, SERVER_CPU, THROUGHPUT, Contender, Figures, Setup, metered
from web import random_ranges, start_nginx

SECONDS = 0.4
# Above this, the gets would say more about memory than about the drive.
MAX_MEMORY_PERCENT = 15
# At this cost one core fills a link of 400 Gb/s.
LINE_RATE_MS_PER_GIB = 21
RANGES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--working-set-mib", type=int, default=4096, help="sixteen times the node's memory")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    working_set = arguments.working_set_mib * MIB
    fio = Fio(setup, working_set)
    with (
        start_drive_node(setup, working_set) as node,
        start_nginx(setup, fio.path) as (nginx, nginx_url),
        start_minio(setup) as minio,
        iperf3(setup, to_server=False) as network,
    ):
        minio_url = minio.publish(fio.path)

        def from_minio(cell: Cell) -> Figures:
            minio.leave_page_cache()
            return metered([minio.server], partial(random_ranges, setup, lambda _: minio_url, cell, working_set))

        for _, (*alike,) in itertools.groupby(setup.chosen(CELLS), lambda cell: cell.sizes):
            with node.holding(alike[0], working_set) as objects:
                for cell in alike:
                    copying = partial(node.as_job.bench, cell, *objects, "--transport=tcp")
                    ours = node.benches(cell, *objects) | (
                        {} if setup.host.shell else {f"Headrace, {COPYING}": copying}
                    )
                    contenders: dict[str, Contender] = {
                        **{name: partial(with_share_of_bytes, node, bench) for name, bench in ours.items()},
                        "fio": fio.alone(fio.job(cell, "randread")),
                        **(fio.beside_busy_cores(fio.job(cell, "randread")) if cell.reaches(MIB) else {}),
                        **({"iperf3": network} if cell.reaches(MIB) else {}),
                        "nginx": partial(metered, [nginx], partial(random_ranges, setup, nginx_url, cell, working_set)),
                        # It reads and checks a whole MiB for any smaller range.
                        **({"MinIO": partial(from_minio, cell)} if min(cell.sizes) >= MIB else {}),
                    }
                    judge(setup, report, cell, setup.interleave(contenders, cell.name))
        title = "a 4 KiB range of a large object"
        report.judge(title, "KiB read from the drive", "at most", range_cost(node) / KIB, 32, at_most=True)


def with_share_of_bytes(node: Node, bench: Contender) -> Figures:
    """`bench` itself gives the share of reads from memory, in which the smallest objects of a mix weigh too much."""

    def read_bytes() -> list[float]:
        return [node.total("headrace_bucket_read_bytes_total", f'tier="{tier}"') for tier in ("memory", "drive")]

    before, figures = read_bytes(), bench()
    memory, drive = (now - then for now, then in zip(read_bytes(), before, strict=True))
    return {**figures, FROM_MEMORY: 100 * memory / (memory + drive)}


def judge(setup: Setup, report: Report, cell: Cell, results: Mapping[str, Figures]) -> None:
    title, fio = report.compare("gets from the drive", cell.name, results), results["fio"]
    report.plot(title, results)
    for name in setup.transports:
        ours = results[f"Headrace, {name}"]
        if ours[FROM_MEMORY] > MAX_MEMORY_PERCENT:
            raise BenchmarkError(f"{ours[FROM_MEMORY]:.0f}% of the bytes came from memory; raise --working-set-mib")
        if name != SAME_HOST and cell == even(4 * KIB, 64):
            report.judge(title, f"{name} / fio's IOPS", cell.name, ours[CALLS] / fio[CALLS], 0.8)
        if not cell.reaches(MIB):
            continue
        if name != SAME_HOST:
            share = ours[THROUGHPUT] / lower_limit(results)
            report.judge(title, f"{name} / the lower of fio and iperf3", cell.name, share, 0.9)
            report.judge(title, f"{name} / nginx", cell.name, ours[THROUGHPUT] / results["nginx"][THROUGHPUT], 2.5)
            continue
        report.judge(title, f"{name} / fio", cell.name, ours[THROUGHPUT] / fio[THROUGHPUT], 0.9)
        costs = {
            "the node": ours[SERVER_CPU],
            "fio": fio[SERVER_CPU],
            "a core that fills 400 Gb/s": LINE_RATE_MS_PER_GIB,
        }
        cpu_title = "same-host gets from the drive, CPU ms/GiB"
        for row, cost in costs.items():
            report.add(cpu_title, row, cell.name, cost)
        report.judge(cpu_title, "the node / fio", cell.name, ours[SERVER_CPU] / fio[SERVER_CPU], 1.25, at_most=True)


def range_cost(node: Node) -> int:
    """The most that the drive reads for one of some ranges at random offsets."""
    node.cli("bucket", "create", "ranges")
    node.cli("put", "ranges/large", make_file(node.setup.scratch / "large", 64))
    totals = [node.status()["drives"][0]["read_bytes"]]
    for offset in random.Random(1).sample(range(63 * MIB), RANGES):
        node.cli("get", "ranges/large", f"--offset={offset}", "--length=4KiB", "-o", os.devnull)
        totals.append(node.status()["drives"][0]["read_bytes"])
    if totals[-1] == totals[0]:
        raise BenchmarkError("no range came from the drive")
    return int(max(after - before for before, after in itertools.pairwise(totals)))
