"""The connector's lookups, on a clock that the test moves. They need neither vLLM nor torch."""

import types

import pytest

import headrace
from headrace._kv import KvBucket
from headrace.vllm import _lookups
from headrace.vllm._lookups import Lookups

STALL_SECONDS = 0.5
HANG_SECONDS = 600


@pytest.fixture
def lookups(node, bucket):
    lookups = Lookups(KvBucket(bucket.name, HANG_SECONDS, **node.options), ["rank0/", "rank1/"], STALL_SECONDS)
    yield lookups
    lookups.close()


def ask(lookups, *hashes):
    lookup = lookups.start("", hashes)
    assert lookup.answered.wait(HANG_SECONDS)
    return lookup


def test_a_block_is_found_only_if_every_rank_has_its_part(lookups, bucket):
    bucket.put_many([(key, b"x") for key in ("rank0/01", "rank1/01", "rank0/02", "rank0/03", "rank1/03")])
    lookup = ask(lookups, b"\1", b"\2", b"\3")
    assert [lookup.run_from(first) for first in range(4)] == [1, 0, 1, 0]


def test_after_a_slow_batch_the_cluster_counts_as_stalled_until_it_answers_one_quickly(lookups, monkeypatch):
    clock, exists_many = types.SimpleNamespace(now=0.0, batch_seconds=0.0), headrace.Bucket.exists_many
    stalled_in_batch = []

    def slowly(bucket, keys):
        clock.now += clock.batch_seconds
        stalled_in_batch.append(lookups.is_stalled())
        return exists_many(bucket, keys)

    monkeypatch.setattr(_lookups, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(headrace.Bucket, "exists_many", slowly)
    ask(lookups, b"\1")
    assert not lookups.is_stalled()

    clock.batch_seconds = 2 * STALL_SECONDS
    ask(lookups, b"\1")
    assert stalled_in_batch == [False, True] and lookups.is_stalled()

    clock.batch_seconds = 0
    # A prompt of less than a block asks the cluster nothing.
    ask(lookups)
    assert lookups.is_stalled()
    ask(lookups, b"\1")
    assert not lookups.is_stalled()
