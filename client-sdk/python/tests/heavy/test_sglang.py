"""Moving the pages of every kind of pool, through SGLang's own controller."""

import contextlib
import json
import random
import re

import pytest
import torch
from local_node import ROOT
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig, PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang_parts import (
    EXTRA_CONFIG,
    PAGE_TOKENS,
    Engine,
    compressed_host_pool,
    fill,
    indexer_host_pool,
    mamba_host_pool,
    mha_host_pool,
    mla_host_pool,
    page,
    page_hashes,
    process,
    slots,
    storage,
)

TOKENS = list(range(6 * PAGE_TOKENS))
KEYS = page_hashes(TOKENS)
TRAILING, BLOCKS = PoolHitPolicy.TRAILING_PAGES, PoolHitPolicy.BLOCK_GROUPS


@pytest.fixture(autouse=True)
def scheduler_process():
    with process():
        yield


@pytest.fixture
def options(node):
    return {"bucket": node.new_bucket(immutable=True), "time_limit": 60, **node.options}


@pytest.fixture
def start(options):
    """Starts an engine whose pools are full of random bytes, or of zeros."""
    with contextlib.ExitStack() as stack:

        def start(makers, is_random=False, **more):
            pools = {name: fill(make(), is_random) for name, make in makers.items()}
            return stack.enter_context(contextlib.closing(Engine(pools, **options | more)))

        yield start


def pages(count):
    return TOKENS[: count * PAGE_TOKENS]


def assert_moved(writer, reader, name, targets_by_source):
    """The reader's pool has these pages of the writer's, and nothing else."""
    ours, theirs = writer.pools[name], reader.pools[name]
    for source, target in targets_by_source.items():
        assert page(ours, source).any() and torch.equal(page(theirs, target), page(ours, source))
    assert not any(page(theirs, other).any() for other in range(16) if other not in targets_by_source.values())


def window(name, count, host_slots=None):
    """As the radix cache asks for the last pages of a prefix, whose keys it does not know yet."""
    return PoolTransfer(name, host_slots, keys=["placeholder"] * count, hit_policy=TRAILING)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("make_pool", [mha_host_pool, mla_host_pool])
def test_pages_travel_between_two_engines(start, make_pool, layout, in_place):
    writer = start({"kv": lambda: make_pool(layout)}, is_random=True, interface_v1=in_place)
    reader = start({"kv": lambda: make_pool(layout, pages=12)}, interface_v1=in_place)
    for _ in range(2):
        assert writer.back_up(pages(3), slots(5, 0, 2)).completed_tokens == 3 * PAGE_TOKENS
    hit = reader.look_up(TOKENS)
    assert hit.hash_value == KEYS[:3]
    assert reader.load(hit, slots(1, 7, 3)) == (3, {})
    assert_moved(writer, reader, "kv", {5: 1, 0: 7, 2: 3})


@pytest.mark.parametrize("has_side_state", [False, True])
def test_a_mamba_prefix_ends_at_its_last_stored_state(start, has_side_state):
    makers = {"kv": mha_host_pool, "mamba": lambda: mamba_host_pool(has_side_state=has_side_state)}
    writer, reader = start(makers, is_random=True), start(makers)
    for length, state in [(2, 9), (4, 3)]:
        transfer = PoolTransfer("mamba", torch.tensor([state]), keys=[KEYS[length - 1]], hit_policy=TRAILING)
        writer.back_up(pages(length), slots(*range(length)), [transfer])
    writer.back_up(pages(5), slots(*range(5)))

    assert reader.look_up(pages(3), [window("mamba", 1)]).hash_value == KEYS[:2]
    assert reader.look_up(pages(1), [window("mamba", 1)]).hash_value == []
    hit = reader.look_up(TOKENS, [window("mamba", 1, torch.tensor([6]))])
    assert hit.pool_storage_result.restorable_prefix_pages == [2, 4]
    assert reader.load(hit, slots(4, 5, 6, 7)) == (4, {"mamba": 1})
    assert_moved(writer, reader, "kv", {0: 4, 1: 5, 2: 6, 3: 7})
    assert_moved(writer, reader, "mamba", {3: 6})


def test_a_sliding_window_needs_only_its_last_pages(start):
    makers = {"kv": mha_host_pool, "swa": mha_host_pool, "draft_swa": mha_host_pool}
    writer, reader = start(makers, is_random=True), start(makers)

    def draft():
        return PoolTransfer("draft_swa", hit_policy=TRAILING, indices_from_pool="swa")

    stored = PoolTransfer("swa", slots(8, 9, 10), keys=KEYS[1:4], hit_policy=TRAILING)
    writer.back_up(pages(5), slots(*range(5)), [stored, draft()])

    assert reader.look_up(TOKENS, [window("swa", 4)]).hash_value == []
    wanted = [window("swa", 2, slots(3, 1)), window("draft_swa", 2)]
    wanted[1].indices_from_pool = "swa"
    hit = reader.look_up(TOKENS, wanted)
    assert hit.pool_storage_result.restorable_prefix_pages == [3, 4]
    assert reader.load(hit, slots(0, 1, 2, 3)) == (4, {"swa": 2, "draft_swa": 2})
    for name in ("swa", "draft_swa"):
        assert_moved(writer, reader, name, {9: 3, 10: 1})


