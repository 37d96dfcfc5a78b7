"""Each way to move a batch of objects from Python, as its users call it."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Self

import headrace
from headrace.fsspec import HeadraceFileSystem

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

    def __init__(self, size: int, batch: int, objects: int, with_engines: bool) -> None:
        self.client, self.size = headrace.Client(), size
        self.closing = contextlib.ExitStack()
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
            **(self._engine_rows() if with_engines else {}),
            "get": Row(self._get(), "get", PACKAGE_TARGET),
            "fsspec cat": Row(self._fsspec(), "get", ADAPTER_TARGET),
            "put": Row(self._put(), "put", PACKAGE_TARGET, WRITES),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.close()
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

    def _engine_rows(self) -> dict[str, Row]:
        return {
            "LMCache": Row(self._lmcache(), "get-into", ADAPTER_TARGET),
            "SGLang": Row(self._sglang(), "get-into", ADAPTER_TARGET),
        }

    def _lmcache(self) -> Caller:
        """LMCache's own keys and memory objects, and its way to wait for a task."""
        parts: Any = __import__("tests.heavy.lmcache_parts", fromlist=["*"])
        adapter = self.closing.enter_context(contextlib.closing(parts.adapter(bucket=READS, namespace="benchmark")))
        # Two bytes an element. LMCache starts each block on a new page.
        layout, memory = parts.layout((1, self.size // 2)), self.client.allocate((self.size + 4096) * len(self.views))
        blocks = parts.blocks(len(self.views), layout, memory)
        object_keys = {keys[0]: [parts.key(key) for key in keys] for keys in self.batches}
        for batch in object_keys.values():
            parts.store(adapter, batch, blocks)
        return lambda keys: len(parts.load(adapter, object_keys[keys[0]], blocks)) == len(keys)

    def _sglang(self) -> Caller:
        """SGLang's own host pool, where a page is a K and a V buffer."""
        pools: Any = __import__("tests.heavy.sglang_parts", fromlist=["*"])
        self.closing.enter_context(pools.process())
        pool = pools.mha_host_pool("page_first", len(self.views), self.size)
        storage, indices = pools.storage(pool, bucket=READS), pool.alloc(len(self.views) * pool.page_size)
        for keys in self.batches:
            storage.batch_set_v1(keys, indices)
        return lambda keys: all(storage.batch_get_v1(keys, indices))
