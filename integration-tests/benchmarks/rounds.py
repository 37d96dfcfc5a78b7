"""Interleaved rounds. A machine's speed drifts, so only figures from one run can be compared."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30

# What one measurement found, by the heading of its column.
Figures = dict[str, float]
Contender = Callable[[], Figures]
THROUGHPUT = "GiB/s"


@dataclass(frozen=True)
class Setup:
    binaries: Path
    scratch: Path
    rounds: int


def interleave(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Figures]:
    """Measures each contender once in each round, and averages each figure without its lowest and highest value."""
    samples: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        for name, measure in contenders.items():
            figures = measure()
            samples[name].append(figures)
            heading, value = next(iter(figures.items()))
            print(f"round {number}/{rounds}: {name}: {value:.2f} {heading}", file=sys.stderr)
    return {
        name: {heading: middle_mean([sample[heading] for sample in taken]) for heading in taken[0]}
        for name, taken in samples.items()
    }


def middle_mean(values: Sequence[float]) -> float:
    return statistics.fmean(sorted(values)[1:-1] or values)


def timed(work: Callable[[], object]) -> Figures:
    """How long `work` takes, and the CPU that the whole machine uses meanwhile."""
    started, cpu_before = time.monotonic(), machine_cpu_s()
    work()
    return {"seconds": time.monotonic() - started, "CPU seconds": machine_cpu_s() - cpu_before}


def machine_cpu_s() -> float:
    user, nice, system, _idle, _iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def print_table(title: str, rows: Mapping[str, Figures]) -> None:
    """Prints Markdown that also reads well as it is."""
    headings = list(dict.fromkeys(heading for figures in rows.values() for heading in figures))
    lines = [[title, *headings], ["---"] * (1 + len(headings))]
    lines += [[name, *(cell(figures.get(heading)) for heading in headings)] for name, figures in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("| " + " | ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)) + " |")
    print()


def cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.{2 if value < 100 else 0}f}"


@dataclass(frozen=True)
class Target:
    what: str
    value: float
    limit: float
    at_most: bool = False

    def is_met(self) -> bool:
        return self.value <= self.limit if self.at_most else self.value >= self.limit


def judge(targets: Iterable[Target]) -> bool:
    """Prints each target's verdict, and returns whether all were met."""
    all_met = True
    for target in targets:
        bound = f"at {'most' if target.at_most else 'least'} {target.limit:g}"
        print(f"{target.what}: {target.value:.2f} (target {bound}: {'met' if target.is_met() else 'MISSED'})")
        all_met &= target.is_met()
    return all_met