@pytest.mark.parametrize(
    ("make_kv", "name", "make_further"),
    [
        pytest.param(mla_host_pool, "indexer", indexer_host_pool, id="indexer"),
        pytest.param(mla_host_pool, "indexer", lambda: indexer_host_pool("layer_first"), id="copied indexer"),
        pytest.param(mha_host_pool, "draft", mha_host_pool, id="draft"),
    ],
)
@pytest.mark.parametrize("in_place", [True, False])
def test_a_pool_beside_kv_needs_every_page(start, make_kv, name, make_further, in_place):
    makers = {"kv": make_kv, name: make_further}
    writer, reader = start(makers, is_random=True, interface_v1=in_place), start(makers, interface_v1=in_place)
    writer.back_up(pages(2), slots(5, 0), [PoolTransfer(name, indices_from_pool="kv")])
    writer.back_up(pages(4), slots(5, 0, 1, 2))

    hit = reader.look_up(TOKENS, [PoolTransfer(name, indices_from_pool="kv")])
    assert hit.query_pool_hit_pages == {"kv": 4, name: 2}
    assert reader.load(hit, slots(7, 3)) == (2, {})
    for moved in makers:
        assert_moved(writer, reader, moved, {5: 7, 0: 3})


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("layout", ["layer_first", "page_first"])
def test_compressed_pools_under_a_kv_pool_without_bytes(start, layout, in_place):
    every_page, every_block = "deepseek_v4_c4", "deepseek_v4_c128"
    makers = {"kv": lambda: LogicalHostPool(17 * PAGE_TOKENS, PAGE_TOKENS, layout)}
    makers |= dict.fromkeys([every_page, every_block], lambda: compressed_host_pool(layout))
    writer, reader = start(makers, is_random=True, interface_v1=in_place), start(makers, interface_v1=in_place)

    def transfers(block_slots, keys):
        blocks = PoolTransfer(every_block, block_slots, keys=keys, hit_policy=BLOCKS, block_pages=2, group_pages=1)
        return [PoolTransfer(every_page, indices_from_pool="kv"), blocks]

    assert reader.look_up(TOKENS).hash_value == []
    writer.back_up(pages(5), slots(*range(5)), transfers(slots(9, 8), [KEYS[1], KEYS[3]]))
    hit = reader.look_up(TOKENS, transfers(slots(2, 1), ["placeholder"] * 3))
    assert reader.load(hit, slots(4, 5, 6, 7)) == (4, {every_block: 2})
    assert_moved(writer, reader, every_page, {0: 4, 1: 5, 2: 6, 3: 7})
    assert_moved(writer, reader, every_block, {9: 2, 8: 1})


def test_mla_ranks_share_kv_and_index_but_not_states_or_mha_drafts(start):
    makers = {"kv": mla_host_pool, "indexer": indexer_host_pool, "draft": mha_host_pool, "mamba": mamba_host_pool}

    def transfers():
        state = PoolTransfer("mamba", torch.tensor([0]), keys=KEYS[:1], hit_policy=TRAILING)
        return [state, *(PoolTransfer(name, indices_from_pool="kv") for name in ("indexer", "draft"))]

    writers = [start(makers, is_random=True, tp_rank=rank) for rank in range(2)]
    reader = start(makers, tp_rank=1)
    writers[0].back_up(pages(1), slots(0), transfers())
    assert reader.look_up(TOKENS, transfers()).hash_value == []
    writers[1].back_up(pages(1), slots(0), transfers())
    assert reader.load(reader.look_up(TOKENS, transfers()), slots(0)) == (1, {"mamba": 1})
    for name, rank in {"kv": 0, "indexer": 0, "draft": 1, "mamba": 1}.items():
        assert_moved(writers[rank], reader, name, {0: 0})


