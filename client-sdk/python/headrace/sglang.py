"""A storage back end for SGLang's HiCache. A page of a pool is one object, however many buffers it spans.

Its key is `sglang2/NAMESPACE/POOL/ENGINE/HASH`. POOL is a digest of the model's name, the rank and the pool's format.
ENGINE is a digest of the version of the weights and the engine's flags.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig, PoolTransfer, PoolTransferResult
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from . import InvalidError, _sglang_weights
from ._kv import BUCKET_SETTINGS, KvBucket, digest, namespace_folder
from ._sglang_hits import leading, restorable_lengths
from ._sglang_pools import CopiedPages, Pages, pages_of

# Changes whenever the same key would mean other bytes.
KEY_FORMAT = "sglang2"
CLEAR_BATCH_KEYS = 1000
# SGLang's name for the pool that every model has.
KV = "kv"
# Each rank has its own share of these, even where all ranks have the same KV pages.
SHARDED_POOLS = (MambaPoolHost, MHATokenToKVPoolHost)

NAMESPACE_NEEDED = (
    'SGLang knows its weights only by a path, so Headrace needs a "namespace" in '
    '--hicache-storage-backend-extra-config, such as "llama-3.1-8b-0e9e39f". '
    "Engines share pages only within a namespace; choose a new one when the weights change"
)


class _Pool(NamedTuple):
    folder: str
    pages: Pages


class HeadraceStorage(HiCacheStorage):
    """With `interface_v1`, KV pages move straight between the network and the host pool, as further pools' do."""

    # Makes every rank of an MLA model store its share of an MHA draft model's pages.
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _options: Any = None) -> None:
        if config.unified_suffixes or config.unified_pool_plans:
            raise InvalidError("Headrace keys pages by rank; leave out --hicache-storage-key-scheme unified")
        self._config, self._extra = config, config.extra_config or {}
        if "namespace" not in self._extra:
            raise InvalidError(NAMESPACE_NEEDED)
        self._root = f"{KEY_FORMAT}/{namespace_folder(self._extra['namespace'])}/"
        _sglang_weights.check_hooks()
        self._weights = _sglang_weights.served
        self._weights.settle()
        self._kv = KvBucket(**{name: self._extra[name] for name in BUCKET_SETTINGS if name in self._extra})
        self._bucket = self._kv.bucket
        self._pools: dict[str, _Pool] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        if hasattr(mem_pool_host, "owned_storage_pages"):
            raise InvalidError("Headrace stores whole pages; leave out --enable-kv-cache-sharding")
        super().register_mem_pool_host(mem_pool_host)
        if self._extra.get("interface_v1"):
            self._add_pool(KV, pages_of(mem_pool_host, self._kv.client))
        else:
            self._add_pool(KV, CopiedPages(mem_pool_host))

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        # SGLang names the KV pool here a second time.
        if str(host_pool_name) != KV:
            self._add_pool(str(host_pool_name), pages_of(host_pool, self._kv.client))

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """How many pages in a row, from the first on, are stored."""
        return leading(self._present([KV], keys)[0])

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self.batch_get_v2([PoolTransfer(KV, host_indices, keys=keys)])[KV]

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self.batch_set_v2([PoolTransfer(KV, host_indices, keys=keys)])[KV]

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[PoolTransfer] | None = None, extra_info: Any = None
    ) -> PoolTransferResult:
        """Every length of prefix that all pools can restore, because the ranks must find one that they share."""
        transfers, kv_pages = pool_transfers or [], self.batch_exists(keys)
        restorable, longest = set(range(1, kv_pages + 1)), {KV: kv_pages}
        present = self._present([transfer.name for transfer in transfers], keys[:kv_pages])
        for transfer, pages in zip(transfers, present, strict=True):
            lengths = restorable_lengths(transfer, pages)
            restorable.intersection_update(lengths)
            longest[transfer.name] = max(lengths, default=0)
        hits = {name: length for name, length in longest.items() if length}
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v2(self, transfers: list[PoolTransfer], extra_info: Any = None) -> dict[str, list[bool]]:
        reads, targets, sizes = [], [], []
        for transfer in transfers:
            if transfer.keys:
                pages = self._pool(transfer.name).pages
                own_targets, page_bytes = pages.targets(len(transfer.keys), transfer.host_indices)
                reads.append((pages, transfer.host_indices, own_targets))
                targets += own_targets
                sizes += [page_bytes] * len(own_targets)
        filled = self._get(transfers, targets, sizes)
        flags = iter(filled)
        for pages, slots, own_targets in reads:
            pages.commit(slots, own_targets, list(itertools.islice(flags, len(own_targets))))
        return _by_pool(transfers, filled)

    def batch_set_v2(self, transfers: list[PoolTransfer], extra_info: Any = None) -> dict[str, list[bool]]:
        sources = []
        for transfer in transfers:
            if transfer.keys:
                sources += self._pool(transfer.name).pages.sources(len(transfer.keys), transfer.host_indices)
        return _by_pool(transfers, self._set(transfers, sources))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        filled = self._get(self._flat(keys), target_locations, [target.nbytes for target in target_locations])
        return [target if hit else None for target, hit in zip(target_locations, filled, strict=True)]

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._set(self._flat(keys), [value.contiguous() for value in values]))

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        """Removes this model's and rank's pages in the namespace, of every version of the weights."""
        names = (entry.name for pool in self._pools.values() for entry in self._bucket.list(pool.folder))
        while batch := list(itertools.islice(names, CLEAR_BATCH_KEYS)):
            self._bucket.delete_many(batch)

    def close(self) -> None:
        self._kv.client.close()

    def _add_pool(self, name: str, pages: Pages) -> None:
        config = self._config
        is_shared = config.is_rank_replicated and not isinstance(pages.pool, SHARDED_POOLS)
        facts = digest(
            # SGLang has added the type of the KV cache to this name.
            config.model_name,
            self._extra.get("extra_backend_tag"),
            None if is_shared else (config.tp_rank, config.tp_size),
            (config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size),
            (config.dcp_rank, config.dcp_size),
            name,
            pages.format(),
            # Only the KV pool knows the tokens of a page and the layers of this rank.
            None if name == KV else self._pool(KV).folder,
        )
        self._pools[name] = _Pool(f"{self._root}{facts}/", pages)

    def _pool(self, name: str) -> _Pool:
        if name not in self._pools:
            raise InvalidError(f"SGLang has not registered a {name} pool with this back end")
        return self._pools[name]

    def _flat(self, keys: list[str]) -> list[PoolTransfer]:
        """Flat pages must not get the keys of pages that move in place, whose bytes are in another order."""
        if self._pool(KV).pages.is_in_place:
            raise InvalidError("with interface_v1, pages move by batch_get_v1 and batch_set_v1")
        return [PoolTransfer(KV, keys=keys)]

    def _keys(self, transfers: list[PoolTransfer], engine: str) -> list[str]:
        return [f"{self._pools[each.name].folder}{engine}/{key}" for each in transfers for key in each.keys or ()]

    def _present(self, pools: list[str], keys: list[str]) -> list[list[bool]]:
        """For each of these pools, which pages it has stored."""
        if not pools or not keys:
            return [[] for _ in pools]
        folders = [self._pool(name).folder for name in pools]

        def look_up() -> list[bool]:
            engine = self._weights.name()
            return self._bucket.exists_many([f"{folder}{engine}/{key}" for folder in folders for key in keys])

        found = self._kv.found(len(pools) * len(keys), look_up)
        return [found[first : first + len(keys)] for first in range(0, len(found), len(keys))]

    def _get(self, transfers: list[PoolTransfer], targets: list[Any], sizes: list[int]) -> list[bool]:
        def get() -> list[int | None]:
            return self._bucket.get_many_into(self._keys(transfers, self._weights.name(is_for_read=True)), targets)

        return self._kv.filled(sizes, get)

    def _set(self, transfers: list[PoolTransfer], sources: list[Any]) -> list[bool]:
        def put() -> list[bool]:
            keys = self._keys(transfers, self._weights.name())
            return self._bucket.put_many(zip(keys, sources, strict=True), if_absent=True)

        return self._kv.stored(len(sources), put)


def _by_pool(transfers: list[PoolTransfer], outcomes: list[bool]) -> dict[str, list[bool]]:
    """A pool may have several transfers, whose outcomes then follow each other."""
    results: dict[str, list[bool]] = {}
    remaining = iter(outcomes)
    for transfer in transfers:
        results.setdefault(transfer.name, []).extend(itertools.islice(remaining, len(transfer.keys or ())))
    return results
