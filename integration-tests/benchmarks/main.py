"""Measures Headrace beside its peers and the machine's limits, and rewrites each benchmark's block of the page.

Exits 1 if a target is missed, and 2 on a failure.
"""

import argparse
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cluster_map
import cores
import cpu_profile
import drive_gets
import files
import first_token
import gateway
import gpu
import hit_rates
import latency
import many_objects
import page
import peers
import puts
import python_overhead
import read_through
import techniques
import telemetry
import tls
import weight_loading
from processes import STOP_TIMEOUT_S, BenchmarkError, Host, output
from report import Report, markdown
from rounds import SAME_HOST, Setup

# Each has `run(setup, arguments, report)`. It may have `add_arguments(parser)`, the `SECONDS` of one measurement, and
# other `ROUNDS` than five, where 0 means that it is measured once whatever the flag says.
TWO_HOSTS: dict[str, Any] = {"peers": peers, "drive-gets": drive_gets, "puts": puts, "latency": latency, "files": files}
BENCHMARKS = TWO_HOSTS | {
    "techniques": techniques,
    "profile": cpu_profile,
    "store": many_objects,
    "map": cluster_map,
    "python": python_overhead,
    "gateway": gateway,
    "read-through": read_through,
    "hit-rates": hit_rates,
    "tls": tls,
    "telemetry": telemetry,
}
# `all` leaves these out, because they need torch, a GPU or many cores.
BY_NAME_ONLY: dict[str, Any] = {"weights": weight_loading, "first-token": first_token, "gpu": gpu, "cores": cores}
ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target")
SCRATCH_GIB = 20
MET, MISSED, FAILED = range(3)
# Paths and hosts, which the page does not name.
PRIVATE = {"benchmark", "scratch", "binaries", "page", "host", "shell", "keep_profile"}

# The one flag of `all` that its parts do not get.
TIME_LIMIT = argparse.ArgumentParser(add_help=False)
TIME_LIMIT.add_argument("--limit", type=int, default=600, metavar="SECONDS", help="after which a benchmark has failed")


def parse_arguments() -> tuple[argparse.Namespace, argparse.Namespace]:
    """The arguments, and their defaults."""
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    for name, module in {"all": None, **BENCHMARKS, **BY_NAME_ONLY}.items():
        about = module.__doc__ if module else "Every benchmark in turn, going on after one that fails."
        command = benchmarks.add_parser(
            name,
            help=about,
            description=about,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
            parents=[] if module else [TIME_LIMIT],
        )
        add = command.add_argument
        rounds, seconds = getattr(module, "ROUNDS", 5) or 1, getattr(module, "SECONDS", 1.0)
        add(
            "--rounds", type=int, default=rounds if module else argparse.SUPPRESS, help="measurements of each contender"
        )
        add("--seconds", type=float, default=seconds if module else argparse.SUPPRESS, help="the length of each")
        add("--scratch", type=Path, default=TARGET, help="a folder on the drive to measure, on each host")
        add("--binaries", type=Path, default=TARGET / "release", help="programs to use, unbuilt")
        add("--page", type=Path, default=ROOT / "docs/performance.md", help="the page to rewrite, or a new one")
        if not module or name in TWO_HOSTS:
            add("--host", help="the address of another host for the servers, which has this folder at the same path")
            add("--shell", help="what runs a command there, if not `ssh HOST`")
        if module:
            add("--only", default="", metavar="TEXT", help="measure the loads whose names hold this, and write no page")
            getattr(module, "add_arguments", lambda _: None)(command)
    arguments = parser.parse_args()
    if getattr(arguments, "rounds", 1) < 1 or not getattr(arguments, "seconds", 1) >= 0.01:
        parser.error("--rounds must be at least 1, and --seconds at least 0.01")
    if not getattr(arguments, "host", None) and (getattr(arguments, "shell", None) or wants_rdma()):
        parser.error(f"--shell and HEADRACE_TRANSPORT=rdma need --host, and one of: all, {', '.join(TWO_HOSTS)}")
    return arguments, parser.parse_args([arguments.benchmark])


