"""Where the pages of SGLang's host pools lie in memory, and what decides their format."""

from __future__ import annotations

import abc
import functools
import itertools
from typing import Any, ClassVar

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from . import Client, InvalidError
from ._tensors import as_buffer

# Slicing the pool anew costs as much as moving a small page.
REMEMBERED_PARTS = 1 << 16
# A pool has only some of these. None of them depends on its capacity, in which engines may differ.
FORMAT_ATTRIBUTES = (
    *("layout", "storage_format_tag", "page_size", "dtype", "size_per_token"),
    *("layer_num", "target_layer_num", "start_layer", "end_layer"),
    *("head_num", "head_dim", "v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "kv_cache_dim"),
    *("num_mamba_layers", "temporal_dtype", "temporal_state_shape", "conv_state_shapes"),
)


class Pages(abc.ABC):
    """Turns the slots of `count` pages of a pool into buffers for a put or a get. `count` is at least 1."""

    is_in_place: ClassVar[bool]

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self._slots_per_page: int = l3_page_span(pool)

    def format(self) -> tuple[object, ...]:
        """Moving a page in place orders its bytes differently from a copy, so that counts too."""
        attributes = (str(getattr(self.pool, name, None)) for name in FORMAT_ATTRIBUTES)
        return (self.is_in_place, type(self.pool).__name__, self._slots_per_page, *attributes)

    @abc.abstractmethod
    def sources(self, count: int, slots: torch.Tensor) -> list[Any]:
        """What to store for each page."""

    @abc.abstractmethod
    def targets(self, count: int, slots: torch.Tensor) -> tuple[list[Any], int]:
        """What to read each page into, and the size of a page. `commit` must follow the read."""

    @abc.abstractmethod
    def commit(self, slots: torch.Tensor, targets: list[Any], filled: list[bool]) -> None:
        """Puts the targets that were filled into the pool."""

    def _check_count(self, count: int, slots: torch.Tensor | None) -> None:
        if slots is None or len(slots) != count * self._slots_per_page:
            raise InvalidError(f"these indices are not {count} whole pages of the host pool")


class CopiedPages(Pages):
    """Pages that pass through a flat copy, which the pool itself packs and unpacks."""

    is_in_place = False

    def sources(self, count: int, slots: torch.Tensor) -> list[Any]:
        return [self.pool.get_data_page(start, flat=True).contiguous() for start in self._starts(count, slots)]

    def targets(self, count: int, slots: torch.Tensor) -> tuple[list[Any], int]:
        targets = [self.pool.get_dummy_flat_data_page() for _ in self._starts(count, slots)]
        return targets, targets[0].nbytes

    def commit(self, slots: torch.Tensor, targets: list[Any], filled: list[bool]) -> None:
        for start, target, is_filled in zip(self._starts(len(targets), slots), targets, filled, strict=True):
            if is_filled:
                self.pool.set_from_flat_data_page(start, target)

    def _starts(self, count: int, slots: torch.Tensor) -> list[int]:
        self._check_count(count, slots)
        starts: list[int] = slots[:: self._slots_per_page].tolist()
        if not all(0 <= start <= self.pool.logical_size - self._slots_per_page for start in starts):
            raise InvalidError("these indices are not whole pages of the host pool")
        return starts


class InPlacePages(Pages):
    """Pages that move straight between the network and the pool, each as a list of its parts."""

    is_in_place = True

    def __init__(self, pool: Any, client: Client) -> None:
        super().__init__(pool)
        memory = {tensor.data_ptr(): memoryview(as_buffer(tensor)) for tensor in _tensors(pool)}
        for view in memory.values():
            client.register(view)
        self._part = functools.lru_cache(REMEMBERED_PARTS)(functools.partial(_part, memory))

    def sources(self, count: int, slots: torch.Tensor) -> list[Any]:
        return self.targets(count, slots)[0]

    def targets(self, count: int, slots: torch.Tensor) -> tuple[list[Any], int]:
        self._check_count(count, slots)
        addresses, sizes = self.pool.get_page_buffer_meta(slots)
        if isinstance(addresses[0], list):
            addresses, sizes = (list(itertools.chain.from_iterable(nested)) for nested in (addresses, sizes))
        parts, per_page = list(map(self._part, addresses, sizes)), len(addresses) // count
        return [parts[first : first + per_page] for first in range(0, len(parts), per_page)], sum(sizes[:per_page])

    def commit(self, slots: torch.Tensor, targets: list[Any], filled: list[bool]) -> None:
        """The pages are already where they belong."""


def pages_of(pool: Any, client: Client) -> Pages:
    """Moves the pages of `pool` in place if it can say where they lie."""
    # A logical pool only hands out slots to the others. Its pages are stored as empty objects.
    if isinstance(pool, LogicalHostPool):
        return CopiedPages(pool)
    try:
        pool.get_page_buffer_meta(torch.arange(l3_page_span(pool)))
    except (NotImplementedError, ValueError):
        # That is how a pool refuses a layout, or a state with further tensors.
        return CopiedPages(pool)
    tensors = _tensors(pool)
    if not tensors or not all(tensor.is_contiguous() for tensor in tensors):
        return CopiedPages(pool)
    return InPlacePages(pool, client)


def _tensors(pool: Any) -> list[torch.Tensor]:
    return [tensor for tensor in pool.get_hybrid_pool_buffer() if tensor.numel()]


def _part(memory: dict[int, memoryview], address: int, size: int) -> memoryview:
    for start, view in memory.items():
        if start <= address <= start + len(view) - size:
            return view[address - start :][:size]
    raise InvalidError("these indices are not whole pages of the host pool")
