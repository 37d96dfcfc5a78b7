"""Blocks between an engine's KV tensors and a bucket. HEADRACE_TEST_DEVICE=cuda runs it on a GPU, without vLLM."""

import contextlib
import os
import threading

import pytest
import torch

from headrace._kv import KvBucket
from headrace.vllm._blocks import BlockMover
from headrace.vllm._pages import Pages

DEVICE = torch.device(os.environ.get("HEADRACE_TEST_DEVICE", "cpu"))
IS_GPU = DEVICE.type == "cuda"
SIZES = {"L": 3, "B": 24, "H": 2, "N": 16, "C": 64}
BLOCKS = SIZES["B"]
# Only so that a fault fails a test and does not hang it.
HANG_SECONDS = 60
# About half a second of a GPU's clock.
SLOW_CYCLES = 1_000_000_000


def noise(shape, dtype):
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).to(DEVICE).view(dtype)


@torch.inference_mode()
def layers_in(order="LBHNC", dtype=torch.bfloat16, **sizes):
    """As vLLM has them: [block, head, token, channel] views of one allocation, whose dimensions are in `order`."""
    memory = noise([(SIZES | sizes)[letter] for letter in order], dtype)
    return list(memory.permute([order.index(letter) for letter in "LBHNC"]))


def bits(layers, blocks=slice(None)):
    """[block, byte], on the CPU. Noise holds NaNs, which differ from themselves."""
    flat = [layer.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8) for layer in layers]
    return torch.cat([layer.reshape(BLOCKS, -1) for layer in flat], dim=1)[blocks]


def keys(count, name="block"):
    return [f"{name}-{number}" for number in range(count)]


def moved(transfer):
    assert transfer.ended.wait(HANG_SECONDS)
    return transfer.moved


class Gate:
    """A bucket that holds up one kind of call until it is opened."""

    def __init__(self, call):
        self.call, self.reached, self.opened, self.batches = call, threading.Event(), threading.Event(), []

    def around(self, store):
        call = getattr(store.bucket, self.call)

        def held(batch, *arguments, **options):
            self.batches.append(len(batch))
            self.reached.set()
            assert self.opened.wait(HANG_SECONDS)
            return call(batch, *arguments, **options)

        setattr(store.bucket, self.call, held)
        return store


@pytest.fixture
def new_mover(node, bucket):
    with contextlib.ExitStack() as stack:

        def make(layers, rows=8, gate=None, node=node, name=bucket.name, time_limit=HANG_SECONDS, **options):
            def connect():
                store = KvBucket(bucket=name, time_limit=time_limit, **node.options)
                return gate.around(store) if gate else store

            pages = Pages(layers, BLOCKS)
            mover = BlockMover(pages, connect, 2 * rows * pages.row_bytes, **options)
            stack.callback(mover.close)
            return mover

        yield make


@pytest.fixture
def engine_stream():
    """Not the default stream, after which the driver orders other work by itself."""
    module = torch.get_device_module(DEVICE)
    stream = module.Stream()
    with module.stream(stream), torch.inference_mode():
        yield stream
    module.synchronize()


def write_slowly(layers, values):
    """On a GPU this returns long before the values are there. The CPU has no streams, and writes them at once."""
    # A kernel's first launch may wait for the whole device.
    values[0].clone().copy_(values[0])
    if IS_GPU:
        torch.cuda.synchronize()
        torch.cuda._sleep(SLOW_CYCLES)
    for layer, value in zip(layers, values, strict=True):
        layer.copy_(value)


LAYERS = {
    **{order: lambda order=order: layers_in(order) for order in ["LBHNC", "LBNHC", "BLHNC", "BHLNC", "LHBNC"]},
    "8-bit floats": lambda: layers_in(dtype=torch.float8_e4m3fn),
    "one latent head": lambda: layers_in(H=1, C=576),
    "odd bytes": lambda: layers_in(dtype=torch.uint8, N=3, C=7),
    "smaller kernel blocks": lambda: layers_in(B=4 * BLOCKS, N=4),
    "padded pages": lambda: [layer[:, :, :15] for layer in layers_in()],
    "gaps in the last dimension": lambda: [layer[..., ::2] for layer in layers_in()],
    "layers in reverse": lambda: layers_in()[::-1],
    "layers of several kinds": lambda: [*layers_in(), *layers_in(dtype=torch.uint8, H=1, C=132), *layers_in(L=1)],
}


