"""Loads a model onto the CPU, beside a raw get of its files and the Run:ai streamer on MinIO. It needs torch."""

import argparse
import os
from functools import partial
from typing import Any

from cells import GIB
from lone_node import start_node
from minio import Minio, start_minio
from python_overhead import import_built_package
from report import Report
from rounds import THROUGHPUT, Contender, Setup, timed

STREAMER = "Run:ai streamer, MinIO"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hidden", type=int, default=2048, help="the model's width")
    parser.add_argument("--layers", type=int, default=12, help="its depth")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    import_built_package(setup.binaries)
    import models

    import headrace.weights

    model = models.make_model(setup.scratch / "model", arguments.hidden, arguments.layers, "cpu")
    quarter = models.columns(model, 4)
    with start_node(setup, 3 * model.size + GIB, 2 * model.size + GIB) as node, start_minio(setup) as minio:
        node.cli("bucket", "create", "job")
        node.cli("put", "-r", "job/model/", model.folder)
        minio.rclone("copy", model.folder, "minio:data/model")
        keys = [f"model/{path.name}" for path in model.files()]
        os.environ.update(node.as_job.env)
        contenders: dict[str, Contender] = {STREAMER: partial(model.time, partial(stream, minio, keys))}
        for name, transport in setup.transports.items():
            bucket = headrace.Client(transport=transport).bucket("job")
            load = partial(headrace.weights.load, bucket, "model")
            contenders |= {
                f"{name}, raw get": partial(timed, model.size, partial(get_files, bucket, keys)),
                f"{name}, load": partial(model.time, load),
                f"{name}, load of a quarter of the columns": partial(
                    model.time, partial(load, select=quarter), quarter
                ),
            }
        # Fills the node's memory and the page cache, and touches the memory that the loads take.
        for measure in contenders.values():
            measure()
        results = setup.interleave(contenders)
    load_name = f"{model.size / GIB:.1f} GiB"
    title = report.compare("A model onto the CPU", load_name, results)
    rates = {name: figures[THROUGHPUT] for name, figures in results.items()}
    for name in setup.transports:
        whole = rates[f"{name}, load"]
        report.judge(title, f"{name}, load ÷ raw get", load_name, whole / rates[f"{name}, raw get"], 0.9)
        report.judge(title, f"{name}, load ÷ streamer", load_name, whole / rates[STREAMER], 2)
        share = whole / rates[f"{name}, load of a quarter of the columns"]
        report.judge(title, f"{name}, a quarter's time ÷ the whole's", load_name, share, 1, at_most=True)


def get_files(bucket: Any, keys: list[str]) -> list[Any]:
    """Into new memory, as a load is."""
    return list(bucket.get_many(keys))


def stream(minio: Minio, keys: list[str]) -> dict[str, Any]:
    endpoint = minio.env["RCLONE_CONFIG_MINIO_ENDPOINT"]
    os.environ.update(minio.credentials(), AWS_ENDPOINT_URL=endpoint, AWS_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files([f"s3://data/{key}" for key in keys])
        # Without a memory limit, which is the default for object stores, its tensors stay valid and need no copy.
        return dict(streamer.get_tensors())
