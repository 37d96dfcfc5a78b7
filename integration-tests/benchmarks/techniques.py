"""What each technique buys on 1 MiB reads: O_DIRECT, fixed buffers, huge pages and a raw device."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from cells import MIB, even
from limits import BEST, Fio
from lone_node import start_drive_node
from processes import BenchmarkError, Words, output
from report import Report
from rounds import SAME_HOST, SERVER_CPU, Contender, Setup

ROUNDS, SECONDS = 3, 0.2
DEPTHS = (4, 8, 16, 32, 64)
# A node has no switches for these. It loses a technique as it would on a machine that denies it.
PR_SET_THP_DISABLE = 41
SMALL_PAGES = [
    *(sys.executable, "-c"),
    f"import ctypes, os, sys; ctypes.CDLL(None).prctl({PR_SET_THP_DISABLE}, 1, 0, 0, 0); os.execvp(sys.argv[1], sys.argv[1:])",
]
NO_LOCKED_MEMORY = ["prlimit", f"--memlock={8 * MIB}", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]
PLAIN, FIXED, HUGE = "plain buffers", "+ fixed buffers", "+ huge pages"
RAW = "fio, + raw (loop) device"
# How a node is started, and whether it must then report fixed buffers and huge pages.
NODES: dict[str, tuple[Words, bool, bool]] = {
    PLAIN: ([*NO_LOCKED_MEMORY, *SMALL_PAGES], False, False),
    FIXED: (SMALL_PAGES, True, False),
    HUGE: ([], True, True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--working-set-mib", type=int, default=2048, help="sixteen times a node's memory")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    working_set = arguments.working_set_mib * MIB
    fio = Fio(setup, working_set)
    with ExitStack() as stack:
        device, benches = stack.enter_context(loop_device(fio.path)), {}
        for name, (launcher, *expected) in NODES.items():
            node = stack.enter_context(start_drive_node(setup, working_set, launcher))
            status = node.status()
            if [status["fixed_buffers"], "huge" in status["pages"]] != expected:
                raise BenchmarkError(f"'{name}' got {status['pages']}, and fixed buffers: {status['fixed_buffers']}")
            objects = stack.enter_context(node.holding(even(MIB, 4), working_set))
            benches[f"node, TCP, {name}"] = node, [*objects, "--transport=tcp"]
        benches[f"node, {SAME_HOST}, all three"] = node, [*objects, "--transport=local"]
        for cell in setup.chosen(even(MIB, depth) for depth in DEPTHS):
            reads = partial(fio.job, cell, "randread")
            contenders: dict[str, Contender] = {
                "fio, page cache": fio.alone(reads(["--direct=0"]), SMALL_PAGES),
                f"fio, O_DIRECT, {PLAIN}": fio.alone(reads(["--direct=1"]), SMALL_PAGES),
                f"fio, {FIXED}": fio.alone(reads(BEST), SMALL_PAGES),
                f"fio, {HUGE}": fio.alone(reads(BEST)),
                RAW: fio.alone(reads(BEST, device)),
                **{name: partial(node.bench, cell, *flags) for name, (node, flags) in benches.items()},
            }
            results, depth = setup.interleave(contenders, cell.name), f"depth {cell.depth}"
            # A loop device works in kernel threads, whose CPU is not fio's.
            del results[RAW][SERVER_CPU]
            report.plot(report.compare("1 MiB reads", depth, results), results)
            del results[RAW]
            report.plot(report.compare("1 MiB reads", depth, results, SERVER_CPU), results)
    report.plots_lines = True


@contextmanager
def loop_device(file: Path) -> Iterator[Path]:
    device = Path(output(["losetup", "--find", "--show", "--read-only", "--direct-io=on", file]).strip())
    with device.open("rb"):
        # While it is open this only marks it, so it goes however this process ends.
        output(["losetup", "--detach", device])
        yield device