def wants_rdma() -> bool:
    return os.environ.get("HEADRACE_TRANSPORT", "").lower() == "rdma"


@contextmanager
def prepare(arguments: argparse.Namespace) -> Iterator[Setup]:
    def setup(host: Host, transports: dict[str, str]) -> Setup:
        timing = arguments.rounds, arguments.seconds
        return Setup(arguments.binaries.resolve(), scratch, host, *timing, arguments.only, transports)

    arguments.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=arguments.scratch) as folder:
        scratch = Path(folder).resolve()
        if not getattr(arguments, "host", None):
            yield setup(Host(scratch, scratch), {"TCP": "tcp", SAME_HOST: "local"})
            return
        shell = shlex.split(arguments.shell) if arguments.shell else ["ssh", "-oBatchMode=yes", arguments.host]
        far = Path(output(["mktemp", "-d", scratch.parent / "benchmark-XXXXXX"], shell=shell).strip())
        try:
            transports = {"RDMA": "rdma"} if wants_rdma() else {}
            yield setup(Host(far, scratch, socket.gethostbyname(arguments.host), shell), transports | {"TCP": "tcp"})
        finally:
            output(["rm", "-r", far], shell=shell)


def run_one(arguments: argparse.Namespace, defaults: argparse.Namespace) -> int:
    benchmark, report = (BENCHMARKS | BY_NAME_ONLY)[arguments.benchmark], Report()
    try:
        with prepare(arguments) as setup:
            benchmark.run(setup, arguments, report)
    finally:
        print(f"\n{markdown(report.details, aligned=True)}\n{markdown(report.tables, aligned=True)}")
    if not report.tables:
        raise BenchmarkError(f"no load's name holds '{arguments.only}'")
    for line in report.missed():
        print(f"missed: {line}")
    if not arguments.only:
        changed = {name: value for name, value in vars(arguments).items() if value != getattr(defaults, name)}
        flags = [
            f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}"
            for name, value in changed.items()
            if name not in PRIVATE
        ]
        command = " ".join(["run", arguments.benchmark, *flags, *["--host HOST"] * ("host" in changed)])
        rounds = f", {arguments.rounds} rounds" if getattr(benchmark, "ROUNDS", 5) else ""
        page.write(arguments.page, arguments.benchmark, report, f"`{command}`{rounds}")
    return MISSED if report.missed() else MET


def run_all(arguments: argparse.Namespace) -> int:
    """Each benchmark has a process of its own, so that not even a peer's crash ends the run."""
    _, flags = TIME_LIMIT.parse_known_args(sys.argv[2:])
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(arguments.scratch).free < SCRATCH_GIB << 30:
        print(f"warning: {arguments.scratch} has under {SCRATCH_GIB} GiB free, so some may fail", file=sys.stderr)
    lines, worst, began = [], MET, time.monotonic()
    for name in TWO_HOSTS if arguments.host else BENCHMARKS:
        print(f"\n== {name}", flush=True)
        started = time.monotonic()
        # `timeout` passes a signal on, so a part cleans up however the run ends.
        limited = ["timeout", "--foreground", f"--kill-after={STOP_TIMEOUT_S}", str(arguments.limit)]
        with subprocess.Popen([*limited, sys.executable, "-B", __file__, name, *flags], process_group=0) as part:
            try:
                code = part.wait()
            finally:
                part.terminate()
                part.wait()
        code = code if code in (MET, MISSED) else FAILED
        worst = max(worst, code)
        verdict = ["met its targets", "missed a target", "FAILED, and its block is unchanged"][code]
        lines.append(f"{name:14}{time.monotonic() - started:5.0f} s  {verdict}")
        print(f"== {lines[-1]}", flush=True)
    print("", *lines, f"{'all':14}{time.monotonic() - began:5.0f} s", sep="\n")
    return worst


def main() -> int:
    arguments, defaults = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run_all(arguments) if arguments.benchmark == "all" else run_one(arguments, defaults)
    except (BenchmarkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:  # noqa: BLE001 (Python's own exit code would say that a target was missed)
        traceback.print_exc()
    return FAILED


if __name__ == "__main__":
    sys.exit(main())
