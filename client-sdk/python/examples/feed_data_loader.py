"""Feed worker processes from the cache, a batch for each round trip:  python feed_data_loader.py"""

import multiprocessing
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

import headrace

Sample = NDArray[np.uint8]


class CachedDataset:
    """A map-style dataset for torch's DataLoader. A sample that the cache lacks comes from `fetch`, and is kept."""

    def __init__(self, bucket: headrace.Bucket, keys: Sequence[str], fetch: Callable[[str], bytes]) -> None:
        self.bucket, self.keys, self.fetch = bucket, keys, fetch

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        keys = [self.keys[index] for index in indices]
        cached = dict(zip(keys, self.bucket.get_many(keys), strict=True))
        fetched = {key: self.fetch(key) for key, data in cached.items() if data is None}
        self.bucket.put_many(fetched)
        return [decode(fetched.get(key, cached[key])) for key in keys]


def decode(data: bytes | headrace.Bytes | None) -> Sample:
    assert data is not None
    return np.array(memoryview(data)).reshape(32, 32, 3)


def slow_storage(key: str) -> bytes:
    """Stands in for the place where the data set really lives."""
    return np.random.default_rng(list(key.encode())).bytes(32 * 32 * 3)


def main() -> None:
    client = headrace.Client()
    if "samples" not in [bucket["name"] for bucket in client.list_buckets()]:
        client.create_bucket("samples", immutable=True)
    bucket, keys = client.bucket("samples"), [f"train/{number:06}" for number in range(256)]
    dataset = CachedDataset(bucket, keys, slow_storage)
    batches = [range(first, first + 32) for first in range(0, len(dataset), 32)]
    # With torch: DataLoader(dataset, batch_size=32, num_workers=2)
    with multiprocessing.Pool(2) as workers:
        for epoch in range(2):
            cached = sum(bucket.exists_many(keys))
            samples = sum(map(len, workers.imap(dataset.__getitems__, batches)))
            print(f"epoch {epoch}: {samples} samples, {cached} from the cache")


if __name__ == "__main__":
    main()
