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
# tcp, tls, local or rdma.
TRANSPORT = os.environ.get("HEADRACE_TEST_TRANSPORT", "tcp")
FULL_SIZE = os.environ.get("HEADRACE_TEST_FULL_SIZE", "0") != "0"
LISTEN = ["192.0.2.1:0", "--trusted-network"] if TRANSPORT == "rdma" else ["127.0.0.1:0"]
TOKEN = "a-token-for-tests"

bucket_numbers = itertools.count()


def make_certificate(folder, name):
    cert, key = folder / "cert.pem", folder / "key.pem"
    issue = f"openssl req -x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName={name}"
    subprocess.run([*issue.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


def memory_mib(pid, field):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


class Node:
    def __init__(self, folder, capacity, program=NODE, more_flags=()):
        flags = ["--data-dir", Path(folder, "data"), "--token", TOKEN, "--memory", "64MiB", "--capacity", capacity]
        self.origins = Path(folder, "origins")
        self.origins.mkdir(parents=True)
        flags += ["--origin-root", self.origins, *more_flags]
        self.options = {"token": TOKEN, "transport": TRANSPORT}
        if TRANSPORT == "tls":
            cert, key = make_certificate(Path(folder), "DNS:cache.test")
            flags += ["--tls-cert", cert, "--tls-key", key, "--tls-ca", cert]
            self.options |= {"transport": "tcp", "tls_ca": str(cert), "tls_name": "cache.test"}
        self.command = [program, *flags]
        self.start(*LISTEN)

    def start(self, *listen):
        plain = {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")}
        self.process = subprocess.Popen([*self.command, "--listen", *listen], stdout=subprocess.PIPE, env=plain)
        line = self.process.stdout.readline().decode()
        assert line.startswith("listening on "), "the node did not start"
        self.options["endpoint"] = line.split()[-1]
        self.variables = {f"HEADRACE_{name.upper()}": value for name, value in self.options.items()}

    def other_address(self):
        """Where the node can be started again."""
        return self.options["endpoint"].replace("127.0.0.1", "127.0.0.2")

    def turn_over(self, bucket):
        """Writes more than a node of 64 MiB holds. It goes by the local transport, which no slow link holds up."""
        filler = self.client(transport="local").bucket(bucket)
        for number in range(96):
            filler.put(f"filler-{number}", bytes(1 << 20))
        assert not filler.exists("filler-0")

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
def running_node(capacity, *flags):
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder, capacity, more_flags=flags)
        try:
            yield node
        finally:
            node.kill()
