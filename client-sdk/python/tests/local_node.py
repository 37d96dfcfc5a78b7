"""A node for the tests to talk to."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
NODE = (
    os.environ.get("HEADRACE_TEST_NODE") or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/headrace-node"
)
TRANSPORT = os.environ.get("HEADRACE_TEST_TRANSPORT", "tcp")
LISTEN = ["192.0.2.1:0", "--trusted-network"] if TRANSPORT == "rdma" else ["127.0.0.1:0"]
TOKEN = "a-token-for-tests"

bucket_numbers = itertools.count()


class Node:
    def __init__(self, folder, capacity, program=NODE):
        flags = ["--data-dir", Path(folder, "data"), "--token", TOKEN, "--memory", "64MiB", "--capacity", capacity]
        self.origins = Path(folder, "origins")
        self.origins.mkdir(parents=True)
        flags += ["--origin-root", self.origins]
        plain = {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")}
        self.process = subprocess.Popen([program, *flags, "--listen", *LISTEN], stdout=subprocess.PIPE, env=plain)
        line = self.process.stdout.readline().decode()
        assert line.startswith("listening on "), "the node did not start"
        self.options = {"endpoint": line.split()[-1], "token": TOKEN, "transport": TRANSPORT}
        self.variables = {f"HEADRACE_{name.upper()}": value for name, value in self.options.items()}

    def client(self, kind=None, **options):
        # Not at the top, because the tests of installing run without the package.
        import headrace

        return (kind or headrace.Client)(**self.options | options)

    def new_bucket(self, **settings):
        return self.client().create_bucket(f"bucket-{next(bucket_numbers)}", **settings)["name"]

    def python(self, *arguments):
        """Runs a program that finds this node through its environment, and returns what it prints."""
        command = [sys.executable, *arguments]
        ended = subprocess.run(command, env=os.environ | self.variables, capture_output=True, check=False)
        assert ended.returncode == 0, ended.stderr.decode()
        return ended.stdout.decode()

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@contextlib.contextmanager
def running_node(capacity):
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder, capacity)
        try:
            yield node
        finally:
            node.kill()