@pytest.mark.parametrize("make_layers", LAYERS.values(), ids=LAYERS)
def test_another_engine_loads_saved_blocks_into_its_own_and_changes_no_others(new_mover, make_layers):
    source, target = make_layers(), make_layers()
    # More than two batches, the last of them short.
    saved, loaded = torch.randperm(BLOCKS)[:19].tolist(), torch.randperm(BLOCKS)[:19].tolist()
    expected = bits(target)
    expected[loaded] = bits(source, saved)
    assert moved(new_mover(source).save(keys(19), saved)) == 19
    assert moved(new_mover(target, rows=5).load(keys(19), loaded)) == 19
    assert torch.equal(bits(target), expected)


def test_an_object_is_each_distinct_layers_page_in_turn(new_mover, bucket):
    layers = layers_in()
    assert moved(new_mover([*layers, layers[0]]).save(["key"], [7])) == 1
    assert bucket.get("key") == bits(layers, 7).numpy().tobytes()


def test_the_layout_covers_type_shape_and_order_but_not_the_number_of_blocks():
    layout = Pages(layers_in(), BLOCKS).layout
    assert Pages(layers_in(B=5), 5).layout == layout
    others = [layers_in(dtype=torch.float16), layers_in("LBNHC"), layers_in(H=4, N=8), layers_in(L=2)]
    assert all(Pages(layers, BLOCKS).layout != layout for layers in others)


def test_a_save_waits_for_slow_work_on_the_engines_stream(new_mover, bucket, engine_stream):
    layers, computed = layers_in(), layers_in()
    mover = new_mover(layers)
    assert moved(mover.save(keys(BLOCKS, "warm-up"), range(BLOCKS))) == BLOCKS
    write_slowly(layers, computed)
    transfer = mover.save(keys(BLOCKS), range(BLOCKS))
    assert not IS_GPU or not engine_stream.query(), "the save held the engine up"
    assert moved(transfer) == BLOCKS
    assert bucket.get_many(keys(BLOCKS)) == [row.numpy().tobytes() for row in bits(computed)]


def test_a_load_is_not_overwritten_by_slow_work_for_the_blocks_last_owner(new_mover, engine_stream):
    source, target, stale = layers_in(), layers_in(), layers_in()
    assert moved(new_mover(source).save(keys(BLOCKS), range(BLOCKS))) == BLOCKS
    mover = new_mover(target)
    assert moved(mover.load(keys(BLOCKS), range(BLOCKS))) == BLOCKS
    write_slowly(target, stale)
    transfer = mover.load(keys(BLOCKS), range(BLOCKS))
    assert not IS_GPU or not engine_stream.query(), "the load held the engine up"
    assert moved(transfer) == BLOCKS
    assert torch.equal(bits(target), bits(source))


@pytest.mark.skipif(not IS_GPU, reason="the CPU has no streams")
def test_transfers_go_on_beside_later_work_of_the_engine(new_mover, engine_stream):
    layers, gate = layers_in(), Gate("exists_many")
    mover = new_mover(layers, gate=gate)
    gate.opened.set()
    assert moved(mover.save(keys(4, "warm-up"), range(4))) == moved(mover.load(keys(4, "warm-up"), range(4, 8))) == 4
    gate.opened.clear()
    transfers = mover.save(keys(4), range(4)), mover.load(keys(4, "warm-up"), range(8, 12))
    torch.cuda._sleep(10 * SLOW_CYCLES)
    gate.opened.set()
    assert [moved(transfer) for transfer in transfers] == [4, 4]
    assert not engine_stream.query()


@pytest.mark.parametrize("damage", ["evicted", "too short", "too long"])
def test_a_load_stops_at_a_bad_block_and_others_in_its_batch_go_on(new_mover, bucket, damage):
    source, target, gate = layers_in(), layers_in(), Gate("get_many_into")
    assert moved(new_mover(source).save(keys(5) + keys(2, "other"), range(7))) == 7
    row = bytes(bucket.get("block-2"))
    bucket.delete("block-2")
    if damage != "evicted":
        bucket.put("block-2", row[:-1] if damage == "too short" else row + b"x")
    expected = bits(target)
    expected[[20, 10, 11, 15, 16]] = bits(source, [0, 0, 1, 5, 6])
    mover = new_mover(target, gate=gate)
    first = mover.load(keys(1), [20])
    assert gate.reached.wait(HANG_SECONDS)
    transfers = first, mover.load(keys(5), range(10, 15)), mover.load(keys(2, "other"), [15, 16])
    gate.opened.set()
    assert [moved(transfer) for transfer in transfers] == [1, 2, 2]
    assert gate.batches == [1, 7]
    assert torch.equal(bits(target), expected)


