"""The Python package and its adapters beside the Rust SDK, from one thread, with objects in the node's memory."""

import argparse
import asyncio
import functools
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cells import GIB, MIB, ROUND, even
from lone_node import Node, start_node
from processes import BenchmarkError, Words, output
from report import Report
from rounds import THROUGHPUT, Contender, Figures, Setup

SECONDS = 0.1
CELLS = [*ROUND, even(64 * MIB, 1)]
WORKING_SET_BYTES = 64 * MIB
MAX_OBJECTS = 1024
PACKAGE = Path(__file__).resolve().parents[2] / "client-sdk/python"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--transport", choices=["tcp", "local"], default="tcp", help="for both sides")
    parser.add_argument("--engines", action="store_true", help="also the adapters for LMCache and SGLang")


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    import_built_package(setup.binaries)
    import python_callers

    title = "share of the Rust SDK's rate"
    with start_node(setup, 4 * GIB, GIB) as node:
        node.env["HEADRACE_TRANSPORT"] = arguments.transport
        os.environ.update(node.env)
        for cell in setup.chosen(CELLS):
            (size,), batch = cell.sizes, cell.depth
            objects = min(WORKING_SET_BYTES // size, MAX_OBJECTS)
            with python_callers.Cell(size, batch, objects, arguments.engines) as callers:
                contenders: dict[str, Contender] = {}
                for name, row in callers.rows.items():
                    baseline: Words = [row.baseline, row.bucket, size, batch, objects, str(setup.seconds)]
                    contenders[f"Rust {row.baseline}"] = functools.partial(rust, setup, node, baseline)
                    contenders[name] = functools.partial(repeat, row.call, callers.batches, size, setup.seconds)
                rates = {name: found[THROUGHPUT] for name, found in setup.interleave(contenders, cell.name).items()}
            for name, rate in rates.items():
                report.details.setdefault(THROUGHPUT, {}).setdefault(name, {})[cell.name] = rate
            for name, row in callers.rows.items():
                ratio = rates[name] / rates[f"Rust {row.baseline}"]
                report.judge(title, name, cell.name, ratio, row.target, applies=batch > 1 or size >= MIB)


def import_built_package(binaries: Path) -> None:
    """The source tree, with the native module of this build."""
    library = binaries / "libheadrace_python.so"
    loader = importlib.machinery.ExtensionFileLoader("headrace._native", str(library))
    if not library.exists():
        raise BenchmarkError(f"{library} is missing; build headrace-python")
    sys.modules[loader.name] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    )
    loader.exec_module(sys.modules[loader.name])
    sys.path.insert(0, str(PACKAGE))


def rust(setup: Setup, node: Node, words: Words) -> Figures:
    return {THROUGHPUT: float(output([setup.binaries / "examples/timed_calls", *words], node.env))}


def repeat(call: Callable[[list[str]], Any], batches: list[list[str]], size: int, seconds: float) -> Figures:
    endless = itertools.cycle(batches)

    async def calls_per_second(stretch: float) -> float:
        started, calls = time.perf_counter(), 0
        while time.perf_counter() - started < stretch:
            found = call(next(endless))
            if not (found if isinstance(found, bool) else await found):
                raise BenchmarkError("an object is missing")
            calls += 1
        return calls / (time.perf_counter() - started)

    # The first stretch connects and warms up.
    asyncio.run(calls_per_second(seconds / 4))
    return {THROUGHPUT: asyncio.run(calls_per_second(seconds)) * len(batches[0]) * size / GIB}
