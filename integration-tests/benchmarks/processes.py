"""Programs, here or on another host, that cannot outlive the benchmark and take no settings from the user's environment."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import usage

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 60
STOP_TIMEOUT_S = 20
# Killing ssh ends nothing on its far side, so the shell there kills the program once its own input closes.
LEASH = """{{ exec 3<&0; setsid {} </dev/null & child=$!
(read -r _ <&3; kill -KILL -$child) >/dev/null 2>&1 & wait $child; exit; }}
"""

Words = Sequence[str | int | Path]
Variables = Mapping[str, str]


class BenchmarkError(Exception):
    """A measurement could not be made."""


@contextmanager
def spawn(
    words: Words, env: Variables | None = None, log: Path | None = None, shell: Sequence[str] = ()
) -> Iterator[subprocess.Popen[str]]:
    """Runs a program and its children until the block ends. Its output goes to `log`, or else to pipes."""
    command, env = list(map(str, words)), {"PATH": os.environ["PATH"], **(env or {})}
    far_end, near_end = os.pipe()
    with open(far_end) as script, open(near_end, "w") as leash, open(log or os.devnull, "w") as file:
        if shell:
            settings = (f"{name}={value}" for name, value in env.items())
            print(LEASH.format(shlex.join(["env", "-i", *settings, *command])), end="", file=leash, flush=True)
            command, env = [*shell, "sh"], dict(os.environ)
        with subprocess.Popen(
            ["setpriv", "--pdeathsig", "TERM", *command],
            env=env,
            stdin=script,
            stdout=file if log else subprocess.PIPE,
            stderr=file if log else subprocess.PIPE,
            text=True,
            process_group=0,
        ) as process:
            try:
                yield process
            finally:
                leash.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_TIMEOUT_S if shell else 0)
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)


def output(words: Words, env: Variables | None = None, shell: Sequence[str] = ()) -> str:
    """Runs a program that must succeed."""
    with spawn(words, env, shell=shell) as process:
        stdout, stderr = process.communicate()
    if process.returncode:
        raise BenchmarkError(
            f"{shlex.join([*shell, *map(str, words)])} exited {process.returncode}:\n{stderr or stdout}"
        )
    return stdout


@dataclass(frozen=True)
class Host:
    """Where servers run and keep their files. Their logs stay on this host."""

    folder: Path
    logs: Path
    address: str = LOOPBACK
    shell: Sequence[str] = ()

    def output(self, words: Words, env: Variables | None = None) -> str:
        return output(words, env, self.shell)

    def write(self, name: str, text: str) -> Path:
        self.output(["sh", "-c", 'printf %s "$1" >"$0"', self.folder / name, text])
        return self.folder / name

    def listens_on(self, port: int) -> bool:
        with suppress(OSError), socket.create_connection((self.address, port), timeout=5):
            return True
        return False

    @contextmanager
    def serve(
        self,
        name: str,
        words: Words,
        ready: int | str | Callable[[], bool],
        env: Variables | None = None,
        timeout_s: float = START_TIMEOUT_S,
    ) -> Iterator["Server"]:
        """Starts a program, and waits for its port, a pattern in its log, or a condition."""
        log = self.logs / f"{name}.log"

        def is_ready() -> bool:
            if isinstance(ready, str):
                return bool(re.search(ready, log.read_text()))
            return self.listens_on(ready) if isinstance(ready, int) else ready()

        with spawn(["sh", "-c", 'echo "process $$"; exec "$@"', "sh", *words], env, log, self.shell) as process:
            deadline = time.monotonic() + timeout_s
            while not ((pid := re.search(r"process (\d+)\n", log.read_text())) and is_ready()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"{name} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Server(self, int(pid[1]), log)


@dataclass(frozen=True)
class Server:
    host: Host
    pid: int
    log: Path

    def usage(self) -> tuple[float, int]:
        if not self.host.shell:
            return usage.usage(self.pid)
        cpu_s, read_bytes = self.host.output([sys.executable, "-S", usage.__file__, self.pid]).split()
        return float(cpu_s), int(read_bytes)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
