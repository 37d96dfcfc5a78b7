"""`vllm serve` on the CPU, with this build's plug-ins. It is set up as the heavy tests set it up."""

import importlib
import json
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

from cells import MIB
from processes import LOOPBACK, BenchmarkError, Variables, free_port
from python_overhead import PACKAGE
from rounds import Setup

START_TIMEOUT_S = 600
# Left to adapt these, glibc gives memory back after each layer in some processes and not in others. The page faults
# then make one engine a tenth slower than the next.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB), "MALLOC_TRIM_THRESHOLD_": str(1024 * MIB)}


class FirstToken(NamedTuple):
    token: int
    seconds: float
    # Of the prompt.
    cached_tokens: int


@dataclass(frozen=True)
class Engine:
    port: int

    def first_token(self, prompt: Sequence[int]) -> FirstToken:
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        url, headers = f"http://{LOOPBACK}:{self.port}/v1/completions", {"Content-Type": "application/json"}
        request, opener = Request(url, json.dumps(body).encode(), headers), build_opener(ProxyHandler({}))
        started = time.monotonic()
        with opener.open(request) as response:
            reply = json.load(response)
        seconds = time.monotonic() - started
        details = reply["usage"].get("prompt_tokens_details") or {}
        return FirstToken(reply["choices"][0]["token_ids"][0], seconds, details.get("cached_tokens", 0))


class Vllm:
    def __init__(self, setup: Setup) -> None:
        # An engine has processes of its own, so the package and its native module must be files on their path.
        path, library = setup.scratch / "python", setup.binaries / "libheadrace_python.so"
        if not library.exists():
            raise BenchmarkError(f"{library} is missing; build headrace-python")
        shutil.copytree(PACKAGE / "headrace", path / "headrace", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        (path / "headrace/_native.abi3.so").symlink_to(library)
        sys.path.insert(0, str(PACKAGE))
        self._parts: Any = importlib.import_module("tests.heavy.vllm_parts")
        self._parts.declare_plugins(path)
        self._parts.declare_vllm(path)
        self._host = setup.host
        folders = {"PYTHONPATH": str(path), "VLLM_CACHE_ROOT": str(setup.scratch / "vllm")}
        self._env = self._parts.VARIABLES | STEADY_MALLOC | folders
        self.model_name: str = self._parts.SMALL_MODEL
        self.model_folder: Path = self._parts.download(self.model_name)

    @contextmanager
    def serve(self, model: str | Path, env: Variables, **options: object) -> Iterator[Engine]:
        port = free_port()
        words = [Path(sys.executable).with_name("vllm"), *self._parts.serve_arguments(model, port, options)]
        with self._host.serve(f"vllm-{port}", words, "Application startup complete", self._env | env, START_TIMEOUT_S):
            yield Engine(port)
