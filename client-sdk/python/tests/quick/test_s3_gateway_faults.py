"""The S3 gateway, when its readers or its origin stall, or its node moves."""

import contextlib
import os
import random
import resource
import socket
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.exceptions
import pytest
from local_gateway import connect, keys_of, serving
from local_node import FULL_SIZE, memory_mib

MIB = 1 << 20
LARGE = random.Random(1).randbytes(40 * MIB)


# The body of one chunk has ended, for all that the gateway can tell, while most of it is still unsent.
@pytest.mark.parametrize("size", [4 * MIB, 40 * MIB])
def test_a_thousand_stalled_readers_stay_within_the_memory_limit_and_shut_nobody_out(node, bucket, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    bucket.put("key", LARGE[:size])
    with serving(node) as gateway, contextlib.ExitStack() as stalled:
        s3, at = connect(f"http://{gateway.address}", keys_of(node)), {"Bucket": bucket.name, "Key": "key"}
        url = urllib.parse.urlsplit(s3.generate_presigned_url("get_object", at))
        request = f"GET {url.path}?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode()
        for number in range(1100):
            reader = stalled.enter_context(socket.create_connection((url.hostname, url.port)))
            reader.sendall(request[:20] if number < (100 if FULL_SIZE else 850) else request)
        # One poolful after another, each until the usual limit of 30 s, would outlast the reader's timeout.
        assert s3.get_object(**at)["Body"].read() == LARGE[:size]
        assert memory_mib(gateway.pid, "VmHWM") < 512 + 256

        stalled.close()
        while len(os.listdir(f"/proc/{gateway.pid}/fd")) > 50:
            assert s3.get_object(Range="bytes=0-9", **at)["Body"].read() == LARGE[:10]
            time.sleep(0.1)


@pytest.mark.parametrize(
    "stalls_at", ["HEAD", "GET bytes=0-", f"GET bytes={4 * MIB}-"], ids=["head", "start", "middle"]
)
def test_downloads_that_wait_for_an_origin_shut_nobody_out(node, bucket, stalls_at):
    data, stalled, released = LARGE[: 12 * MIB], threading.Event(), threading.Event()

    class Origin(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = self.headers.get("Range", f"bytes=0-{len(data) - 1}")
            if self.path == "/key" and f"{self.command} {asked}".startswith(stalls_at):
                stalled.set()
                released.wait()
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            self.wfile.write(data[first : last + 1] if self.command == "GET" else b"")

        do_HEAD = do_GET

    bucket.put("key", b"cached")
    with ThreadingHTTPServer(("127.0.0.1", 0), Origin) as origin, serving(node) as gateway:
        threading.Thread(target=origin.serve_forever, daemon=True).start()
        slow = node.new_bucket(origin=f"http://127.0.0.1:{origin.server_port}", immutable=True)
        s3 = connect(f"http://{gateway.address}", keys_of(node))

        def is_right(name, expected):
            return s3.get_object(Bucket=name, Key="key")["Body"].read() == expected

        # More than fit the gateway's memory.
        with ThreadPoolExecutor(50) as pool:
            waiting = [pool.submit(is_right, slow, data) for _ in range(50)]
            try:
                assert stalled.wait(60)
                time.sleep(1.5)
                assert is_right(bucket.name, b"cached")
                assert not any(download.done() for download in waiting)
            finally:
                released.set()
            assert all(download.result() for download in waiting)
        origin.shutdown()


def test_a_reader_that_stops_while_the_cache_turns_over_gets_right_bytes_and_then_an_error(small_node):
    bucket = small_node.client().bucket(small_node.new_bucket())
    bucket.put("key", LARGE)
    with serving(small_node) as gateway:
        s3 = connect(f"http://{gateway.address}", keys_of(small_node))
        body, received = s3.get_object(Bucket=bucket.name, Key="key")["Body"], bytearray()
        small_node.turn_over(bucket.name)
        bucket.put("key", bytes(len(LARGE)))
        with pytest.raises((botocore.exceptions.ResponseStreamingError, botocore.exceptions.IncompleteReadError)):
            list(map(received.extend, body.iter_chunks(MIB)))
    assert received
    assert LARGE.startswith(received)


def test_a_download_goes_on_when_its_node_is_killed_and_returns_elsewhere(doomed_node):
    bucket, elsewhere = doomed_node.client().bucket(doomed_node.new_bucket()), doomed_node.other_address()
    bucket.put("key", LARGE)
    doomed_node.options["endpoint"] += f",{elsewhere}"
    with serving(doomed_node) as gateway:
        s3 = connect(f"http://{gateway.address}", keys_of(doomed_node))
        body = s3.get_object(Bucket=bucket.name, Key="key")["Body"]
        doomed_node.kill()
        doomed_node.start(elsewhere)
        assert body.read() == LARGE
