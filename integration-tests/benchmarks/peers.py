"""Gets from memory, and puts, from one Python thread: Headrace beside Mooncake Store and Valkey."""

import argparse
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

from python_overhead import KIB, import_built_package
from rounds import GIB, MIB, THROUGHPUT, Figures, Setup, Target, interleave, judge, machine_cpu_s, print_table

# The sizes of the objects in one call.
CELLS = {
    "4 KiB x1": [4 * KIB],
    "4 KiB x64": [4 * KIB] * 64,
    "128 KiB x32": [128 * KIB] * 32,
    "1 MiB x1": [MIB],
    "1 MiB x16": [MIB] * 16,
    "16 MiB x2": [16 * MIB] * 2,
    "70,001 B x7": [70_001] * 7,
    "mixed x24": [int(300 * 1.5**step) for step in range(24)],
}
WORKING_SET_BYTES = 256 * MIB
MAX_OBJECTS = 4096
Call = Callable[[list[str]], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of one measurement")
    parser.add_argument("--only", default="", help="measure only the cells whose name holds this")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    import_built_package(setup.binaries / "libheadrace_python.so")
    import peer_stores

    tables: dict[str, dict[str, Figures]] = {}
    targets = []
    with ExitStack() as servers:
        stores = peer_stores.start_all(setup, servers)
        for cell, sizes in CELLS.items():
            if arguments.only not in cell:
                continue
            calls = {name: store.prepare(sizes) for name, store in stores.items()}
            batches = min(WORKING_SET_BYTES // sum(sizes), MAX_OBJECTS // len(sizes))
            keys = [[f"{cell}/{batch}/{at}" for at in range(len(sizes))] for batch in range(batches)]
            puts, gets = {}, {}
            for name, store in stores.items():
                puts[name] = functools.partial(fill, store.clear, calls[name].put, keys, sum(sizes))
                gets[name] = functools.partial(measure, calls[name].get, shuffled(keys), sum(sizes), arguments.seconds)
            put = interleave(puts, setup.rounds)
            for name in stores:
                calls[name].verify(keys)
            got = interleave(gets, setup.rounds)
            for store in stores.values():
                store.clear()
            for name in stores:
                for heading, value in [*labelled("get", got[name]), (f"put {THROUGHPUT}", put[name][THROUGHPUT])]:
                    tables.setdefault(heading, {}).setdefault(name, {})[cell] = value
            for peer, factor in [("Mooncake", 2), ("Valkey", 1)]:
                ratio = got["Headrace TCP"][THROUGHPUT] / got[peer][THROUGHPUT]
                targets.append(Target(f"{cell}, TCP gets / {peer}", ratio, factor))
    for heading, rows in tables.items():
        print_table(heading, rows)
    return judge(targets)


def labelled(verb: str, figures: Figures) -> list[tuple[str, float]]:
    return [(f"{verb} {heading}", value) for heading, value in figures.items()]


def shuffled(keys: Sequence[list[str]]) -> Iterable[list[str]]:
    return itertools.cycle(random.sample(keys, len(keys)))


def fill(clear: Callable[[], None], put: Call, keys: Sequence[list[str]], batch_bytes: int) -> Figures:
    """Every key is new."""
    clear()
    return measure(put, keys, batch_bytes, float("inf"))


def measure(call: Call, batches: Iterable[list[str]], batch_bytes: int, seconds: float) -> Figures:
    latencies, cpu_before = [], machine_cpu_s()
    started = previous = time.perf_counter()
    for keys in batches:
        call(keys)
        now = time.perf_counter()
        latencies.append(now - previous)
        previous = now
        if now - started > seconds:
            break
    gib = len(latencies) * batch_bytes / GIB
    return {
        THROUGHPUT: gib / (previous - started),
        "p50 µs": 1e6 * statistics.median(latencies),
        "p99 µs": 1e6 * sorted(latencies)[len(latencies) * 99 // 100],
        "machine CPU ms/GiB": 1e3 * (machine_cpu_s() - cpu_before) / gib,
    }
