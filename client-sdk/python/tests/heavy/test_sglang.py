import types

import pytest
import torch
from sglang.srt.managers.cache_controller import HiCacheController
from sglang_parts import PAGE_TOKENS, mha_host_pool, mla_host_pool, storage

KEYS = ["hash-a", "hash-b", "hash-c"]


@pytest.fixture
def options(node):
    return {"bucket": node.new_bucket(immutable=True), "time_limit": 60, **node.options}


def slots(*pages):
    return torch.cat([torch.arange(PAGE_TOKENS) + page * PAGE_TOKENS for page in pages])


def page(pool, number):
    return pool.get_data_page(number * PAGE_TOKENS)


def controller(pool, backend):
    """The state that the controller's page functions use. The rest of it needs a GPU."""
    made = HiCacheController.__new__(HiCacheController)
    made.storage_backend, made.storage_host_pool, made.page_size = backend, pool, PAGE_TOKENS
    return made


@pytest.mark.parametrize("zero_copy", [True, False])
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("make_pool", [mha_host_pool, mla_host_pool])
def test_pages_travel_between_two_engines(options, make_pool, layout, zero_copy):
    ours, theirs = make_pool(layout), make_pool(layout)
    ours.kv_buffer.normal_()
    theirs.kv_buffer.zero_()
    writer, reader = (controller(pool, storage(pool, **options, interface_v1=zero_copy)) for pool in (ours, theirs))
    put = writer._page_set_zero_copy if zero_copy else writer._generic_page_set
    get = reader._page_get_zero_copy if zero_copy else reader._generic_page_get
    request = types.SimpleNamespace(request_id="request", is_terminated=lambda: False)

    assert put(KEYS, slots(5, 0, 2)) and put(KEYS, slots(5, 0, 2))
    assert reader.storage_backend.batch_exists([*KEYS[:2], "absent", KEYS[2]]) == 2
    assert get(request, [*KEYS, "absent"], slots(1, 7, 3, 4)) == 3
    for source, target in [(5, 1), (0, 7), (2, 3)]:
        assert torch.equal(page(theirs, target), page(ours, source))
    assert not any(page(theirs, other).any() for other in (0, 2, 5, 6))


def test_models_ranks_and_layouts_stay_apart(options):
    pool, replicated = mha_host_pool("page_first"), mla_host_pool("page_first")
    ours, shared = storage(pool, **options), storage(replicated, "mla", **options)
    assert ours.batch_set_v1(KEYS, slots(0, 1, 2)) == shared.batch_set_v1(KEYS, slots(0, 1, 2)) == [True] * 3
    others = [
        storage(pool, "other", **options),
        storage(pool, tp_rank=1, **options),
        storage(mha_host_pool("layer_first"), **options),
    ]
    assert [other.batch_exists(KEYS) for other in others] == [0, 0, 0]
    assert storage(replicated, "mla", tp_rank=1, **options).batch_exists(KEYS) == 3
    ours.clear()
    assert (ours.batch_exists(KEYS), shared.batch_exists(KEYS)) == (0, 3)


def test_what_cannot_work_is_refused(options):
    pool = mha_host_pool("page_first")
    backend = storage(pool, **options)
    with pytest.raises(ValueError, match="mamba pool"):
        backend.register_mem_host_pool_v2(pool, "mamba")
    with pytest.raises(ValueError, match="whole pages"):
        backend.batch_get_v1(KEYS[:1], slots(10_000))


def test_a_dead_node_is_a_miss(doomed_node):
    options = {"bucket": doomed_node.new_bucket(), "time_limit": 1, **doomed_node.options}
    backend = storage(mha_host_pool("page_first"), **options)
    doomed_node.kill()
    assert backend.batch_exists(KEYS) == 0
    assert backend.batch_get_v1(KEYS, slots(0, 1, 2)) == backend.batch_set_v1(KEYS, slots(0, 1, 2)) == [False] * 3
