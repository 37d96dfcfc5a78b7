"""The arrays of torch, CuPy and JAX, on a real GPU."""

import os
import threading

import numpy as np
import pytest
import torch

import headrace

# About a third of a second of a GPU's clock.
SLOW_CYCLES = 600_000_000
VALUES = np.random.default_rng(1).random((1500, 1001), dtype=np.float32)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jnp():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return pytest.importorskip("jax.numpy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
@pytest.mark.parametrize("shape", [(), (0,), (3, 2_000_001)])
def test_torch_tensors_go_both_ways(bucket, dtype, shape):
    tensor, target = torch.randn(shape, device="cuda").to(dtype), torch.zeros(shape, dtype=dtype, device="cuda")
    bucket.put("key", tensor)
    assert bucket.get_into("key", target) == tensor.nbytes
    assert torch.equal(target.float(), tensor.float())


def test_views_of_a_parameter_are_filled_in_place_or_refused(bucket):
    parameter = torch.nn.Parameter(torch.zeros(3, 2, device="cuda"))
    bucket.put("key", torch.tensor([1.0, 2.0]))
    bucket.get_into("key", parameter[1])
    with pytest.raises(headrace.InvalidError, match="not contiguous"):
        bucket.get_into("key", parameter[:2, 0])
    with pytest.raises(headrace.BufferTooSmallError):
        bucket.get_into("key", parameter[0, :1])
    assert parameter.tolist() == [[0, 0], [1, 2], [0, 0]]


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_calls_come_after_torchs_current_stream(bucket, on_side_stream):
    tensor = torch.zeros(VALUES.shape, device="cuda")
    bucket.put("values", VALUES)
    # Pinning memory waits for the whole GPU, which would hide a missing wait.
    bucket.get_into("values", tensor)
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        torch.cuda._sleep(SLOW_CYCLES)
        bucket.put("ones", tensor.fill_(1))
        torch.cuda._sleep(SLOW_CYCLES)
        bucket.get_into("values", tensor.fill_(2))
    torch.cuda.synchronize()
    assert bucket.get("ones") == np.ones_like(VALUES).tobytes() and np.array_equal(tensor.cpu(), VALUES)


def test_a_get_does_not_spoil_another_threads_graph_capture(bucket):
    target, counter, graph = (
        torch.zeros(VALUES.shape, device="cuda"),
        torch.zeros(1, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    bucket.put("values", VALUES)
    stream = torch.cuda.Stream()

    def get():
        with torch.cuda.stream(stream):
            bucket.get_into("values", target)

    with torch.cuda.graph(graph):
        counter += 1
        thread = threading.Thread(target=get)
        thread.start()
        thread.join()
    graph.replay()
    assert counter.item() == 1 and np.array_equal(target.cpu(), VALUES)


def test_memory_from_torchs_other_allocators(node, bucket, monkeypatch):
    program = f"""
import headrace, torch
bucket = headrace.Client().bucket({bucket.name!r})
source, target = torch.rand(30_000_001, device="cuda"), torch.empty(30_000_001, device="cuda")
bucket.put("key", source)
bucket.get_into("key", target)
print(torch.equal(source, target))
"""
    for setting in ["expandable_segments:True", "backend:cudaMallocAsync"]:
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
        assert node.python("-c", program) == "True\n"


def test_cupy_arrays_come_after_their_stream(bucket, cupy):
    spin = 'extern "C" __global__ void spin(long long n) { long long at = clock64(); while (clock64() - at < n); }'
    array, kernel = cupy.zeros(VALUES.shape, cupy.float32), cupy.RawKernel(spin, "spin")
    bucket.put("values", VALUES)
    bucket.get_into("values", array)
    array.fill(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        for value, call, key in [(1, bucket.put, "ones"), (2, bucket.get_into, "values")]:
            kernel((1,), (1,), (np.int64(SLOW_CYCLES),))
            array.fill(value)
            call(key, array)
        stream.synchronize()
    assert bucket.get("ones") == np.ones_like(VALUES).tobytes() and np.array_equal(array.get(), VALUES)
    with pytest.raises(headrace.InvalidError, match="not contiguous"):
        bucket.put("key", array.T)


def test_cupys_managed_memory(bucket, cupy):
    array = cupy.ndarray(VALUES.shape, cupy.float32, cupy.cuda.malloc_managed(VALUES.nbytes))
    bucket.put("values", VALUES)
    assert bucket.get_into("values", array) == VALUES.nbytes and np.array_equal(array.get(), VALUES)


def test_jax_arrays_go_both_ways(bucket, jnp):
    bucket.put("doubled", jnp.asarray(VALUES) * 2)
    bucket.put("short", jnp.ones(3, jnp.bfloat16))
    assert bucket.get("doubled") == (VALUES * 2).tobytes() and bucket.get("short") == b"\x80\x3f" * 3
    target, other = jnp.empty(VALUES.shape), jnp.zeros(VALUES.shape)
    assert bucket.get_into("doubled", target) == VALUES.nbytes
    assert np.array_equal(target / 2, VALUES) and np.array_equal(target, VALUES * 2) and not other.any()
    with pytest.raises(headrace.InvalidError, match="JAX has cached"):
        bucket.get_into("short", target)
