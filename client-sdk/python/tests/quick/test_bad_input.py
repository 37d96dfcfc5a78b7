import asyncio
import itertools

import numpy as np
import pytest

import headrace

SHARED = memoryview(bytearray(64))


@pytest.mark.parametrize(
    ("call", "exception", "words"),
    [
        (lambda b: b.get_into("key", bytes(64)), TypeError, "read-only"),
        (lambda b: b.get_into("key", np.zeros(64)[::2]), ValueError, "not contiguous"),
        (lambda b: b.put("key", np.zeros((4, 4)).T), ValueError, "not contiguous"),
        (lambda b: b.get_into("key", bytearray(3)), ValueError, "has 5 bytes but the buffer holds 3"),
        (lambda b: b.get_into("key", bytearray()), ValueError, "has 5 bytes but the buffer holds 0"),
        (lambda b: b.get_into("key", np.array([None] * 8)), TypeError, "Python objects"),
        (lambda b: b.get_into("key", np.zeros(8, "O,M8[s]")), TypeError, "Python objects"),
        (lambda b: b.get_into("key", [SHARED[:9], SHARED[8:]]), ValueError, "overlap"),
        (lambda b: b.get_many_into(["key", "other"], [SHARED[31:], SHARED[:32]]), ValueError, "overlap"),
        (lambda b: b.get_many_into(["key", "other"], [SHARED]), ValueError, "fewer buffers than the 2 keys"),
        (lambda b: b.get_many_into(["key"], itertools.repeat(SHARED)), ValueError, "more buffers"),
        (lambda b: b.put("key", "text"), TypeError, "encode"),
        (lambda b: b.put("key", None), TypeError, "not NoneType"),
        (lambda b: b.put("key", [1, 2]), TypeError, "not int"),
        (lambda b: b.put_many({"key": b"new", "other": 5}), TypeError, "not int"),
        (lambda b: b.put("key", b"", ttl=-1), ValueError, "not a time"),
        (lambda b: b.put("key", b"", ttl=float("nan")), ValueError, "not a time"),
        (lambda b: b.put("key", b"", ttl="soon"), ValueError, "not a time"),
        (lambda b: b.get(b"key"), TypeError, "str"),
        (lambda b: b.get(""), ValueError, "key"),
        (lambda b: b.get("k" * 1025), ValueError, "key"),
        (lambda b: b.get("\ud800"), ValueError, "surrogate"),
        (lambda b: b.get("key", -1), ValueError, "not an offset"),
        (lambda b: b.get("key", 1.5), TypeError, "integer"),
        (lambda b: b.get("key", 6), ValueError, "past the end"),
        (lambda b: b.get_many("key"), TypeError, "not one key"),
        (lambda b: b.get_many([1]), TypeError, "must be str"),
        (lambda b: b.put("key", b"", ttl=0), ValueError, "at least 1 ms"),
        (lambda b: b.unpin(), ValueError, "keys or a prefix"),
        (lambda b: b.open("key", "a"), ValueError, "mode"),
        (lambda b: b.open("absent"), FileNotFoundError, "absent"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(bucket, call, exception, words):
    bucket.put("key", b"value")
    with pytest.raises(exception, match=words):
        call(bucket)
    assert bucket.get("key") == b"value"


@pytest.mark.parametrize(
    "options", [{"endpoint": "a b"}, {"transport": "pigeon"}, {"timeout": 0}, {"flows": 0}, {"tls_ca": __file__}]
)
def test_bad_settings_are_refused(node, options):
    with pytest.raises(headrace.InvalidError):
        node.client(**options)


def test_bad_memory_is_refused(client):
    with pytest.raises(MemoryError):
        client.allocate(1 << 60)
    with pytest.raises(TypeError, match="read-only"):
        client.register(b"frozen")
    client.register(SHARED[:32])
    with pytest.raises(ValueError, match="already registered"):
        client.register(SHARED)


def test_a_closed_client_refuses_everything(client, bucket):
    bucket.put("key", b"value")
    reader, writer = bucket.open("key"), bucket.open("new", "wb")
    client.close()
    for call in (lambda: bucket.get("key"), lambda: client.allocate(1), reader.read, writer.close, client.status):
        with pytest.raises(headrace.ClosedError):
            call()


def test_a_wrong_token_is_a_permission_error(node, bucket):
    with pytest.raises(PermissionError):
        node.client(token="wrong").bucket(bucket.name).get("key")


def test_a_dead_node_raises(doomed_node):
    name = doomed_node.new_bucket()
    client = doomed_node.client()
    client.bucket(name).put("key", b"value")
    doomed_node.kill()
    with pytest.raises(OSError, match="unavailable|in time"):
        client.bucket(name, time_limit=0.2).get("key")
    with pytest.raises(ConnectionError, match="unavailable"):
        doomed_node.client().bucket(name).get("key")
    with pytest.raises(ConnectionError, match="unavailable"):
        asyncio.run(doomed_node.client(headrace.AsyncClient).bucket(name).get("key"))


def test_a_silent_node_runs_into_the_time_limit(node, client, bucket):
    bucket.put("key", b"value")
    with node.paused(), pytest.raises(TimeoutError):
        client.bucket(bucket.name, time_limit=0.1).get("key")
