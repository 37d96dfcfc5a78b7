"""Interleaved rounds. A machine's speed drifts, so only figures from one run can be compared."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cells import GIB, Cell
from processes import Host, Server

# What one measurement found, by the heading of its column.
Figures = dict[str, float]
Contender = Callable[[], Figures]
THROUGHPUT, CALLS, ELAPSED = "GiB/s", "calls/s", "seconds"
P50, P99, P999 = "p50 µs", "p99 µs", "p99.9 µs"
QUANTILES = {P50: 0.5, P99: 0.99, P999: 0.999}
SERVER_CPU, CLIENT_CPU = "server's CPU, ms/GiB", "client's CPU, ms/GiB"
FROM_MEMORY = "% from memory"
SAME_HOST = "same host"


@dataclass(frozen=True)
class Setup:
    binaries: Path
    # For the clients' files.
    scratch: Path
    host: Host
    rounds: int
    seconds: float
    only: str
    # Headrace's transports to the host, by their names in tables.
    transports: Mapping[str, str]

    def chosen(self, cells: Iterable[Cell]) -> list[Cell]:
        return [cell for cell in cells if self.only in cell.name]

    def networks(self) -> list[str]:
        return [name for name in self.transports if name != SAME_HOST]

    def interleave(
        self, contenders: Mapping[str, Contender], load: str = "", heading: str = THROUGHPUT
    ) -> dict[str, Figures]:
        """Measures each contender once in each round, and averages each figure without its lowest and highest value."""
        samples: dict[str, list[Figures]] = {name: [] for name in contenders}
        for number in range(1, self.rounds + 1):
            started = time.monotonic()
            for name, measure in contenders.items():
                samples[name].append(measure())
            latest = ", ".join(f"{name} {taken[-1][heading]:.4g}" for name, taken in samples.items())
            took = time.monotonic() - started
            print(f"{load} round {number} ({took:.1f} s), {heading}: {latest}".strip(), file=sys.stderr)
        return {
            name: {column: middle_mean([sample[column] for sample in taken]) for column in taken[0]}
            for name, taken in samples.items()
        }


def middle_mean(values: Sequence[float]) -> float:
    return statistics.fmean(sorted(values)[1:-1] or values)


def timed(size: int, work: Callable[[], object]) -> Figures:
    """For work that moves `size` bytes."""
    started = time.monotonic()
    work()
    seconds = time.monotonic() - started
    return {THROUGHPUT: size / GIB / seconds, ELAPSED: seconds}


def metered(servers: Sequence[Server], measure: Contender, is_read: bool = True) -> Figures:
    """Adds what the servers and this side used. `measure` gives its throughput and its seconds."""
    before, client_before = [server.usage() for server in servers], client_cpu_s()
    figures = measure()
    client_s, after = client_cpu_s() - client_before, [server.usage() for server in servers]
    server_s, read_bytes = (
        sum(late[at] - early[at] for early, late in zip(before, after, strict=True)) for at in (0, 1)
    )
    gib = figures[THROUGHPUT] * figures.pop(ELAPSED)
    figures |= {SERVER_CPU: 1e3 * server_s / gib, CLIENT_CPU: 1e3 * client_s / gib}
    return figures | ({FROM_MEMORY: max(0, 100 - 100 * read_bytes / GIB / gib)} if is_read else {})


def client_cpu_s() -> float:
    """Of this process and the children that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
