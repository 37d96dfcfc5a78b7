"""The map of 1,000 nodes: its balance, its size, how much one more node moves, and how long a step takes."""

import argparse

from cargo_bench import run_built
from report import Report
from rounds import Setup

ROUNDS = 0
# The bench's columns after the replicas and the zones.
HEADINGS = [
    *("least load / mean", "most load / mean", "least first owner / mean", "most first owner / mean"),
    *("moved by a join / ideal", "KiB", "slowest step of building, ms", "slowest step of a join, ms"),
]


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    for line in run_built(setup, "map")[1:]:
        replicas, zones, *figures = line.replace("|", "").split()
        for heading, figure in zip(HEADINGS, figures, strict=True):
            report.add("replicas x zones", heading, f"{replicas} x {zones}", float(figure))
