"""A storage back end for SGLang's HiCache. A page is one object, however many buffers it spans."""

from __future__ import annotations

import functools
import hashlib
import itertools
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig

from . import InvalidError
from ._handles import CLIENT_SETTINGS
from ._kv import KvBucket
from ._tensors import as_buffer

# Changes whenever the same identity and hash would mean other bytes.
KEY_FORMAT = "sglang1"
# The entries of SGLang's extra config that are ours.
SETTINGS = ("bucket", "time_limit", *CLIENT_SETTINGS)
CLEAR_BATCH_KEYS = 1000
# Slicing the pool anew costs as much as moving a small page.
REMEMBERED_PARTS = 1 << 16


class HeadraceStorage(HiCacheStorage):
    """With `interface_v1`, pages move straight between the network and SGLang's host pool."""

    def __init__(self, config: HiCacheStorageConfig, _options: Any = None) -> None:
        if getattr(config, "unified_suffixes", None) or getattr(config, "unified_pool_plans", None):
            raise InvalidError("Headrace keys pages by rank; leave out --hicache-storage-key-scheme unified")
        self._config, self._extra = config, config.extra_config or {}
        self._kv = KvBucket(**{name: self._extra[name] for name in SETTINGS if name in self._extra})
        self._bucket = self._kv.bucket

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        if hasattr(mem_pool_host, "owned_storage_pages"):
            raise InvalidError("Headrace stores whole pages; leave out --enable-kv-cache-sharding")
        super().register_mem_pool_host(mem_pool_host)
        self._prefix = f"{KEY_FORMAT}/{_identity(self._config, mem_pool_host)}/"
        tensors = getattr(mem_pool_host, "get_hybrid_pool_buffer", lambda: [mem_pool_host.kv_buffer])()
        memory = {tensor.data_ptr(): memoryview(as_buffer(tensor)) for tensor in tensors}
        for view in memory.values():
            self._kv.client.register(view)
        self._part = functools.lru_cache(REMEMBERED_PARTS)(functools.partial(_part, memory))

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if str(host_pool_name) != "kv":
            raise InvalidError(f"Headrace stores only KV pages, and this model also has a {host_pool_name} pool")
        super().register_mem_host_pool_v2(host_pool, host_pool_name)

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        pages, page_bytes = self._pages(len(keys), host_indices)
        return self._get(keys, pages, [page_bytes] * len(keys))

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._set(keys, self._pages(len(keys), host_indices)[0])

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """How many pages in a row, from the first on, are stored."""
        return [*self._kv.found(len(keys), lambda: self._bucket.exists_many(self._keys(keys))), False].index(False)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        filled = self._get(keys, target_locations, [target.nbytes for target in target_locations])
        return [target if hit else None for target, hit in zip(target_locations, filled, strict=True)]

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._set(keys, [value.contiguous() for value in values]))

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        """Removes this model's and rank's pages, and leaves the rest of the bucket alone."""
        names = (entry.name for entry in self._bucket.list(self._prefix))
        while batch := list(itertools.islice(names, CLEAR_BATCH_KEYS)):
            self._bucket.delete_many(batch)

    def close(self) -> None:
        self._kv.client.close()

    def _keys(self, hashes: list[str]) -> list[str]:
        return [self._prefix + page_hash for page_hash in hashes]

    def _get(self, keys: list[str], pages: list[Any], sizes: list[int]) -> list[bool]:
        return self._kv.filled(sizes, lambda: self._bucket.get_many_into(self._keys(keys), pages))

    def _set(self, keys: list[str], pages: list[Any]) -> list[bool]:
        items = zip(self._keys(keys), pages, strict=True)
        return self._kv.stored(len(keys), lambda: self._bucket.put_many(items, if_absent=True))

    def _pages(self, count: int, host_indices: torch.Tensor) -> tuple[list[Any], int]:
        """Each page's parts of the pool, and the size of a page."""
        if not count:
            return [], 0
        addresses, sizes = self.mem_pool_host.get_page_buffer_meta(host_indices)
        if isinstance(addresses[0], list):
            addresses, sizes = (list(itertools.chain.from_iterable(nested)) for nested in (addresses, sizes))
        parts = list(map(self._part, addresses, sizes))
        per_page, rest = divmod(len(parts), count)
        if rest:
            raise InvalidError(f"these indices are not {count} whole pages of the host pool")
        return list(zip(*[iter(parts)] * per_page, strict=True)), sum(sizes[:per_page])


def _part(memory: dict[int, memoryview], address: int, size: int) -> memoryview:
    for start, view in memory.items():
        if start <= address <= start + len(view) - size:
            return view[address - start :][:size]
    raise InvalidError("these indices are not whole pages of the host pool")


def _identity(config: HiCacheStorageConfig, pool: Any) -> str:
    """A digest of everything that decides a page's bytes besides its tokens."""
    extra, dcp = config.extra_config or {}, (getattr(config, "dcp_rank", 0), getattr(config, "dcp_size", 1))
    is_replicated = getattr(config, "is_rank_replicated", config.is_mla_model)
    facts = (
        config.model_name,
        extra.get("extra_backend_tag"),
        bool(extra.get("interface_v1")),
        None if is_replicated else (config.tp_rank, config.tp_size),
        (config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size, dcp),
        (pool.layout, pool.page_size, str(pool.dtype)),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
