"""Time to the first token of a real vLLM on the CPU, when a fresh engine takes a prefix from Headrace. It needs vLLM."""

import argparse
import random
import time
from collections.abc import Iterator
from functools import partial

from cells import GIB, MIB
from lone_node import Node, start_node
from processes import BenchmarkError
from report import Report
from rounds import Contender, Figures, Setup
from vllm_engine import Engine, Vllm

PREFIX_TOKENS, QUESTION_TOKENS = 1500, 20
# vLLM's default on the CPU. Only whole blocks are shared.
BLOCK_TOKENS = 128
PREFIX_BLOCKS = PREFIX_TOKENS // BLOCK_TOKENS
# Room for the KV blocks of one prompt.
PROMPT_BYTES = 80 * MIB
SAVE_TIMEOUT_S = 60
# Many CPUs emulate bfloat16, which would slow the recomputing and so flatter the cache. float32 also doubles the bytes.
OPTIONS = {"dtype": "float32", "max_model_len": 4096, "block_size": BLOCK_TOKENS}
CONNECTOR = {"kv_connector": "HeadraceConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"bucket": "job"}}
MILLISECONDS, CACHED = "ms", "tokens not computed"
RECOMPUTED, OWN = "recomputed, without the connector", "prefix in the engine's own memory"
HIT, MISS = "prefix from Headrace, TCP", "recomputed after a miss, and saved"


def run(setup: Setup, arguments: argparse.Namespace, report: Report) -> None:
    vllm = Vllm(setup)
    # An engine keeps what it has seen, so each round needs new prefixes. One more round warms up.
    count = setup.rounds + 1
    stored, unseen = ([words(PREFIX_TOKENS) for _ in range(count)] for _ in range(2))
    prompts = [prefix + words(QUESTION_TOKENS) for prefix in stored]
    size = GIB + 2 * count * PROMPT_BYTES
    with start_node(setup, 2 * size, size) as node:
        node.cli("bucket", "create", "job", "--immutable")
        node.cli("put", "-r", "job/model/", vllm.model_folder)
        env = node.as_job.env | {"HEADRACE_TRANSPORT": "tcp"}
        with_connector = partial(vllm.serve, "headrace://job/model", env, kv_transfer_config=CONNECTOR, **OPTIONS)
        with with_connector() as first:
            for prefix in stored:
                save(node, first, prefix + words(QUESTION_TOKENS))
        with with_connector() as fresh, vllm.serve(vllm.model_folder, {"VLLM_PLUGINS": ""}, **OPTIONS) as plain:
            tokens: dict[tuple[int, ...], int] = {}
            contenders: dict[str, Contender] = {
                RECOMPUTED: partial(ask, plain, iter(prompts), 0, tokens),
                OWN: partial(ask, plain, iter(prompts), PREFIX_BLOCKS, tokens),
                HIT: partial(ask, fresh, iter(prompts), PREFIX_BLOCKS, tokens),
                MISS: lambda: save(node, fresh, unseen.pop() + words(QUESTION_TOKENS)),
            }
            for measure in contenders.values():
                measure()
            results = setup.interleave(contenders, heading=MILLISECONDS)
    load = f"{PREFIX_TOKENS:,} + {QUESTION_TOKENS} tokens"
    title = report.compare(f"First token of {vllm.model_name.partition('/')[2]}", load, results, MILLISECONDS)
    share = results[HIT][MILLISECONDS] / results[RECOMPUTED][MILLISECONDS]
    report.judge(title, "from Headrace ÷ recomputed", load, share, 0.333, at_most=True)


def words(count: int) -> list[int]:
    """What the tokens are does not change how long they take."""
    return random.choices(range(1000, 30_000), k=count)


def ask(engine: Engine, prompts: Iterator[list[int]], blocks: int, tokens: dict[tuple[int, ...], int]) -> Figures:
    """The engine must find `blocks` of the next prompt cached, and answer as any before it did in `tokens`."""
    prompt = next(prompts)
    answer = engine.first_token(prompt)
    if answer.cached_tokens != blocks * BLOCK_TOKENS:
        raise BenchmarkError(f"{answer.cached_tokens} tokens were cached, and not {blocks * BLOCK_TOKENS}")
    if tokens.setdefault(tuple(prompt), answer.token) != answer.token:
        raise BenchmarkError("a cached prefix changed the first token")
    return {MILLISECONDS: 1e3 * answer.seconds, CACHED: answer.cached_tokens}


def save(node: Node, engine: Engine, prompt: list[int]) -> Figures:
    """Waits for the blocks afterwards, so that saving them does not slow the next contender."""
    expected = count_keys(node) + PREFIX_BLOCKS
    figures = ask(engine, iter([prompt]), 0, {})
    deadline = time.monotonic() + SAVE_TIMEOUT_S
    while count_keys(node) < expected:
        if time.monotonic() > deadline:
            raise BenchmarkError("the engine did not save a prompt's blocks")
        time.sleep(0.05)
    return figures


def count_keys(node: Node) -> int:
    return len(node.cli("ls", "-r", "job").splitlines())
