"""Headrace, Mooncake Store and Valkey behind one interface, each through its fastest batch calls."""

import itertools
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import mooncake
import numpy as np
from lone_node import start_node
from mooncake.store import MooncakeDistributedStore
from processes import LOOPBACK, BenchmarkError, Words, free_port, server
from rounds import GIB, MIB, Setup
from valkey import Valkey

import headrace

MEMORY_BYTES = 2 * GIB
PAYLOAD = os.urandom(32 * MIB)


@dataclass(frozen=True)
class Calls:
    """A put of `values` under some keys, and a get. `fetch` is a get that returns what it got."""

    values: Sequence[Any]
    put: Callable[[list[str]], None]
    get: Callable[[list[str]], None]
    fetch: Callable[[list[str]], Sequence[Any]]

    def verify(self, batches: Sequence[list[str]]) -> None:
        """Also warms the caches up."""
        expected = list(map(bytes, self.values))
        for keys in [*batches] * 3:
            self.get(keys)
        expect(list(map(bytes, self.fetch(batches[0]))), expected)


class Store(Protocol):
    def prepare(self, sizes: list[int]) -> Calls: ...
    def clear(self) -> None: ...


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise BenchmarkError("a store returned the wrong result")


def cut(memory: Any, sizes: list[int]) -> list[Any]:
    return [memory[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def refetch(memory: Any, targets: list[Any], get: Callable[[list[str]], None], keys: list[str]) -> list[Any]:
    np.frombuffer(memory, np.uint8).fill(0)
    get(keys)
    return targets


class Headrace:
    def __init__(self, env: dict[str, str], transport: str) -> None:
        self.client = headrace.Client(env["HEADRACE_ENDPOINT"], token=env["HEADRACE_TOKEN"], transport=transport)
        self.name = transport
        self.source, self.target = self.client.allocate(len(PAYLOAD)), self.client.allocate(len(PAYLOAD))
        self.source[:] = PAYLOAD
        self.client.create_bucket(self.name)

    def prepare(self, sizes: list[int]) -> Calls:
        bucket, values, targets = self.client.bucket(self.name), cut(self.source, sizes), cut(self.target, sizes)

        def put(keys: list[str]) -> None:
            expect(all(bucket.put_many(zip(keys, values, strict=True))), True)

        def get(keys: list[str]) -> None:
            expect(bucket.get_many_into(keys, targets), sizes)

        return Calls(values, put, get, lambda keys: refetch(self.target, targets, get, keys))

    def clear(self) -> None:
        self.client.remove_bucket(self.name)
        self.client.create_bucket(self.name)
        self.client.bucket(self.name).info()


class Mooncake:
    def __init__(self, folder: Path, servers: ExitStack) -> None:
        programs, (master, metrics, holder) = Path(mooncake.__file__).parent, [free_port() for _ in range(3)]
        pooled = {"MC_TCP_ENABLE_CONNECTION_POOL": "1"}
        os.environ.update(pooled, GLOG_minloglevel="2")
        words: Words = [programs / "mooncake_master", f"--rpc_address={LOOPBACK}", f"--rpc_port={master}"]
        start(servers, folder, [*words, f"--metrics_host={LOOPBACK}", f"--metrics_port={metrics}"], master, pooled)
        words = [programs / "mooncake_client", f"--host={LOOPBACK}", f"--port={holder}", "--threads=2"]
        words = [*words, "--metadata_server=P2PHANDSHAKE", f"--master_server_address={LOOPBACK}:{master}"]
        start(servers, folder, [*words, f"--global_segment_size={MEMORY_BYTES // GIB} GB"], holder, pooled)
        self.store = MooncakeDistributedStore()
        expect(self.store.setup(LOOPBACK, "P2PHANDSHAKE", 0, 128 * MIB, "tcp", "", f"{LOOPBACK}:{master}"), 0)
        servers.callback(self.store.close)
        self.source, self.target = np.frombuffer(PAYLOAD, np.uint8).copy(), np.zeros(len(PAYLOAD), np.uint8)
        for memory in (self.source, self.target):
            expect(self.store.register_buffer(memory.ctypes.data, memory.size), 0)

    def prepare(self, sizes: list[int]) -> Calls:
        values, targets = cut(self.source, sizes), cut(self.target, sizes)
        sources, into = ([part.ctypes.data for part in parts] for parts in (values, targets))

        def put(keys: list[str]) -> None:
            expect(any(self.store.batch_put_from(keys, sources, sizes)), False)

        def get(keys: list[str]) -> None:
            expect(self.store.batch_get_into(keys, into, sizes), sizes)

        return Calls(values, put, get, lambda keys: refetch(self.target, targets, get, keys))

    def clear(self) -> None:
        self.store.remove_all(True)


class ValkeyStore:
    def __init__(self, folder: Path, servers: ExitStack) -> None:
        port = free_port()
        start(servers, folder, ["valkey-server", "--bind", LOOPBACK, "--port", port, "--save", ""], port, {})
        self.client: Any = Valkey(LOOPBACK, port)

    def prepare(self, sizes: list[int]) -> Calls:
        values = cut(memoryview(PAYLOAD), sizes)

        def put(keys: list[str]) -> None:
            expect(self.client.mset(dict(zip(keys, values, strict=True))), True)

        def get(keys: list[str]) -> None:
            expect(list(map(len, self.client.mget(keys))), sizes)

        return Calls(values, put, get, self.client.mget)

    def clear(self) -> None:
        self.client.flushall()


def start(servers: ExitStack, folder: Path, words: Words, port: int, env: dict[str, str]) -> None:
    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    servers.enter_context(server(words, folder / f"{Path(str(words[0])).name}.log", is_listening, env))


def start_all(setup: Setup, servers: ExitStack) -> dict[str, Store]:
    node = servers.enter_context(start_node(setup, capacity_bytes=2 * GIB, memory_bytes=MEMORY_BYTES))
    return {
        "Headrace TCP": Headrace(node.env, "tcp"),
        "Headrace local": Headrace(node.env, "local"),
        "Mooncake": Mooncake(setup.scratch, servers),
        "Valkey": ValkeyStore(setup.scratch, servers),
    }
