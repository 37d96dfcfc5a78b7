"""Each way to move a batch of objects from Python, as its users call it."""

import os
import select
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Self

import headrace
from headrace.fsspec import HeadraceFileSystem
from headrace.lmcache import HeadraceConnector

READS, WRITES = "reads", "writes"
PACKAGE_TARGET, ADAPTER_TARGET = 0.9, 0.8

# Takes keys, and returns whether every object was there.
Caller = Callable[[list[str]], bool | Awaitable[bool]]


class Row(NamedTuple):
    call: Caller
    baseline: str
    target: float
    bucket: str = READS


class Cell:
    """Objects of one size, and the callers that move them a batch at a time."""

    def __init__(self, size: int, batch: int, objects: int, with_sglang: bool) -> None:
        self.client, self.size = headrace.Client(), size
        for name in (READS, WRITES):
            self.client.create_bucket(name)
        self.bucket, memory = self.client.bucket(READS), self.client.allocate(size * batch)
        memory[:] = os.urandom(len(memory))
        self.views = [memory[start : start + size] for start in range(0, len(memory), size)]
        self.batches = [[f"{size}/{first + n}" for n in range(batch)] for first in range(0, objects, batch)]
        for keys in self.batches:
            self.bucket.put_many(zip(keys, self.views, strict=True))
        self.rows = {
            "get_into": Row(self._get_into(), "get-into", PACKAGE_TARGET),
            "asyncio get_into": Row(self._asyncio(), "get-into", PACKAGE_TARGET),
            "LMCache": Row(self._lmcache(), "get-into", ADAPTER_TARGET),
            **({"SGLang": Row(self._sglang(), "get-into", ADAPTER_TARGET)} if with_sglang else {}),
            "get": Row(self._get(), "get", PACKAGE_TARGET),
            "fsspec cat": Row(self._fsspec(), "get", ADAPTER_TARGET),
            "put": Row(self._put(), "put", PACKAGE_TARGET, WRITES),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in (READS, WRITES):
            self.client.remove_bucket(name)

    def _get_into(self) -> Caller:
        if len(self.views) == 1:
            return lambda keys: self.bucket.get_into(keys[0], self.views[0]) is not None
        return lambda keys: None not in self.bucket.get_many_into(keys, self.views)

    def _get(self) -> Caller:
        if len(self.views) == 1:
            return lambda keys: self.bucket.get(keys[0]) is not None
        return lambda keys: all(self.bucket.get_many(keys))

    def _put(self) -> Caller:
        bucket = self.client.bucket(WRITES)
        return lambda keys: all(bucket.put_many(zip(keys, self.views, strict=True)))

    def _asyncio(self) -> Caller:
        bucket = headrace.AsyncClient().bucket(READS)

        async def get(keys: list[str]) -> bool:
            return None not in await bucket.get_many_into(keys, self.views)

        return get

    def _fsspec(self) -> Caller:
        system = HeadraceFileSystem(skip_instance_cache=True)
        paths = {keys[0]: [f"{READS}/{key}" for key in keys] for keys in self.batches}
        if len(self.views) == 1:
            return lambda keys: len(system.cat_file(paths[keys[0]][0])) == self.size
        return lambda keys: len(system.cat(paths[keys[0]])) == len(keys)

    def _lmcache(self) -> Caller:
        connector = HeadraceConnector(bucket=READS)

        def load(keys: list[str]) -> bool:
            connector.submit_batch_get(keys, self.views)
            select.select([connector.event_fd()], [], [])
            return all(connector.drain_completions()[0][3])

        return load

    def _sglang(self) -> Caller:
        """SGLang's own host pool, where a page is a K and a V buffer."""
        pools: Any = __import__("tests.heavy.sglang_parts", fromlist=["*"])
        pool = pools.mha_host_pool("page_first", len(self.views), self.size)
        storage, indices = pools.storage(pool, bucket=READS), pool.alloc(len(self.views) * pool.page_size)
        for keys in self.batches:
            storage.batch_set_v1(keys, indices)
        return lambda keys: all(storage.batch_get_v1(keys, indices))
