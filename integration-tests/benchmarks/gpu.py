"""Gets, puts and a model's load on GPU 0, beside a pinned copy, safetensors and InstantTensor. It needs torch."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from cells import GIB, KIB, MIB, Cell, even
from lone_node import start_node
from processes import BenchmarkError
from python_overhead import import_built_package
from report import Report
from rounds import THROUGHPUT, Contender, Figures, Setup

SECONDS, ROUNDS = 0.2, 3
CELLS = [even(4 * KIB, 1), even(128 * KIB, 256), even(1_500_001, 50), even(300_000_007, 1), even(GIB, 1)]
LARGE_BYTES = 64 * MIB
PINNED_COPY = "pinned copy to the GPU"
OTHER_LOADERS = {"safetensors": 2, "InstantTensor": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hidden", type=int, default=4096, help="the model's width")
    parser.add_argument("--layers", type=int, default=16, help="its depth")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    import_built_package(setup.binaries)
    import models
    import torch

    if not torch.cuda.is_available():
        raise BenchmarkError("torch finds no GPU")
    print(f"on {torch.cuda.get_device_name(0)}")
    if cells := setup.chosen(CELLS):
        with start_node(setup, 16 * GIB, 4 * GIB) as node:
            node.cli("bucket", "create", "job")
            os.environ.update(node.as_job.env)
            for cell in cells:
                measure_calls(setup, cell, report)
    places = [place for place in ("model from the drive", "model from memory") if setup.only in place]
    if places:
        model = models.make_model(setup.scratch / "model", arguments.hidden, arguments.layers, "cuda")
        for place in places:
            measure_loads(setup, model, place, report)


def measure_calls(setup: Setup, cell: Cell, report: Report) -> None:
    import torch

    import headrace

    (size,), keys = cell.sizes, [f"{cell.name}/{number}" for number in range(cell.depth)]
    source = torch.randint(256, (cell.depth, size), dtype=torch.uint8, device="cuda")
    on_gpu, pinned = torch.empty_like(source), source.cpu().pin_memory()

    def copy() -> None:
        on_gpu.copy_(pinned, non_blocking=True)
        torch.cuda.synchronize()

    def checked_get(bucket: Any) -> Figures:
        on_gpu.zero_()
        figures = timed(partial(bucket.get_many_into, keys, list(on_gpu)))
        if not torch.equal(on_gpu, source):
            raise BenchmarkError("a get brought other bytes than were put")
        return figures

    timed = partial(repeat, source.nbytes, setup.seconds)
    gets: dict[str, Contender] = {PINNED_COPY: partial(timed, copy)}
    puts: dict[str, Contender] = {}
    for name, transport in setup.transports.items():
        client = headrace.Client(transport=transport)
        bucket, memory = client.bucket("job"), client.allocate(source.nbytes)
        memory[:] = memoryview(pinned.numpy()).cast("B")
        on_host = [memory[start : start + size] for start in range(0, len(memory), size)]
        puts[f"{name}, from the host"] = partial(timed, partial(bucket.put_many, dict(zip(keys, on_host, strict=True))))
        puts[f"{name}, from the GPU"] = partial(timed, partial(bucket.put_many, dict(zip(keys, source, strict=True))))
        gets[f"{name}, into the host"] = partial(timed, partial(bucket.get_many_into, keys, on_host))
        gets[f"{name}, into the GPU"] = partial(checked_get, bucket)
    report.compare("Puts", cell.name, setup.interleave(puts, cell.name))
    results = setup.interleave(gets, cell.name)
    title = report.compare("Gets from the node's memory", cell.name, results)
    for name in setup.transports:
        limit = min(results[PINNED_COPY][THROUGHPUT], results[f"{name}, into the host"][THROUGHPUT])
        ratio = results[f"{name}, into the GPU"][THROUGHPUT] / limit
        report.judge(title, f"{name}, GPU ÷ the lower limit", cell.name, ratio, 0.8, applies=size >= LARGE_BYTES)
    bucket.delete_many(keys)


def repeat(size: int, seconds: float, call: Callable[[], object]) -> Figures:
    """For a call that moves `size` bytes. The first is not timed."""
    call()
    started, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < seconds:
        call()
        count += 1
    return {THROUGHPUT: count * size / GIB / elapsed}


def measure_loads(setup: Setup, model: Any, place: str, report: Report) -> None:
    import models
    import torch

    import headrace.weights

    is_cold = place.endswith("drive")

    def load(transport: str, select: Any = None) -> Any:
        with headrace.Client(transport=transport) as client:
            return headrace.weights.load(client.bucket("job"), "model", device="cuda", select=select)

    def as_at_start(*how: Any) -> Figures:
        """A job loads its model once, so each load makes its own client and gets its memory from the driver."""
        torch.cuda.empty_cache()
        if is_cold:
            model.leave_page_cache()
        figures: Figures = model.time(*how)
        return figures

    contenders: dict[str, Contender] = {"safetensors": partial(as_at_start, partial(load_safetensors, model))}
    try:
        import instanttensor
    except ImportError:
        print("warning: InstantTensor is not installed, and is left out")
    else:
        # Its default for a drive is direct I/O, which would not use the page cache.
        backends = {"": None} if is_cold else {", io_uring": "URING_BUFFERED", ", mmap": "MMAP"}
        for name, backend in backends.items():
            options = {"backend": instanttensor.Backend[backend]} if backend else {}
            loader = partial(load_instanttensor, instanttensor, model, options)
            contenders[f"InstantTensor{name}"] = partial(as_at_start, loader)
    eighth = models.columns(model, 8)
    for name, transport in setup.transports.items():
        contenders[f"Headrace, {name}"] = partial(as_at_start, partial(load, transport))
        contenders[f"Headrace, {name}, ⅛ of the columns"] = partial(
            as_at_start, partial(load, transport, eighth), eighth
        )

    with start_node(setup, 2 * model.size, 512 * MIB if is_cold else model.size * 3 // 2 + GIB) as node:
        node.cli("bucket", "create", "job")
        node.cli("put", "-r", "job/model/", model.folder)
        os.environ.update(node.as_job.env)
        if not is_cold:
            load_safetensors(model)
            load("tcp")
        results = setup.interleave(contenders, place)
    title = report.compare(f"A model of {model.size / GIB:.1f} GiB onto the GPU", place, results)
    for other, target in OTHER_LOADERS.items():
        if rates := [figures[THROUGHPUT] for name, figures in results.items() if name.startswith(other)]:
            for name in setup.transports:
                ratio = results[f"Headrace, {name}"][THROUGHPUT] / max(rates)
                report.judge(title, f"{name} ÷ {other}", place, ratio, target, applies=name == "same host")


def load_safetensors(model: Any) -> dict[str, Any]:
    import safetensors.torch

    return {
        name: tensor for path in model.files() for name, tensor in safetensors.torch.load_file(path, "cuda").items()
    }


def load_instanttensor(instanttensor: Any, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    with instanttensor.safe_open(list(map(str, model.files())), framework="pt", device=0, **options) as files:
        return dict(files.tensors())
