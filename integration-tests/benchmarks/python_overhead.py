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

from lone_node import Node, start_node
from processes import BenchmarkError, Words, output
from rounds import GIB, MIB, THROUGHPUT, Contender, Figures, Setup, Target, interleave, judge, print_table

KIB = 1 << 10
CELLS = [(4 * KIB, 1), (4 * KIB, 64), (128 * KIB, 32), (MIB, 1), (MIB, 16), (16 * MIB, 2), (64 * MIB, 1)]
WORKING_SET_BYTES = 64 * MIB
MAX_OBJECTS = 1024
PACKAGE = Path(__file__).resolve().parents[2] / "client-sdk/python"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one measurement")
    parser.add_argument("--transport", choices=["tcp", "local"], default="tcp", help="for both sides")
    parser.add_argument("--only", default="", help="measure only the rows whose name holds this")
    parser.add_argument("--sglang", action="store_true", help="also SGLang; set PYTHON to an interpreter that has it")


def run(setup: Setup, arguments: argparse.Namespace) -> bool:
    import_built_package(setup.binaries / "libheadrace_python.so")
    import python_callers

    ratios: dict[str, Figures] = {}
    targets = []
    with start_node(setup, capacity_bytes=8 * GIB, memory_bytes=GIB) as node:
        node.env["HEADRACE_TRANSPORT"] = arguments.transport
        os.environ.update(node.env)
        for size, batch in CELLS:
            column = f"{size // KIB} KiB x{batch}" if size < MIB else f"{size // MIB} MiB x{batch}"
            objects = min(WORKING_SET_BYTES // size, MAX_OBJECTS)
            with python_callers.Cell(size, batch, objects, arguments.sglang) as cell:
                rows = {name: row for name, row in cell.rows.items() if arguments.only in name}
                contenders: dict[str, Contender] = {}
                for name, row in rows.items():
                    baseline: Words = [row.baseline, row.bucket, size, batch, objects, str(arguments.seconds)]
                    contenders[f"Rust {row.baseline}"] = functools.partial(rust, setup, node, baseline)
                    contenders[name] = functools.partial(repeat, row.call, cell.batches, size, arguments.seconds)
                rates = {name: found[THROUGHPUT] for name, found in interleave(contenders, setup.rounds).items()}
            for name, rate in rates.items():
                if name not in rows:
                    ratios.setdefault(f"{name}, {THROUGHPUT}", {})[column] = rate
                    continue
                ratio = ratios.setdefault(name, {})[column] = rate / rates[f"Rust {rows[name].baseline}"]
                if batch > 1 or size >= MIB:
                    targets.append(Target(f"{name}, {column}", ratio, rows[name].target))
    print_table("share of the Rust SDK", ratios)
    return judge(target for target in targets if not target.is_met())


def import_built_package(library: Path) -> None:
    """The source tree, with the native module of this build."""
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
