"""Many ranges in one call, and the part of `headrace.weights` that needs no torch."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import save

import headrace
from headrace._checkpoint import find_files
from headrace._safetensors import plan_slice

TENSORS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.arange(4, dtype=np.int16)}
ENTRY = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}


def file_of(header, data=b"1234"):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def names(bucket, path):
    return {file.key: [tensor.name for tensor in file.tensors] for file in find_files(bucket, path)}


def test_ranges_may_overlap_pass_the_end_and_be_strided(bucket):
    bucket.put("key", b"0123456789")
    buffers = [bytearray(b"....") for _ in range(4)]
    ranges = [(8, buffers[0]), (1, buffers[1]), ("2B", buffers[2], 1, 3), (10, buffers[3])]
    assert bucket.read_ranges_into("key", bucket.stat("key"), iter(ranges)) == [2, 4, 3, 0]
    assert buffers == [b"89..", b"1234", b"258.", b"...."]
    assert bucket.read_ranges_into("key", bucket.stat("key"), []) == []


@pytest.mark.parametrize(
    ("ranges", "error", "words"),
    [
        ([(11, bytearray(1))], headrace.OutOfRangeError, "past the end"),
        ([(-1, bytearray(1))], headrace.InvalidError, "not an offset"),
        ([(0, bytearray(1), 3, 2)], headrace.InvalidError, "at most the stride"),
        ([(0, bytearray(1), 0, 0)], headrace.InvalidError, "1 or more"),
        ([(0, bytearray(1), 3)], TypeError, r"\(offset, buffer\)"),
        ([0, bytearray(1)], TypeError, r"\(offset, buffer\)"),
        ([(0, b"x")], TypeError, "read-only"),
    ],
)
def test_a_bad_range_stops_the_call_before_any_byte_moves(bucket, ranges, error, words):
    bucket.put("key", b"0123456789")
    first = bytearray(4)
    with pytest.raises(error, match=words):
        bucket.read_ranges_into("key", bucket.stat("key"), [(0, first), *ranges])
    assert first == bytes(4)


def test_random_slices_have_numpys_bytes(bucket):
    choose = random.Random(1)

    def index(length):
        bound = lambda: choose.choice([None, choose.randint(-length - 1, length + 1)])
        return choose.choice([slice(None), slice(bound(), bound(), choose.choice([1, 1, 2])), choose.randrange(length)])

    shapes = [[choose.randint(1, 6) for _ in range(choose.randint(0, 4))] for _ in range(30)]
    arrays = {str(n): np.arange(np.prod(shape), dtype=np.int16).reshape(shape) for n, shape in enumerate(shapes)}
    bucket.put("key", save(arrays))
    (file,) = find_files(bucket, "key")
    for tensor in file.tensors * 10:
        selection = [index(length) for length in tensor.shape]
        first = choose.randint(0, len(selection))
        selection[first : choose.randint(first, len(selection))] = [...]
        shape, rows = plan_slice(tensor, tuple(selection))
        ranges = [(offset, bytearray(size), width, stride) for offset, size, width, stride in rows]
        bucket.read_ranges_into("key", file.head, ranges)
        expected = arrays[tensor.name][tuple(selection)]
        assert (shape, b"".join(buffer for _, buffer, _, _ in ranges)) == (expected.shape, expected.tobytes()), (
            selection
        )


@pytest.mark.parametrize("selection", [(0, 0, 0), (..., ...), 2, True, "x", [0, 1], slice(None, None, -1), (None,)])
def test_a_bad_selection_names_its_tensor(bucket, selection):
    bucket.put("key", save(TENSORS))
    with pytest.raises(headrace.InvalidError, match=r"of 'a', whose shape is \(2, 3\)"):
        plan_slice(find_files(bucket, "key")[0].tensors[0], selection)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "only 0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ((100_000_001).to_bytes(8, "little") + b"{}", "limit is 100000000"),
        ((50).to_bytes(8, "little") + b"{}", "the file has 10"),
        (file_of(b"\xff"), "JSON"),
        (file_of(b"[" * 100_000), "JSON"),
        (file_of([]), "not a JSON object"),
        (file_of(b'{"a": 1, "a": 2}'), "twice"),
        (file_of({"a": 1}), "not described"),
        (file_of({"a": ENTRY, "__metadata__": {"step": 1}}), "metadata"),
        (file_of({"a": ENTRY | {"dtype": "F128"}}), "type 'F128'"),
        (file_of({"a": ENTRY | {"shape": [-2, -2]}}), "valid shape"),
        (file_of({"a": ENTRY | {"shape": [4.0]}}), "valid shape"),
        (file_of({"a": ENTRY | {"shape": [1 << 40]}}), "its shape needs"),
        (file_of({"a": ENTRY, "b": ENTRY}), "does not start where"),
        (file_of({"a": ENTRY}, b"123"), "its tensors end at"),
        (file_of({"a": ENTRY}, b"12345"), "its tensors end at"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header_is_refused_with_its_cause(bucket, contents, words):
    bucket.put("model.safetensors", contents)
    with pytest.raises(headrace.InvalidError, match=f"'model.safetensors'.*{words}|{words}.*'model.safetensors'"):
        find_files(bucket, "")


def test_a_header_may_be_larger_than_the_first_read(bucket):
    bucket.put("key", save(TENSORS, {"note": "x" * 200_000}))
    assert len(find_files(bucket, "key")[0].metadata["note"]) == 200_000


def test_a_folder_goes_by_its_index_or_else_by_its_files(bucket):
    shards = {f"m/model-0000{n}-of-00002.safetensors": {name: TENSORS[name]} for n, name in enumerate("ab", 1)}
    bucket.put_many({key: save(tensors) for key, tensors in shards.items()} | {"m/deeper/x.safetensors": b""})
    expected = {key: list(tensors) for key, tensors in shards.items()}
    assert names(bucket, "m") == names(bucket, "m/") == expected

    bucket.put("m/consolidated.safetensors", save(TENSORS))
    with pytest.raises(headrace.InvalidError, match="both .* have a tensor 'a'"):
        find_files(bucket, "m")
    index = {"weight_map": {name: key.removeprefix("m/") for key, (name,) in expected.items()}}
    # As Notepad saves it.
    bucket.put("m/model.safetensors.index.json", json.dumps(index, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert names(bucket, "m") == names(bucket, "m/model.safetensors.index.json") == expected

    first, second = shards
    bucket.put(second, save({"c": TENSORS["b"]}))
    with pytest.raises(headrace.InvalidError, match="lacks 'b'"):
        find_files(bucket, "m")
    bucket.delete(second)
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        find_files(bucket, "m")
    bucket.delete_many(["m/model.safetensors.index.json", "m/consolidated.safetensors"])
    with pytest.raises(FileNotFoundError, match="one of 2 shards"):
        find_files(bucket, "m")
    assert names(bucket, first) == {first: ["a"]}
    with pytest.raises(FileNotFoundError, match="no key 'other'"):
        find_files(bucket, "other")
