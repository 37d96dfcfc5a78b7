"""`headrace put` and `get` of a large file and of a folder of small ones, beside rclone against MinIO."""

import argparse
import os
import random
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lone_node import Node, start_node
from minio import Minio, start_minio
from processes import output
from rounds import GIB, MIB, Contender, Figures, Setup, Target, interleave, judge, print_table, timed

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
    parser.add_argument("--transport", default="tcp", help="Headrace's transport")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    sources = {
        f"{arguments.file_mib} MiB file": make_file(setup.scratch / "large", arguments.file_mib),
        f"{arguments.files} files": make_folder(setup.scratch / "small", arguments.files),
    }
    capacity = GIB + 3 * (arguments.file_mib * MIB + arguments.files * SMALL_FILE_BYTES.stop) // 2
    with start_node(setup, capacity, memory_bytes=GIB) as node, start_minio(setup.scratch) as minio:
        node.env["HEADRACE_TRANSPORT"] = arguments.transport
        contenders: dict[str, Contender] = {}
        for name, source in sources.items():
            copy = setup.scratch / "copy"
            for tool in (Rclone(minio), Headrace(node)):
                contenders[f"put {name}, {tool.name}"] = partial(put, tool, source)
                contenders[f"get {name}, {tool.name}"] = partial(get, tool, source, copy)
        results = interleave(contenders, setup.rounds)
    cells = [f"{verb} {name}" for name in sources for verb in ("put", "get")]
    seconds = {name: figures["seconds"] for name, figures in results.items()}
    print_table("", dict(sorted(results.items())))
    return judge(
        Target(f"{cell}, speed-up", seconds[f"{cell}, rclone"] / seconds[f"{cell}, headrace"], SPEED_UP)
        for cell in cells
    )


class Headrace:
    name = "headrace"

    def __init__(self, node: Node) -> None:
        self.node = node

    def create_bucket(self) -> None:
        self.node.cli("bucket", "create", "files")

    def put(self, source: Path) -> None:
        self.node.cli("put", "files/data", source, *["-r"] * source.is_dir())

    def get(self, copy: Path, is_folder: bool) -> None:
        self.node.cli("get", "files/data", "-o", copy, *["-r"] * is_folder)

    def remove_bucket(self) -> None:
        self.node.cli("bucket", "rm", "--force", "files")


class Rclone:
    name = "rclone"

    def __init__(self, minio: Minio) -> None:
        self.minio = minio

    def create_bucket(self) -> None:
        self.minio.rclone("mkdir", "minio:files")

    def put(self, source: Path) -> None:
        self.minio.rclone("copyto", source, "minio:files/data", *RCLONE_FLAGS)

    def get(self, copy: Path, is_folder: bool) -> None:
        if is_folder:
            self.minio.rclone("copy", "minio:files/data/", copy, *RCLONE_FLAGS, "--s3-no-head-object")
        else:
            # On loopback one stream is several times as fast as the default four.
            self.minio.rclone("copyto", "minio:files/data", copy, *RCLONE_FLAGS, "--multi-thread-streams=0")

    def remove_bucket(self) -> None:
        self.minio.rclone("purge", "minio:files", "--checkers=16")


def put(tool: Headrace | Rclone, source: Path) -> Figures:
    tool.create_bucket()
    return timed_alone(lambda: tool.put(source))


def get(tool: Headrace | Rclone, source: Path, copy: Path) -> Figures:
    """Fetches what `put` stored, compares it, and clears both away."""
    figures = timed_alone(lambda: tool.get(copy, source.is_dir()))
    output(["diff", "--recursive", "--brief", source, copy])
    if copy.is_dir():
        shutil.rmtree(copy)
    else:
        copy.unlink()
    tool.remove_bucket()
    return figures


def timed_alone(work: Callable[[], None]) -> Figures:
    """Nobody pays for writing back what the one before left in the page cache."""
    os.sync()
    return timed(work)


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
