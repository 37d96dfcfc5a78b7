"""Where a node spends its CPU on 1 MiB gets from the drive, by `perf`."""

import argparse
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cells import GIB, MIB, Cell, even
from lone_node import Node, start_drive_node
from processes import BenchmarkError, output
from report import Report
from rounds import Setup

ROUNDS, SECONDS = 0, 1.5
WORKING_SET_BYTES = 2 * GIB
# Frames and sums are copied too, which stays below this. A pass over the payload would take several times as much.
NEGLIGIBLE_PERCENT = 2
START_S = 0.3
PINNING, COPY, CHECKSUM = "page pinning", "copies in user space", "checksums"
# A sample belongs to the first pattern that its stack matches. A frame is "FUNCTION (FILE)", innermost first.
CATEGORIES = {
    PINNING: r"^\w*(pin_user_page|get_user_pages|gup_fast|extract_user_pages)",
    # libc is often stripped, so whatever has no name there counts as a copy.
    COPY: r"\A(\w*mem(cpy|move)\w* \(/|\[unknown\] \(.*/libc\.so)",
    CHECKSUM: r"\A.*(crc_fast|checksum::).* \(/",
    "the socket's copy in the kernel": r"\A(rep_movs|_?copy_(user|from_|to_|mc_))(?s:.*)^tcp_(send|recv)msg",
    "the rest of the kernel": r"\A.*\(\[kernel",
    "the rest of user space": r"",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keep-profile", type=Path, metavar="FOLDER", help="where to leave perf's files")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    cell, title = even(MIB, 16), "% of the node's samples"
    with start_drive_node(setup, WORKING_SET_BYTES) as node, node.holding(cell, WORKING_SET_BYTES) as objects:
        path = (arguments.keep_profile or setup.scratch) / "perf.data"
        record(node, cell, objects, path)
    for name, percent in percentages(path).items():
        if name in (PINNING, COPY, CHECKSUM):
            report.judge(title, name, "TCP", percent, NEGLIGIBLE_PERCENT, at_most=True)
        else:
            report.add(title, name, "TCP", percent)


def record(node: Node, cell: Cell, objects: list[str], path: Path) -> None:
    """Profiles the node while it serves gets over TCP."""
    seconds = node.setup.seconds
    with ThreadPoolExecutor() as pool:
        gets = pool.submit(node.bench, cell, *objects, "--transport=tcp", seconds=seconds + 2 * START_S)
        time.sleep(START_S)
        flags = ["-e", "cpu-clock", "-g", "-p", str(node.server.pid), "-o", str(path), "--no-buildid-cache"]
        output(["perf", "record", *flags, "sleep", str(seconds)])
        gets.result()


def percentages(path: Path) -> dict[str, float]:
    """The share of the samples in each category."""
    script = output(["perf", "script", "-i", path, "-F", "ip,sym,dso", "--no-inline"])
    stacks = re.split(r"\n\s*\n", re.sub(r"^[ \t]*[0-9a-f]+ ", "", script, flags=re.MULTILINE).strip())
    # Whatever moves payload spends much of its time in the kernel. Without those names, every share would read as zero.
    if sum(bool(re.match(r"\w.* \(\[kernel", stack)) for stack in stacks) < len(stacks) / 10:
        raise BenchmarkError("the profile lacks the kernel's functions; run as root")
    counts = Counter(
        next(name for name, pattern in CATEGORIES.items() if re.search(pattern, stack, re.MULTILINE))
        for stack in stacks
    )
    return {name: 100 * counts[name] / len(stacks) for name in CATEGORIES}
