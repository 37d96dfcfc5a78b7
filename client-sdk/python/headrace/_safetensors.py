"""The safetensors format: its header and index, and which bytes a slice of a tensor needs. Nothing here needs torch."""

from __future__ import annotations

import itertools
import json
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._errors import InvalidError

LENGTH_BYTES = 8
# The format's own limit. It holds for an index too.
MAX_HEADER_BYTES = 100_000_000
MAX_DIMENSIONS = 64
METADATA = "__metadata__"


class ElementType(NamedTuple):
    torch_name: str
    size: int


TYPES = {
    "BOOL": ElementType("bool", 1),
    "U8": ElementType("uint8", 1),
    "I8": ElementType("int8", 1),
    "F8_E4M3": ElementType("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ElementType("float8_e4m3fnuz", 1),
    "F8_E5M2": ElementType("float8_e5m2", 1),
    "F8_E5M2FNUZ": ElementType("float8_e5m2fnuz", 1),
    "F8_E8M0": ElementType("float8_e8m0fnu", 1),
    # The file counts 4-bit values along the last dimension, and torch pairs of them.
    "F4": ElementType("float4_e2m1fn_x2", 1),
    "U16": ElementType("uint16", 2),
    "I16": ElementType("int16", 2),
    "F16": ElementType("float16", 2),
    "BF16": ElementType("bfloat16", 2),
    "U32": ElementType("uint32", 4),
    "I32": ElementType("int32", 4),
    "F32": ElementType("float32", 4),
    "U64": ElementType("uint64", 8),
    "I64": ElementType("int64", 8),
    "F64": ElementType("float64", 8),
    "C64": ElementType("complex64", 8),
}


class Stored(NamedTuple):
    """A tensor in a file. The shape is torch's."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * TYPES[self.dtype].size


class Rows(NamedTuple):
    """`size` bytes of a file: `width` of them at `offset`, and as many again every `stride` bytes."""

    offset: int
    size: int
    width: int
    stride: int


def header_end(key: str, start: bytes, file_size: int) -> int:
    """Where the tensors begin in a file of this size, which starts with these bytes."""
    if file_size < LENGTH_BYTES:
        raise _damaged(key, f"it has only {file_size} bytes")
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if start.startswith(b"version https://git-lfs"):
        raise InvalidError(f"{key!r} is a Git LFS pointer, not the weights; run `git lfs pull` and store it again")
    if length > MAX_HEADER_BYTES:
        raise _damaged(key, f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if LENGTH_BYTES + length > file_size:
        raise _damaged(key, f"its header claims {length} bytes, and the file has {file_size}")
    return LENGTH_BYTES + length


def parse_header(key: str, header: bytes, file_size: int) -> tuple[list[Stored], dict[str, str]]:
    """The tensors in the file's order, and its metadata. `header` is all that comes before the tensors."""
    try:
        entries = json.loads(header[LENGTH_BYTES:].decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _damaged(key, f"its header cannot be read as JSON: {error}") from None
    if not isinstance(entries, dict):
        raise _damaged(key, "its header is not a JSON object")
    metadata = entries.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _damaged(key, "its metadata is not a mapping of text to text")
    tensors = [_parse_entry(key, name, entry, len(header)) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end = len(header)
    for tensor in tensors:
        if tensor.offset != end:
            raise _damaged(key, f"tensor {tensor.name!r} does not start where the one before it ends")
        end += tensor.size
    if end != file_size:
        raise _damaged(key, f"its tensors end at byte {end}, and the file has {file_size}")
    return tensors, metadata


def make_header(tensors: Sequence[tuple[str, str, Sequence[int]]], metadata: Mapping[str, str] | None) -> bytes:
    """What comes before these tensors, each given by its name, the format's type and torch's shape."""
    if metadata is not None and not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise InvalidError("the metadata must map text to text; convert its values with str()")
    entries: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, dtype, shape in tensors:
        if not isinstance(name, str) or name == METADATA:
            raise InvalidError(f"a tensor cannot be named {name!r}; use other text")
        start, end = end, end + math.prod(shape) * TYPES[dtype].size
        if dtype == "F4":
            shape = [*shape[:-1], 2 * math.prod(shape[-1:])]
        entries[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    try:
        text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InvalidError(f"a name or the metadata is not valid Unicode ({error.reason}); use other text") from None
    # So that every tensor is aligned in a file that is mapped.
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidError(f"the header would take {len(text)} bytes, and the limit is {MAX_HEADER_BYTES}; save shards")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def parse_index(key: str, text: bytes) -> dict[str, str]:
    """The file of each tensor, by a sharded folder's index."""
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"the index {key!r} cannot be read as JSON: {error}; store it again") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) and file for file in files.values()):
        raise InvalidError(f"the index {key!r} has no weight_map from tensors to files; store it again")
    return files


def plan_slice(tensor: Stored, selection: Any) -> tuple[tuple[int, ...], Iterator[Rows]]:
    """The shape of `tensor[selection]`, and where its bytes lie, in order."""
    ranges, shape = _resolve(tensor, selection)
    if 0 in shape:
        return shape, iter(())
    offset, width = tensor.offset, TYPES[tensor.dtype].size
    # The count and the stride in bytes of each dimension that has to be stepped through, innermost first.
    steps: list[tuple[int, int]] = []
    unit = width
    for taken, length in zip(reversed(ranges), reversed(tensor.shape), strict=True):
        offset += taken.start * unit
        count, stride = len(taken), taken.step * unit
        unit *= length
        if count == 1:
            continue
        if not steps and stride == width:
            width *= count
        elif steps and stride == math.prod(steps[-1]):
            steps[-1] = (steps[-1][0] * count, steps[-1][1])
        else:
            steps.append((count, stride))
    (count, stride), *outer = steps or [(1, width)]
    starts = itertools.product(*(range(0, times * step, step) for times, step in reversed(outer)))
    return shape, (Rows(offset + sum(start), count * width, width, stride) for start in starts)


def _resolve(tensor: Stored, selection: Any) -> tuple[list[range], tuple[int, ...]]:
    """What is taken of each dimension, and the result's shape, in which an integer leaves no dimension."""

    def refuse(why: str) -> InvalidError:
        return InvalidError(f"cannot take {selection!r} of {tensor.name!r}, whose shape is {tensor.shape}: {why}")

    indices = list(selection) if isinstance(selection, tuple) else [selection]
    gaps = [position for position, index in enumerate(indices) if index is ...]
    missing = len(tensor.shape) - (len(indices) - len(gaps))
    if missing < 0 or len(gaps) > 1:
        raise refuse("there are too many indices")
    gap = gaps[0] if gaps else len(indices)
    indices[gap : gap + 1] = [slice(None)] * missing
    ranges, shape = [], []
    for index, length in zip(indices, tensor.shape, strict=True):
        try:
            # An array of one element would pass for an integer, although it means something else as an index.
            if isinstance(index, bool) or getattr(index, "ndim", 0) > 0 or "bool" in str(getattr(index, "dtype", "")):
                raise TypeError
            taken = range(length)[index if isinstance(index, slice) else operator.index(index)]
        except IndexError:
            raise refuse(f"{index} is out of range") from None
        except (TypeError, ValueError):
            raise refuse("select must return slices and integers, ... for all of it, or None") from None
        if isinstance(taken, int):
            taken = range(taken, taken + 1)
        else:
            shape.append(len(taken))
        if taken.step < 0:
            raise refuse("a step must be above zero")
        ranges.append(taken)
    return ranges, tuple(shape)


def _parse_entry(key: str, name: str, entry: Any, data_start: int) -> Stored:
    def are_sizes(values: Any) -> bool:
        return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 63 for value in values)

    if not isinstance(entry, dict):
        raise _damaged(key, f"tensor {name!r} is not described by an object")
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape", ""), entry.get("data_offsets", "")
    if not are_sizes(shape) or len(shape) > MAX_DIMENSIONS or not are_sizes(offsets) or len(offsets) != 2:
        raise _damaged(key, f"tensor {name!r} lacks a valid shape or offsets")
    if not isinstance(dtype, str) or dtype not in TYPES:
        raise InvalidError(f"tensor {name!r} of {key!r} has the type {dtype!r}; these are known: {', '.join(TYPES)}")
    if dtype == "F4":
        if not shape or shape[-1] % 2:
            raise _damaged(key, f"the rows of tensor {name!r} do not end on whole bytes")
        shape[-1] //= 2
    tensor = Stored(name, dtype, tuple(shape), data_start + offsets[0])
    if offsets[1] - offsets[0] != tensor.size:
        raise _damaged(key, f"tensor {name!r} has {offsets[1] - offsets[0]} bytes, and its shape needs {tensor.size}")
    return tensor


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError("a name occurs twice")
    return entries


def _damaged(key: str, why: str) -> InvalidError:
    return InvalidError(f"{key!r} is damaged or not a safetensors file: {why}; check the file, and store it again")
