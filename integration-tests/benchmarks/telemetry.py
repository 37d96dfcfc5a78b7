"""The share of a busy node's CPU samples that default telemetry takes, with a scrape every second."""

import argparse
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from drive_gets import record_gets
from lone_node import start_node
from processes import BenchmarkError, output
from rounds import MIB, Figures, Setup, Target, judge, print_table

MAX_PERCENT = 2
MEMORY = 64 * MIB
# The smaller the request, the more its counting weighs.
LOADS = {
    "4 KiB gets x64, memory": (["--size=4KiB", f"--working-set={MEMORY // 8}"], 64),
    "4 KiB gets x64, drive": (["--size=4KiB", f"--working-set={4 * MEMORY}"], 64),
    "1 MiB gets x16, drive": (["--size=1MiB", f"--working-set={4 * MEMORY}"], 16),
}
# A sample belongs to the first pattern that its "THREAD FUNCTION (FILE)" matches.
CATEGORIES = {
    # Under this load Tokio has little else to do, so all of its time counts.
    "% in scrapes": r"tokio",
    "% in counting": r"\S+ +<*(headrace(_node)?::telemetry|opentelemetry|headrace_store::stats)",
}
CLOCK = r"\[vdso\]|clock_gettime|Timespec"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=int, default=4, help="the length of one profile")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    profile, rows = setup.scratch / "perf.data", {}
    with start_node(setup, 16 * MEMORY, MEMORY) as node:
        (address,) = re.findall(r" metrics=(\S+)", (setup.scratch / "node.log").read_text())
        with scraping(address):
            for name, (flags, depth) in LOADS.items():
                record_gets(node, ["--transport=tcp", *flags], depth, arguments.seconds, profile)
                rows[name] = percentages(profile)
    print_table("the node's CPU", rows)
    totals = {name: sum(row[category] for category in CATEGORIES) for name, row in rows.items()}
    return judge(Target(f"{name}: % in telemetry", total, MAX_PERCENT, at_most=True) for name, total in totals.items())


def percentages(profile: Path) -> Figures:
    script = output(["perf", "script", "-i", profile, "-G", "-F", "comm,ip,sym,dso", "--no-inline"])
    samples = [re.sub(r" +[0-9a-f]{6,} ", " ", line.strip(), count=1) for line in script.splitlines()]
    if not any("headrace_node::" in sample for sample in samples):
        raise BenchmarkError("the profile lacks the node's functions; use programs that are not stripped")
    counts = Counter(next((name for name, it in CATEGORIES.items() if re.match(it, sample)), "") for sample in samples)
    shares = {name: 100 * counts[name] / len(samples) for name in CATEGORIES}
    # Deadlines and polling read the clock too, and a profile cannot tell those reads from telemetry's.
    shares["% in all clock reads"] = 100 * sum(bool(re.search(CLOCK, sample)) for sample in samples) / len(samples)
    return {**shares, "samples": len(samples)}


@contextmanager
def scraping(address: str) -> Iterator[None]:
    def scrape() -> None:
        with build_opener(ProxyHandler({})).open(f"http://{address}/metrics") as reply:
            reply.read()

    def repeat() -> None:
        while not done.wait(1):
            scrape()

    scrape()
    done = threading.Event()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
