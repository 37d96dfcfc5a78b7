"""Gets from memory, and puts, from one Python thread: Headrace beside Mooncake Store and Valkey."""

import argparse
import itertools
import os
import random
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from cells import CELLS, GIB, KIB, MIB, Cell, even
from lone_node import COPYING
from python_overhead import import_built_package
from report import Report
from rounds import CALLS, ELAPSED, QUANTILES, SAME_HOST, THROUGHPUT, Figures, Setup, metered

if TYPE_CHECKING:
    from peer_stores import Calls, Store

SECONDS = 0.25
WORKING_SET_BYTES = 256 * MIB
MAX_BATCHES, MAX_OBJECTS = 2048, 8192
PEERS = {"Mooncake": 2, "Valkey": 1}
Batches = list[list[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-puts", action="store_true", help="measure only gets")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    import_built_package(setup.binaries)
    # Mooncake reads these as it loads.
    os.environ.update(GLOG_minloglevel="2", MC_LOG_LEVEL="ERROR")
    import peer_stores

    with ExitStack() as servers:
        stores = peer_stores.start_all(setup, servers)
        for cell in setup.chosen(CELLS):
            sizes = cell.batch()
            count = min(WORKING_SET_BYTES // sum(sizes), MAX_OBJECTS // len(sizes), MAX_BATCHES)
            keys = [[f"{cell.name}/{batch}/{at}" for at in range(len(sizes))] for batch in range(count)]
            calls = {name: (store, store.prepare(sizes)) for name, store in stores.items()}
            gets(setup, report, cell, calls, keys)
            if not arguments.no_puts:
                puts(setup, report, cell, {name: it for name, it in calls.items() if COPYING not in name}, keys)


def gets(setup: Setup, report: Report, cell: Cell, calls: dict[str, tuple["Store", "Calls"]], keys: Batches) -> None:
    contenders = {}
    for store, _ in calls.values():
        store.clear()
    for name, (store, own) in calls.items():
        own.fill(keys)
        shuffled = itertools.cycle(random.sample(keys, len(keys)))
        contenders[name] = partial(metered, store.servers, partial(measure, own.get, shuffled, cell, setup.seconds))
    results = setup.interleave(contenders, f"{cell.name} gets")
    title = report.compare("gets from memory", cell.name, results)
    report.plot(title, results)
    rates = {name.removeprefix("Headrace, "): figures[THROUGHPUT] for name, figures in results.items()}
    for name, (peer, factor) in itertools.product(setup.networks(), PEERS.items()):
        report.judge(title, f"{name} / {peer}", cell.name, rates[name] / rates[peer], factor)
    if SAME_HOST in rates and cell.reaches(128 * KIB):
        ratio = rates[SAME_HOST] / max(rates[peer] for peer in PEERS)
        report.judge(title, f"{SAME_HOST} / the fastest peer", cell.name, ratio, 2)


def puts(setup: Setup, report: Report, cell: Cell, calls: dict[str, tuple["Store", "Calls"]], keys: Batches) -> None:
    def put(store: "Store", call: Callable[[list[str]], None], stored: Batches, is_new: bool) -> Figures:
        """Overwrites go to the keys that the new puts before them reached."""
        if is_new:
            store.clear()
            stored.clear()
        batches = noting(keys, stored) if is_new else stored
        return metered(store.servers, partial(measure, call, batches, cell, setup.seconds / 2), is_read=False)

    contenders, stored = {}, Batches()
    for name, (store, own) in calls.items():
        contenders[name] = partial(put, store, own.put, stored, is_new=True)
        contenders[f"{name} again"] = partial(put, store, own.overwrite, stored, is_new=False)
    results = setup.interleave(contenders, f"{cell.name} puts")
    title = report.compare("puts of new keys", cell.name, {name: results[name] for name in calls})
    report.compare("overwrites", cell.name, {name: results[f"{name} again"] for name in calls})
    for name in setup.networks():
        ratio = results[f"Headrace, {name}"][THROUGHPUT] / results["Mooncake"][THROUGHPUT]
        report.judge(title, f"{name} / Mooncake, at 4 KiB x64", cell.name, ratio, 4, applies=cell == even(4 * KIB, 64))


def noting(batches: Batches, taken: Batches) -> Iterable[list[str]]:
    for batch in batches:
        taken.append(batch)
        yield batch


def measure(call: Callable[[list[str]], None], batches: Iterable[list[str]], cell: Cell, seconds: float) -> Figures:
    latencies = []
    started = previous = time.perf_counter()
    for keys in batches:
        call(keys)
        now = time.perf_counter()
        latencies.append(now - previous)
        previous = now
        if now - started > seconds:
            break
    latencies.sort()
    calls_per_s = len(latencies) / (previous - started)
    return {
        THROUGHPUT: calls_per_s * sum(cell.batch()) / GIB,
        CALLS: calls_per_s,
        ELAPSED: previous - started,
        **{heading: 1e6 * latencies[int(len(latencies) * quantile)] for heading, quantile in QUANTILES.items()},
    }
