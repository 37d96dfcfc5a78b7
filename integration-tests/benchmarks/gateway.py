"""Signed GETs of the same objects from the S3 gateway and from MinIO, by wrk."""

import argparse
import json
import os
from functools import partial
from typing import Any

from cells import GIB, KIB, MIB, even
from lone_node import start_node
from minio import start_minio
from processes import LOOPBACK, free_port
from report import Report
from rounds import THROUGHPUT, Setup, metered
from web import random_urls

SECONDS = 0.5
# How many objects each has. The depth is the connections.
CELLS = {even(4 * KIB, 16): 512, even(MIB, 16): 128, even(64 * MIB, 2): 2}


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    files = setup.scratch / "files"
    files.mkdir()
    objects = {cell: [f"{cell.sizes[0]}-{number}" for number in range(CELLS[cell])] for cell in setup.chosen(CELLS)}
    for cell, names in objects.items():
        for name in names:
            (files / name).write_bytes(os.urandom(cell.sizes[0]))
    with start_node(setup, 2 * GIB, GIB) as node, start_minio(setup) as minio:
        node.cli("bucket", "create", "objects")
        node.cli("put", "-r", "objects/all", files)
        minio.rclone("copy", files, "minio:objects/all")
        keys, port = json.loads(node.cli("s3-credentials", "--json")), free_port()
        ours = signer(f"http://{LOOPBACK}:{port}", keys["access_key_id"], keys["secret_access_key"])
        theirs = signer(minio.env["RCLONE_CONFIG_MINIO_ENDPOINT"], *minio.credentials().values())
        words = [str(setup.binaries / "headrace"), "s3-gateway", f"--listen={LOOPBACK}:{port}"]
        with setup.host.serve("gateway", words, "listening", node.env) as gateway:
            stores = {"the S3 gateway": (ours, [gateway, node.server]), "MinIO": (theirs, [minio.server])}
            for cell, names in objects.items():
                contenders = {}
                for store, (s3, servers) in stores.items():
                    requests = ({"Bucket": "objects", "Key": f"all/{name}"} for name in names)
                    urls = [s3.generate_presigned_url("get_object", it) for it in requests]
                    contenders[store] = partial(metered, servers, partial(random_urls, setup, urls, cell.depth))
                contenders["the S3 gateway"]()  # fills the memory tier
                results = setup.interleave(contenders, cell.name)
                ratio = results["the S3 gateway"][THROUGHPUT] / results["MinIO"][THROUGHPUT]
                report.judge(report.compare("S3 GETs", cell.name, results), "gateway / MinIO", cell.name, ratio, 1)


def signer(endpoint: str, access_key: str, secret_key: str) -> Any:
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": access_key, "aws_secret_access_key": secret_key}
    return boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=Config(signature_version="s3v4"), **keys)
