"""The parts of the KV back ends that need neither torch nor an engine."""

import queue
import types

import pytest

from headrace import ClosedError, InvalidError, UntrustedError
from headrace._background import BackgroundCalls
from headrace._kv import MAX_NAMESPACE_BYTES, KvBucket
from headrace._lmcache_keys import BlockKeys

SHAPE = (2, 4, 256, 64)


@pytest.fixture
def calls():
    calls = BackgroundCalls()
    yield calls
    calls.close()


def name(namespace="weights", kv_cache_dtype=None, shape=SHAPE, dtype="torch.bfloat16", **fields):
    usual = {"chunk_hash": bytes(32), "model_name": "model", "kv_rank": 0, "object_group_id": 0, "cache_salt": ""}
    return BlockKeys(namespace, kv_cache_dtype).name(types.SimpleNamespace(**usual | fields), [shape], [dtype])


def test_an_lmcache_key_covers_all_that_changes_its_bytes():
    names = [
        name(),
        name(namespace="new-weights"),
        name(dtype="torch.float16"),
        name(shape=(2, 4, 128, 128)),
        name(dtype="torch.uint8", kv_cache_dtype="fp8_e4m3"),
        name(dtype="torch.uint8", kv_cache_dtype="fp8_e5m2"),
        name(chunk_hash=b"1" * 32),
        name(model_name="other"),
        name(kv_rank=1),
        name(object_group_id=1),
        name(cache_salt="tenant"),
    ]
    assert len(set(names)) == len(names)
    assert name() == name(kv_cache_dtype="fp8_e4m3")


def test_an_lmcache_key_shows_its_namespace_and_hides_its_salt(bucket):
    assert name("org/model").startswith("lmcache1/org%2Fmodel/")
    assert "secret" not in name(cache_salt="secret")
    assert bucket.put(name("/" * MAX_NAMESPACE_BYTES, model_name="m" * 2000), b"")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"namespace": None}, 'needs a "namespace"'),
        ({"namespace": ""}, "1 to 200 bytes"),
        ({"namespace": 7}, "1 to 200 bytes"),
        ({"namespace": "é" * 101}, "1 to 200 bytes"),
        ({"kv_cache_dtype": True}, "must be text"),
        ({"dtype": "torch.uint8"}, "--kv-cache-dtype"),
        ({"dtype": "torch.uint8", "shape": (4096,), "kv_cache_dtype": "fp8"}, 'remove "serde"'),
    ],
)
def test_an_ambiguous_lmcache_key_is_refused(settings, message):
    with pytest.raises(InvalidError, match=message):
        name(**settings)


def test_only_a_block_of_the_right_size_is_a_hit(node):
    kv = KvBucket(node.new_bucket(immutable=True), 60, **node.options)
    blocks = {"right": b"1234", "short": b"123", "long": b"12345"}
    for _ in range(2):
        assert kv.stored(3, lambda: kv.bucket.put_many(blocks, if_absent=True)) == [True] * 3
    buffers = [bytearray(4) for _ in range(4)]
    assert kv.filled([4] * 4, lambda: kv.bucket.get_many_into([*blocks, "absent"], buffers)) == [True] + [False] * 3
    assert buffers[0] == b"1234"


def test_a_silent_or_dead_node_is_a_miss(doomed_node, caplog):
    options = {"bucket": doomed_node.new_bucket(), "time_limit": 0.2, **doomed_node.options}
    block = bytearray(4)

    def misses(kv):
        assert kv.found(1, lambda: kv.bucket.exists_many(["key"])) == [False]
        assert kv.filled([4], lambda: kv.bucket.get_many_into(["key"], [block])) == [False]
        assert kv.stored(1, lambda: kv.bucket.put_many({"key": block})) == [False]
        assert not kv.succeeds(lambda: kv.bucket.delete("key"))

    doomed_node.client().bucket(options["bucket"]).put("key", block)
    kv = KvBucket(**options)
    with doomed_node.paused():
        misses(kv)
    doomed_node.kill()
    misses(kv)
    misses(KvBucket(**options))
    assert "count as misses" in caplog.text


def test_wrong_settings_stop_the_start(node):
    with pytest.raises(FileNotFoundError, match="headrace bucket create typo --immutable"):
        KvBucket(bucket="typo", time_limit=60, **node.options)
    with pytest.raises(PermissionError):
        KvBucket(time_limit=60, **node.options | {"token": "wrong"})
    with pytest.raises(UntrustedError):
        KvBucket(time_limit=60, tls_name="cache", **node.options)


@pytest.mark.parametrize("at_once", [1, 20])
def test_each_background_call_reaches_its_callback(bucket, calls, at_once):
    bucket.put_many({str(size): bytes(size) for size in range(at_once)})
    ended = queue.Queue()
    for _ in range(100 // at_once):
        for size in range(at_once):
            calls.submit(
                lambda size=size: bucket._native.get_into(str(size), bytearray(size)),
                lambda outcome, size=size: ended.put((size, outcome())),
            )
        assert sorted(ended.get(timeout=60) for _ in range(at_once)) == [(size, size) for size in range(at_once)]


def test_a_failing_callback_does_not_stop_the_next(bucket, calls, caplog):
    ended = queue.Queue()
    calls.submit(lambda: bucket._native.exists("key"), lambda outcome: (ended.put(outcome()), 1 / 0))
    assert ended.get(timeout=60) is False
    calls.submit(lambda: bucket._native.exists("key"), lambda outcome: ended.put(outcome()))
    assert ended.get(timeout=60) is False
    assert "ZeroDivisionError" in caplog.text


def test_closing_gives_the_memory_back(node, bucket, calls):
    memory, outcomes = bytearray(4), []
    with node.paused():
        calls.submit(lambda: bucket._native.get_into("key", memory), outcomes.append)
        calls.close()
        memory.clear()
    assert outcomes == [] and not calls.is_running()
    calls.submit(lambda: bucket._native.exists("key"), outcomes.append)
    with pytest.raises(ClosedError):
        outcomes[0]()
