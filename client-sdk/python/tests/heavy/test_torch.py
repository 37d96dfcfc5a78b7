import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch.distributed import checkpoint


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
@pytest.mark.parametrize("shape", [(), (0,), (3, 50_000)])
def test_tensors_are_buffers(bucket, client, dtype, shape):
    tensor, target = torch.randn(shape).to(dtype), torch.zeros(shape, dtype=dtype)
    client.register(target)
    bucket.put("key", tensor)
    assert bucket.get_into("key", target) == tensor.nbytes
    assert torch.equal(target.float(), tensor.float())


def test_a_slice_of_a_parameter_is_filled_in_place(bucket):
    parameter = torch.nn.Parameter(torch.zeros(3, 2))
    bucket.put("key", torch.tensor([1.0, 2.0]))
    bucket.get_into("key", parameter[1])
    assert parameter.tolist() == [[0, 0], [1, 2], [0, 0]]


def test_unusable_tensors_are_refused(bucket):
    with pytest.raises(ValueError, match="not contiguous"):
        bucket.get_into("key", torch.zeros(4, 4).T)
    with pytest.raises(ValueError, match="on meta"):
        bucket.put("key", torch.zeros(4, device="meta"))


def test_a_data_loader_with_forked_workers(bucket, examples):
    example, keys = runpy.run_path(examples / "feed_data_loader.py"), [f"sample-{n}" for n in range(200)]
    fetch = example["slow_storage"]
    expected = torch.stack([torch.from_numpy(example["decode"](fetch(key))) for key in keys])
    # The second epoch has nothing to fetch from, so it can only pass through the cache.
    for source in (fetch, None):
        dataset = example["CachedDataset"](bucket, keys, source)
        assert (dataset[0] == expected[0].numpy()).all()
        loader = torch.utils.data.DataLoader(dataset, 16, num_workers=2, multiprocessing_context="fork")
        assert torch.equal(torch.cat(list(loader)), expected)


def test_distilgpt2_loads_with_identical_tensors(client, bucket, examples):
    path = Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    example, expected = runpy.run_path(examples / "load_weights.py"), safetensors.torch.load_file(path)
    example["upload"](bucket, "model", path)
    in_place = {name: weight.to_torch() for name, weight in example["load"](client, bucket, "model").items()}
    for loaded in (in_place, safetensors.torch.load(bucket.open("model").read())):
        assert len(loaded) == 82
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_a_distributed_checkpoint_is_saved_and_loaded(node, bucket, monkeypatch):
    for name, value in node.variables.items():
        monkeypatch.setenv(name, value)
    saved, loaded = (torch.nn.Sequential(torch.nn.Linear(1500, 1000), torch.nn.Linear(1000, 7)) for _ in range(2))
    url = f"headrace://{bucket.name}/step-1"
    checkpoint.save(saved.state_dict(), checkpoint_id=url)
    checkpoint.load(loaded.state_dict(), checkpoint_id=url)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
