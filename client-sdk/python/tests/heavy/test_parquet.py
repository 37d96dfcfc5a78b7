import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

ROWS = 600_000
FRAME = pd.DataFrame(
    {"id": np.arange(ROWS), "value": np.random.default_rng(0).random(ROWS), "part": np.arange(ROWS) % 3}
)


def test_pandas(node, bucket):
    url = f"headrace://{bucket.name}/frame"
    FRAME.to_parquet(f"{url}.parquet", storage_options=node.options, row_group_size=100_000)
    pd.testing.assert_frame_equal(pd.read_parquet(f"{url}.parquet", storage_options=node.options), FRAME)
    FRAME[["id"]][:100].to_csv(f"{url}.csv.gz", storage_options=node.options, index=False)
    assert pd.read_csv(f"{url}.csv.gz", storage_options=node.options).id.tolist() == list(range(100))


def test_a_partitioned_pyarrow_dataset(node, bucket):
    fs, root = fsspec.filesystem("headrace", **node.options), f"{bucket.name}/table"
    pa.parquet.write_to_dataset(pa.table(FRAME), root, partition_cols=["part"], filesystem=fs)
    dataset = pa.dataset.dataset(root, filesystem=fs, partitioning="hive")
    found = dataset.to_table(["id", "value"], filter=pa.dataset.field("part") == 1).sort_by("id")
    assert len(dataset.files) == 3 and found["value"].to_pylist() == FRAME.value[1::3].tolist()


def test_pyarrow_on_a_plain_file(bucket):
    with bucket.open("table", "wb") as file:
        pa.parquet.write_table(pa.table(FRAME), file)
    assert pa.parquet.read_table(bucket.open("table")).equals(pa.table(FRAME))
