"""Headrace, Mooncake Store and Valkey behind one interface, each through its fastest batch calls."""

import itertools
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import mooncake
import numpy as np
from cells import GIB, MIB
from lone_node import COPYING, Node, start_node
from mooncake.store import MooncakeDistributedStore
from processes import BenchmarkError, Server, Words, free_port
from rounds import Setup
from valkey import Valkey

import headrace

MEMORY_BYTES = 2 * GIB
PAYLOAD = os.urandom(32 * MIB)


@dataclass(frozen=True)
class Calls:
    """Puts of `values` under new keys and old ones, and a get. `fetch` is a get that returns what it got."""

    values: Sequence[Any]
    put: Callable[[list[str]], None]
    overwrite: Callable[[list[str]], None]
    get: Callable[[list[str]], None]
    fetch: Callable[[list[str]], Sequence[Any]]

    def fill(self, batches: Sequence[list[str]]) -> None:
        """Also warms the caches up, and checks what comes back."""
        for keys in batches:
            self.put(keys)
        expected = list(map(bytes, self.values))
        for keys in batches:
            self.get(keys)
        expect(list(map(bytes, self.fetch(batches[0]))), expected)


class Store(Protocol):
    servers: list[Server]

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
    def __init__(self, node: Node, transport: str, is_job: bool = False) -> None:
        def client(env: dict[str, str]) -> headrace.Client:
            return headrace.Client(env["HEADRACE_ENDPOINT"], token=env["HEADRACE_TOKEN"], transport=transport)

        self.servers, self.name = [node.server], "job" if is_job else transport
        self.admin, self.client = client(node.env), client((node.as_job if is_job else node).env)
        self.source, self.target = self.client.allocate(len(PAYLOAD)), self.client.allocate(len(PAYLOAD))
        self.source[:] = PAYLOAD
        self.admin.create_bucket(self.name)

    def prepare(self, sizes: list[int]) -> Calls:
        bucket, values, targets = self.client.bucket(self.name), cut(self.source, sizes), cut(self.target, sizes)

        def put(keys: list[str]) -> None:
            expect(all(bucket.put_many(zip(keys, values, strict=True))), True)

        def get(keys: list[str]) -> None:
            expect(bucket.get_many_into(keys, targets), sizes)

        return Calls(values, put, put, get, lambda keys: refetch(self.target, targets, get, keys))

    def clear(self) -> None:
        self.admin.remove_bucket(self.name)
        self.admin.create_bucket(self.name)
        self.client.bucket(self.name).info()


class Mooncake:
    def __init__(self, setup: Setup, servers: ExitStack) -> None:
        programs, (master, metrics, holder) = Path(mooncake.__file__).parent, [free_port() for _ in range(3)]
        host, protocol = setup.host, setup.transports[setup.networks()[0]]
        pooled, master_address = {"MC_TCP_ENABLE_CONNECTION_POOL": "1"}, f"{host.address}:{master}"
        os.environ.update(pooled)
        words: Words = [programs / "mooncake_master", f"--rpc_address={host.address}", f"--rpc_port={master}"]
        words = [*words, f"--metrics_host={host.address}", f"--metrics_port={metrics}"]
        self.servers = [servers.enter_context(host.serve("mooncake-master", words, master, pooled))]
        words = [programs / "mooncake_client", f"--host={host.address}", f"--port={holder}", "--threads=2"]
        words = [*words, "--metadata_server=P2PHANDSHAKE", f"--master_server_address={master_address}"]
        words = [*words, f"--protocol={protocol}", f"--global_segment_size={MEMORY_BYTES // GIB} GB"]
        self.servers.append(servers.enter_context(host.serve("mooncake-holder", words, holder, pooled)))
        with socket.create_connection((host.address, master)) as probe:
            own_address = probe.getsockname()[0]
        self.store = MooncakeDistributedStore()
        expect(self.store.setup(own_address, "P2PHANDSHAKE", 0, 128 * MIB, protocol, "", master_address), 0)
        servers.callback(self.store.close)
        self.source, self.target = np.frombuffer(PAYLOAD, np.uint8).copy(), np.zeros(len(PAYLOAD), np.uint8)
        for memory in (self.source, self.target):
            expect(self.store.register_buffer(memory.ctypes.data, memory.size), 0)

    def prepare(self, sizes: list[int]) -> Calls:
        values, targets = cut(self.source, sizes), cut(self.target, sizes)
        sources, into = ([part.ctypes.data for part in parts] for parts in (values, targets))

        def put(keys: list[str]) -> None:
            expect(any(self.store.batch_put_from(keys, sources, sizes)), False)

        def overwrite(keys: list[str]) -> None:
            expect(any(self.store.batch_upsert_from(keys, sources, sizes)), False)

        def get(keys: list[str]) -> None:
            expect(self.store.batch_get_into(keys, into, sizes), sizes)

        return Calls(values, put, overwrite, get, lambda keys: refetch(self.target, targets, get, keys))

    def clear(self) -> None:
        self.store.remove_all(True)


class ValkeyStore:
    def __init__(self, setup: Setup, servers: ExitStack) -> None:
        host, port, password = setup.host, free_port(), secrets.token_hex()
        # More threads than a quarter of the cores would take them from the client.
        threads = min(max(1, len(os.sched_getaffinity(0)) // 4), 8)
        text = f'bind {host.address}\nport {port}\nsave ""\nrequirepass {password}\nio-threads {threads}\n'
        self.servers = [
            servers.enter_context(host.serve("valkey", ["valkey-server", host.write("valkey.conf", text)], port))
        ]
        self.client: Any = Valkey(host.address, port, password=password)

    def prepare(self, sizes: list[int]) -> Calls:
        values = cut(memoryview(PAYLOAD), sizes)

        def put(keys: list[str]) -> None:
            expect(self.client.mset(dict(zip(keys, values, strict=True))), True)

        def get(keys: list[str]) -> None:
            expect(list(map(len, self.client.mget(keys))), sizes)

        return Calls(values, put, put, get, self.client.mget)

    def clear(self) -> None:
        self.client.flushall()


def start_all(setup: Setup, servers: ExitStack) -> dict[str, Store]:
    node = servers.enter_context(start_node(setup, 2 * GIB, MEMORY_BYTES))
    return {
        **{f"Headrace, {name}": Headrace(node, transport) for name, transport in setup.transports.items()},
        **({} if setup.host.shell else {f"Headrace, {COPYING}": Headrace(node, "tcp", is_job=True)}),
        "Mooncake": Mooncake(setup, servers),
        "Valkey": ValkeyStore(setup, servers),
    }
