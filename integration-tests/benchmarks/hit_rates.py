"""Hit rates of a read-through bucket, beside an ideal LRU with the whole capacity. It makes one seeded round."""

import argparse
import os
import random
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cells import MIB
from lone_node import start_node
from processes import BenchmarkError
from python_overhead import import_built_package
from report import Report
from rounds import Figures, Setup

ROUNDS = 0
ZIPF_EXPONENT = 0.99
# Keys from here on belong to the scan, and are not counted.
SCAN = 1 << 40
DEPTH = 16
HITS, LRU_HITS, EXTRA = "% hits", "% hits of LRU", "% extra writes"

# The gets that warm up, and those that are counted.
Trace = tuple[list[int], list[int]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--capacity-mib", type=int, default=256, help="the size of the node's drive")
    parser.add_argument("--object-kib", type=int, default=256, help="the size of each object, at most 4096")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    import_built_package(setup.binaries)
    capacity, size = arguments.capacity_mib * MIB, arguments.object_kib << 10
    slots = capacity // size
    workloads = {
        "shuffled epochs, keep": (epochs(slots), "keep"),
        "Zipf": (zipf(slots, with_scan=False), "evict"),
        "Zipf beside a scan": (zipf(slots, with_scan=True), "evict"),
    }
    title, hits = "hit rates", []
    for name, (trace, when_full) in workloads.items():
        figures, ideal = measure(setup, trace, when_full, capacity, size), lru_hits(trace, slots)
        report.judge(title, f"{HITS}, for epochs", name, figures[HITS], 60, applies=when_full == "keep")
        report.add(title, LRU_HITS, name, ideal)
        report.judge(title, EXTRA, name, figures[EXTRA], 30, at_most=True)
        report.judge(title, "hits / LRU's", name, figures[HITS] / ideal, 1)
        hits.append(figures[HITS])
    report.judge(title, "hits / those without the scan", name, hits[-1] / hits[-2], 0.9)


def epochs(slots: int) -> Trace:
    seeded, keys = random.Random(1), range(slots * 3 // 2)
    first, *later = (seeded.sample(keys, len(keys)) for _ in range(4))
    return first, [key for epoch in later for key in epoch]


def zipf(slots: int, with_scan: bool) -> Trace:
    """With a scan, every other get is of a key that never comes again."""
    ranks = range(1, 10 * slots + 1)
    keys = random.Random(1).choices(ranks, [rank**-ZIPF_EXPONENT for rank in ranks], k=24 * slots)
    if with_scan:
        keys = [key for number, hot in enumerate(keys) for key in (hot, SCAN + number)]
    return keys[: len(keys) // 3], keys[len(keys) // 3 :]


def lru_hits(trace: Trace, slots: int) -> float:
    cache: OrderedDict[int, None] = OrderedDict()

    def get(key: int) -> bool:
        is_hit = key in cache
        cache[key] = None
        cache.move_to_end(key)
        if len(cache) > slots:
            cache.popitem(last=False)
        return is_hit

    warm_up, counted = trace
    hits = [get(key) for key in warm_up + counted][len(warm_up) :]
    return 100 * sum(hits) / sum(key < SCAN for key in counted)


def measure(setup: Setup, trace: Trace, when_full: str, capacity: int, size: int) -> Figures:
    import headrace

    (warm_up, counted), origin = trace, Path(tempfile.mkdtemp(dir=setup.scratch))
    make_files(origin, {*warm_up, *counted}, size)
    with start_node(setup, capacity, 64 * MIB, {"HEADRACE_ORIGIN_ROOT": str(origin)}) as node:
        node.cli("bucket", "create", "data", f"--origin=file://{origin}", f"--when-full={when_full}")
        client = headrace.Client(node.env["HEADRACE_ENDPOINT"], token=node.env["HEADRACE_TOKEN"])
        bucket = client.bucket("data")

        def play(keys: list[int]) -> Any:
            for batch in batches(keys):
                if any(found is None or len(found) != size for found in bucket.get_many(batch)):
                    raise BenchmarkError("an object is missing")
            return node.status()

        before, after = play(warm_up), play(counted)
    fetches = after["origin_fetches"] - before["origin_fetches"]
    written = after["drives"][0]["written_bytes"] - before["drives"][0]["written_bytes"]
    # A bucket that keeps stores none of its misses, so all that it wrote would be extra.
    extra = written if when_full == "keep" else written - fetches * size
    return {
        HITS: 100 * (len(counted) - fetches) / sum(key < SCAN for key in counted),
        EXTRA: 100 * extra / (fetches * size),
    }


def make_files(folder: Path, keys: set[int], size: int) -> None:
    """They are sparse, so they take no space."""
    for key in keys:
        (folder / str(key)).touch()
        os.truncate(folder / str(key), size)


def batches(keys: list[int]) -> Iterator[list[str]]:
    """Gets of one key take turns, as they do in the LRU."""
    batch: list[str] = []
    for key in map(str, keys):
        if key in batch or len(batch) == DEPTH:
            yield batch
            batch = []
        batch.append(key)
    yield batch
