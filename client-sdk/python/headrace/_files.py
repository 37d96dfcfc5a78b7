"""Objects as binary files."""

from __future__ import annotations

import io
import operator
import os
import sys
import traceback
import warnings
from collections import deque
from typing import TYPE_CHECKING, Any

from ._errors import AlreadyExistsError, InvalidError
from ._native import CHUNK_BYTES

if TYPE_CHECKING:
    from . import _native
    from ._handles import BaseBucket
    from ._native import Time

# The least that is fetched at once.
BUFFER_BYTES = 64 << 10
# A read of this size keeps the link busy by itself, so it goes straight into its result.
DIRECT_BYTES = CHUNK_BYTES
MAX_AHEAD_BYTES = 8 * CHUNK_BYTES
# A buffered file makes two reads out of one, so only the third in a row shows a scan.
SCAN_READS = 3


def _is_array(value: object) -> bool:
    """Whether it may be a tensor or in GPU memory, neither of which Python's own files can fill."""
    has_interface = hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")
    return has_interface and not hasattr(value, "__array_interface__")


class _RawReader(io.RawIOBase):
    """Reads ahead of a scan by as much as the scan has covered, so that it never fetches over twice what is used."""

    # The piece in hand starts here. It is followed by those under way, which end at `_requested`.
    _piece_start: int
    _requested: int

    def __init__(self, bucket: _native.Bucket, key: str, head: _native.Head) -> None:
        self.name = key
        self._bucket, self._head = bucket, head
        self._position = 0
        self._restart()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._head.size}
        if whence not in origins or origins[whence] + offset < 0:
            raise InvalidError(f"cannot seek to {offset} with whence={whence}; the position must be 0 or more")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if self._position >= self._head.size:
            return 0
        is_direct = len(view) >= DIRECT_BYTES
        if is_direct or self._process != os.getpid() or not self._piece_start <= self._position <= self._requested:
            self._restart()
        self._scan_reads += 1
        try:
            if self._position < self._requested:
                length = self._copy_into(view)
            else:
                length = self._bucket.read_into(self.name, self._head, view, self._position).wait()
                self._piece, self._piece_start = memoryview(b""), self._position + length
                self._requested = self._piece_start
                self._ahead.clear()
            if self._scan_reads >= SCAN_READS:
                self._read_ahead(self._position + length)
        except BaseException:
            self._restart()
            raise
        self._position += length
        return length

    def close(self) -> None:
        self._restart()
        super().close()

    def _restart(self) -> None:
        self._process = os.getpid()
        self._scan_start, self._scan_reads = self._position, 0
        self._piece, self._piece_start = memoryview(b""), self._position
        self._ahead: deque[_native.Call[_native.Bytes]] = deque()
        self._requested = self._position

    def _copy_into(self, view: memoryview) -> int:
        while self._position >= self._piece_start + len(self._piece):
            self._piece_start += len(self._piece)
            self._piece = memoryview(self._ahead.popleft().wait())
        part = self._piece[self._position - self._piece_start :][: len(view)]
        view[: len(part)] = part
        return len(part)

    def _read_ahead(self, position: int) -> None:
        distance = min(position - self._scan_start, MAX_AHEAD_BYTES)
        piece_bytes = min(max(distance // 2, BUFFER_BYTES), CHUNK_BYTES)
        while self._requested < self._head.size:
            start = self._requested
            end = min(start + piece_bytes, start - start % CHUNK_BYTES + CHUNK_BYTES, self._head.size)
            if end > position + distance:
                break
            call = self._bucket.read_piece(self.name, self._head, start, end)
            call.start()
            self._ahead.append(call)
            self._requested = end


class Reader(io.BufferedReader):
    """One version of an object as a seekable file. Reads raise GoneError once it is replaced or evicted."""

    mode = "rb"

    def __init__(self, bucket: BaseBucket, key: str, head: _native.Head) -> None:
        super().__init__(_RawReader(bucket._native, key, head), BUFFER_BYTES)
        self.bucket, self.head, self.size = bucket, head, head.size

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and 0 <= operator.index(size) < DIRECT_BYTES:
            return super().read(size)
        if self.closed:
            raise ValueError("read of closed file")
        position, length = self.tell(), None if size is None or size < 0 else size
        if position >= self.size:
            return b""
        data = self.bucket._native.read(self.name, self.head, position, length).wait()
        self.seek(position + len(data))
        return data

    def readinto(self, buffer: Any, /) -> int:
        if isinstance(buffer, bytearray | memoryview) or not _is_array(buffer):
            return super().readinto(buffer)
        position = self.tell()
        length = self.bucket._native.read_into(self.name, self.head, buffer, min(position, self.size)).wait()
        self.seek(position + length)
        return length

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.bucket, self.name, self.head), self.tell()

    def __setstate__(self, position: int) -> None:
        self.seek(position)


class Writer(io.BufferedIOBase):
    """A new object of any size, which `close` stores atomically. An exception before that abandons it."""

    _native: _native.Writer | None = None
    _is_dropped = False

    def __init__(self, bucket: BaseBucket, key: str, mode: str, ttl: Time | None) -> None:
        self.name, self.mode = key, mode
        self._position, self._process = 0, os.getpid()
        # An exception that is already being handled says nothing about this file.
        self._harmless = sys.exception()
        if mode == "xb" and bucket._native.exists(key).wait():
            raise self._taken()
        self._native = bucket._native.writer(key, mode == "xb", ttl).wait()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any, /) -> int:
        # A dropped wrapper still flushes, and nobody could catch an error.
        if self._is_dropped:
            return memoryview(data).nbytes
        if self._native is None or self.closed:
            raise ValueError("write to closed file")
        length = self._native.write(data).wait()
        self._position += length
        return length

    def close(self) -> None:
        self._end_writing()
        self.commit()

    def commit(self) -> None:
        """Stores the object, unless it has been stored or abandoned."""
        native, self._native = self._native, None
        if native is not None and not native.finish().wait() and self.mode == "xb":
            raise self._taken()

    def discard(self) -> None:
        """Closes the file without storing anything."""
        self._native = None
        self.close()

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is None:
            self._harmless = sys.exception()
            self.close()
        else:
            self.discard()

    def __del__(self) -> None:
        # Closing here, as other files do, could store half an object.
        self._dealloc_warn()

    def _dealloc_warn(self, _wrapper: object = None) -> None:
        """The wrappers of `io` call this before they close their file because they were dropped."""
        if self._native is not None and self._process == os.getpid():
            self._native, self._is_dropped = None, True
            warnings.warn(f"{self.name!r} was not stored, because its file was never closed", RuntimeWarning, 3)

    def _end_writing(self) -> None:
        """Wrappers such as `TextIOWrapper` and `fsspec.open` close their file even if their block has failed."""
        failure = sys.exception()
        is_cut_short = not self.closed and self._native is not None and failure is not self._harmless
        super().close()
        if failure is None or not is_cut_short:
            return
        self._native = None
        message = f"{self.name!r} was not stored, because its file was closed during {type(failure).__name__}"
        # Raising would keep `fsspec.open_files` from closing its other files.
        is_wrapped = any(frame.f_code.co_name in ("__exit__", "__del__") for frame, _ in traceback.walk_stack(None))
        # Nobody sees a note on `SystemExit`, `GeneratorExit` or `CancelledError`.
        if is_wrapped or not isinstance(failure, Exception | KeyboardInterrupt):
            warnings.warn(message, RuntimeWarning, 3)
            return
        # This changes nothing for an exception on its way up, and tells an `except` block that it has stored nothing.
        failure.add_note(message)
        raise failure

    def _taken(self) -> AlreadyExistsError:
        return AlreadyExistsError(f"the key {self.name!r} is taken; open it with 'wb' to replace it")
