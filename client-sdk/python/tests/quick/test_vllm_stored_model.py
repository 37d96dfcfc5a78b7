"""The local copy of a model's small files. It needs neither vLLM nor torch."""

import numpy
import pytest
import safetensors.numpy

import headrace
from headrace.vllm import _stored_model
from headrace.vllm._stored_model import StoredModel

WEIGHTS = safetensors.numpy.save({"weight": numpy.ones(1000, numpy.float32)})
HEADER = WEIGHTS[:-4000]
FILES = {"config.json": b"{}", "empty.txt": b"", "model.safetensors": WEIGHTS, "2_Dense/model.safetensors": WEIGHTS}


@pytest.fixture(autouse=True)
def environment(node, monkeypatch):
    for name, value in node.variables.items():
        monkeypatch.setenv(name, value)


def store(bucket, files, folder="model"):
    bucket.put_many([(f"{folder}/{name}", data) for name, data in files.items()])
    return f"headrace://{bucket.name}/{folder}"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_mirror_has_the_small_files_and_only_the_headers_of_the_weights(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(_stored_model, "MAX_COPIED_BYTES", 5000)
    unwanted = {"pytorch_model.bin": b"x", ".cache/log": b"x", "marker/": b"", "large.json": bytes(5001)}
    url = store(bucket, FILES | unwanted)
    store(bucket, {"other.json": b"{}"}, "model-2")
    mirror = StoredModel(url).mirror(tmp_path)
    assert contents(mirror) == FILES | {"model.safetensors": HEADER}
    assert StoredModel(f"{url}/").mirror(tmp_path) == mirror
    assert list(tmp_path.iterdir()) == [mirror]


def test_the_fingerprint_follows_the_bytes_and_not_the_name(bucket):
    first = StoredModel(store(bucket, FILES))
    assert StoredModel(store(bucket, FILES, "copy")).fingerprint == first.fingerprint
    first.check_unchanged("model.safetensors", bucket.stat("copy/model.safetensors"))
    assert StoredModel(store(bucket, {"model.safetensors": WEIGHTS[:-1] + b"x"})).fingerprint != first.fingerprint
    with pytest.raises(headrace.GoneError, match="was replaced"):
        first.check_unchanged("model.safetensors", bucket.stat("model/model.safetensors"))


def test_in_a_read_through_bucket_the_fingerprint_follows_the_origin(node, tmp_path):
    origin = node.origins / tmp_path.name
    origin.mkdir()
    (origin / "model.safetensors").write_bytes(WEIGHTS)
    url = f"headrace://{node.new_bucket(origin=f'file://{origin}')}"
    before = StoredModel(url).mirror(tmp_path)
    assert contents(before) == {"model.safetensors": HEADER}
    assert StoredModel(url).fingerprint == before.name
    (origin / "new").write_bytes(WEIGHTS[:-1] + b"x")
    (origin / "new").rename(origin / "model.safetensors")
    assert StoredModel(url).fingerprint != before.name


@pytest.mark.parametrize("name", ["../out.json", "a/../../out.json", "/out.json", "./a.json", "config.json/a"])
def test_a_key_that_is_no_path_inside_the_folder_is_refused(bucket, name):
    with pytest.raises(ValueError, match="cannot be a file"):
        StoredModel(store(bucket, FILES | {name: b"{}"}))


@pytest.mark.parametrize("weights", [b"", b"version https://git-lfs", HEADER[:-1]])
def test_a_damaged_header_leaves_no_mirror(bucket, tmp_path, weights):
    with pytest.raises(ValueError, match="not a safetensors file"):
        StoredModel(store(bucket, FILES | {"model.safetensors": weights})).mirror(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_url_that_names_no_model_is_refused(bucket, monkeypatch):
    with pytest.raises(ValueError, match="names no bucket"):
        StoredModel("headrace://")
    with pytest.raises(headrace.NoSuchBucketError):
        StoredModel("headrace://absent/model")
    with pytest.raises(FileNotFoundError, match="holds no files"):
        StoredModel(f"headrace://{bucket.name}/model")
    monkeypatch.setattr(_stored_model, "MAX_FILES", 3)
    with pytest.raises(ValueError, match="the folder of one model"):
        StoredModel(store(bucket, FILES))
