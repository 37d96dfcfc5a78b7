"""Measures Headrace beside its peers and the machine's limits. Exits 1 if a target is missed, and 2 on a failure."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

import drive_gets
import files
import gateway
import hit_rates
import peers
import python_overhead
import read_through
import telemetry
import tls
from processes import BenchmarkError
from rounds import Setup

# Each has `add_arguments(parser)`, and `run(setup, arguments)`, which returns whether its targets were met.
BENCHMARKS = {
    "drive-gets": drive_gets,
    "files": files,
    "gateway": gateway,
    "hit-rates": hit_rates,
    "peers": peers,
    "python": python_overhead,
    "read-through": read_through,
    "telemetry": telemetry,
    "tls": tls,
}
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or Path(__file__).resolve().parents[2] / "target")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    for name, module in BENCHMARKS.items():
        command = benchmarks.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        command.add_argument("--rounds", type=int, default=5, help="how often each contender is measured")
        command.add_argument("--scratch", type=Path, default=TARGET, help="a folder on the disk to measure")
        command.add_argument("--binaries", type=Path, default=TARGET / "release", help="programs to use, unbuilt")
        module.add_arguments(command)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=arguments.scratch) as scratch:
            setup = Setup(arguments.binaries.resolve(), Path(scratch).resolve(), arguments.rounds)
            return 0 if BENCHMARKS[arguments.benchmark].run(setup, arguments) else 1
    except (BenchmarkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
