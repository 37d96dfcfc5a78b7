"""The fsspec file system for `headrace://bucket/key`. As in S3, a folder exists while a key lies in it."""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import NoOpCallback
from fsspec.compression import compr
from fsspec.core import get_compression, has_magic
from fsspec.implementations.local import make_path_posix

from . import (
    AlreadyExistsError,
    Bucket,
    BufferTooSmallError,
    Client,
    GoneError,
    Head,
    InvalidError,
    NoSuchBucketError,
    OutOfRangeError,
    Reader,
    Writer,
)
from ._errors import per_key
from ._fsspec_files import Compressor, TransactionWriter
from ._fsspec_plans import Plan
from ._handles import CLIENT_SETTINGS
from ._native import CHUNK_BYTES, Call

Info = dict[str, Any]

# How often a read starts over because the object was replaced under it.
READ_ATTEMPTS = 5
RANGES_IN_FLIGHT = 256


class _Scratch(threading.local):
    """Each thread's memory for objects whose size is not known yet."""

    def __init__(self) -> None:
        self._memory = memoryview(mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE))
        self._slots: list[memoryview] = []

    def slots(self, count: int) -> list[memoryview]:
        if len(self._slots) != count:
            size = CHUNK_BYTES // count
            self._slots = [self._memory[number * size :][:size] for number in range(count)]
        return self._slots


_scratch = _Scratch()


