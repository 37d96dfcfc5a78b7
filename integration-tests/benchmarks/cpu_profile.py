"""Where a process spends its CPU, by `perf`."""

import re
from collections import Counter
from pathlib import Path

from processes import BenchmarkError, output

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


def record(pid: int, seconds: int, path: Path) -> None:
    output(["perf", "record", "-e", "cpu-clock", "-g", "-p", pid, "-o", path, "--no-buildid-cache", "sleep", seconds])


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