def test_only_missing_blocks_are_sent_and_batches_fit_the_staging_tensor(new_mover, bucket):
    gate = Gate("put_many")
    gate.opened.set()
    bucket.put_many([(key, b"there") for key in keys(6)])
    assert moved(new_mover(layers_in(), rows=4, gate=gate).save(keys(13), range(13))) == 13
    assert gate.batches == [2, 4, 1]


def test_a_cancelled_save_reads_no_more_blocks_and_does_not_wait_for_the_network(new_mover, bucket, engine_stream):
    layers, gate = layers_in(), Gate("put_many")
    before, mover = bits(layers), new_mover(layers, rows=4, gate=gate)
    transfer = mover.save(keys(12), range(12))
    assert gate.reached.wait(HANG_SECONDS)
    mover.cancel(transfer)
    for layer in layers:
        layer.zero_()
    gate.opened.set()
    moved(transfer)
    assert bucket.get_many(keys(12)) == [row.numpy().tobytes() for row in before[:4]] + [None] * 8


@pytest.mark.parametrize("call", ["exists_many", "get_many_into"])
def test_a_transfer_that_is_cancelled_before_its_copy_moves_nothing(new_mover, bucket, call):
    layers, gate = layers_in(), Gate(call)
    assert moved(new_mover(layers_in()).save(keys(4, "old"), range(4))) == 4
    before, mover = bits(layers), new_mover(layers, gate=gate)
    transfer = mover.save(keys(4), range(4)) if call == "exists_many" else mover.load(keys(4, "old"), range(4))
    assert gate.reached.wait(HANG_SECONDS)
    mover.cancel(transfer)
    gate.opened.set()
    assert moved(transfer) == 0
    assert torch.equal(bits(layers), before) and not any(bucket.exists_many(keys(4)))


def test_a_transfer_that_has_waited_too_long_is_given_up(new_mover, bucket):
    assert moved(new_mover(layers_in(), max_wait_seconds=-1).save(keys(2), range(2))) == 0
    assert not any(bucket.exists_many(keys(2)))


def test_a_stalled_or_dead_node_ends_transfers_and_changes_no_block(new_mover, doomed_node):
    layers = layers_in()
    before, mover = bits(layers), new_mover(layers, node=doomed_node, name=doomed_node.new_bucket(), time_limit=2)
    assert moved(mover.save(keys(4), range(4))) == 4

    def try_both():
        transfers = mover.load(keys(4), range(4, 8)), mover.save(keys(4, "new"), range(4))
        return [moved(transfer) for transfer in transfers]

    with doomed_node.paused():
        assert try_both() == [0, 0]
    doomed_node.kill()
    assert try_both() == [0, 0]
    assert torch.equal(bits(layers), before)


def test_an_unexpected_error_ends_one_transfer_and_the_next_works(new_mover, caplog):
    mover = new_mover(layers_in())
    assert moved(mover.save([object()], [0])) == 0
    assert "TypeError" in caplog.text
    assert moved(mover.save(keys(1), [0])) == 1


def test_closing_waits_for_saves(new_mover, bucket):
    mover = new_mover(layers_in(), rows=1)
    mover.save(keys(BLOCKS), range(BLOCKS))
    mover.close()
    assert all(bucket.exists_many(keys(BLOCKS)))
    assert moved(mover.save(["late"], [0])) == 0


def test_bad_input_is_refused(new_mover):
    with pytest.raises(ValueError, match="24 blocks on dimension 0"):
        Pages([torch.zeros(2, BLOCKS, 16, device=DEVICE)], BLOCKS)
    with pytest.raises(ValueError, match="on meta"):
        Pages([torch.zeros(BLOCKS, 16, device="meta")], BLOCKS)
    with pytest.raises(ValueError, match="one device"):
        Pages([], BLOCKS)
    mover = new_mover(layers_in())
    with pytest.raises(ValueError, match="from 0 to 23"):
        mover.load(["key"], [BLOCKS])
    with pytest.raises(ValueError, match="2 keys for 1 blocks"):
        mover.save(keys(2), [0])
