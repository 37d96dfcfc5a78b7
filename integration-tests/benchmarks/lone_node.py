"""A lone Headrace node, and its command."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from cells import MIB, Cell
from processes import Server, Variables, Words, output
from rounds import CALLS, CLIENT_CPU, FROM_MEMORY, P50, P99, P999, SERVER_CPU, THROUGHPUT, Contender, Figures, Setup

# On its own host a node lends its pages to a TCP session with its own token. Any other session gets a copy.
COPYING = "TCP, bucket token"


@dataclass(frozen=True)
class Node:
    setup: Setup
    server: Server
    env: dict[str, str]

    def cli(self, *words: str | int | Path) -> str:
        return output([self.setup.binaries / "headrace", *words], self.env)

    @cached_property
    def as_job(self) -> "Node":
        """With a token for only the buckets of `holding` and `peers`."""
        token = self.cli("token", "create", "job", "--write=bench-objects,job").strip()
        return replace(self, env={**self.env, "HEADRACE_TOKEN": token})

    def status(self) -> Any:
        return json.loads(self.cli("status", "--json"))["nodes"][0]["status"]

    def metrics(self) -> str:
        (address,) = re.findall(r" metrics=(\S+)", self.server.log.read_text())
        with build_opener(ProxyHandler({})).open(f"http://{address}/metrics") as reply:
            return str(reply.read().decode())

    def total(self, metric: str, label: str = "") -> float:
        """The sum of a metric's series, or of those with `label`."""
        series = re.findall(rf"^{metric}(\{{.*\}})? (\S+)$", self.metrics(), re.MULTILINE)
        return sum(float(value) for labels, value in series if label in labels)

    def bench(self, cell: Cell, *flags: str, seconds: float = 0) -> Figures:
        """One row of `headrace bench`. Its own comparison of whole objects is made rare, since no peer makes one."""
        duration = f"--duration={round(1e3 * (seconds or self.setup.seconds))}ms"
        (row,) = json.loads(self.cli("bench", "--json", "--compare-every=256", duration, *cell.flags(), *flags))["rows"]
        names = {THROUGHPUT: "gib_per_s", CALLS: "ops_per_s", P50: "p50_us", P99: "p99_us", P999: "p999_us"}
        names |= {SERVER_CPU: "node_cpu_ms_per_gib", CLIENT_CPU: "client_cpu_ms_per_gib"}
        figures = {heading: row[name] for heading, name in names.items()}
        return figures | ({} if row["memory_share"] is None else {FROM_MEMORY: 100 * row["memory_share"]})

    def benches(self, cell: Cell, *flags: str) -> dict[str, Contender]:
        """One for each transport."""
        return {
            f"Headrace, {name}": partial(self.bench, cell, *flags, f"--transport={transport}")
            for name, transport in self.setup.transports.items()
        }

    @contextmanager
    def holding(self, cell: Cell, working_set: int) -> Iterator[list[str]]:
        """Puts a working set once, and gives the flags with which `bench` uses it."""
        flags = ["--keep=objects", f"--working-set={working_set}"]
        self.bench(cell, *flags, seconds=0.2)
        yield flags
        self.cli("bucket", "rm", "--force", "bench-objects")


@contextmanager
def start_node(
    setup: Setup, capacity: int, memory: int, variables: Variables | None = None, launcher: Words = ()
) -> Iterator[Node]:
    """Both the node and its command get `variables`."""
    host, name = setup.host, f"node-{secrets.token_hex(4)}"
    env = {
        name: value for name, value in os.environ.items() if re.match("HEADRACE_(RDMA_|FLOWS|THREADS|WORKERS)", name)
    }
    env |= {"HEADRACE_TOKEN": secrets.token_hex(), **(variables or {})}
    flags = [f"--data-dir={host.folder / name}", f"--listen={host.address}:0", f"--capacity={capacity}"]
    flags += [f"--memory={memory}", *["--trusted-network", "--no-local"] * bool(host.shell)]
    words = [*launcher, setup.binaries / "headrace-node", *flags]
    listening = r"listening on (.*)\n"
    with host.serve(name, words, listening, env) as server:
        node = Node(setup, server, {**env, "HEADRACE_ENDPOINT": re.findall(listening, server.log.read_text())[0]})
        for warning in node.status()["warnings"] if not launcher else []:
            print(f"warning: {warning}")
        yield node


@contextmanager
def start_drive_node(setup: Setup, working_set: int, launcher: Words = ()) -> Iterator[Node]:
    """One whose memory holds a small part of the working set."""
    with start_node(setup, 3 * working_set // 2, max(working_set // 16, 128 * MIB), launcher=launcher) as node:
        yield node
