"""1 MiB gets from the drive: at even intervals, beside a writer and eviction, and on many connections."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import drive_gets
from cells import MIB, even
from limits import Fio
from lone_node import Node, start_drive_node
from processes import BenchmarkError
from report import Report
from rounds import CALLS, P50, P99, QUANTILES, THROUGHPUT, Contender, Figures, Setup

SECONDS = 0.8
PEAK = even(MIB, 16)
SHARE_OF_PEAK = 0.8
WRITER_SHARE_OF_PEAK = 0.25
WRITER = ["--keep=writer", "--writes=100", "--new-keys"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    drive_gets.add_arguments(parser)
    parser.add_argument("--connections", type=int, default=1000, help="how many are many")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    working_set = arguments.working_set_mib * MIB
    with start_drive_node(setup, working_set) as node, node.holding(PEAK, working_set) as objects:
        flags = {name: [*objects, f"--transport={transport}"] for name, transport in setup.transports.items()}
        if setup.only in "at even intervals":
            at_even_intervals(node, flags, Fio(setup, working_set), report)
        if setup.only in "connections":
            on_many_connections(node, flags, arguments.connections, report)
        if setup.only in "beside a writer":
            beside_a_writer(node, flags, working_set, report)


def at_even_intervals(node: Node, flags: dict[str, list[str]], fio: Fio, report: Report) -> None:
    def paced(flags: list[str]) -> Figures:
        peak = node.bench(PEAK, *flags, seconds=node.setup.seconds / 2)
        figures = node.bench(PEAK, *flags, f"--rate={round(SHARE_OF_PEAK * peak[CALLS])}")
        return {"peak GiB/s": peak[THROUGHPUT], **rate_and_latency(figures)}

    def paced_fio() -> Figures:
        job = fio.job(PEAK, "randread")
        (peak,) = fio.run([job])
        (figures,) = fio.run([[*job, f"--rate_iops={round(SHARE_OF_PEAK * peak[CALLS])}"]])
        return {"peak GiB/s": peak[THROUGHPUT], **rate_and_latency(figures)}

    title = f"gets at {SHARE_OF_PEAK:.0%} of peak, timed from when each was due"
    contenders: dict[str, Contender] = {name: partial(paced, it) for name, it in flags.items()}
    contenders["fio"] = paced_fio
    for name, figures in node.setup.interleave(contenders, "even").items():
        for heading, value in figures.items():
            report.add(title, heading, name, value)
        report.judge(title, "p99 / p50", name, figures[P99] / figures[P50], 3, at_most=True, applies=name in flags)


def on_many_connections(node: Node, flags: dict[str, list[str]], count: int, report: Report) -> None:
    many = f"{count:,} connections"
    for name in node.setup.networks():
        contenders = {
            **{
                f"{depth} in flight": partial(
                    node.bench, even(MIB, depth), *flags[name], seconds=node.setup.seconds / 2
                )
                for depth in (4, 16)
            },
            many: partial(node.bench, even(MIB, count), *flags[name], f"--connections={count}"),
        }
        results = node.setup.interleave(contenders, name)
        title = report.compare("gets on many connections", name, results)
        peak = max(figures[THROUGHPUT] for row, figures in results.items() if row != many)
        report.judge(title, f"{many} / peak", name, results[many][THROUGHPUT] / peak, 0.8)


def beside_a_writer(node: Node, flags: dict[str, list[str]], working_set: int, report: Report) -> None:
    setup, quota = node.setup, working_set // 4
    puts_per_s = round(WRITER_SHARE_OF_PEAK * node.bench(PEAK, *flags[setup.networks()[0]])[CALLS])
    read_file, written_file = Fio(setup, working_set), Fio(setup, quota, "fio.written")
    node.cli("bucket", "create", "bench-writer", f"--quota={quota}")

    def write(seconds: float, *pace: str) -> Figures:
        before = evicted_bytes(node)
        figures = node.bench(PEAK, *WRITER, *pace, seconds=seconds)
        if pace and evicted_bytes(node) == before:
            raise BenchmarkError("the writer made the node evict nothing; raise --seconds")
        return figures

    def headrace(gets: Contender) -> list[Figures]:
        with ThreadPoolExecutor() as pool:
            writer = pool.submit(write, 1.1 * setup.seconds + 0.1, f"--rate={puts_per_s}")
            return [gets(), writer.result()]

    def both(reader: Figures, writer: Figures) -> Figures:
        return {**rate_and_latency(reader), "writer's GiB/s": writer[THROUGHPUT]}

    while not evicted_bytes(node):
        write(setup.seconds / 2)
    for cell in (even(MIB, 1), PEAK):
        jobs = [read_file.job(cell, "randread"), [*written_file.job(PEAK, "write"), f"--rate_iops={puts_per_s}"]]
        mixes = {f"Headrace, {name}": partial(headrace, partial(node.bench, cell, *it)) for name, it in flags.items()}
        mixes["fio"] = partial(read_file.run, jobs)
        results = setup.interleave(
            {name: partial(lambda mix: both(*mix()), it) for name, it in mixes.items()}, cell.name
        )
        title = report.compare("gets beside a writer", cell.name, results, P99)
        for name in flags:
            ratio = results[f"Headrace, {name}"][P99] / results["fio"][P99]
            report.judge(title, f"{name} / fio", cell.name, ratio, 2, at_most=True)


def rate_and_latency(figures: Figures) -> Figures:
    return {heading: figures[heading] for heading in (THROUGHPUT, *QUANTILES)}


def evicted_bytes(node: Node) -> float:
    return node.total("headrace_evicted_bytes_total")
