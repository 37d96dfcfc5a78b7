"""The share of a busy node's CPU samples that default telemetry takes, with a scrape every second."""

import argparse
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cells import KIB, MIB, even
from cpu_profile import record
from lone_node import Node, start_node
from processes import BenchmarkError, output
from report import Report
from rounds import Figures, Setup

ROUNDS, SECONDS = 0, 3.0
MAX_PERCENT = 2
MEMORY = 64 * MIB
# The smaller the request, the more its counting weighs.
LOADS = {
    "4 KiB gets x64, memory": (even(4 * KIB, 64), MEMORY // 8),
    "4 KiB gets x64, drive": (even(4 * KIB, 64), 4 * MEMORY),
    "1 MiB gets x16, drive": (even(MIB, 16), 4 * MEMORY),
}
# A sample belongs to the first pattern that its "THREAD FUNCTION (FILE)" matches.
CATEGORIES = {
    # Under this load Tokio has little else to do, so all of its time counts.
    "scrapes": r"tokio",
    "counting": r"\S+ +<*(headrace(_node)?::telemetry|opentelemetry|headrace_store::stats)",
}
CLOCK = r"\[vdso\]|clock_gettime|Timespec"


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    profile, title = setup.scratch / "perf.data", "% of the node's samples"
    with start_node(setup, 16 * MEMORY, MEMORY) as node, scraping(node):
        for name in (name for name in LOADS if setup.only in name):
            with node.holding(*LOADS[name]) as objects:
                record(node, LOADS[name][0], objects, profile)
            shares = percentages(profile)
            for row, percent in shares.items():
                report.add(title, row, name, percent)
            total = sum(shares[category] for category in CATEGORIES)
            report.judge(title, " and ".join(CATEGORIES), name, total, MAX_PERCENT, at_most=True)


def percentages(profile: Path) -> Figures:
    script = output(["perf", "script", "-i", profile, "-G", "-F", "comm,ip,sym,dso", "--no-inline"])
    samples = [re.sub(r" +[0-9a-f]{6,} ", " ", line.strip(), count=1) for line in script.splitlines()]
    if not any("headrace_node::" in sample for sample in samples):
        raise BenchmarkError("the profile lacks the node's functions; use programs that are not stripped")
    counts = Counter(next((name for name, it in CATEGORIES.items() if re.match(it, sample)), "") for sample in samples)
    shares = {name: 100 * counts[name] / len(samples) for name in CATEGORIES}
    # Deadlines and polling read the clock too, and a profile cannot tell those reads from telemetry's.
    shares["all clock reads"] = 100 * sum(bool(re.search(CLOCK, sample)) for sample in samples) / len(samples)
    return shares


@contextmanager
def scraping(node: Node) -> Iterator[None]:
    def repeat() -> None:
        while not done.wait(1):
            node.metrics()

    node.metrics()
    done = threading.Event()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
