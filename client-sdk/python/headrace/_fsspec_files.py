"""The files that the fsspec adapter writes, which differ from the package's own in when they are stored."""

from __future__ import annotations

import io
import os
from typing import Any

from ._files import Writer


class TransactionWriter(Writer):
    """A file that fsspec commits or discards when its transaction ends."""

    def close(self) -> None:
        self._end_writing()


class Compressor(io.BufferedIOBase):
    """Closes the file under a compressor, which fsspec's do not, so that a failure to store it is raised."""

    def __init__(self, compressor: Any, file: Writer) -> None:
        self._compressor, self._file = compressor, file
        self.name, self.mode = file.name, file.mode

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        return int(self._compressor.write(data))

    def seekable(self) -> bool:
        return bool(self._compressor.seekable())

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return int(self._compressor.seek(offset, whence))

    def tell(self) -> int:
        return int(self._compressor.tell())

    def close(self) -> None:
        super().close()
        try:
            self._compressor.close()
        except BaseException:
            self._file.discard()
            raise
        self._file.close()

    def _dealloc_warn(self, _wrapper: object = None) -> None:
        self._file._dealloc_warn()

    def __del__(self) -> None:
        self._dealloc_warn()
