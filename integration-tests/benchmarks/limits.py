"""What the drive and the network can do by themselves."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cells import GIB, MIB, Cell
from processes import Words, free_port, output
from rounds import CALLS, CLIENT_CPU, QUANTILES, SERVER_CPU, THROUGHPUT, Contender, Figures, Setup

BEST = ("--direct=1", "--fixedbufs")
# fio's own switch needs reserved huge pages. This gives it transparent ones, as the node gets.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Fio:
    """A file of random bytes on the servers' host, used through io_uring."""

    def __init__(self, setup: Setup, size: int, name: str = "fio.data") -> None:
        self.setup, self.size, self.path = setup, size, setup.host.folder / name
        self.run(
            [[*self.file(), *BEST, "--rw=write", f"--bs={MIB}", "--iodepth=8", "--refill_buffers", "--end_fsync=1"]]
        )

    def file(self, path: Path | None = None) -> list[str]:
        escaped = str(path or self.path).replace(":", r"\:")
        return [f"--filename={escaped}", f"--size={self.size}"]

    def job(self, cell: Cell, pattern: str, technique: Sequence[str] = BEST, path: Path | None = None) -> list[str]:
        split = ":".join(f"{size}/{100 // len(cell.sizes)}" for size in cell.whole_pages())
        flags = [f"--rw={pattern}", f"--bssplit={split}", f"--iodepth={cell.depth}", "--norandommap", "--randrepeat=0"]
        return [*self.file(path), *technique, *flags, "--time_based", self.runtime()]

    def run(self, jobs: Sequence[Sequence[str]], launcher: Words = ()) -> list[Figures]:
        """The jobs run at the same time."""
        shared = ["--output-format=json", "--ioengine=io_uring", "--thread", "--clocksource=clock_gettime"]
        shared += ["--disk_util=0", "--lat_percentiles=1"]
        words = [*launcher, "fio", *shared, *(flag for job in jobs for flag in ["--name=job", *job])]
        text = self.setup.host.output(words, HUGE_PAGES)
        results = json.loads(text[text.index("{") :])["jobs"]
        return [job_figures(job) for job in results if job["job options"].get("ioengine") != "cpuio"]

    def alone(self, job: Sequence[str], launcher: Words = ()) -> Contender:
        return lambda: self.run([job], launcher)[0]

    def beside_busy_cores(self, job: Sequence[str]) -> dict[str, Contender]:
        """A real drive loses nothing by this. A virtual one does if its host counts its work against the machine's."""
        if self.setup.host.shell:
            return {}
        spinner = ["--ioengine=cpuio", "--cpuload=100", "--nice=19", "--time_based", self.runtime()]
        return {"fio, every core busy": lambda: self.run([job, *[spinner] * len(os.sched_getaffinity(0))])[0]}

    def runtime(self) -> str:
        return f"--runtime={round(1e3 * self.setup.seconds)}ms"


def job_figures(job: Any) -> Figures:
    done = job["read"] if job["read"]["io_bytes"] else job["write"]
    gib_per_s, latency_ns = done["bw_bytes"] / GIB, done["lat_ns"]["percentile"]
    return {
        THROUGHPUT: gib_per_s,
        CALLS: done["iops"],
        **{heading: latency_ns[f"{100 * quantile:.6f}"] / 1e3 for heading, quantile in QUANTILES.items()},
        SERVER_CPU: cpu_ms_per_gib(job["usr_cpu"] + job["sys_cpu"], gib_per_s),
    }


@contextmanager
def iperf3(setup: Setup, to_server: bool) -> Iterator[Contender]:
    """Writes of 1 MiB: in one flow on loopback, where more gain nothing, and in as many as a client's to another host."""
    host, gib_per_s = setup.host, 4.0

    def measure() -> Figures:
        nonlocal gib_per_s
        # Its time limit is in whole seconds.
        flags = [
            f"--bytes={round(gib_per_s * GIB * setup.seconds)}",
            f"--length={MIB}",
            *["--reverse"] * (not to_server),
        ]
        flags.append("--parallel=4" if host.shell else "--congestion=reno")
        totals = json.loads(output(["iperf3", f"--client={host.address}", f"--port={port}", "--json", *flags]))["end"]
        gib_per_s, percent = totals["sum_received"]["bits_per_second"] / 8 / GIB, totals["cpu_utilization_percent"]
        return {
            THROUGHPUT: gib_per_s,
            SERVER_CPU: cpu_ms_per_gib(percent["remote_total"], gib_per_s),
            CLIENT_CPU: cpu_ms_per_gib(percent["host_total"], gib_per_s),
        }

    port = free_port()
    words = ["iperf3", "--server", "--forceflush", f"--bind={host.address}", f"--port={port}"]
    with host.serve("iperf3", words, "listening"):
        yield measure


def lower_limit(results: Mapping[str, Figures]) -> float:
    return min(results["fio"][THROUGHPUT], results["iperf3"][THROUGHPUT])


def cpu_ms_per_gib(percent_of_a_core: float, gib_per_s: float) -> float:
    return 10 * percent_of_a_core / gib_per_s
