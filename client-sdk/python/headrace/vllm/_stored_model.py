"""A model's folder in a bucket, and the local copy of its small files that vLLM and transformers need."""

import itertools
import os
import tempfile
from pathlib import Path
from typing import Self

from .. import Client, Head
from .._errors import GoneError, InvalidError, NoSuchKeyError
from .._kv import digest
from .._safetensors import LENGTH_BYTES, MAX_HEADER_BYTES

SCHEME = "headrace://"
MAX_FILES = 10_000
# The largest tokenizers have about 40 MB.
MAX_COPIED_BYTES = 256 << 20
OTHER_WEIGHTS = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".pt", ".pth", ".tflite")


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.startswith(SCHEME)


class StoredModel:
    """One version of each file under headrace://BUCKET/FOLDER. The client's settings are the HEADRACE_* variables."""

    def __init__(self, url: str) -> None:
        name, _, folder = url.removeprefix(SCHEME).partition("/")
        if not name:
            raise InvalidError(f"{url} names no bucket; write {SCHEME}BUCKET/FOLDER")
        self.url, self.prefix = url, f"{folder.rstrip('/')}/" if folder else ""
        self._client = Client()
        self.bucket = self._client.bucket(name)
        # By their names in the folder.
        self.files = self._find_files()
        self.fingerprint = digest([(name, self._content(name, head)) for name, head in sorted(self.files.items())])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def check_unchanged(self, name: str, head: Head) -> None:
        if self._content(name, head) != self._content(name, self.files[name]):
            raise GoneError(f"{name} of {self.url} was replaced while the model was being loaded; start again")

    def mirror(self, parent: Path) -> Path:
        """A folder in `parent` that is named by the fingerprint, so it is either absent or complete and current.

        Of the weights it has only the headers, from which vLLM learns such things as the layers that are quantized.
        """
        folder = parent / self.fingerprint
        if folder.is_dir():
            return folder
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            draft = Path(scratch, "model")
            for name, head in self.files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with (draft / name).open("wb") as file:
                    file.write(self.bucket.read(self.prefix + name, head, 0, self._mirrored_bytes(name, head)))
                    file.flush()
                    os.fsync(file.fileno())
            try:
                draft.rename(folder)
            except OSError:
                # Another process may have been first.
                if not folder.is_dir():
                    raise
        return folder

    def _find_files(self) -> dict[str, Head]:
        entries = list(itertools.islice(self.bucket.list(self.prefix), MAX_FILES + 1))
        if len(entries) > MAX_FILES:
            raise InvalidError(f"{self.url} holds over {MAX_FILES:,} objects; name the folder of one model")
        names = [entry.name.removeprefix(self.prefix) for entry in entries if not entry.name.endswith("/")]
        self._check_names(names)
        # Hidden files belong to git and to download tools.
        names = [name for name in names if not name.endswith(OTHER_WEIGHTS) and "/." not in f"/{name}"]
        heads = self.bucket.stat_many([self.prefix + name for name in names])
        files = {
            name: head
            for name, head in zip(names, heads, strict=True)
            if head is not None and (name.endswith(".safetensors") or head.size <= MAX_COPIED_BYTES)
        }
        if not files and self.prefix and self.bucket.exists(self.prefix.rstrip("/")):
            raise InvalidError(f"{self.url} is a file; name its folder")
        if not files:
            hint = f"store a model there with `headrace put -r {self.url.removeprefix(SCHEME)} FOLDER`"
            raise NoSuchKeyError(f"{self.url} holds no files; {hint}")
        return files

    def _check_names(self, names: list[str]) -> None:
        """A key is any text, and must not lead out of the local folder."""
        known = set(names)
        for name in names:
            parts = name.split("/")
            lies_in_a_file = any("/".join(parts[:count]) in known for count in range(1, len(parts)))
            if {"", ".", ".."} & set(parts) or "\0" in name or lies_in_a_file:
                key = self.prefix + name
                raise InvalidError(f"the key {key!r} cannot be a file in a copy of {self.url}; delete or rename it")

    def _content(self, name: str, head: Head) -> tuple[object, ...]:
        """What tells a file's bytes from any others."""
        if head.checksum or not head.size:
            return head.size, head.checksum
        # A read-through bucket has no checksum of the whole, but its versions follow the origin's validators.
        return head.size, self.bucket.name, self.prefix + name, head.version

    def _mirrored_bytes(self, name: str, head: Head) -> int:
        # vLLM itself reads the small weights in subfolders, such as the last layers of an embedding model.
        if not name.endswith(".safetensors") or ("/" in name and head.size <= MAX_COPIED_BYTES):
            return head.size
        length = int.from_bytes(self.bucket.read(self.prefix + name, head, 0, LENGTH_BYTES), "little")
        if length > min(head.size - LENGTH_BYTES, MAX_HEADER_BYTES):
            cause = f"its header would have {length:,} of its {head.size:,} bytes"
            raise InvalidError(f"{name} of {self.url} is not a safetensors file: {cause}; store it again")
        return LENGTH_BYTES + length
