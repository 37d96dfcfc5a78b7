"""`headrace.weights`, beside the safetensors library. HEADRACE_TEST_DEVICE=cuda runs it on a GPU."""

import contextlib
import json
import os
import weakref

import pytest
import safetensors.torch
import torch

import headrace
from headrace import weights

DEVICE = torch.device(os.environ.get("HEADRACE_TEST_DEVICE", "cpu"))
DTYPES = "bool uint8 int8 float8_e4m3fn float8_e5m2 int16 float16 bfloat16 int32 float32 int64 float64 complex64"


def noise(*shape, dtype=torch.bfloat16):
    size = torch.Size(shape).numel() * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (size + 8,), dtype=torch.uint8)
    return data[:size].view(dtype).reshape(shape).clone()


def described(state):
    """Bytes, because a NaN equals nothing."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in state.items()
    }


@pytest.fixture
def sharded(bucket):
    shards = [{"wide": noise(700, 5000), "bias": noise(9)}, {"experts": noise(4, 300, 600), "far": noise(40, 90_000)}]
    files = {}
    for number, shard in enumerate(shards):
        bucket.put(f"model/{number}.safetensors", safetensors.torch.save(shard, {"format": "pt"}))
        files |= dict.fromkeys(shard, f"{number}.safetensors")
    bucket.put("model/model.safetensors.index.json", json.dumps({"weight_map": files}).encode())
    return shards[0] | shards[1]


def test_every_type_and_shape_goes_both_ways(bucket):
    state = {
        f"{name}{shape}": noise(*shape, dtype=getattr(torch, name))
        for name in DTYPES.split()
        for shape in [(), (0, 3), (7,), (33, 1001)]
    }
    bucket.put("theirs", safetensors.torch.save(state))
    loaded = weights.load(bucket, "theirs", device=DEVICE)
    assert described(loaded) == described(state)
    assert {tensor.device.type for tensor in loaded.values()} == {DEVICE.type}

    weights.save(bucket, "ours", loaded, {"step": "7"})
    assert described(safetensors.torch.load(bytes(bucket.get("ours")))) == described(state)
    assert weights.Checkpoint(bucket, "ours").metadata == {"step": "7"}


def test_packed_types_have_the_librarys_shapes(bucket, tmp_path):
    state = {"weight": noise(3, 4, dtype=torch.float4_e2m1fn_x2), "scale": noise(3, dtype=torch.float8_e8m0fnu)}
    bucket.put("theirs", safetensors.torch.save(state))
    weights.save(bucket, "ours", weights.load(bucket, "theirs", device=DEVICE))
    (tmp_path / "ours").write_bytes(bucket.get("ours"))
    assert described(safetensors.torch.load_file(tmp_path / "ours")) == described(state)


def test_views_parameters_and_tied_weights_are_saved_by_value(bucket):
    base = torch.nn.Parameter(torch.randn(50, 60, device=DEVICE))
    state = {"base": base, "tied": base, "turned": base.T, "column": base[:, 3], "on the host": torch.randn(5)}
    weights.save(bucket, "key", state)
    torch.testing.assert_close(weights.load(bucket, "key"), state, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_rank_gets_its_slices(bucket, sharded, rank):
    def select(name, shape):
        part = slice(rank * shape[-1] // 4, (rank + 1) * shape[-1] // 4)
        return {"wide": (slice(None), part), "experts": (slice(1, 3), slice(rank, 200), part), "far": (..., part)}.get(
            name
        )

    expected = {name: tensor[select(name, tensor.shape)] for name, tensor in sharded.items() if name != "bias"}
    assert described(weights.load(bucket, "model", device=DEVICE, select=select)) == described(expected)
    assert described(dict(weights.iterate(bucket, "model", device=DEVICE, select=select))) == described(expected)


def test_the_iterator_holds_two_batches(bucket, monkeypatch):
    state = {f"{number:02}": noise(1000) for number in range(40)}
    bucket.put("key", safetensors.torch.save(state))
    made, empty = [], torch.empty

    def counted_empty(*arguments, **options):
        tensor = empty(*arguments, **options)
        made.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(weights, "ITERATE_BATCH_BYTES", 3 * 2000)
    monkeypatch.setattr(torch, "empty", counted_empty)
    for name, tensor in weights.iterate(bucket, "key", device=DEVICE):
        assert described({name: tensor}) == described({name: state.pop(name)})
        assert 1 <= sum(reference() is not None for reference in made) <= 2 * 3 + 1
    assert not state


def test_a_checkpoint_never_mixes_versions(bucket, sharded):
    checkpoint = weights.Checkpoint(bucket, "model")
    assert checkpoint.shapes == {name: tensor.shape for name, tensor in sharded.items()}
    assert checkpoint.files["model/1.safetensors"] == bucket.stat("model/1.safetensors")
    weights.save(bucket, "model/1.safetensors", {name: torch.zeros_like(sharded[name]) for name in ("experts", "far")})
    # The old version is served until its node has dropped it.
    with contextlib.suppress(headrace.GoneError):
        assert described(checkpoint.load(DEVICE)) == described(sharded)


def test_an_evicted_file_fails_its_load(small_node):
    bucket = small_node.client().bucket(small_node.new_bucket())
    weights.save(bucket, "key", {"a": noise(1000)})
    checkpoint = weights.Checkpoint(bucket, "key")
    bucket.delete("key")
    small_node.turn_over(bucket.name)
    with pytest.raises(headrace.GoneError):
        checkpoint.load(DEVICE)


def test_what_cannot_be_saved_is_refused(node, client, bucket):
    for tensors, metadata, words in [
        ({"a": torch.eye(2).to_sparse()}, None, "cannot hold 'a'"),
        ({"a": torch.ones(2, dtype=torch.complex128)}, None, "cannot hold 'a'"),
        ({"a": torch.ones(2, device="meta")}, None, "cannot hold 'a'"),
        ({"a": [1.0]}, None, "only tensors"),
        ({"__metadata__": torch.ones(2)}, None, "cannot be named"),
        ({"a": torch.ones(2)}, {"step": 7}, "text to text"),
    ]:
        with pytest.raises((headrace.InvalidError, TypeError), match=words):
            weights.save(bucket, "key", tensors, metadata)
    assert not bucket.exists("key")
    immutable = client.bucket(node.new_bucket(immutable=True))
    weights.save(immutable, "key", {"a": torch.ones(2)})
    with pytest.raises(FileExistsError):
        weights.save(immutable, "key", {"a": torch.zeros(2)})


def test_wrong_arguments_are_named(node, bucket):
    state, of_asyncio = {"a": torch.ones(3, 2)}, node.client(headrace.AsyncClient).bucket(bucket.name)
    weights.save(bucket, "key", state)
    for call, words in [
        (lambda: weights.save(of_asyncio, "other", state), "AsyncBucket"),
        (lambda: weights.load(of_asyncio, "key"), "AsyncBucket"),
        (lambda: weights.load(bucket, None), "must be a str"),
        (lambda: weights.load(bucket, f"headrace://{bucket.name}/key"), "is a URL"),
        (lambda: weights.save(bucket, "other", torch.nn.Linear(1, 1)), "state_dict"),
        (lambda: weights.save(bucket, "other", {"\udc80": torch.ones(1)}), "not valid Unicode"),
        (lambda: weights.load(bucket, "key", select=lambda *_: torch.tensor([2])), "slices and integers"),
        (lambda: weights.load(bucket, "key", select=lambda *_: torch.tensor(True)), "slices and integers"),
    ]:
        with pytest.raises((headrace.InvalidError, TypeError), match=words):
            call()
    assert not bucket.exists("other")


def test_a_folder_loads_beside_what_tools_leave_in_it(bucket):
    state = {"a": noise(3)}
    weights.save(bucket, "model/1.safetensors", state)
    bucket.put_many({"model": b"", "model/._1.safetensors": b"junk"})
    assert described(weights.load(bucket, "model")) == described(state)
    bucket.put("model/model.safetensors.index.json", b'{"weight_map": {"a": "./1.safetensors"}}')
    assert described(weights.load(bucket, "model")) == described(state)
    weights.save(bucket, "model/model.safetensors", {"a": noise(3)})
    with pytest.raises(headrace.InvalidError, match="different models"):
        weights.load(bucket, "model")
