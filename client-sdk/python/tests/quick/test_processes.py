import multiprocessing
import pickle
import random

import pytest

# The children leave through the interpreter's whole shutdown, which drops all that they inherited.
FORKING = """
import asyncio, os, random, sys, threading
import headrace

client = headrace.Client()
bucket, awaited = client.bucket(sys.argv[1]), headrace.AsyncClient().bucket(sys.argv[1])
data = random.randbytes(1 << 20)
bucket.put("key", data)
held, allocated, own = bucket.get("key"), client.allocate(len(data)), bytearray(len(data))
client.register(own)
reader, writer = bucket.open("key"), bucket.open("streamed", "wb")
scanned = b"".join(reader.read(50_000) for _ in range(8))
writer.write(data)
asyncio.run(awaited.get("key"))

def check(name):
    mine = name.encode() * 20_000
    bucket.put(name, mine)
    for buffer in (allocated, own):
        assert bucket.get_into(name, buffer) == len(mine) and buffer[: len(mine)] == mine
    assert held == data == asyncio.run(awaited.get("key"))
    assert client.status()[0]["route"]["transport"] == os.environ["HEADRACE_TRANSPORT"]
    return mine

def keep_busy():
    while not stop.is_set():
        outcomes.append(False)
        outcomes[-1] = bucket.get("key", 0, 100_000) == data[:100_000]

before = check("parent")
stop, outcomes = threading.Event(), []
busy = threading.Thread(target=keep_busy)
busy.start()
for child in range(4):
    if (process := os.fork()) == 0:
        if child == 0:
            client.close()
        elif child > 1:
            check(f"child {child}")
            assert scanned + b"".join(iter(lambda: reader.read(50_000), b"")) == data
            try:
                writer.write(b"from the child")
                sys.exit("a child wrote to its parent's file")
            except ValueError:
                pass
        sys.exit()
    assert os.waitpid(process, 0)[1] == 0
stop.set()
busy.join()

assert all(outcomes) and allocated[: len(before)] == own[: len(before)] == before
check("parent again")
writer.close()
assert bucket.get("streamed") == data == scanned + reader.read()
print("done")
"""

LEAVING = """
import asyncio, sys, threading
import headrace

bucket = headrace.Client().bucket(sys.argv[1])
bucket.put("key", bytes(4 << 20))
def forever():
    while True:
        bucket.get_into("key", bytearray(4 << 20))
threading.Thread(target=forever, daemon=True).start()
reader = bucket.open("key")
for _ in range(20):
    reader.read(60_000)
loop = asyncio.new_event_loop()
task = loop.create_task(headrace.AsyncClient().bucket(sys.argv[1]).get_into("key", bytearray(4 << 20)))
loop.run_until_complete(asyncio.sleep(0))
print("done")
"""


@pytest.mark.parametrize("program", [FORKING, LEAVING], ids=["fork", "exit with calls under way"])
def test_processes_start_and_end_cleanly(node, bucket, program):
    assert node.python("-c", program, bucket.name) == "done\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_takes_a_bucket(bucket, method):
    items = {str(n): random.randbytes(20_000) for n in range(4)}
    bucket.put_many(items)
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map(bucket.get, items) == list(items.values())
    assert bucket.get("0") == items["0"]


def test_a_pickled_client_or_file_stands_alone(client, bucket):
    bucket.put("key", b"0123456789")
    file = bucket.open("key")
    file.read(4)
    pickled = pickle.dumps((client, file))
    client.close()
    client, file = pickle.loads(pickled)
    assert (client.bucket(bucket.name).get("key"), file.read()) == (b"0123456789", b"456789")
