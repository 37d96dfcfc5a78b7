"""SGLang's own pools, factory and controller on the CPU, for the tests and the benchmark."""

import contextlib
import functools
import hashlib
import types
from unittest import mock

import torch
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache import utils
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.device_pool_info import IndexKeyBufferInfo, IndexKeyLayout, MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context

from headrace import _sglang_weights

PAGE_TOKENS, LAYERS, DTYPE = 16, 2, torch.bfloat16
EXTRA_CONFIG = {
    "backend_name": "headrace",
    "module_path": "headrace.sglang",
    "class_name": "HeadraceStorage",
    "interface_v1": 1,
    "namespace": "weights",
}


@functools.cache
def load_plugin():
    """The source tree has no entry points."""
    _sglang_weights.register_hooks()
    HookRegistry.apply_hooks()


@contextlib.contextmanager
def process(**flags):
    """What the process of one scheduler holds: its flags, and the plugin's view of its weights."""
    load_plugin()
    weights = mock.patch.object(_sglang_weights, "served", _sglang_weights.ServedWeights())
    with get_context().override_server_args(**flags), weights:
        yield


def host_pool(kind, device_pool, layout, draft_pools=(), **options):
    own, *drafts = (pool.get_device_pool_infos()[0].buffer_info for pool in (device_pool, *draft_pools))
    options |= {"device_capacity_tokens": device_pool.size, "start_layer": 0, "end_layer": LAYERS}
    return kind(own, 2, 0, PAGE_TOKENS, layout, pin_memory=False, draft_buffer_infos=drafts, **options)


def mha_device_pool(pages=8, page_bytes=1 << 16, layers=LAYERS, dtype=DTYPE, heads=1):
    head_dim = page_bytes // (2 * LAYERS * PAGE_TOKENS * dtype.itemsize * heads)
    return MHATokenToKVPool(pages * PAGE_TOKENS, PAGE_TOKENS, dtype, heads, head_dim, layers, "cpu", False)


def mha_host_pool(layout="page_first", pages=8, page_bytes=1 << 16, draft_layers=0, **options):
    drafts = [mha_device_pool(pages, page_bytes, layers=1) for _ in range(draft_layers)]
    return host_pool(MHATokenToKVPoolHost, mha_device_pool(pages, page_bytes, **options), layout, drafts)


def mla_device_pool(pages=8):
    return MLATokenToKVPool(pages * PAGE_TOKENS, PAGE_TOKENS, DTYPE, 512, 64, LAYERS, "cpu", False)


def mla_host_pool(layout="page_first", pages=8):
    return host_pool(MLATokenToKVPoolHost, mla_device_pool(pages), layout, target_layer_num=LAYERS)


def mamba_host_pool(dtype=torch.float32, has_side_state=False):
    states = MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 4, 32, dtype=dtype),
        conv=(torch.zeros(LAYERS, 8, 24, 3, dtype=DTYPE),),
        extra_checkpoint_buffers=(torch.zeros(8, 6),) if has_side_state else (),
    )
    return MambaPoolHost(states, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")


def indexer_host_pool(layout="page_first"):
    key_layout = IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    buffers = tuple(torch.zeros(8, key_layout.page_bytes(PAGE_TOKENS), dtype=torch.uint8) for _ in range(LAYERS))
    return DSAIndexerPoolHost(
        IndexKeyBufferInfo(page_size=PAGE_TOKENS, buffers=buffers, compress_ratio=1, key_layout=key_layout),
        layer_mapping={layer: layer for layer in range(LAYERS)},
        target_device_layer_num=LAYERS,
        num_host_pages=17,
        transfer_page_size=PAGE_TOKENS,
        layout=layout,
        buffer_device="cpu",
        dtype=DTYPE,
        pin_memory=False,
    )


def compressed_host_pool(layout="page_first"):
    buffers = [torch.zeros(8, 512, dtype=torch.uint8) for _ in range(LAYERS)]
    return DeepSeekV4PagedHostPool("compressed", buffers, 512, 17, PAGE_TOKENS, layout, pin_memory=False)


def slots(*pages, size=PAGE_TOKENS):
    return torch.cat([torch.arange(size) + page * size for page in pages])


def page(pool, number):
    return pool.get_data_page(number * pool.page_size).contiguous().view(torch.uint8)


def fill(pool, is_random):
    for tensor in getattr(pool, "get_hybrid_pool_buffer", list)():
        tensor.view(torch.uint8).random_(256 if is_random else 1)
    return pool


def storage(pool, model="model", tp_rank=0, further_pools=None, **extra):
    """A back end as SGLang's factory makes it, on one of two ranks. It needs a `process`."""
    is_mla = isinstance(pool, MLATokenToKVPoolHost)
    config = HiCacheStorageConfig(tp_rank, 2, 0, 1, 0, 1, is_mla, False, pool.layout != "layer_first", model)
    config.extra_config = EXTRA_CONFIG | extra
    backend = StorageBackendFactory.create_backend("dynamic", config, pool)
    backend.register_mem_pool_host(pool)
    for name, further_pool in (further_pools or {}).items():
        backend.register_mem_host_pool_v2(further_pool, name)
    return backend


def page_hashes(tokens, _prior=None, page_size=PAGE_TOKENS):
    """Stands in for SGLang's hash, which it compiles on first use."""
    ends = range(page_size, len(tokens) + 1, page_size)
    return [hashlib.sha256(repr(tokens[:end]).encode()).hexdigest() for end in ends]


class Engine:
    """SGLang's controller with its storage threads, driven as its radix cache drives it. It needs a `process`."""

    def __init__(self, pools, tp_rank=0, **extra):
        self.pools = pools
        group = HostPoolGroup([PoolEntry(name, pool, None, int, name == "kv") for name, pool in pools.items()])
        device_pool = mla_device_pool() if isinstance(pools["kv"], MLATokenToKVPoolHost) else mha_device_pool()
        allocator = types.SimpleNamespace(get_kvcache=lambda: device_pool)
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(mock.patch.object(utils, "get_native_hash", page_hashes))
        ranks = {"tp_rank": tp_rank, "tp_size": 2, "attn_tp_size": 2, "pp_rank": 0, "attn_dcp_rank": 0}
        parallel = types.SimpleNamespace(**ranks, pp_size=1, attn_dcp_size=1)
        with mock.patch.multiple(cache_controller, ensure_native_hash=mock.DEFAULT, get_parallel=lambda: parallel):
            self.controller = HybridCacheController(
                allocator,
                group,
                PAGE_TOKENS,
                tp_group=None,
                load_cache_event=None,
                storage_backend="dynamic",
                model_name="model",
                storage_backend_extra_config=EXTRA_CONFIG | extra,
            )
        self._stack.callback(self.controller.detach_storage_backend)

    def close(self):
        self._stack.close()

    def back_up(self, tokens, host_slots, transfers=None):
        self.controller.write_storage(host_slots, tokens, page_hashes(tokens), extra_pools=transfers)
        return self.controller.ack_backup_queue.get(timeout=60)

    def look_up(self, tokens, transfers=None):
        self.controller.prefetch(CacheRequestHandle("request", 0), tokens, extra_pools=transfers)
        return self.controller.prefetch_hit_queue.get(timeout=60)

    def load(self, operation, host_slots):
        """Returns how many KV pages arrived, and how many pages of each pool that has slots of its own."""
        operation.host_indices = host_slots
        self.controller.prefetch_buffer.put(operation)
        tokens, further = 0, {}
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            tokens, further = ack.completed_tokens or tokens, ack.pool_hits or further
        return tokens // PAGE_TOKENS, {name: pages for name, pages in further.items() if pages}
