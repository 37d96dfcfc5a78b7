"""Random gets over TCP from a working set eight times the node's memory, beside fio and iperf3."""

import argparse
from pathlib import Path

import cpu_profile
from limits import Fio, iperf3
from lone_node import MEMORY_PERCENT, Node, start_node
from processes import BenchmarkError, Words, spawn
from rounds import MIB, THROUGHPUT, Contender, Setup, Target, interleave, judge, print_table

SHARE_OF_LIMIT = 0.7
# Above this, the gets would say more about memory than about the drive.
MAX_MEMORY_PERCENT = 15
# Frames and sums are copied too, which stays below this. A pass over the payload would take several times as much.
NEGLIGIBLE_PERCENT = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=int, default=3, help="the length of one measurement")
    parser.add_argument("--memory-mib", type=int, default=256, help="the node's memory, which holds its memory tier")
    parser.add_argument("--size-kib", type=int, default=1024, help="the size of a get")
    parser.add_argument("--depth", type=int, default=16, help="gets in flight")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="also record the node with perf, into this file")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    size, depth, seconds = arguments.size_kib << 10, arguments.depth, arguments.seconds
    memory = arguments.memory_mib * MIB
    working_set = 8 * memory
    flags = ["--transport=tcp", f"--size={size}", f"--working-set={working_set}"]
    fio = Fio(setup.scratch, working_set)
    with start_node(setup, capacity_bytes=2 * working_set, memory_bytes=memory) as node:
        contenders: dict[str, Contender] = {
            "fio": lambda: fio.random_reads(size, depth, seconds),
            "iperf3": lambda: iperf3(setup.scratch, seconds),
            "headrace": lambda: node.bench([*flags, f"--depth={depth}", f"--duration={seconds}s"]),
        }
        results = interleave(contenders, setup.rounds)
        print_table(f"{arguments.size_kib} KiB x{depth} from {working_set // MIB} MiB", results)
        ours, limit = results["headrace"], min(results["fio"][THROUGHPUT], results["iperf3"][THROUGHPUT])
        targets = [
            Target("headrace / the lower of fio and iperf3", ours[THROUGHPUT] / limit, SHARE_OF_LIMIT),
            Target(MEMORY_PERCENT, ours[MEMORY_PERCENT], MAX_MEMORY_PERCENT, at_most=True),
        ]
        if arguments.profile:
            record_gets(node, flags, depth, seconds, arguments.profile)
            targets += judge_profile(arguments.profile)
    return judge(targets)


def record_gets(node: Node, flags: Words, depth: int, seconds: int, path: Path) -> None:
    # The first row shows that the puts are over. The recording starts with the second, and ends before the third does.
    rows = [f"--depth={depth},{depth},{depth}", f"--duration={seconds}s"]
    with spawn([node.command, "bench", *flags, *rows], node.env) as bench:
        if any(line.split()[:1] == [str(depth)] for line in bench.stdout or ()):
            cpu_profile.record(node.pid, seconds, path)
        _, errors = bench.communicate()
    if bench.returncode:
        raise BenchmarkError(f"headrace bench failed: {errors}")


def judge_profile(path: Path) -> list[Target]:
    shares = cpu_profile.percentages(path)
    print_table("the node's CPU", {name: {"%": percent} for name, percent in shares.items()})
    unwanted = (cpu_profile.PINNING, cpu_profile.COPY, cpu_profile.CHECKSUM)
    return [Target(f"% in {name}", shares[name], NEGLIGIBLE_PERCENT, at_most=True) for name in unwanted]
