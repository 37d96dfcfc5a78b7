"""Child processes that cannot outlive the benchmark, and that take no settings from the user's environment."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 60

Words = Sequence[str | int | Path]


class BenchmarkError(Exception):
    """A measurement could not be made."""


@contextmanager
def spawn(
    words: Words, env: Mapping[str, str] | None = None, log: Path | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Runs a program until the block ends. Its output goes to `log`, or else to pipes."""
    if not shutil.which(str(words[0])):
        raise BenchmarkError(f"{words[0]} is missing; run scripts/setup --tests")
    with (
        open(log or os.devnull, "w") as file,
        subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *map(str, words)],
            env={"PATH": os.environ["PATH"], **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=file if log else subprocess.PIPE,
            stderr=file if log else subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def output(words: Words, env: Mapping[str, str] | None = None) -> str:
    """Runs a program that must succeed."""
    with spawn(words, env) as process:
        stdout, stderr = process.communicate()
    if process.returncode:
        raise BenchmarkError(f"{' '.join(map(str, words))} exited {process.returncode}:\n{stderr or stdout}")
    return stdout


@contextmanager
def server(
    words: Words, log: Path, is_ready: Callable[[], bool], env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Like `spawn`, but waits until the program serves."""
    with spawn(words, env, log) as process:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"{words[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield process


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
