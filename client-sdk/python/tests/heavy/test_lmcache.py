import argparse
import contextlib
import json
import queue
import re
from unittest import mock

import pytest
import torch
from lmcache.v1.distributed.api import GroupedObjectKeys, MemoryLayoutDesc, PrefetchTaskSpec
from lmcache.v1.distributed.config import add_storage_manager_args, parse_args_to_config
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.native_plugin_l2_adapter import NativePluginL2AdapterConfig
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of
from lmcache_parts import PLUGIN, adapter, blocks, key, layout, load, look_up, store
from local_node import ROOT

KEYS = [key(f"hash-{number}") for number in range(4)]
BF16, FP16, BYTES = layout(), layout(dtype=torch.float16), layout(dtype=torch.uint8)


@pytest.fixture
def settings(node):
    return {"bucket": node.new_bucket(immutable=True), "namespace": "weights", "time_limit": 60, **node.options}


@pytest.fixture
def start(settings):
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.enter_context(contextlib.closing(adapter(**settings | changes)))


def server(spec):
    """LMCache's storage manager, with its controllers and pool, from the server's own flags."""
    flags = ["--l1-size-gb", "0.05", "--no-l1-use-lazy", "--eviction-policy", "LRU", "--l2-adapter", json.dumps(spec)]
    parser = argparse.ArgumentParser()
    add_storage_manager_args(parser)
    return contextlib.closing(StorageManager(parse_args_to_config(parser.parse_args(flags))))


def prefetch(manager, keys, layout):
    handle = manager.submit_prefetch_task(PrefetchTaskSpec([GroupedObjectKeys(keys, 0, layout)]))
    assert manager.wait_prefetch_status(handle, 60)
    return manager.query_prefetch_status(handle).hit_cells[0].get_indices_list()


def test_the_manuals_setting_carries_blocks_across_a_restart(settings):
    spec = json.loads(re.search(r"--l2-adapter '(.*?)'", (ROOT / "docs/guides/kv-cache.md").read_text(), re.DOTALL)[1])
    spec["adapter_params"] |= {name: value for name, value in settings.items() if name != "namespace"}
    two_tensors = MemoryLayoutDesc([*BF16.shapes, torch.Size([3, 256, 8])], [torch.bfloat16, torch.float32])
    stored, expected = queue.Queue(), []
    with server(spec) as first:
        first.register_l2_listener(mock.Mock(on_l2_keys_stored=lambda keys, _: [stored.put(key) for key in keys]))
        reserved = first.reserve_write(KEYS[:3], two_tensors)
        for block in map(reserved.get, KEYS[:3]):
            block.raw_data.random_()
            expected.append(bytes(block.byte_array))
        first.finish_write(KEYS[:3], l1_owners_of(reserved))
        assert {stored.get(timeout=60) for _ in range(3)} == set(KEYS[:3])
    with server(spec) as second:
        assert prefetch(second, KEYS, MemoryLayoutDesc(two_tensors.shapes, [torch.float16, torch.float32])) == []
        assert prefetch(second, KEYS, two_tensors) == [0, 1, 2]
        with second.read_prefetched_results(KEYS[:3]) as loaded:
            assert [bytes(block.byte_array) for block in loaded] == expected
        second.finish_read_prefetched(KEYS[:3])
        assert second.report_status()["is_healthy"]


def test_blocks_travel_between_two_engines(start):
    writer, reader, stored, loaded = start(), start(), blocks(3, BF16), blocks(4, BF16)
    for block in stored:
        block.tensor.normal_()
    assert store(writer, KEYS[1:], stored) and store(writer, KEYS[1:], stored)
    assert look_up(reader, KEYS, {0: BF16}) == load(reader, KEYS, loaded) == [1, 2, 3]
    assert all(torch.equal(ours.tensor, theirs.tensor) for ours, theirs in zip(stored, loaded[1:], strict=True))


@pytest.mark.parametrize(
    ("ours", "theirs", "changes"),
    [
        pytest.param(BF16, FP16, {}, id="type"),
        pytest.param(BF16, layout((2, 20, 256, 32)), {}, id="shape"),
        pytest.param(BF16, BF16, {"namespace": "new-weights"}, id="weights"),
        pytest.param(BYTES, BYTES, {"kv_cache_dtype": "fp8_e5m2"}, id="fp8"),
    ],
)
def test_other_bytes_of_the_same_size_are_a_miss(start, ours, theirs, changes):
    writer, reader = start(kv_cache_dtype="fp8_e4m3"), start(**changes)
    assert store(writer, KEYS, blocks(4, ours))
    assert look_up(reader, KEYS, {0: theirs}) == load(reader, KEYS, blocks(4, theirs)) == []
    assert look_up(writer, KEYS, {0: ours}) == [0, 1, 2, 3]


