"""The store with ten million objects, without a node around it: memory, restart, gets and listing."""

import argparse
import json
import re

from cargo_bench import run_built
from report import Report
from rounds import Setup

ROUNDS = 0
TITLE = "the store"
LIMITS = {"bytes each": 80, "restart s": 15}
RATES = ("gets/s", "listing pages/s")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--objects", type=int, default=10_000_000, help="how many, beside a tenth of that")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    lines = run_built(setup, "speed", arguments.objects)
    found, (rest_mib,) = json.loads(lines[-1]), re.findall(r"peak memory .*: (\d+) MiB", "\n".join(lines))
    counts = sorted(found, key=int)
    for count in counts:
        column = f"{int(count):,} objects"
        for row, value in found[count].items():
            if row in LIMITS:
                report.judge(TITLE, row, column, value, LIMITS[row], at_most=True, applies=count == counts[-1])
            else:
                report.add(TITLE, row, column, value)
    report.judge(TITLE, "MiB beyond those and the arena, at peak", column, int(rest_mib), 256, at_most=True)
    for row in RATES:
        report.judge(TITLE, f"{row}, more / fewer", column, found[counts[-1]][row] / found[counts[0]][row], 0.8)
