"""A lone Headrace node, and its command."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from processes import LOOPBACK, Words, output, server
from rounds import THROUGHPUT, Figures, Setup

MEMORY_PERCENT = "% from memory"


@dataclass(frozen=True)
class Node:
    pid: int
    command: Path
    env: dict[str, str]

    def cli(self, *words: str | int | Path) -> str:
        return output([self.command, *words], self.env)

    def status(self) -> Any:
        return json.loads(self.cli("status", "--json"))["nodes"][0]["status"]

    def bench(self, flags: Words) -> Figures:
        """One row of `headrace bench`."""
        (row,) = json.loads(self.cli("bench", "--json", *flags))["rows"]
        return {
            THROUGHPUT: row["gib_per_s"],
            "p50 µs": row["p50_us"],
            "p99 µs": row["p99_us"],
            "server CPU ms/GiB": row["node_cpu_ms_per_gib"],
            "client CPU ms/GiB": row["client_cpu_ms_per_gib"],
            MEMORY_PERCENT: 100 * (row["memory_share"] or 0),
        }


@contextmanager
def start_node(
    setup: Setup, capacity_bytes: int, memory_bytes: int, variables: dict[str, str] | None = None
) -> Iterator[Node]:
    """Both the node and its command get `variables`."""
    log, env = setup.scratch / "node.log", {"HEADRACE_TOKEN": secrets.token_hex(), **(variables or {})}
    words: Words = [
        *(setup.binaries / "headrace-node", "--data-dir", setup.scratch / "node", "--listen", f"{LOOPBACK}:0"),
        *("--capacity", capacity_bytes, "--memory", memory_bytes),
    ]

    def addresses() -> list[str]:
        return re.findall(r"^listening on (.*)\n", log.read_text(), re.MULTILINE)

    with server(words, log, lambda: bool(addresses()), env) as process:
        node = Node(process.pid, setup.binaries / "headrace", {**env, "HEADRACE_ENDPOINT": addresses()[0]})
        for warning in node.status()["warnings"]:
            print(f"warning: {warning}")
        yield node
