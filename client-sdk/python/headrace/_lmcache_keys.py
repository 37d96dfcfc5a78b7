"""The keys of LMCache's blocks: `lmcache1/NAMESPACE/OWNER/LAYOUT/HASH`.

OWNER is a digest of the model's name, the rank, the group of layers and the request's salt, which is a secret.
LAYOUT is a digest of the block's shapes and types.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ._errors import InvalidError
from ._kv import digest, namespace_folder

# Changes whenever the same key would mean other bytes.
KEY_FORMAT = "lmcache1"
REMEMBERED_DIGESTS = 4096
# Engines hand LMCache a quantized cache as plain bytes, whichever 8-bit or 4-bit format it has.
OPAQUE_TYPES = ("torch.uint8", "torch.int8")

NAMESPACE_NEEDED = (
    'LMCache does not say which weights it serves, so Headrace needs a "namespace" in "adapter_params", such as '
    '"llama-3.1-8b-0e9e39f". Engines share blocks only within a namespace; choose a new one when the weights change'
)
TYPE_NEEDED = (
    "LMCache shows this model's blocks as plain bytes, which hides their format; copy the engine's --kv-cache-dtype "
    'into "adapter_params", as in "kv_cache_dtype": "fp8_e4m3"'
)
SERDE_REFUSED = 'a serde hides the shape and type of a block from its key; remove "serde" from this L2 adapter'


class BlockKeys:
    def __init__(self, namespace: object, kv_cache_dtype: object = None) -> None:
        if namespace is None:
            raise InvalidError(NAMESPACE_NEEDED)
        if kv_cache_dtype is not None and not (isinstance(kv_cache_dtype, str) and kv_cache_dtype):
            raise InvalidError(f'`kv_cache_dtype` must be text such as "fp8_e4m3", not {kv_cache_dtype!r}')
        self._root = f"{KEY_FORMAT}/{namespace_folder(namespace)}/"
        self._kv_cache_dtype = kv_cache_dtype

    def name(self, key: Any, shapes: Sequence[Any], dtypes: Sequence[Any]) -> str:
        """Where the block of an `ObjectKey` lies. Raises if the layout does not tell what its bytes mean."""
        layout = _layout(tuple(shapes), tuple(dtypes), self._kv_cache_dtype)
        return self.name_in(f"{self.folder(key)}{layout}/", key)

    def folder(self, key: Any) -> str:
        """Holds one folder for each layout in which this block may be stored."""
        return f"{self._root}{_owner(key.model_name, key.kv_rank, key.object_group_id, key.cache_salt)}/"

    @staticmethod
    def name_in(layout_folder: str, key: Any) -> str:
        return f"{layout_folder}{key.chunk_hash.hex()}"


class TypesSeen:
    """Notices when engines of two types use one model through one server.

    LMCache's own memory then hands each the other's blocks, so whatever they compute next must not be shared.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[str, int, int], Sequence[Any]] = {}
        self._mixed_models: set[str] = set()

    def add(self, key: Any, dtypes: Sequence[Any]) -> None:
        if self._first.setdefault((key.model_name, key.kv_rank, key.object_group_id), dtypes) != dtypes:
            self._mixed_models.add(key.model_name)

    def check(self, keys: Sequence[Any]) -> None:
        if mixed := self._mixed_models.intersection(key.model_name for key in keys):
            raise InvalidError(
                f"this LMCache server has held {mixed.pop()} in two types, which its own memory confuses, so its "
                "blocks are no longer stored; restart the server, and give each type a server of its own"
            )


_owner = functools.lru_cache(REMEMBERED_DIGESTS)(digest)


@functools.lru_cache(REMEMBERED_DIGESTS)
def _layout(shapes: tuple[Any, ...], dtypes: tuple[Any, ...], kv_cache_dtype: str | None) -> str:
    tensors = [(tuple(shape), str(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True)]
    if not any(dtype in OPAQUE_TYPES for _, dtype in tensors):
        return digest(tensors)
    if len(tensors) == 1 and len(shapes[0]) == 1:
        raise InvalidError(SERDE_REFUSED)
    if kv_cache_dtype is None:
        raise InvalidError(TYPE_NEEDED)
    return digest(tensors, kv_cache_dtype)
