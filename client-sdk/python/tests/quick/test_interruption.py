"""Once a call has raised, for any reason, its memory is the caller's again."""

import asyncio
import contextlib
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import headrace

DATA = b"\xff" * (12 << 20)


@pytest.fixture(params=["plain", "registered"])
def buffer(request, client, bucket):
    bucket.put("key", DATA)
    return np.frombuffer(bytearray(DATA) if request.param == "plain" else client.allocate(len(DATA)), np.uint8)


@contextlib.contextmanager
def ctrl_c_soon():
    # The timer's thread runs only if the waiting call has released the GIL.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_a_get_and_the_late_reply_goes_nowhere(node, bucket, buffer):
    head = bucket.stat("key")
    with node.paused(), ctrl_c_soon():
        bucket.read_into("key", head, buffer)
    buffer[:] = 0
    assert bucket.get("key") == DATA
    assert not buffer.any()


def test_ctrl_c_ends_a_put_and_later_changes_are_not_stored(node, bucket, buffer):
    buffer[:] = 1
    with node.paused(), ctrl_c_soon():
        bucket.put("key", buffer[:100_000])
    buffer[:] = 2
    assert bucket.get("key") in (DATA, b"\1" * 100_000)


def test_nothing_is_written_after_a_cancelled_get(node, bucket, buffer):
    async def main():
        shared, cancelled, moments = node.client(headrace.AsyncClient).bucket(bucket.name), 0, random.Random(1)
        started = time.monotonic()
        await shared.get_into("key", buffer)
        duration = time.monotonic() - started
        while cancelled < 5:
            task = asyncio.create_task(shared.get_into("key", buffer))
            await asyncio.sleep(duration * moments.random() ** 2)
            task.cancel()
            try:
                await task
            except asyncio.CancelledError:
                cancelled += 1
            buffer[:] = 0
            assert await shared.get("key", 0, 1) == b"\xff"
            assert not buffer.any()

    asyncio.run(main())


def test_a_buffer_is_held_during_a_call_and_free_after_its_timeout(node, bucket):
    async def main():
        shared, buffer = node.client(headrace.AsyncClient).bucket(bucket.name), bytearray(100)
        await shared.put("key", b"value")
        with node.paused():
            task = asyncio.create_task(asyncio.wait_for(shared.get_into("key", buffer), 0.2))
            await asyncio.sleep(0.01)
            with pytest.raises(BufferError):
                buffer.clear()
            with pytest.raises(TimeoutError):
                await task
            buffer.clear()
        assert await shared.get("key") == b"value"

    asyncio.run(main())


def test_nothing_is_written_after_a_get_timed_out(node, client, bucket, buffer):
    head, hurried = bucket.stat("key"), client.bucket(bucket.name, time_limit=0.2)
    with node.paused():
        with pytest.raises(headrace.TimedOutError):
            hurried.read_into("key", head, buffer)
        buffer[:] = 0
    assert bucket.get("key") == DATA
    assert not buffer.any()
