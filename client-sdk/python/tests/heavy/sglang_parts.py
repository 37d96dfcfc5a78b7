"""SGLang's own pools and factory on the CPU, for the tests and the benchmark."""

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

PAGE_TOKENS, LAYERS, DTYPE = 16, 2, torch.bfloat16
EXTRA_CONFIG = {
    "backend_name": "headrace",
    "module_path": "headrace.sglang",
    "class_name": "HeadraceStorage",
    "interface_v1": 1,
}


def host_pool(kind, device_pool, layout, **options):
    buffers = device_pool.get_device_pool_infos()[0].buffer_info
    sizes = {"device_capacity_tokens": device_pool.size, "start_layer": 0, "end_layer": LAYERS}
    return kind(buffers, 2, 0, PAGE_TOKENS, layout, pin_memory=False, **sizes, **options)


def mha_device_pool(pages, page_bytes):
    head_dim = page_bytes // (2 * LAYERS * PAGE_TOKENS * DTYPE.itemsize)
    return MHATokenToKVPool(pages * PAGE_TOKENS, PAGE_TOKENS, DTYPE, 1, head_dim, LAYERS, "cpu", False)


def mha_host_pool(layout, pages=8, page_bytes=1 << 16):
    return host_pool(MHATokenToKVPoolHost, mha_device_pool(pages, page_bytes), layout)


def mla_host_pool(layout, pages=8):
    device_pool = MLATokenToKVPool(pages * PAGE_TOKENS, PAGE_TOKENS, DTYPE, 512, 64, LAYERS, "cpu", False)
    return host_pool(MLATokenToKVPoolHost, device_pool, layout, target_layer_num=LAYERS)


def storage(pool, model="model", tp_rank=0, **extra):
    is_mla = isinstance(pool, MLATokenToKVPoolHost)
    config = HiCacheStorageConfig(tp_rank, 2, 0, 1, 0, 1, is_mla, False, pool.layout != "layer_first", model)
    config.extra_config = EXTRA_CONFIG | extra
    backend = StorageBackendFactory.create_backend("dynamic", config, pool)
    backend.register_mem_pool_host(pool)
    return backend
