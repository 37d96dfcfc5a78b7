import array
import asyncio
import datetime
import mmap
import pickle
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import headrace

MIB = 1 << 20


class Awaited:
    """Lets the blocking tests drive the asyncio class, on a new loop for each call."""

    def __init__(self, bucket):
        self.bucket = bucket

    def __getattr__(self, name):
        return lambda *arguments, **options: asyncio.run(getattr(self.bucket, name)(*arguments, **options))

    def list(self, *arguments, **options):
        async def collect():
            return [entry async for entry in self.bucket.list(*arguments, **options)]

        return asyncio.run(collect())


@pytest.fixture(params=["blocking", "asyncio"])
def either(request, node, bucket):
    return bucket if request.param == "blocking" else Awaited(node.client(headrace.AsyncClient).bucket(bucket.name))


@pytest.mark.parametrize("size", [0, 1, 8193, 4 * MIB, 9 * MIB + 3])
def test_an_object_comes_back(either, size):
    data = random.Random(size).randbytes(size)
    assert either.put("key/ü", data) is True
    assert either.get("key/ü") == data
    assert either.get("key/ü", size // 3, size // 2) == data[size // 3 :][: size // 2]
    buffer = bytearray(size + 5)
    assert either.get_into("key/ü", buffer) == size
    assert buffer == data + bytes(5)
    assert either.get_into("key/ü", buffer, offset=size // 2) == size - size // 2
    assert buffer.startswith(data[size // 2 :])
    assert either.stat("key/ü").size == size
    assert (either.delete("key/ü"), either.delete("key/ü"), either.exists("key/ü")) == (True, False, False)
    assert either.get("key/ü") is either.get_into("key/ü", buffer) is either.stat("key/ü") is None


def test_batches_have_a_result_for_each_key(either, client):
    items = {f"key-{n}": random.Random(n).randbytes(n) for n in range(600)}
    keys = [*items, "absent"]
    assert either.put_many(items) == [True] * 600
    assert either.put_many([("key-1", b"other")], if_absent=True) == [False]
    assert either.get_many(iter(keys)) == [*items.values(), None]
    rows = np.frombuffer(client.allocate(601 * 600), np.uint8).reshape(601, 600)
    assert either.get_many_into(keys, rows) == [*range(600), None]
    assert [rows[n, :n].tobytes() for n in range(600)] == list(items.values())
    assert [head and head.size for head in either.stat_many(keys)] == [*range(600), None]
    assert either.exists_many(keys) == either.delete_many(keys) == [True] * 600 + [False]
    assert either.get_many([]) == either.put_many({}) == either.get_many_into([], []) == []


def test_a_failed_key_costs_only_itself(either):
    either.put_many({"small": b"ab", "large": b"abcdef"})
    buffers = [bytearray(4) for _ in range(3)]
    with pytest.raises(headrace.BufferTooSmallError, match='1 of 3 keys failed, first "large"') as raised:
        either.get_many_into(["large", "small", "absent"], buffers)
    large, *others = raised.value.results
    assert isinstance(large, headrace.BufferTooSmallError)
    assert (others, buffers[1]) == ([2, None], b"ab\0\0")


def test_a_head_keeps_its_version(either):
    either.put("key", b"first version")
    head, buffer = pickle.loads(pickle.dumps(either.stat("key"))), bytearray(20)
    assert (either.read("key", head), either.read("key", head, 6, 3)) == (b"first version", b"ver")
    assert (either.read_into("key", head, buffer, 6), buffer[:7]) == (7, b"version")
    either.put("key", b"other version")
    assert either.stat("key").version != head.version
    with pytest.raises(headrace.GoneError):
        either.read("key", head)


def test_listing_pages_and_rolls_up(either):
    either.put_many(dict.fromkeys(["a", "b/1", "b/2", "c", "d"], b"xy"))
    assert [entry.name for entry in either.list(page_size=2)] == ["a", "b/1", "b/2", "c", "d"]
    assert [entry.name for entry in either.list("b/", start_after="b/1")] == ["b/2"]
    assert [(name, head and head.size) for name, head in either.list(delimiter="/")][:2] == [("a", 2), ("b/", None)]


@pytest.mark.parametrize("ttl", [3600, 3600.0, "1h", "60MIN", datetime.timedelta(hours=1)])
def test_times_are_read_as_people_write_them(bucket, ttl):
    bucket.put("key", b"", ttl=ttl)
    head = bucket.stat("key")
    assert head.expires - head.written == pytest.approx(3600, abs=1)
    assert head.written == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(64),
        lambda: array.array("d", [0] * 8),
        lambda: mmap.mmap(-1, 64),
        lambda: np.zeros((2, 2, 4), np.float32),
        lambda: np.zeros(8, "datetime64[s]"),
        lambda: np.zeros(8, [("Odd name", "i8")]),
    ],
)
def test_any_contiguous_buffer_works_both_ways(bucket, make):
    data, buffer = random.randbytes(64), make()
    bucket.put("in", data)
    assert bucket.get_into("in", buffer) == 64
    bucket.put("out", buffer)
    assert bucket.get("out") == data


def test_a_list_of_buffers_is_one_run_of_bytes(bucket, client):
    data, registered = random.randbytes(5 * MIB), client.allocate("4MiB")
    bucket.put("key", [data[:10], b"", data[10:]])
    pieces = (registered[MIB:], bytearray(MIB), registered[:MIB])
    assert bucket.get_many_into(["key"], [pieces]) == [5 * MIB]
    assert b"".join(pieces) == data


def test_registered_memory_is_held_until_unregistered(bucket, client):
    own, data = bytearray(MIB), random.randbytes(70_000)
    client.register(own)
    client.register(memoryview(own)[5:50])
    bucket.put("key", data)
    assert bucket.get_into("key", memoryview(own)[77:]) == len(data)
    assert own[77:].startswith(data)
    with pytest.raises(BufferError):
        own.clear()
    assert (client.unregister(own), client.unregister(own)) == (True, False)
    own.clear()


def test_results_behave_as_bytes_and_outlive_their_client(bucket, client):
    bucket.put_many({"text": b"hello", "large": b"x" * MIB})
    text, large = bucket.get_many(["text", "large"])
    client.close()
    assert (text.decode(), text[1], text[1:3], len(text), b"ell" in text) == ("hello", 101, b"el", 5, True)
    assert text != b"hellO" and text != "hello" and {b"hello": 1}[text] == 1
    assert type(pickle.loads(pickle.dumps(text))) is bytes and list(text) == list(b"hello")
    assert memoryview(large).readonly and np.frombuffer(large, np.uint8).min() == ord("x")
    assert len(repr(large)) < 100
    assert (text + b"!", b"!" + text, text + text, text * 2, 2 * text) == (b"hello!", b"!hello", *[b"hellohello"] * 3)
    assert sorted([large, b"i", text, b"hell"]) == [b"hell", text, b"i", large] and b"hello" <= text <= b"hello"
    grown = same = bytearray(b"!")
    grown += text
    assert same == b"!hello"
    with pytest.raises(TypeError):
        sorted([text, "hello"])


def test_administration(node, client):
    made = client.create_bucket("settings", immutable=True, quota="100 MiB", ttl="1h")
    assert (made["immutable"], made["quota_bytes"], made["ttl_ms"]) == (True, 100 * MIB, 3_600_000)
    assert made in client.list_buckets() and made == client.bucket("settings").info()
    with pytest.raises(FileExistsError):
        client.create_bucket("settings")

    limited = node.client(token=client.create_token("reader", {"settings": "read"}))
    reader = limited.bucket("settings")
    assert limited.s3_credentials()["buckets"] == ["settings"]
    assert client.list_tokens()["reader"] == {"settings": "read"}
    assert reader.get("key") is None
    with pytest.raises(headrace.DeniedError):
        reader.put("key", b"")
    client.revoke_token("reader")
    with pytest.raises(PermissionError):
        reader.get("key")

    client.remove_bucket("settings")
    with pytest.raises(headrace.NoSuchBucketError):
        client.bucket("settings").get("key")
    (report,) = client.status()
    assert (report["route"]["transport"], report["error"]) == (node.options["transport"], None)


def test_read_through_pins_and_changed_settings(node, client):
    folder = node.origins / uuid.uuid4().hex
    (folder / "shards").mkdir(parents=True)
    (folder / "shards/0").write_bytes(b"from the origin")
    bucket = client.bucket(node.new_bucket(origin=folder.as_uri(), revalidate="1h", quota="100MiB"))
    assert (bucket.warm("shards/0").size, bucket.warm("absent")) == (15, None)
    assert bucket.pin("shards/0") and bucket.stat("shards/0").pinned
    assert (bucket.unpin(["shards/0"]), bucket.evict(prefix="shards/")) == (1, 1)
    assert fsspec.filesystem("headrace", **node.options).cat(bucket.name, recursive=True) == {
        f"{bucket.name}/shards/0": b"from the origin"
    }
    with pytest.raises(headrace.InvalidError, match="give a unit"):
        client.update_bucket(bucket.name, quota=100)
    changed = client.update_bucket(bucket.name, revalidate=0, keep_when_full=True)
    assert (changed["revalidate_ms"], changed["keep_when_full"], changed["quota_bytes"]) == (None, True, 100 * MIB)


def test_threads_share_a_client(bucket):
    def work(seed):
        data = random.Random(seed).randbytes(seed * 997)
        bucket.put(str(seed), data)
        return bucket.get(str(seed)) == data

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(200)))


def test_tasks_share_a_client_and_stream(node, bucket):
    async def main():
        async with node.client(headrace.AsyncClient) as client:
            shared = client.bucket(bucket.name)
            await asyncio.gather(*(shared.put(str(n), str(n).encode()) for n in range(300)))
            writer = await shared.writer("joined")
            for value in await asyncio.gather(*(shared.get(str(n)) for n in range(300))):
                await writer.write(value)
            assert not await shared.exists("joined")
            assert await writer.finish()

    asyncio.run(main())
    assert bucket.get("joined") == "".join(map(str, range(300))).encode()
