"""Load a safetensors file through the cache:  python load_weights.py model.safetensors"""

import json
import mmap
import sys
from pathlib import Path
from typing import Any, NamedTuple

import headrace

TORCH_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "U8": "uint8",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class Weight(NamedTuple):
    dtype: str
    shape: list[int]
    data: memoryview

    def to_torch(self) -> Any:
        """A tensor on the same memory."""
        import torch

        dtype = getattr(torch, TORCH_TYPES[self.dtype])
        flat = torch.frombuffer(self.data, dtype=dtype) if self.data else torch.empty(0, dtype=dtype)
        return flat.reshape(self.shape)


def upload(bucket: headrace.Bucket, key: str, path: Path) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        bucket.put(key, contents)


def load(client: headrace.Client, bucket: headrace.Bucket, key: str) -> dict[str, Weight]:
    """One read, from all nodes at once, into memory that the weights then share."""
    with bucket.open(key) as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = client.allocate(file.size - file.tell())
        bucket.read_into(key, file.head, data, file.tell())
    header.pop("__metadata__", None)
    return {
        name: Weight(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def main(path: Path) -> None:
    client = headrace.Client()
    if "models" not in [bucket["name"] for bucket in client.list_buckets()]:
        client.create_bucket("models")
    bucket = client.bucket("models")
    upload(bucket, path.name, path)
    weights = load(client, bucket, path.name)
    print(f"loaded {len(weights)} tensors, {sum(len(weight.data) for weight in weights.values())} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
