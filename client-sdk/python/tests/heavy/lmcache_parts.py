"""LMCache's own factory and allocator, for the tests and the benchmark."""

import select

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache.v1.platform import consume_fd

PLUGIN = {"type": "plugin", "module_path": "headrace.lmcache", "class_name": "HeadraceAdapter"}


def adapter(pool=None, **settings):
    return create_l2_adapter(PluginL2AdapterConfig.from_dict(PLUGIN | {"adapter_params": settings}), pool)


def key(name, **fields):
    return ObjectKey(**{"chunk_hash": name.encode(), "model_name": "org/model", "kv_rank": 0} | fields)


def layout(shape=(2, 10, 256, 64), dtype=torch.bfloat16):
    return MemoryLayoutDesc([torch.Size(shape)], [dtype])


def blocks(count, layout, memory=None):
    pool = torch.zeros(8 << 20, dtype=torch.uint8) if memory is None else torch.frombuffer(memory, dtype=torch.uint8)
    allocator = TensorMemoryAllocator(pool)
    return [allocator.allocate(layout.shapes, layout.dtypes) for _ in range(count)]


def wait(descriptor):
    assert select.select([descriptor], [], [], 60)[0]
    consume_fd(descriptor)


def store(l2, keys, objects):
    task = l2.submit_store_task(keys, objects)
    wait(l2.get_store_event_fd())
    return l2.pop_completed_store_tasks()[task].is_successful()


def look_up(l2, keys, layouts):
    task = l2.submit_lookup_and_lock_task(keys, layouts)
    wait(l2.get_lookup_and_lock_event_fd())
    return l2.query_lookup_and_lock_result(task).get_indices_list()


def load(l2, keys, objects):
    task = l2.submit_load_task(keys, objects)
    wait(l2.get_load_event_fd())
    return l2.query_load_result(task).get_indices_list()
