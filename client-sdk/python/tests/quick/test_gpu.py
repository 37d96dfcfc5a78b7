"""GPU arrays in every call that takes a buffer, by DLPack and by the CUDA array interface."""

import asyncio
import ctypes.util
import gc
import os
import random
import time
import weakref

import pytest
from gpu_arrays import DlpackArray, InterfaceArray, OldDlpackArray
from test_interruption import ctrl_c_soon

import headrace

SMALL, LARGE = random.Random(1).randbytes(70_001), random.Random(2).randbytes(9_000_001)


@pytest.fixture(params=[InterfaceArray, DlpackArray, OldDlpackArray])
def array(request):
    return request.param


@pytest.mark.parametrize("data", [b"", SMALL, LARGE], ids=len)
def test_every_call_takes_gpu_memory(bucket, array, data):
    def after(call):
        target = array(bytes(len(data)), gpu=1)
        return call(target), target.read()

    assert bucket.put("key", array(data)) and bucket.put_many({"many": array(data)}) == [True]
    with bucket.open("file", "wb") as file:
        assert file.write(array(data)) == len(data)
    assert bucket.get_many(["key", "many", "file"]) == [data] * 3

    head = bucket.stat("key")
    assert after(lambda target: bucket.get_into("key", target)) == (len(data), data)
    assert after(lambda target: bucket.get_into("absent", target)) == (None, bytes(len(data)))
    assert after(lambda target: bucket.get_many_into(["key"], [target])) == ([len(data)], data)
    assert after(lambda target: bucket.read_into("key", head, target)) == (len(data), data)
    assert after(lambda target: bucket.read_ranges_into("key", head, [(0, target)])) == ([len(data)], data)
    with bucket.open("key") as file:
        assert after(file.readinto) == (len(data), data) and file.tell() == len(data)


def test_a_list_may_span_gpus_and_the_host(bucket, array):
    bucket.put("key", [array(LARGE[:5]), LARGE[5:100], array(LARGE[100:], gpu=1)])
    first, middle, last = array(bytes(5_000_000), gpu=1), bytearray(7), array(bytes(len(LARGE) - 5_000_007))
    assert bucket.get_into("key", (first, middle, last)) == len(LARGE)
    assert first.read() + middle + last.read() == LARGE


def test_a_call_waits_for_the_arrays_stream_and_no_other(node, bucket, array):
    async def main():
        shared = node.client(headrace.AsyncClient).bucket(bucket.name)
        source, target, free = (array(bytes(len(SMALL))) for _ in range(3))
        await shared.put("key", SMALL)
        await shared.get_into("key", free)
        with source.being_filled(1) as source_goes_on, target.being_filled(2) as target_goes_on:
            calls = asyncio.gather(shared.put("late", source), shared.get_into("key", target))
            assert not (await asyncio.wait([calls], timeout=0.2))[0]
            assert await shared.get_into("key", free) == len(SMALL)
            source_goes_on.set()
            target_goes_on.set()
            await calls
        assert (await shared.get("late"), target.read()) == (b"\1" * len(SMALL), SMALL)

    asyncio.run(main())


def test_ctrl_c_ends_the_wait_for_a_stream_and_nothing_is_written(bucket):
    target = InterfaceArray(bytes(len(SMALL)))
    bucket.put("key", SMALL)
    with target.being_filled(3), ctrl_c_soon():
        bucket.get_into("key", target)
    assert bucket.get_into("key", InterfaceArray(SMALL)) == len(SMALL)
    assert target.read() == b"\3" * len(SMALL)


def test_nothing_is_written_after_ctrl_c_or_a_cancelled_get(node, bucket):
    target, other, zeros = DlpackArray(LARGE), DlpackArray(LARGE), bytes(len(LARGE))
    bucket.put("key", LARGE)
    head = bucket.stat("key")
    with node.paused(), ctrl_c_soon():
        bucket.read_into("key", head, target)
    target.write(zeros)
    assert bucket.get_into("key", other) == len(LARGE) and target.read() == zeros

    async def main():
        shared, cancelled, moments = node.client(headrace.AsyncClient).bucket(bucket.name), 0, random.Random(1)
        await shared.get_into("key", other)
        started = time.monotonic()
        await shared.get_into("key", other)
        duration = time.monotonic() - started
        while cancelled < 10:
            task = asyncio.create_task(shared.get_into("key", target))
            await asyncio.sleep(duration * moments.random())
            cancelled += task.cancel()
            await asyncio.wait([task])
            target.write(zeros)
            assert await shared.get_into("key", other) == len(LARGE)
            assert (target.read(), other.read()) == (zeros, LARGE)

    asyncio.run(main())


def test_an_array_is_held_during_its_call_and_no_longer(node, bucket):
    async def main():
        shared, source = node.client(headrace.AsyncClient).bucket(bucket.name), InterfaceArray(SMALL)
        is_alive = weakref.ref(source)
        call = shared._native.put("key", source)
        del source
        assert is_alive()
        call.wait()
        gc.collect()
        assert not is_alive()

    asyncio.run(main())


def test_unusable_arrays_are_refused_before_any_byte_moves(bucket, array):
    bucket.put("key", b"12345678")
    target, short = array(bytes(8)), array(bytes(7))
    with pytest.raises(headrace.BufferTooSmallError, match="8 bytes but the buffer holds 7"):
        bucket.get_into("key", short)
    with pytest.raises(headrace.InvalidError, match="overlap"):
        bucket.get_many_into(["key", "key"], [target, target])
    target.shape, target.strides = (2, 4), (1, 2)
    with pytest.raises(headrace.InvalidError, match="not contiguous"):
        bucket.get_into("key", target)
    target.shape, target.strides, target.is_read_only = (2, 1, 4), (4, 99, 1), True
    if array is not OldDlpackArray:
        with pytest.raises(TypeError, match="read-only"):
            bucket.get_into("key", target)
    assert bucket.put("copy", target) and bucket.get("copy") == bytes(8) and short.read() == bytes(7)

    on_host = ctypes.create_string_buffer(8)
    short.address = ctypes.c_uint64(ctypes.addressof(on_host))
    with pytest.raises(headrace.InvalidError, match="not in this process's GPU memory"):
        bucket.put("key", short)


def test_a_gpu_array_without_a_driver_is_refused(node, bucket):
    program = f"""
import types, headrace
interface = {{"data": (4096, False), "shape": (1,), "typestr": "|u1"}}
try:
    headrace.Client().bucket({bucket.name!r}).put("key", types.SimpleNamespace(__cuda_array_interface__=interface))
except headrace.InvalidError as error:
    print(error)
"""
    cause = "not in this process's GPU memory" if ctypes.util.find_library("cuda") else "needs the NVIDIA driver"
    assert cause in node.python("-c", program) and not bucket.exists("key")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_never_touches_the_driver(client, bucket):
    """The stand-in ends a child that does."""
    target = InterfaceArray(bytes(len(LARGE)))
    bucket.put("key", LARGE)
    bucket.get_into("key", target)
    unstarted = bucket._native.get_into("key", DlpackArray(bytes(len(LARGE))))
    if not (child := os.fork()):
        try:
            assert bucket.get("key") == LARGE
            with pytest.raises(headrace.InvalidError, match="spawn"):
                bucket.get_into("key", target)
            del unstarted
            client.close()
            gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    target.write(bytes(len(LARGE)))
    assert bucket.get_into("key", target) == len(LARGE) and target.read() == LARGE
