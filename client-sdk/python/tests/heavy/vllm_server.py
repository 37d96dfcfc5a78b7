"""`vllm serve` and `lmcache server` as processes on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import requests
from vllm_parts import serve_arguments

# Only so that a fault fails a test and does not hang it.
HANG_SECONDS = 600


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, pause_seconds=0.05):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_seconds)


@contextlib.contextmanager
def listening(program, arguments, port, variables, log):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output, process_group=0)

    def is_listening():
        assert process.poll() is None, f"{program} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening)
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # pytest shows it if the test fails.
        print(log.read_text())


class Answer(NamedTuple):
    tokens: list[int]
    cached_tokens: int


class Server:
    def __init__(self, model, port, log):
        self.model, self.url, self.log = str(model), f"http://127.0.0.1:{port}", log

    def post(self, path, **body):
        body = {"model": self.model, "temperature": 0, "ignore_eos": True, "return_token_ids": True} | body
        response = requests.post(self.url + path, json=body, stream="stream" in body, timeout=HANG_SECONDS)
        assert response.ok, response.text
        return response

    def answer(self, path, **body):
        reply = self.post(path, max_tokens=16, **body).json()
        details = reply["usage"].get("prompt_tokens_details") or {}
        return Answer(reply["choices"][0]["token_ids"], details.get("cached_tokens", 0))

    def complete(self, prompt):
        return self.answer("/v1/completions", prompt=prompt)

    def chat(self, text):
        return self.answer("/v1/chat/completions", messages=[{"role": "user", "content": text}])

    @contextlib.contextmanager
    def streaming(self, prompt, max_tokens):
        """Yields an iterator of tokens. Leaving the block aborts the request."""
        with self.post("/v1/completions", prompt=prompt, max_tokens=max_tokens, stream=True) as response:
            events = (line.removeprefix(b"data: ") for line in response.iter_lines() if line.startswith(b"data: {"))
            yield (token for event in events for token in json.loads(event)["choices"][0]["token_ids"])

    def waiting_requests(self):
        metrics = requests.get(f"{self.url}/metrics", timeout=HANG_SECONDS).text
        return float(re.search(r"^vllm:num_requests_waiting\{.*\} (.*)", metrics, re.MULTILINE)[1])


@contextlib.contextmanager
def serving(model, variables, folder, **options):
    port = free_port()
    log = folder / f"vllm-{port}.log"
    with listening("vllm", serve_arguments(model, port, options), port, variables, log):
        server = Server(model, port, log)
        assert requests.get(f"{server.url}/health", timeout=HANG_SECONDS).ok
        yield server