def test_lookups_agree_with_sglangs_file_back_end(options, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path))
    pools = {"kv": mha_host_pool(page_bytes=1024), "indexer": indexer_host_pool(), "mamba": mamba_host_pool()}
    pools["swa"] = pools["kv"]
    ours = storage(pools["kv"], further_pools=pools, **options)
    theirs = HiCacheFile(HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "model"))
    for name, pool in pools.items():
        theirs.register_mem_host_pool_v2(pool, name)
    chance, lengths = random.Random(1), set()
    for trial in range(100):
        keys = [f"{trial}-{number}" for number in range(8)]
        for name, pool in pools.items():
            kept = [key for key in keys if chance.random() < (0.7 if name == "mamba" else 0.93)]
            transfer = PoolTransfer(name, torch.arange(len(kept) * pool.page_size), keys=kept)
            assert ours.batch_set_v2([transfer]) == theirs.batch_set_v2([transfer])
        wanted = [PoolTransfer("indexer"), window("mamba", 1), window("swa", chance.randint(1, 4))]
        wanted = chance.sample(wanted, chance.randint(0, 3))
        got, expected = ours.batch_exists_v2(keys, wanted), theirs.batch_exists_v2(keys, wanted)
        assert (got.kv_hit_pages, got.restorable_prefix_pages) == (
            expected.kv_hit_pages,
            expected.restorable_prefix_pages,
        )
        # The file back end stops counting at the first pool that rules out every length.
        assert got.extra_pool_hit_pages.items() >= expected.extra_pool_hit_pages.items()
        lengths.add(got.kv_hit_pages)
    assert lengths == set(range(9))


def test_each_page_of_each_transfer_has_its_own_outcome(options):
    ours, theirs = fill(mamba_host_pool(has_side_state=True), True), fill(mamba_host_pool(has_side_state=True), False)
    writer, reader = (storage(mha_host_pool(), further_pools={"mamba": pool}, **options) for pool in (ours, theirs))
    assert writer.batch_set_v2([PoolTransfer("mamba", torch.tensor([1, 2]), keys=["a", "b"])]) == {"mamba": [True] * 2}
    transfers = [
        PoolTransfer("mamba", torch.tensor([4, 5]), keys=["absent", "a"]),
        PoolTransfer("kv"),
        PoolTransfer("mamba", torch.tensor([6]), keys=["b"]),
    ]
    assert reader.batch_get_v2(transfers) == {"mamba": [False, True, True], "kv": []}
    assert torch.equal(page(theirs, 5), page(ours, 1)) and torch.equal(page(theirs, 6), page(ours, 2))
    assert not page(theirs, 4).any()


def test_every_pool_is_registered(options):
    pools = {"kv": mla_host_pool(), "mamba": mamba_host_pool(), "indexer": indexer_host_pool()}
    client = storage(pools["kv"], further_pools=pools, **options)._kv.client
    assert all(client.unregister(tensor) for pool in pools.values() for tensor in pool.get_hybrid_pool_buffer())


def test_clear_removes_every_pool_of_this_model_only(options, client):
    def filled(model):
        backend = storage(mha_host_pool(), model, further_pools={"mamba": mamba_host_pool()}, **options)
        backend.batch_set_v2([PoolTransfer(name, slots(0, size=size), keys=["a"]) for name, size in sizes.items()])
        return backend

    sizes = {"kv": PAGE_TOKENS, "mamba": 1}
    ours, other = filled("model"), filled("other")
    ours.clear()
    assert [backend.batch_exists_v2(["a"], [window("mamba", 1)]).kv_hit_pages for backend in (ours, other)] == [0, 1]
    assert len(list(client.bucket(options["bucket"]).list())) == 2


def test_the_manuals_setting_is_the_tested_one():
    manual = (ROOT / "docs/guides/kv-cache.md").read_text()
    setting = json.loads(re.search(r"-extra-config '(.*?)'", manual, re.DOTALL)[1])
    assert setting == EXTRA_CONFIG | {"bucket": "kv", "namespace": setting["namespace"]}


def test_what_cannot_work_is_refused(options):
    backend = storage(mha_host_pool(), further_pools={"indexer": indexer_host_pool("layer_first")}, **options)
    for name in ("kv", "indexer"):
        for wrong in (slots(10_000), slots(0, 1), None):
            with pytest.raises(ValueError, match="whole pages"):
                backend.batch_get_v2([PoolTransfer(name, wrong, keys=["a"])])
    with pytest.raises(ValueError, match="not registered a mamba pool"):
        backend.batch_set_v2([PoolTransfer("mamba", slots(0), keys=["a"])])
    with pytest.raises(ValueError, match="unknown hit policy"):
        backend.batch_exists_v2(["a"], [PoolTransfer("indexer", hit_policy="some_pages")])
    with pytest.raises(ValueError, match="with interface_v1"):
        backend.set("a", torch.zeros(4))


def test_a_dead_node_is_a_miss(doomed_node):
    options = {"bucket": doomed_node.new_bucket(), "time_limit": 1, **doomed_node.options}
    backend = storage(mha_host_pool(), further_pools={"mamba": mamba_host_pool()}, **options)
    state = PoolTransfer("mamba", torch.tensor([0]), keys=KEYS[:1], hit_policy=TRAILING)
    doomed_node.kill()
    assert backend.batch_exists(KEYS) == backend.batch_exists_v2(KEYS, [state]).kv_hit_pages == 0
    assert backend.batch_get_v1(KEYS[:2], slots(0, 1)) == backend.batch_set_v1(KEYS[:2], slots(0, 1)) == [False] * 2
    assert backend.batch_get_v2([state]) == backend.batch_set_v2([state]) == {"mamba": [False]}
