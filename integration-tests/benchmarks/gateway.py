"""Signed GETs of the same objects from the S3 gateway and from MinIO, by wrk."""

import argparse
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from lone_node import start_node
from minio import start_minio
from processes import LOOPBACK, BenchmarkError, free_port, output, server
from rounds import GIB, MIB, THROUGHPUT, Figures, Setup, Target, interleave, judge, print_table

# An object's size, how many of them there are, and the connections.
CELLS = {"4 KiB x16": (4096, 512, 16), "1 MiB x16": (MIB, 128, 16), "64 MiB x2": (64 * MIB, 2, 2)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=int, default=2, help="the length of one measurement")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    files = setup.scratch / "files"
    files.mkdir()
    for size, count, _ in CELLS.values():
        for number in range(count):
            (files / f"{size}-{number}").write_bytes(os.urandom(size))
    port, log = free_port(), setup.scratch / "gateway.log"
    with start_node(setup, capacity_bytes=2 * GIB, memory_bytes=GIB) as node, start_minio(setup.scratch) as minio:
        node.cli("bucket", "create", "objects")
        node.cli("put", "-r", "objects/all", files)
        minio.rclone("copy", files, "minio:objects/all")
        ours = json.loads(node.cli("s3-credentials", "--json"))
        theirs = [
            minio.env[f"RCLONE_CONFIG_MINIO_{name}"] for name in ("ENDPOINT", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
        ]
        signers = {
            "gateway": signer(f"http://{LOOPBACK}:{port}", ours["access_key_id"], ours["secret_access_key"]),
            "MinIO": signer(*theirs),
        }
        words = [str(node.command), "s3-gateway", f"--listen={LOOPBACK}:{port}"]
        rates: dict[str, Figures] = {name: {} for name in signers}
        with server(words, log, lambda: "listening" in log.read_text(), node.env):
            for cell, (size, count, connections) in CELLS.items():
                contenders = {}
                for name, s3 in signers.items():
                    script = write_script(setup.scratch / f"{name}.lua", s3, size, count)
                    flags = [f"--script={script}", f"--connections={connections}", f"--duration={arguments.seconds}s"]
                    contenders[name] = functools.partial(wrk, [*flags, s3.meta.endpoint_url], size)
                for name, figures in interleave(contenders, setup.rounds).items():
                    rates[name][cell] = figures[THROUGHPUT] * GIB / size
    print_table("GETs per second", rates)
    return judge(Target(f"{cell}, gateway / MinIO", rates["gateway"][cell] / rates["MinIO"][cell], 1) for cell in CELLS)


def signer(endpoint: str, access_key: str, secret_key: str) -> Any:
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": access_key, "aws_secret_access_key": secret_key}
    return boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=Config(signature_version="s3v4"), **keys)


def write_script(path: Path, s3: Any, size: int, count: int) -> Path:
    """A wrk script that asks for the objects at random."""
    keys = (f"all/{size}-{number}" for number in range(count))
    urls = (s3.generate_presigned_url("get_object", {"Bucket": "objects", "Key": key}) for key in keys)
    paths = ",".join(json.dumps(url.removeprefix(s3.meta.endpoint_url)) for url in urls)
    path.write_text(f"paths = {{{paths}}}\nrequest = function() return wrk.format(nil, paths[math.random(#paths)]) end")
    return path


def wrk(flags: list[str], size: int) -> Figures:
    report = output(["wrk", "--threads=1", "--timeout=30s", *flags])
    rate = re.search(r"Requests/sec:\s+([\d.]+)", report)
    if not rate or "Non-2xx" in report or "Socket errors" in report:
        raise BenchmarkError(f"some GETs failed:\n{report}")
    return {THROUGHPUT: float(rate[1]) * size / GIB}