def test_each_group_of_layers_is_looked_up_in_its_own_layout(start):
    keys = [key("hash", object_group_id=group) for group in range(2)]
    assert store(start(), keys, blocks(1, BF16) + blocks(1, FP16))
    assert look_up(start(), keys, {0: BF16, 1: FP16}) == [0, 1]
    assert look_up(start(), keys, {0: BF16, 1: BF16}) == [0]


def test_a_lookup_without_a_layout_means_the_one_stored_last(start):
    writer = start()
    assert store(writer, KEYS[:1], blocks(1, BF16))
    assert look_up(writer, KEYS, {}) == look_up(writer, KEYS, {0: MemoryLayoutDesc([], [])}) == [0]
    assert look_up(start(), KEYS, {}) == []


def test_bytes_of_an_unnamed_format_are_not_stored(start, client, settings, caplog):
    l2 = start()
    assert not store(l2, KEYS, blocks(4, BYTES))
    assert look_up(l2, KEYS, {0: BYTES}) == load(l2, KEYS, blocks(4, BYTES)) == []
    assert "--kv-cache-dtype" in caplog.text
    assert list(client.bucket(settings["bucket"]).list()) == []


@pytest.mark.parametrize("first_use", [store, load])
def test_a_server_that_mixes_types_stores_no_more_of_that_model(start, caplog, first_use):
    l2 = start()
    assert store(start(), KEYS[:1], blocks(1, BF16)) and first_use(l2, KEYS[:1], blocks(1, BF16))
    assert not store(l2, KEYS[1:2], blocks(1, FP16)) and not store(l2, KEYS[1:2], blocks(1, BF16))
    assert "a server of its own" in caplog.text
    assert look_up(l2, KEYS, {0: BF16}) == [0] and look_up(l2, KEYS, {0: FP16}) == []
    assert store(l2, [key("hash", model_name="other")], blocks(1, FP16))


def test_a_delete_reaches_every_layout_and_frees_what_was_counted(start):
    l2, other, stored = start(), start(), blocks(4, BF16)
    l2.register_listener(mock.Mock())
    assert store(l2, KEYS, stored) and store(l2, KEYS, stored) and store(other, KEYS, blocks(4, FP16))
    assert l2.get_usage().total_bytes_used == 4 * stored[0].get_size()
    start().delete(KEYS[:1])
    l2.delete(KEYS[:2])
    assert look_up(l2, KEYS, {0: BF16}) == look_up(l2, KEYS, {0: FP16}) == [2, 3]
    assert l2.get_usage().total_bytes_used == 2 * stored[0].get_size()


def test_the_pool_is_registered(start):
    pool = torch.zeros(1 << 20, dtype=torch.uint8)
    l2 = start(pool=L1MemoryDesc(pool.data_ptr(), pool.nbytes, 4096))
    assert l2._kv.client.unregister(pool)


def test_wrong_settings_stop_the_start(settings):
    with pytest.raises(ValueError, match="no setting 'name_space'"):
        adapter(**settings, name_space="weights")
    del settings["namespace"]
    with pytest.raises(ValueError, match='needs a "namespace"'):
        adapter(**settings)


def test_the_old_setting_is_told_how_to_upgrade():
    old = {"module_path": "headrace.lmcache", "class_name": "HeadraceConnector", "adapter_params": {"bucket": "kv"}}
    with pytest.raises(AttributeError, match="was removed") as raised:
        create_l2_adapter(NativePluginL2AdapterConfig.from_dict(old))
    advised = json.loads(re.search("--l2-adapter '(.*)'", str(raised.value))[1])
    assert advised == PLUGIN | {"adapter_params": {"bucket": "kv", "namespace": "NAME"}}


def test_a_dead_node_is_a_miss(doomed_node, start):
    l2 = start(bucket=doomed_node.new_bucket(), time_limit=1, **doomed_node.options)
    listener = mock.Mock()
    l2.register_listener(listener)
    doomed_node.kill()
    assert look_up(l2, KEYS, {0: BF16}) == load(l2, KEYS, blocks(4, BF16)) == []
    assert not store(l2, KEYS, blocks(4, BF16))
    l2.delete(KEYS)
    assert listener.mock_calls == []
