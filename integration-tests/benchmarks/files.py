"""`headrace put` and `get` of a large file and of a folder of small ones, beside rclone against MinIO."""

import argparse
import os
import random
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from cells import GIB, MIB
from lone_node import Node, start_node
from minio import Minio, start_minio
from processes import output
from report import Report
from rounds import ELAPSED, THROUGHPUT, Contender, Figures, Setup, metered, timed

ROUNDS = 3
SPEED_UP = 2
FILES_PER_FOLDER = 500
SMALL_FILE_BYTES = range(512, 16 << 10)
# rclone skips every check and extra request that it can. Headrace keeps its checksums.
RCLONE_FLAGS = [
    *("--transfers=16", "--no-check-dest", "--ignore-checksum", "--use-server-modtime", "--fast-list", "--inplace"),
    *("--s3-no-check-bucket", "--s3-no-head", "--s3-disable-checksum"),
    *("--s3-use-unsigned-payload=true", "--s3-chunk-size=64M", "--buffer-size=0"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--file-mib", type=int, default=4096, help="the size of the large file")
    parser.add_argument("--files", type=int, default=50_000, help="how many small files, of 0.5 to 16 KiB")
    parser.add_argument("--folder-rounds", type=int, default=1, help="for the small files, which take rclone minutes")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    makers = {
        f"a file of {arguments.file_mib:,} MiB": partial(make_file, setup.scratch / "large", arguments.file_mib),
        f"{arguments.files:,} small files": partial(make_folder, setup.scratch / "small", arguments.files),
    }
    capacity = GIB // 2 + 9 * max(arguments.file_mib * MIB, arguments.files * SMALL_FILE_BYTES.stop) // 8
    with start_node(setup, capacity, GIB) as node, start_minio(setup) as minio:
        node.env["HEADRACE_TRANSPORT"] = setup.transports[setup.networks()[0]]
        tools = (Headrace(node), Rclone(minio))
        for name in (name for name in makers if setup.only in name):
            source = makers[name]()
            contenders: dict[str, Contender] = {}
            for tool in tools:
                contenders[f"put {tool.name}"] = partial(put, tool, source)
                contenders[f"get {tool.name}"] = partial(get, tool, source, setup.scratch / "copy")
            rounds = max(1, arguments.folder_rounds) if source.is_dir() else setup.rounds
            results = replace(setup, rounds=rounds).interleave(contenders, name)
            for verb in ("put", "get"):
                ours, theirs = (results[f"{verb} {tool.name}"] for tool in tools)
                title = report.compare("files", f"{verb} {name}", {"headrace": ours, "rclone": theirs}, ELAPSED)
                report.judge(title, "speed-up", f"{verb} {name}", ours[THROUGHPUT] / theirs[THROUGHPUT], SPEED_UP)


class Headrace:
    name = "headrace"

    def __init__(self, node: Node) -> None:
        self.node, self.server = node, node.server
        node.cli("bucket", "create", "files")

    def empty_bucket(self) -> None:
        self.node.cli("bucket", "rm", "--force", "files")
        self.node.cli("bucket", "create", "files")

    def put(self, source: Path) -> None:
        self.node.cli("put", "files/data", source, *["-r"] * source.is_dir())

    def get(self, copy: Path, is_folder: bool) -> None:
        self.node.cli("get", "files/data", "-o", copy, *["-r"] * is_folder)


class Rclone:
    name = "rclone"

    def __init__(self, minio: Minio) -> None:
        self.minio, self.server = minio, minio.server
        minio.rclone("mkdir", "minio:files")

    def empty_bucket(self) -> None:
        self.minio.rclone("delete", "minio:files", "--checkers=16")

    def put(self, source: Path) -> None:
        self.minio.rclone("copyto", source, "minio:files/data", *RCLONE_FLAGS)

    def get(self, copy: Path, is_folder: bool) -> None:
        if is_folder:
            self.minio.rclone("copy", "minio:files/data/", copy, *RCLONE_FLAGS, "--s3-no-head-object")
        else:
            # On loopback one stream is several times as fast as the default four.
            self.minio.rclone("copyto", "minio:files/data", copy, *RCLONE_FLAGS, "--multi-thread-streams=0")


def put(tool: Headrace | Rclone, source: Path) -> Figures:
    tool.empty_bucket()
    return timed_alone(tool, source, lambda: tool.put(source), is_read=False)


def get(tool: Headrace | Rclone, source: Path, copy: Path) -> Figures:
    """Fetches what `put` stored, compares it, and removes the copy."""
    figures = timed_alone(tool, source, lambda: tool.get(copy, source.is_dir()), is_read=True)
    output(["diff", "--recursive", "--brief", source, copy])
    if copy.is_dir():
        shutil.rmtree(copy)
    else:
        copy.unlink()
    return figures


def timed_alone(tool: Headrace | Rclone, source: Path, work: Callable[[], None], is_read: bool) -> Figures:
    """Nobody pays for writing back what the one before left in the page cache."""
    os.sync()
    size = size_of(source)
    figures = metered([tool.server], partial(timed, size, work), is_read)
    return {ELAPSED: size / GIB / figures[THROUGHPUT], **figures}


@cache
def size_of(source: Path) -> int:
    return sum(file.stat().st_size for file in (source, *source.glob("*/*")) if file.is_file())


def make_file(path: Path, mib: int) -> Path:
    with path.open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(mib))
    return path


def make_folder(root: Path, count: int) -> Path:
    seeded = random.Random(1)
    for number in range(count):
        folder = root / str(number // FILES_PER_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.bin").write_bytes(seeded.randbytes(seeded.choice(SMALL_FILE_BYTES)))
    return root
