"""wrk, and nginx for it to read from."""

import json
import math
import os
import pwd
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from cells import CELLS, GIB, MIB, Cell
from processes import BenchmarkError, Server, free_port, output
from rounds import CALLS, ELAPSED, QUANTILES, THROUGHPUT, Figures, Setup

SCRIPT = """
request = function() %s end
done = function(all, latency)
    local failed = all.errors.connect + all.errors.read + all.errors.write + all.errors.status + all.errors.timeout
    print(string.format("[%%.0f, %%.0f, %%.0f, %%.0f, %s]", failed, all.requests, all.bytes, all.duration, %s))
end
"""
RANDOM_RANGE = """
    local size, path = unpack(choices[math.random(#choices)])
    local unit = size >= 2^20 and 2^20 or 4096
    local start = unit * math.random(0, math.floor((%d - size) / unit))
    return wrk.format(nil, path, {Range = string.format("bytes=%%.0f-%%.0f", start, start + size - 1)})
"""
NGINX = """
user {user}; daemon off; worker_processes auto; pid "{folder}/nginx.pid"; error_log stderr; events {{}}
http {{
    access_log off; keepalive_requests 100000000; open_file_cache max=16;
    aio threads; directio 4k; directio_alignment 4k;
    server {{ listen {address} reuseport; {locations} }}
}}
"""


def wrk(setup: Setup, url: str, connections: int, data: str, request: str) -> Figures:
    """`data` and `request` are Lua. The throughput includes the replies' headers."""
    script, quantiles = setup.scratch / "wrk.lua", [f"latency:percentile({100 * it})" for it in QUANTILES.values()]
    seed = f"math.randomseed({int.from_bytes(os.urandom(3))} + tonumber(tostring({{}}):sub(-6), 16))"
    script.write_text(
        f"{seed}\n{data}" + SCRIPT % (request, ", ".join(["%.0f"] * len(quantiles)), ", ".join(quantiles))
    )
    threads = min(connections, max(1, len(os.sched_getaffinity(0)) // 4))
    # Its own limit is in whole seconds.
    words = ["timeout", "--foreground", "--preserve-status", "--signal=INT", str(setup.seconds), "wrk", "--timeout=30s"]
    words += [f"--duration={math.ceil(setup.seconds) + 1}", f"--threads={threads}", f"--connections={connections}"]
    text = output([*words, f"--script={script}", url])
    failed, calls, size, micros, *latencies = json.loads(text.splitlines()[-1])
    if failed or not size:
        raise BenchmarkError(f"some GETs failed:\n{text}")
    seconds = micros / 1e6
    figures = {THROUGHPUT: size / GIB / seconds, CALLS: calls / seconds, ELAPSED: seconds}
    return figures | dict(zip(QUANTILES, latencies, strict=True))


def random_ranges(setup: Setup, url_for: Callable[[int], str], cell: Cell, file_bytes: int) -> Figures:
    """`url_for` gives the URL for ranges of a size."""
    choices = ", ".join(f"{{{size}, {lua_path(url_for(size))}}}" for size in cell.whole_pages())
    return wrk(setup, url_for(0), cell.depth, f"choices = {{{choices}}}", RANDOM_RANGE % file_bytes)


def lua_path(url: str) -> str:
    return json.dumps(urlsplit(url)._replace(scheme="", netloc="").geturl())


def random_urls(setup: Setup, urls: list[str], connections: int) -> Figures:
    paths = ",".join(map(lua_path, urls))
    return wrk(
        setup, urls[0], connections, f"paths = {{{paths}}}", "return wrk.format(nil, paths[math.random(#paths)])"
    )


@contextmanager
def start_nginx(setup: Setup, file: Path) -> Iterator[tuple[Server, Callable[[int], str]]]:
    """Serves a file with O_DIRECT, and gives its URL for ranges of each size."""
    host, port = setup.host, free_port()
    user, address = pwd.getpwuid(os.geteuid()).pw_name, f"{host.address}:{port}"
    # nginx gives up O_DIRECT for a read that does not fill a buffer, so each size has buffers that divide it.
    locations = "\n".join(
        f'location = /{size} {{ alias "{file}"; output_buffers 2 {size if size % MIB else MIB}; }}'
        for size in {size for cell in CELLS for size in cell.whole_pages()}
    )
    settings = host.write(
        "nginx.conf", NGINX.format(user=user, folder=host.folder, address=address, locations=locations)
    )
    with host.serve("nginx", ["nginx", "-e", "stderr", "-c", settings], port) as server:
        yield server, lambda size: f"http://{address}/{size}"
