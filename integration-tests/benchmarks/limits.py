"""What the disk and the loopback interface can do by themselves."""

import json
from pathlib import Path

from processes import LOOPBACK, free_port, output, server
from rounds import GIB, MIB, THROUGHPUT, Figures


class Fio:
    """One file, through io_uring with O_DIRECT, fixed buffers and huge pages."""

    def __init__(self, folder: Path, size_bytes: int) -> None:
        self.flags = [f"--directory={folder}", "--filename=fio.data", f"--size={size_bytes}"]
        self.run("--rw=write", f"--bs={MIB}", "--iodepth=8", "--refill_buffers", "--end_fsync=1")

    def run(self, *flags: str) -> str:
        words = ["fio", "--name=limit", "--ioengine=io_uring", "--direct=1", "--fixedbufs", "--output-format=json"]
        # fio's own switch needs reserved huge pages. This gives it transparent ones, as the node gets.
        return output([*words, *self.flags, *flags], {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})

    def random_reads(self, size_bytes: int, depth: int, seconds: int) -> Figures:
        flags = ["--rw=randread", f"--bs={size_bytes}", f"--iodepth={depth}", "--time_based", f"--runtime={seconds}"]
        (job,) = json.loads(self.run(*flags))["jobs"]
        gib_per_s, latency_ns = job["read"]["bw_bytes"] / GIB, job["read"]["clat_ns"]["percentile"]
        return {
            THROUGHPUT: gib_per_s,
            "p50 µs": latency_ns["50.000000"] / 1e3,
            "p99 µs": latency_ns["99.000000"] / 1e3,
            "server CPU ms/GiB": cpu_ms_per_gib(job["usr_cpu"] + job["sys_cpu"], gib_per_s),
        }


def iperf3(folder: Path, seconds: int) -> Figures:
    """One flow of 1 MiB writes, from the server to the client."""
    port, log = free_port(), folder / "iperf3.log"
    serve = ["iperf3", "--server", "--one-off", "--forceflush", f"--bind={LOOPBACK}", f"--port={port}"]
    with server(serve, log, lambda: "listening" in log.read_text()):
        flags = [f"--port={port}", f"--time={seconds}", f"--length={MIB}", "--reverse", "--congestion=reno", "--json"]
        totals = json.loads(output(["iperf3", f"--client={LOOPBACK}", *flags]))["end"]
    gib_per_s, cpu_percent = totals["sum_received"]["bits_per_second"] / 8 / GIB, totals["cpu_utilization_percent"]
    return {
        THROUGHPUT: gib_per_s,
        "server CPU ms/GiB": cpu_ms_per_gib(cpu_percent["remote_total"], gib_per_s),
        "client CPU ms/GiB": cpu_ms_per_gib(cpu_percent["host_total"], gib_per_s),
    }


def cpu_ms_per_gib(percent_of_a_core: float, gib_per_s: float) -> float:
    return 10 * percent_of_a_core / gib_per_s
