import contextlib
import select

import torch
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.native_plugin_l2_adapter import NativePluginL2AdapterConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache.v1.platform import consume_fd

KEYS = [ObjectKey(chunk_hash=bytes([n]) * 32, model_name="org/model", kv_rank=0) for n in range(4)]


def adapter(node, bucket, time_limit=60):
    config = {
        "type": "native_plugin",
        "module_path": "headrace.lmcache",
        "class_name": "HeadraceConnector",
        "adapter_params": {"bucket": bucket, "time_limit": time_limit, **node.options},
    }
    return contextlib.closing(create_l2_adapter(NativePluginL2AdapterConfig.from_dict(config)))


def blocks(count):
    allocator = TensorMemoryAllocator(torch.zeros(32 << 20, dtype=torch.uint8))
    return [allocator.allocate(torch.Size([2, 10, 256, 512]), torch.bfloat16) for _ in range(count)]


def wait(descriptor):
    assert select.select([descriptor], [], [], 60)[0]
    consume_fd(descriptor)


def store(l2, keys, objects):
    task = l2.submit_store_task(keys, objects)
    wait(l2.get_store_event_fd())
    return l2.pop_completed_store_tasks()[task].is_successful()


def look_up(l2):
    task = l2.submit_lookup_and_lock_task(KEYS, {})
    wait(l2.get_lookup_and_lock_event_fd())
    return l2.query_lookup_and_lock_result(task).get_indices_list()


def load(l2, objects):
    task = l2.submit_load_task(KEYS, objects)
    wait(l2.get_load_event_fd())
    return l2.query_load_result(task).get_indices_list()


def test_blocks_travel_between_two_engines(node):
    bucket, stored, loaded = node.new_bucket(immutable=True), blocks(3), blocks(4)
    for block in stored:
        block.tensor.normal_()
    with adapter(node, bucket) as writer, adapter(node, bucket) as reader:
        assert store(writer, KEYS[1:], stored)
        assert look_up(reader) == load(reader, loaded) == [1, 2, 3]
        assert all(torch.equal(ours.tensor, theirs.tensor) for ours, theirs in zip(stored, loaded[1:], strict=True))
        writer.delete(KEYS[1:2])
        assert look_up(reader) == [2, 3]


def test_a_dead_node_is_a_miss(doomed_node):
    with adapter(doomed_node, doomed_node.new_bucket(), time_limit=1) as l2:
        doomed_node.kill()
        assert look_up(l2) == load(l2, blocks(4)) == []
        assert not store(l2, KEYS, blocks(4))
