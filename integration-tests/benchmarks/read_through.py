"""A large object read through from a distant MinIO, cold and warm, beside parallel ranged downloads."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from urllib.parse import SplitResult, urlsplit

from cells import GIB, MIB
from files import make_file
from lone_node import Node, start_node
from minio import start_minio
from processes import LOOPBACK, BenchmarkError
from report import Report
from rounds import THROUGHPUT, Contender, Figures, Setup, metered, timed
from slow_link import slow_link

ROUNDS = 3
LATENCY_S = 0.03
CAP_BYTES_PER_S = 250 * MIB
# Connections, and MiB to a request. The best of these is the baseline.
DOWNLOADS = [(4, 64), (16, 8)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--object-mib", type=int, default=1024, help="the size of the object")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    size = arguments.object_mib * MIB
    with start_minio(setup) as minio:
        url = urlsplit(minio.publish(make_file(setup.scratch / "source", arguments.object_mib)))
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
                    contenders[f"{place} MinIO, {connections} x {mib} MiB"] = partial(
                        metered, [minio.server], partial(timed, size, work)
                    )
            contenders["Headrace, cold"] = partial(get, node, size, "tcp", is_cold=True)
            for name, transport in setup.transports.items():
                contenders[f"Headrace, warm, {name}"] = partial(get, node, size, transport, is_cold=False)
            results = setup.interleave(contenders)
    column = f"{arguments.object_mib:,} MiB"
    title = report.compare("read-through", column, results)

    def best(start: str) -> float:
        return max(figures[THROUGHPUT] for name, figures in results.items() if name.startswith(start))

    report.judge(title, "cold / far MinIO", column, best("Headrace, cold") / best("far"), 0.9)
    for name in setup.transports:
        report.judge(title, f"warm, {name} / near MinIO", column, best(f"Headrace, warm, {name}") / best("near"), 2)


def get(node: Node, size: int, transport: str, is_cold: bool) -> Figures:
    if is_cold:
        node.cli("evict", "far")
    before = node.status()["origin_bytes"]
    work = partial(node.cli, "get", "far/large", "-o", os.devnull, "--transport", transport)
    figures = metered([node.server], partial(timed, size, work), is_read=not is_cold)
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
