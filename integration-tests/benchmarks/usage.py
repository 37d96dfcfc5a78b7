"""What a process has used. On another host this file runs as a program."""

import sys
import time
from pathlib import Path


def usage(pid: int) -> tuple[float, int]:
    """The CPU seconds of it and its children so far, and the bytes that they have read from drives."""
    pids = [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    # A process's CPU clock, as clock_getcpuclockid names it, is much finer than the ticks in /proc.
    cpu_s = sum(time.clock_gettime(~it << 3 | 2) for it in pids)
    return cpu_s, sum(int(Path(f"/proc/{it}/io").read_text().split("read_bytes:")[1].split()[0]) for it in pids)


if __name__ == "__main__":
    print(*usage(int(sys.argv[1])))