class HeadraceFileSystem(AbstractFileSystem):
    """Takes the arguments of `headrace.Client`. Listings are never cached, so it is never stale."""

    protocol = "headrace"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.client = Client(**{name: options[name] for name in CLIENT_SETTINGS if name in options})
        self._bucket = functools.lru_cache(self.client.bucket)
        # Whether the last `cat` of many files had any that were worth asking for without their sizes.
        self._expects_small = True

    def __reduce__(self) -> tuple[Any, ...]:
        make, (kind, arguments, options) = super().__reduce__()
        # The other process may be in another folder.
        if tls_ca := self.client._native.tls_ca:
            options = options | {"tls_ca": os.fspath(tls_ca)}
        return make, (kind, arguments, options)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [os.fspath(each).removeprefix("headrace://").strip("/") for each in path]
        return cls._strip_protocol([path])[0]

    def info(self, path: str, **_: Any) -> Info:
        is_folder, path = _names_a_folder(path), self._strip_protocol(path)
        bucket, key = self._split(path)
        if key and not is_folder and (head := bucket.stat(key)):
            return _describe(path, head)
        if not path or (_is_folder(bucket, key) if key else bucket.info()):
            return _describe(path, None)
        raise _not_found(path)

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path).get("mtime", 0), UTC)

    created = modified

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        if path:
            found = list(self._entries(path, "/")) or [info for info in [self.info(path)] if info["type"] == "file"]
        else:
            found = [_describe(bucket["name"], None) for bucket in self.client.list_buckets()]
        return found if detail else [info["name"] for info in found]

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **options: Any
    ) -> Any:
        """One listing however deep the tree is."""
        path = self._strip_protocol(path)
        if maxdepth is not None or not path or self._type(path) is None:
            return super().find(path, maxdepth, withdirs, detail, **options)
        top = self.info(path)
        found = {info["name"]: info for info in (top, *self._entries(path, ""))}
        for name in list(found) if withdirs else ():
            while len(name := name.rpartition("/")[0]) > len(path) and name not in found:
                found[name] = _describe(name, None)
        names = sorted(name for name, info in found.items() if withdirs or info["type"] == "file")
        return {name: found[name] for name in names} if detail else names

    def expand_path(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> list[str]:
        """A key or folder of exactly that name wins over a pattern, and a folder's slash leaves out the key before it."""
        found: set[str] = set()
        is_literal = options.pop("assume_literal", False)
        for each in [path] if isinstance(path, str | os.PathLike) else path:
            with contextlib.suppress(FileNotFoundError):
                is_name = is_literal or self._is_name(each)
                paths = set(super().expand_path([each], recursive, maxdepth, assume_literal=is_name, **options))
                if _names_a_folder(each) and self.isfile(root := self._strip_protocol(each)):
                    paths.discard(root)
                found |= paths
        if not found:
            raise _not_found(str(path))
        return sorted(found)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        bucket, key = self._split(path)
        offset = start or 0
        if key and offset >= 0 and (end is None or 0 <= end <= offset + CHUNK_BYTES):
            # One round trip and a copy, which for one chunk costs less than asking for the size first.
            try:
                data = _get_small(bucket, key, offset, end)
            except BufferTooSmallError:
                pass
            except OutOfRangeError:
                return b""
            else:
                if data is None:
                    raise self._not_a_file(path)
                return data
        return _raised(self.cat_ranges([path], [start], [end])[0])

    def cat_ranges(
        self, paths: list[str], starts: Any, ends: Any, max_gap: int | None = None, on_error: str = "return", **_: Any
    ) -> list[Any]:
        """Reads all the ranges at once. Those of one path come from one version."""
        starts, ends = ([each] * len(paths) if not isinstance(each, list) else each for each in (starts, ends))
        ranges = list(zip(self._strip_protocol(list(paths)), map(slice, starts, ends), strict=True))
        results = self._read_ranges(ranges)
        for _attempt in range(READ_ATTEMPTS - 1):
            gone = {path for (path, _), result in zip(ranges, results, strict=True) if isinstance(result, GoneError)}
            if not gone:
                break
            again = iter(self._read_ranges([each for each in ranges if each[0] in gone]))
            results = [next(again) if path in gone else old for (path, _), old in zip(ranges, results, strict=True)]
        return results if on_error == "return" else [_raised(result) for result in results]

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any) -> Any:
        paths = self._strip_protocol(path if isinstance(path, list) else [path])
        if recursive or has_magic("".join(paths)):
            paths = self.expand_path(path, recursive=recursive)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], **options)
        start, end = options.get("start"), options.get("end")
        found: dict[str, Any] = dict.fromkeys(sorted(paths))
        if start is None and end is None and self._expects_small:
            for bucket, keys in self._by_bucket(found).items():
                found.update(zip(keys.values(), _get_small_objects(bucket, list(keys)), strict=True))
        rest = [each for each, data in found.items() if data is None]
        for each, result in zip(rest, self.cat_ranges(rest, start, end) if rest else [], strict=True):
            if isinstance(result, Exception if on_error == "omit" else IsADirectoryError):
                del found[each]
            else:
                found[each] = _raised(result) if on_error == "raise" else result
        slot_bytes = CHUNK_BYTES // min(len(found) or 1, RANGES_IN_FLIGHT)
        self._expects_small = any(type(data) is bytes and len(data) <= slot_bytes for data in found.values())
        return found

    def pipe_file(self, path: str, value: Any, mode: str = "overwrite", **options: Any) -> None:
        bucket, key = self._split(path)
        if self._intrans:
            super().pipe_file(path, value, mode, **options)
        elif not bucket.put(key, value, if_absent=mode == "create", ttl=options.get("ttl")) and mode == "create":
            raise AlreadyExistsError(f"{path!r} exists")

    def pipe(self, path: Any, value: Any = None, **options: Any) -> None:
        if not isinstance(path, dict) or options or self._intrans:
            super().pipe(path, value, **options)
            return
        values = dict(zip(self._strip_protocol(list(path)), path.values(), strict=True))
        for bucket, paths in self._by_bucket(values).items():
            bucket.put_many((key, values[each]) for key, each in paths.items())

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = Plan(self, recursive, maxdepth).of_get(rpath, lpath)
        if isinstance(lpath, str):
            folder = make_path_posix(lpath).rstrip("/")
            for source, target in pairs:
                if ".." in target.removeprefix(folder).split("/"):
                    raise InvalidError(f"{source!r} cannot be a path inside {lpath!r}; fetch it with get_file")
        sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
        super().get(sources, targets, callback=callback or NoOpCallback(), **options)

    def get_file(self, rpath: str, lpath: Any = None, *arguments: Any, **options: Any) -> None:
        """A local file appears, or is replaced, only once all of the object has arrived."""
        if options.get("outfile") is not None or not _is_replaceable(lpath) or self.isdir(rpath):
            super().get_file(rpath, lpath, *arguments, **options)
            return
        target = os.path.realpath(lpath)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        # In a folder, because a temporary file would not get the usual permissions.
        with tempfile.TemporaryDirectory(prefix=".headrace-", dir=os.path.dirname(target)) as folder:
            staged = os.path.join(folder, "part")
            super().get_file(rpath, staged, *arguments, **options)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, staged)
            os.replace(staged, target)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        self._copy(path1, path2, "wb", autocommit=not self._intrans)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **_: Any,
    ) -> None:
        """Like fsspec's, this may pass over a source that has gone, but never over a missing bucket."""
        skips_misses = recursive if on_error is None else on_error != "raise"
        for source, target in Plan(self, recursive, maxdepth).of_copy(path1, path2):
            try:
                self.cp_file(source, target)
            except FileNotFoundError as error:
                if isinstance(error, NoSuchBucketError) or not skips_misses:
                    raise

    def mv(self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> None:
        """Removes only what it has stored elsewhere. Like a removal, it takes effect at once in a transaction."""
        if self._strip_protocol(path1) == self._strip_protocol(path2):
            return
        if not recursive and isinstance(path1, str) and self.isdir(path1):
            raise self._not_a_file(path1)
        pairs = Plan(self, recursive, maxdepth).of_copy(path1, path2)
        targets = {target for source, target in pairs if source != target}
        if clash := list(filter(self.isfile, targets.intersection(source for source, _ in pairs))):
            raise InvalidError(f"this move would overwrite {min(clash)!r}, which it also moves")
        moved = [(source, target) for source, target in dict.fromkeys(pairs) if source != target]
        sources_of = defaultdict(list)
        for source, target in moved:
            sources_of[target].append(source)
        for target, sources in sources_of.items():
            if len(sources) > 1 and len(files := list(filter(self.isfile, sources))) > 1:
                raise InvalidError(f"this move would store both {files[0]!r} and {files[1]!r} as {target!r}")
        # An immutable bucket keeps what it has, which only an exclusive write reports.
        modes = {bucket.name: "xb" if bucket.info()["immutable"] else "wb" for bucket in self._by_bucket(sources_of)}
        for source, target in moved:
            self._copy(source, target, modes[target.partition("/")[0]], autocommit=True)
        folders = self._delete([source for source, _ in moved])
        if recursive and maxdepth is None:
            self._delete_markers(folders)

    def rm_file(self, path: str) -> None:
        if self._delete([self._strip_protocol(path)]):
            raise self._not_a_file(path)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        """Removes objects, and never a bucket."""
        absent = self._delete(self.expand_path(path, recursive=recursive, maxdepth=maxdepth))
        if absent == [self._strip_protocol(path)] and not recursive:
            raise self._not_a_file(path)
        if recursive and maxdepth is None:
            self._delete_markers(absent)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        """Makes a bucket if the path names one. Folders need no making."""
        bucket, key = self._split(path)
        if not key:
            self.client.create_bucket(bucket.name)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """Never makes a bucket, because libraries call this on any path that they write to."""
        if not exist_ok and self.exists(path):
            raise AlreadyExistsError(f"{path!r} exists")

    def rmdir(self, path: str) -> None:
        bucket, key = self._split(path)
        if next(self._entries(self._strip_protocol(path), "/"), None):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if not key:
            self.client.remove_bucket(bucket.name)

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        # For text, fsspec comes back here with a binary mode.
        if mode not in ("wb", "xb") or not (codec := get_compression(self._strip_protocol(path), compression)):
            return super().open(path, mode, block_size, cache_options, compression, **options)
        file = super().open(path, mode, **options)
        return Compressor(compr[codec](file, mode=mode[0]), file)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **options: Any) -> Reader | Writer:
        bucket, key = self._split(path)
        if mode not in ("rb", "wb", "xb"):
            raise InvalidError(f"objects are written whole, so the mode must be r, w or x, not {mode!r}")
        if key and mode != "rb":
            return (Writer if autocommit else TransactionWriter)(bucket, key, mode, options.get("ttl"))
        if key and (head := bucket.stat(key)):
            return Reader(bucket, key, head)
        raise self._not_a_file(path)

    def _copy(self, path1: str, path2: str, mode: str, autocommit: bool) -> None:
        try:
            with self.open(path1, "rb") as source, self.open(path2, mode, autocommit=autocommit) as target:
                shutil.copyfileobj(source, target, CHUNK_BYTES)
        except IsADirectoryError:
            if not self.isdir(path1):
                raise

    def _split(self, path: str) -> tuple[Bucket, str]:
        name, _, key = self._strip_protocol(path).partition("/")
        return self._bucket(name), key

    def _by_bucket(self, paths: Iterable[str]) -> dict[Bucket, dict[str, str]]:
        """Each bucket's keys, with the stripped path that each came from."""
        grouped: dict[str, dict[str, str]] = defaultdict(dict)
        for path in paths:
            name, _, key = path.partition("/")
            grouped[name][key] = path
        return {self._bucket(name): keys for name, keys in grouped.items()}

    def _type(self, path: str) -> str | None:
        """Unlike fsspec's own checks, this does not take a failure for a miss."""
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def _entries(self, path: str, delimiter: str) -> Iterator[Info]:
        bucket, key = self._split(path)
        prefix = f"{key}/" if key else ""
        for name, head in bucket.list(prefix, delimiter=delimiter):
            # Other tools mark a folder with an empty object whose key ends in a slash.
            if folder_or_file := name.removeprefix(prefix).rstrip("/"):
                yield _describe(f"{path}/{folder_or_file}", None if name.endswith("/") else head)

    def _not_a_file(self, path: str) -> OSError:
        bucket, key = self._split(path)
        if key and not _is_folder(bucket, key):
            return _not_found(path)
        return IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)

    def _delete(self, paths: list[str]) -> list[str]:
        """Returns the paths that were not objects."""
        absent = []
        for bucket, keys in self._by_bucket(paths).items():
            absent += [keys.pop("")] if "" in keys else []
            deleted = bucket.delete_many(keys)
            absent += [path for path, existed in zip(keys.values(), deleted, strict=True) if not existed]
        return absent

    def _delete_markers(self, folders: list[str]) -> None:
        self._delete([f"{folder}/" for folder in folders if "/" in folder])

    def _is_name(self, path: Any) -> bool:
        """As opposed to a pattern."""
        stripped = self._strip_protocol(path)
        return not has_magic(stripped) or (not has_magic(stripped.partition("/")[0]) and self.exists(path))

    def _read_ranges(self, ranges: list[tuple[str, slice]]) -> list[Any]:
        """Looks up the sizes, and then reads each range straight into its `bytes`."""
        objects: dict[str, tuple[Bucket, str, Any]] = {}
        for bucket, keys in self._by_bucket(path for path, _ in ranges).items():
            heads = per_key(len(keys), functools.partial(bucket.stat_many, keys))
            for (key, path), head in zip(keys.items(), heads, strict=True):
                objects[path] = bucket, key, head if key and head else self._not_a_file(path)

        def read(path: str, part: slice) -> Any:
            bucket, key, head = objects[path]
            if not isinstance(head, Head):
                return head
            first, end, _ = part.indices(head.size)
            return bucket._native.read(key, head, first, max(end - first, 0))

        results = []
        for first in range(0, len(ranges), RANGES_IN_FLIGHT):
            reads = [read(*each) for each in ranges[first : first + RANGES_IN_FLIGHT]]
            calls = [each for each in reads if isinstance(each, Call)]
            outcomes = iter(Call.together(calls).wait() if calls else [])
            results += [next(outcomes) if isinstance(each, Call) else each for each in reads]
        return results


