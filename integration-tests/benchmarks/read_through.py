"""A large object read through from a distant MinIO, cold and warm, beside parallel ranged downloads."""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from urllib.parse import SplitResult, urlsplit

from files import make_file
from lone_node import Node, start_node
from minio import start_minio
from processes import LOOPBACK, BenchmarkError
from rounds import GIB, MIB, Contender, Figures, Setup, Target, interleave, judge, print_table, timed
from slow_link import slow_link

LATENCY_S = 0.03
CAP_BYTES_PER_S = 250 * MIB
# Connections, and MiB to a request. The best of these is the baseline.
DOWNLOADS = [(4, 64), (16, 8)]
RATE = "MiB/s"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--object-mib", type=int, default=1024, help="the size of the object")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    size = arguments.object_mib * MIB
    source = make_file(setup.scratch / "source", arguments.object_mib)
    with start_minio(setup.scratch) as minio:
        minio.rclone("copyto", source, "minio:data/large", "--s3-chunk-size=64M", "--s3-disable-checksum")
        url = urlsplit(minio.rclone("link", "--expire=1d", "minio:data/large").strip())
        near = url.port or 0
        with (
            slow_link(near, LATENCY_S, CAP_BYTES_PER_S) as far,
            start_node(setup, 2 * size + GIB, GIB, minio.credentials()) as node,
        ):
            node.cli("bucket", "create", "far", "--origin=s3://data", f"--origin-endpoint=http://{LOOPBACK}:{far}")
            contenders: dict[str, Contender] = {}
            for place, port in (("far", far), ("near", near)):
                for connections, mib in DOWNLOADS:
                    work = partial(download, url, port, size, connections, mib * MIB)
                    contenders[f"{place} MinIO, {connections} x {mib} MiB"] = partial(rate, size, work)
            contenders["Headrace, cold"] = partial(get, node, size, "tcp", is_cold=True)
            contenders["Headrace, warm, TCP"] = partial(get, node, size, "tcp", is_cold=False)
            contenders["Headrace, warm, same host"] = partial(get, node, size, "local", is_cold=False)
            results = interleave(contenders, setup.rounds)
    print_table("", results)

    def best(start: str) -> float:
        return max(figures[RATE] for name, figures in results.items() if name.startswith(start))

    return judge(
        [
            Target("cold, share of a download from far", best("Headrace, cold") / best("far"), 0.9),
            Target("warm over TCP, speed-up on near MinIO", best("Headrace, warm, TCP") / best("near"), 2),
            Target("warm on the same host, speed-up on near MinIO", best("Headrace, warm, same") / best("near"), 2),
        ]
    )


def rate(size: int, work: Callable[[], object]) -> Figures:
    figures = timed(work)
    return {RATE: size / MIB / figures["seconds"], "CPU ms/GiB": 1000 * figures["CPU seconds"] * GIB / size}


def get(node: Node, size: int, transport: str, is_cold: bool) -> Figures:
    if is_cold:
        node.cli("evict", "far")
    before = node.status()["origin_bytes"]
    figures = rate(size, lambda: node.cli("get", "far/large", "-o", os.devnull, "--transport", transport))
    fetched = node.status()["origin_bytes"] - before
    if fetched != (size if is_cold else 0):
        raise BenchmarkError(f"the node fetched {fetched} bytes of an object of {size}")
    return figures


def download(url: SplitResult, port: int, size: int, connections: int, request_bytes: int) -> None:
    """Receives the object and throws it away, without checking it."""
    starts = iter(range(0, size, request_bytes))

    def fetch_parts() -> int:
        piece, received = memoryview(bytearray(MIB)), 0
        with closing(HTTPConnection(LOOPBACK, port, timeout=60)) as connection:
            for start in starts:
                headers = {"Host": url.netloc, "Range": f"bytes={start}-{start + request_bytes - 1}"}
                connection.request("GET", f"{url.path}?{url.query}", headers=headers)
                reply = connection.getresponse()
                if reply.status != HTTPStatus.PARTIAL_CONTENT:
                    raise BenchmarkError(f"MinIO answered {reply.status}")
                while count := reply.readinto(piece):
                    received += count
        return received

    with ThreadPoolExecutor(connections) as pool:
        parts = [pool.submit(fetch_parts) for _ in range(connections)]
    if sum(part.result() for part in parts) != size:
        raise BenchmarkError("the download is incomplete")
