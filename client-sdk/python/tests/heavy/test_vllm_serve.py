"""`vllm serve`, as users start it, with real models on the CPU. Every engine is a fresh set of processes."""

import itertools
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from local_node import running_node
from vllm_parts import SMALL_MODEL, VARIABLES, connector, declare_plugins, declare_vllm, download, upload
from vllm_server import free_port, listening, serving, wait_until

# In bfloat16, a prompt that is computed in other pieces is rounded in other ways, which can change a token.
SMALL = {"dtype": "float32", "max_model_len": 4096}
BLOCK_TOKENS = 128
QUESTION = "What is a headrace?"


def story(seed, sentences):
    """About ten tokens a sentence. What follows it depends on its first line."""
    chance = random.Random(seed)
    names, things = ["Ada", "Bo", "Cy", "Di", "Ed"], ["apples", "boats", "coins", "drums", "eggs"]
    lines = [f"{chance.choice(names)} has {chance.randrange(99)} {chance.choice(things)}." for _ in range(sentences)]
    return f"The password is {chance.randrange(10**8)}. {' '.join(lines)} The password is"


PROMPTS = [story(0, 230), story(1, 60), story(2, 60), story(3, 60)]


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    declare_vllm(folder / "plugins")
    path = [declare_plugins(folder / "plugins"), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    return VARIABLES | {"PYTHONPATH": os.pathsep.join(path), "VLLM_CACHE_ROOT": str(folder / "cache")}


@pytest.fixture(scope="module")
def expected(variables, tmp_path_factory):
    """From a folder, with no part of Headrace."""
    plain = variables | {"VLLM_PLUGINS": ""}
    with serving(download(SMALL_MODEL), plain, tmp_path_factory.mktemp("plain"), **SMALL) as server:
        tokens = {prompt: server.complete(prompt).tokens for prompt in PROMPTS}
        assert len(set(map(tuple, tokens.values()))) == len(PROMPTS)
        return tokens | {QUESTION: server.chat(QUESTION).tokens}


@pytest.fixture
def cache():
    with running_node("2GiB") as node, node.client() as client:
        client.create_bucket("models")
        client.create_bucket("kv", immutable=True)
        yield node


def count_keys(bucket):
    return sum(1 for _ in bucket.list())


def test_a_model_is_served_from_a_bucket_and_a_fresh_engine_reuses_prefixes_until_the_cache_dies(
    cache, variables, expected, tmp_path
):
    url, kv = upload(cache.client().bucket("models"), "small", download(SMALL_MODEL)), cache.client().bucket("kv")
    options = SMALL | {"load_format": "headrace", "kv_transfer_config": connector()}
    with serving(url, variables | cache.variables, tmp_path, **options) as first:
        assert first.chat(QUESTION).tokens == expected[QUESTION]
        assert [first.complete(prompt) for prompt in PROMPTS] == [(expected[prompt], 0) for prompt in PROMPTS]
    assert count_keys(kv) >= 1500 // BLOCK_TOKENS

    # Without the first one's copy of the config, too. It runs one request at a time, so that others can be held up.
    fresh = variables | cache.variables | {"VLLM_CACHE_ROOT": str(tmp_path / "fresh")}
    with serving(url, fresh, tmp_path, max_num_seqs=1, **options) as second, ThreadPoolExecutor() as threads:
        tokens, cached_tokens = second.complete(PROMPTS[0])
        assert tokens == expected[PROMPTS[0]] and cached_tokens > 1500 - BLOCK_TOKENS

        with second.streaming(PROMPTS[1], max_tokens=3000) as running:
            tokens = [next(running)]
            # A request's blocks are looked up when it arrives, and loaded when its turn comes.
            held_up = threads.submit(second.complete, PROMPTS[2])
            wait_until(lambda: second.waiting_requests() == 1)
            cache.kill()
            assert tokens + list(itertools.islice(running, 15)) == expected[PROMPTS[1]]
        assert held_up.result().tokens == expected[PROMPTS[2]]
        assert "Recovered from KV load failure" in second.log.read_text()
        assert second.complete(PROMPTS[3]) == (expected[PROMPTS[3]], 0)


def test_a_fresh_engine_reuses_prefixes_through_lmcache_until_the_cache_dies(cache, variables, expected, tmp_path):
    url, kv = upload(cache.client().bucket("models"), "small", download(SMALL_MODEL)), cache.client().bucket("kv")
    variables, port = variables | cache.variables, free_port()
    adapter = {"type": "plugin", "module_path": "headrace.lmcache", "class_name": "HeadraceAdapter"}
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {free_port()} --disable-observability"
    flags += " --l1-size-gb 0.5 --eviction-policy LRU --supported-transfer-mode auto --l2-adapter"
    arguments = ["server", *flags.split(), json.dumps(adapter | {"adapter_params": {"namespace": "small"}})]
    settings = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    options = SMALL | {"kv_transfer_config": connector(**settings) | {"kv_connector": "LMCacheMPConnector"}}

    def lmcache():
        return listening("lmcache", arguments, port, variables, tmp_path / "lmcache.log")

    chunk_tokens = 256
    with lmcache(), serving(url, variables, tmp_path, **options) as first:
        assert [first.complete(prompt) for prompt in PROMPTS[:2]] == [(expected[prompt], 0) for prompt in PROMPTS[:2]]
        wait_until(lambda: count_keys(kv) > 1536 // chunk_tokens)
    with lmcache(), serving(url, variables, tmp_path, **options) as second:
        tokens, cached_tokens = second.complete(PROMPTS[0])
        assert tokens == expected[PROMPTS[0]] and cached_tokens > 1500 - chunk_tokens
        cache.kill()
        assert second.complete(PROMPTS[1]) == (expected[PROMPTS[1]], 0)


def test_the_blocks_of_a_model_from_the_hub_are_named_by_its_commit(cache, variables, expected, tmp_path):
    commit, kv = download(SMALL_MODEL).name, cache.client().bucket("kv")
    with serving(SMALL_MODEL, variables | cache.variables, tmp_path, kv_transfer_config=connector(), **SMALL) as server:
        assert server.complete(PROMPTS[1]) == (expected[PROMPTS[1]], 0)
        wait_until(lambda: count_keys(kv))
    assert {tuple(entry.name.split("/")[:2]) for entry in kv.list()} == {("vllm", commit)}


@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_share_their_blocks_and_compute_what_one_of_them_lost(cache, variables, tmp_path, parallelism):
    # The small model's nine heads cannot be halved.
    url = upload(cache.client().bucket("models"), "gpt2", download("distilbert/distilgpt2"))
    kv, variables = cache.client().bucket("kv"), variables | cache.variables
    options = {"dtype": "float32", parallelism: 2, "kv_transfer_config": connector()}
    if parallelism == "pipeline_parallel_size":
        options["worker_cls"] = "vllm_worker.WarmedWorker"
    prompts = [[*range(start, start + 400), *range(start, start + 20)] for start in (1000, 2000)]
    with serving(url, variables, tmp_path, **options) as first:
        kept = first.complete(prompts[0])
        wait_until(lambda: count_keys(kv) == 2 * 3)
        earlier = {entry.name for entry in kv.list()}
        lost = first.complete(prompts[1])
    assert kept.cached_tokens == lost.cached_tokens == 0 and kept.tokens != lost.tokens
    later = sorted({entry.name for entry in kv.list()} - earlier)
    assert len(later) == 2 * 3 and len({key.rpartition("/")[0] for key in later}) == 2

    # A lookup still finds this block, and then only one of the ranks fails to load it.
    kv.delete(later[0])
    kv.put(later[0], b"too short")
    with serving(url, variables, tmp_path, **options) as second:
        assert second.complete(prompts[0]) == (kept.tokens, 3 * BLOCK_TOKENS)
        assert second.complete(prompts[1]).tokens == lost.tokens
        assert "Recovered from KV load failure" in second.log.read_text()
