import re
import runpy

import numpy as np
from local_node import ROOT
from safetensors.numpy import save_file

REGISTER_FSSPEC = "import fsspec; fsspec.register_implementation('headrace', 'headrace.fsspec.HeadraceFileSystem')\n"


def test_load_weights(node, client, examples, tmp_path):
    tensors = {"weight": np.random.default_rng(0).random((700, 1000)), "bias": np.arange(5, dtype=np.int32)}
    save_file(tensors, tmp_path / "small.safetensors", {"format": "np"})
    example = examples / "load_weights.py"
    assert node.python(example, tmp_path / "small.safetensors") == "loaded 2 tensors, 5600020 bytes\n"
    loaded = runpy.run_path(example)["load"](client, client.bucket("models"), "small.safetensors")
    for name, tensor in tensors.items():
        assert (loaded[name].shape, bytes(loaded[name].data)) == (list(tensor.shape), tensor.tobytes())


def test_feed_data_loader(node, examples):
    printed = node.python(examples / "feed_data_loader.py").splitlines()
    assert printed == ["epoch 0: 256 samples, 0 from the cache", "epoch 1: 256 samples, 256 from the cache"]


def test_share_kv_blocks(node, examples):
    printed = node.python(examples / "share_kv_blocks.py").splitlines()
    assert printed == ["the first engine reused 0 blocks", "the second engine reused 8 blocks"]


def test_the_code_in_the_manual(node):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert node.python("-c", REGISTER_FSSPEC + "".join(blocks) + "print(values)") == "[Bytes(b'hello'), None]\n"
