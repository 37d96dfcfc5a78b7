"""Names LoRA adapters by their files. vLLM's block hashes hold only an adapter's name and path."""

import functools
import hashlib
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from .._kv import logger

REMEMBERED_ADAPTERS = 4096


class Adapters:
    """Make it before the workers have loaded any adapter."""

    def __init__(self) -> None:
        self._started = time.time()
        self._thread = ThreadPoolExecutor(1, "headrace_adapters")

    def fingerprint(self, path: str) -> Future[str | None]:
        """None if it is not certain which weights the workers hold under this path."""
        return self._thread.submit(self._fingerprint, path)

    def close(self) -> None:
        self._thread.shutdown()

    def _fingerprint(self, path: str) -> str | None:
        try:
            folder = Path(path).expanduser().absolute()
            files = tuple(sorted(file for file in folder.iterdir() if file.is_file()))
            links = [it for it in (folder, *folder.parents, *files) if it.is_symlink()]
            statuses = [it.stat() for it in (folder, *files)] + [link.lstat() for link in links]
            changed = max(status.st_ctime for status in statuses)
            # A worker reads an adapter at a time that the scheduler does not know, and keeps what it read.
            if changed < self._started:
                return _digest(files, changed)
            _warn_once(path, "its files are newer than the engine")
        except (OSError, RuntimeError, ValueError):
            _warn_once(path, "it is not a folder that the scheduler can read")
        return None


@functools.lru_cache(REMEMBERED_ADAPTERS)
def _digest(files: tuple[Path, ...], _changed: float) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(bytes(Path(path.name)) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@functools.lru_cache(REMEMBERED_ADAPTERS)
def _warn_once(path: str, reason: str) -> None:
    logger.warning("requests for the adapter %s do not share KV blocks: %s", path, reason)
