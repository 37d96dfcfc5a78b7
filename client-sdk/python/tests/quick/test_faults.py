"""Processes that are stopped, links that are slow, nodes that move, and more load than they can take."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from local_node import FULL_SIZE, memory_mib

import headrace

DATA = bytes(range(256)) * 4096

STOPPED = """
import sys
import headrace

client = headrace.Client(timeout=300)
bucket, size = client.bucket(sys.argv[1]), 3 << 20
buffers = [client.allocate(size), bytearray(size)]
assert bucket.get("0", 0, 1) == b"\\0"
input("ready\\n")
for number, (length, buffer) in enumerate(zip(bucket.get_many_into(["0", "1"], buffers), buffers)):
    assert length is None or buffer[:length] == bytes([number]) * size
"""

SLOW_BATCH = """
from concurrent.futures import ThreadPoolExecutor
from local_node import FULL_SIZE, running_node

with running_node("64MiB") as node, ThreadPoolExecutor() as threads:
    bucket = node.client().bucket(node.new_bucket())
    keys = [f"{number:05}" for number in range(50_000 if FULL_SIZE else 5000)]
    bucket.put_many({key: key.encode() * 100 for key in keys[::5]})
    evicting = threads.submit(node.turn_over, bucket.name)
    found = dict(zip(keys, bucket.get_many(keys), strict=True))
    evicting.result()
    assert any(found.values()) and all(value in (None, key.encode() * 100) for key, value in found.items())
"""


def test_a_process_stopped_in_a_get_while_the_cache_turns_over_gets_right_bytes_or_a_miss(small_node):
    bucket = small_node.client().bucket(small_node.new_bucket())
    bucket.put_many({str(number): bytes([number]) * (3 << 20) for number in range(2)})
    command, pipe = [sys.executable, "-c", STOPPED, bucket.name], subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | small_node.variables, stdin=pipe, stdout=pipe) as reader:
        try:
            assert reader.stdout.readline() == b"ready\n"
            with small_node.paused():
                os.write(reader.stdin.fileno(), b"\n")
                time.sleep(0.3)
                reader.send_signal(signal.SIGSTOP)
            small_node.turn_over(bucket.name)
        finally:
            reader.send_signal(signal.SIGCONT)
    assert reader.returncode == 0


def test_a_large_batch_on_a_slow_link_finishes_during_eviction():
    slow = "ip link set lo mtu 1500 up; tc qdisc add dev lo root tbf rate 40mbit burst 64kb latency 50ms"
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), "sh", "-ec", f'{slow}; exec "$@"']
    subprocess.run([*isolated, "sh", sys.executable, "-c", SLOW_BATCH], cwd=Path(__file__).parents[1], check=True)


def test_a_killed_node_ends_calls_frees_their_buffers_and_is_found_elsewhere(doomed_node):
    elsewhere = doomed_node.other_address()
    client = doomed_node.client(endpoint=f"{doomed_node.options['endpoint']},{elsewhere}")
    bucket = client.bucket(doomed_node.new_bucket())
    bucket.put("key", DATA)
    hurried, buffers = client.bucket(bucket.name, time_limit=2), [bytearray(len(DATA)) for _ in range(8)]

    def get_until_it_fails(buffer):
        try:
            while True:
                assert hurried.get_into("key", buffer) == len(DATA)
                assert buffer == DATA
        except (headrace.UnavailableError, headrace.TimedOutError):
            # This fails for as long as anything holds the buffer.
            buffer.clear()

    with ThreadPoolExecutor(len(buffers)) as threads:
        calls = threads.map(get_until_it_fails, buffers, timeout=18)
        time.sleep(0.2)
        doomed_node.kill()
        list(calls)
    doomed_node.start(elsewhere)
    assert bucket.get("key") == DATA


def test_many_small_gets_leave_files_and_memory_flat(bucket):
    items = {str(number): DATA[number : number + 1024] for number in range(100)}
    bucket.put_many(items)
    keys, values, buffer = list(items), list(items.values()), bytearray(1024)

    def after_gets(count):
        for _ in range(count // 103):
            assert bucket.get_many(keys) == values
            assert (bucket.get("0"), bucket.get("absent"), bucket.get_into("0", buffer)) == (values[0], None, 1024)
        return len(os.listdir("/proc/self/fd")), memory_mib(os.getpid(), "VmRSS")

    count = 1_000_000 if FULL_SIZE else 10_000
    (files_before, mib_before), (files, mib) = after_gets(count // 10), after_gets(count)
    assert files <= files_before
    assert mib < mib_before + 4


def test_more_calls_than_fit_their_time_limit_time_out_in_bounded_memory(node, bucket):
    bucket.put("key", DATA)

    async def main():
        hurried = node.client(headrace.AsyncClient).bucket(bucket.name, time_limit=0.1)

        async def get():
            try:
                assert await hurried.get("key") == DATA
            except (headrace.UnavailableError, headrace.TimedOutError):
                return False
            return True

        return await asyncio.gather(*(get() for _ in range(5000)))

    assert not all(asyncio.run(main()))
    assert bucket.get("key") == DATA
    assert memory_mib(node.process.pid, "VmHWM") < 64 + 256