def _names_a_folder(path: Any) -> bool:
    return str(os.fspath(path)).endswith("/")


def _is_folder(bucket: Bucket, key: str) -> bool:
    try:
        return any(bucket.list(f"{key}/", page_size=1))
    except InvalidError:
        # A plain web server cannot be listed, so it has no folders.
        return False


def _is_replaceable(local: Any) -> bool:
    """Open files, pipes, devices and inherited descriptors must be written to instead."""
    if not isinstance(local, str | os.PathLike) or os.path.abspath(local).startswith(
        ("/dev/std", "/dev/fd/", "/proc/")
    ):
        return False
    return os.path.isfile(local) or not os.path.exists(local)


def _get_small(bucket: Bucket, key: str, offset: int, end: int | None) -> bytes | None:
    """Raises BufferTooSmallError, without moving any payload, unless the result fits one chunk."""
    if offset or end is not None:
        data = bucket.get(key, offset, CHUNK_BYTES + 1 if end is None else max(end - offset, 0))
        if data is not None and len(data) > CHUNK_BYTES:
            raise BufferTooSmallError
        return None if data is None else bytes(data)
    (slot,) = _scratch.slots(1)
    length = bucket.get_into(key, slot)
    return None if length is None else slot[:length].tobytes()


def _get_small_objects(bucket: Bucket, keys: list[str]) -> list[bytes | None]:
    """None stands for each object that is large, absent or failing."""
    found: list[bytes | None] = []
    for first in range(0, len(keys), RANGES_IN_FLIGHT):
        batch = keys[first : first + RANGES_IN_FLIGHT]
        slots = _scratch.slots(len(batch))
        lengths = per_key(len(batch), functools.partial(bucket.get_many_into, batch, slots))
        found += [slot[:n].tobytes() if type(n) is int else None for slot, n in zip(slots, lengths, strict=True)]
    return found


def _describe(path: str, head: Head | None) -> Info:
    if head is None:
        return {"name": path, "type": "directory", "size": 0}
    return {"name": path, "type": "file", "size": head.size, "mtime": head.written, "version": head.version}


def _not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _raised(result: bytes | Exception) -> bytes:
    if isinstance(result, Exception):
        raise result
    return result
