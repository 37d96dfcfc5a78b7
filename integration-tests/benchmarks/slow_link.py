"""A relay on loopback that makes an HTTP server seem far away."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from processes import LOOPBACK

PIECE_BYTES = 512 << 10
# How much unused time the link may catch up on, which makes up for threads that wake late.
BURST_S = 0.005


@contextmanager
def slow_link(target_port: int, latency_s: float, bytes_per_s: float) -> Iterator[int]:
    """Delays each request, and caps all replies together. Gives its own port."""
    lock, free_at = threading.Lock(), 0.0

    def pace(count: int) -> None:
        nonlocal free_at
        with lock:
            until = free_at = max(free_at, time.monotonic() - BURST_S) + count / bytes_per_s
        time.sleep(max(0, until - time.monotonic()))

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((LOOPBACK, target_port)) as server:
                requests = threading.Thread(
                    target=forward, args=(self.request, server, lambda _: time.sleep(latency_s)), daemon=True
                )
                requests.start()
                forward(server, self.request, pace)
                requests.join()

    class Relay(ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 256

    with Relay((LOOPBACK, 0), Handler) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay.server_address[1]
        finally:
            relay.shutdown()


def forward(source: socket.socket, sink: socket.socket, before_each: Callable[[int], None]) -> None:
    piece = memoryview(bytearray(PIECE_BYTES))
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while count := source.recv_into(piece):
            before_each(count)
            sink.sendall(piece[:count])
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
