"""Finds the safetensors files that a key or a folder means, and reads their headers. Nothing here needs torch."""

from __future__ import annotations

import posixpath
import re
from typing import TYPE_CHECKING, NamedTuple

from . import _safetensors
from ._blocking import Bucket
from ._errors import InvalidError, NoSuchKeyError
from ._native import Call
from ._safetensors import Stored

if TYPE_CHECKING:
    from ._native import Head

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
# Where a folder has several indexes or files, transformers takes these.
USUAL_INDEX, USUAL_FILE = "model" + INDEX_SUFFIX, "model" + SUFFIX
# Most headers fit, so they take one round trip.
FIRST_READ_BYTES = 64 << 10


class File(NamedTuple):
    key: str
    head: Head
    # Those that belong to the checkpoint, in the file's order.
    tensors: list[Stored]
    metadata: dict[str, str]


def check_place(bucket: object, path: object) -> None:
    if not isinstance(bucket, Bucket):
        raise TypeError(f"the bucket must come from headrace.Client().bucket(NAME), and is a {type(bucket).__name__}")
    if not isinstance(path, str):
        raise TypeError(f"a key or folder must be a str, not {type(path).__name__}")


def find_files(bucket: Bucket, path: str) -> list[File]:
    """The current version of each file of a checkpoint. `path` is a file, an index or a folder."""
    check_place(bucket, path)
    if path.startswith("headrace://"):
        raise InvalidError(f"{path!r} is a URL; give only the part after its bucket")
    head = bucket.stat(path) if path and not path.endswith("/") else None
    # Some tools mark a folder with an empty key of its name.
    if head is not None and (head.size or path.endswith((SUFFIX, ".json"))):
        return _by_index(bucket, path, head) if path.endswith(".json") else _read_headers(bucket, {path: head})
    folder = path.rstrip("/") + "/" if path.rstrip("/") else ""
    keys = [entry.name for entry in bucket.list(folder, delimiter="/") if entry.head is not None]
    # Hidden files belong to download tools, and to macOS.
    keys = [key for key in keys if not key.removeprefix(folder).startswith(".")]
    indexes = [key for key in keys if key.endswith(INDEX_SUFFIX)]
    if folder + USUAL_INDEX in indexes:
        indexes = [folder + USUAL_INDEX]
    elif folder + USUAL_FILE in keys:
        return _read_headers(bucket, _heads(bucket, [folder + USUAL_FILE]))
    if len(indexes) > 1:
        raise InvalidError(f"{folder!r} has several indexes; give the key of one: {', '.join(map(repr, indexes))}")
    if indexes:
        files = _by_index(bucket, indexes[0], _heads(bucket, indexes)[indexes[0]])
        # One of them is left over from an earlier upload, and transformers and vLLM would not take the same one.
        if folder + USUAL_FILE in keys and all(file.key != folder + USUAL_FILE for file in files):
            both = f"{folder + USUAL_FILE!r} and {indexes[0]!r}"
            raise InvalidError(f"{both} are different models; delete the old one, or give the key of one")
        return files
    if not any(key.endswith(SUFFIX) for key in keys):
        there = f"; it has {', '.join(map(repr, keys[:5]))}" if keys else ""
        raise NoSuchKeyError(
            f"bucket {bucket.name!r} has no key {path!r}, nor any {SUFFIX} file in a folder of that name{there}"
        )
    keys = [key for key in keys if key.endswith(SUFFIX)]
    _check_no_shard_is_missing(keys)
    files = _read_headers(bucket, _heads(bucket, keys))
    found_in: dict[str, str] = {}
    for file in files:
        for tensor in file.tensors:
            if found_in.setdefault(tensor.name, file.key) != file.key:
                both = f"{found_in[tensor.name]!r} and {file.key!r}"
                raise InvalidError(f"both {both} have a tensor {tensor.name!r}; give the key of one file or an index")
    return files


def _check_no_shard_is_missing(keys: list[str]) -> None:
    """A cache may have evicted the index and a shard, and what is left must not pass for the model."""
    present = set(keys)
    for key in keys:
        if shard := re.fullmatch(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)", key, re.DOTALL):
            stem, number, ending, total = shard.groups()
            siblings = (f"{stem}{other:0{len(number)}}{ending}" for other in range(int(total) + 1))
            # Shards are numbered from 1, or from 0.
            if sum(sibling in present for sibling in siblings) < int(total):
                raise NoSuchKeyError(f"{key!r} is one of {int(total)} shards, and some are missing; store them again")


def _by_index(bucket: Bucket, key: str, head: Head) -> list[File]:
    if head.size > _safetensors.MAX_HEADER_BYTES:
        raise InvalidError(f"the index {key!r} has {head.size} bytes; the limit is {_safetensors.MAX_HEADER_BYTES}")
    folder = key[: key.rfind("/") + 1]
    wanted: dict[str, set[str]] = {}
    for name, file_name in _safetensors.parse_index(key, bucket.read(key, head)).items():
        wanted.setdefault(folder + posixpath.normpath(file_name), set()).add(name)
    listed = set().union(*wanted.values())
    files = []
    for file in _read_headers(bucket, _heads(bucket, sorted(wanted))):
        if lacking := wanted[file.key].difference(tensor.name for tensor in file.tensors):
            raise InvalidError(f"{file.key!r} lacks {min(lacking)!r}, which {key!r} puts there; store the folder again")
        # A tensor that the index does not list is loaded too, as transformers and vLLM do, from the first file with it.
        tensors = [tensor for tensor in file.tensors if tensor.name in wanted[file.key] or tensor.name not in listed]
        listed.update(tensor.name for tensor in tensors)
        files.append(file._replace(tensors=tensors))
    return files


def _heads(bucket: Bucket, keys: list[str]) -> dict[str, Head]:
    heads = {}
    for key, head in zip(keys, bucket.stat_many(keys), strict=True):
        if head is None:
            raise NoSuchKeyError(f"bucket {bucket.name!r} lacks {key!r}, which is part of the model; store it again")
        heads[key] = head
    return heads


def _read_headers(bucket: Bucket, heads: dict[str, Head]) -> list[File]:
    reads = [bucket._native.read(key, head, 0, FIRST_READ_BYTES) for key, head in heads.items()]
    files = []
    for (key, head), start in zip(heads.items(), Call.together(reads).wait(), strict=True):
        if isinstance(start, Exception):
            raise start
        end = _safetensors.header_end(key, start, head.size)
        header = start[:end] if end <= len(start) else bucket.read(key, head, 0, end)
        files.append(File(key, head, *_safetensors.parse_header(key, header, head.size)))
    return files
