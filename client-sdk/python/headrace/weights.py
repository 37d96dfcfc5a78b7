"""Safetensors files as torch tensors, on any device.

>>> state = headrace.weights.load(bucket, "llama", device="cuda")
>>> headrace.weights.save(bucket, "tuned/model.safetensors", state)
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import _native
from ._checkpoint import File, check_place, find_files
from ._errors import AlreadyExistsError, InvalidError
from ._safetensors import TYPES, Rows, Stored, make_header, plan_slice

if TYPE_CHECKING:
    from ._blocking import Bucket
    from ._native import Head, Time

__all__ = ["Checkpoint", "iterate", "load", "save"]

# Given a tensor's name and shape, returns slices for it, `...` for all of it, or None to leave it out.
Select = Callable[[str, tuple[int, ...]], Any]

# Tensors are fetched in batches of about this size, each while the one before is still under way or in use.
LOAD_BATCH_BYTES = 512 << 20
ITERATE_BATCH_BYTES = 128 << 20


class _Wanted(NamedTuple):
    stored: Stored
    shape: tuple[int, ...]
    rows: Iterator[Rows]


class Checkpoint:
    """One version of each file of a model. A read has that version's bytes, or raises GoneError."""

    def __init__(self, bucket: Bucket, path: str) -> None:
        """Reads and checks the headers. `path` is the key of a safetensors file or of an index, or a folder."""
        self._bucket, self._files = bucket, find_files(bucket, path)

    @property
    def files(self) -> dict[str, Head]:
        """The version of each file, by its key."""
        return {file.key: file.head for file in self._files}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {tensor.name: tensor.shape for file in self._files for tensor in file.tensors}

    @property
    def metadata(self) -> dict[str, str]:
        """Of all the files together."""
        return {name: value for file in self._files for name, value in file.metadata.items()}

    def load(self, device: Any = "cpu", select: Select | None = None) -> dict[str, torch.Tensor]:
        """The tensors by name, each in memory of its own."""
        return dict(self._fetch(self._plan(select, LOAD_BATCH_BYTES), torch.device(device)))

    def iterate(self, device: Any = "cpu", select: Select | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Each name and tensor, in the files' order. It holds two batches, of 128 MiB or one larger tensor each."""
        return self._fetch(self._plan(select, ITERATE_BATCH_BYTES), torch.device(device))

    def _plan(self, select: Select | None, batch_bytes: int) -> list[tuple[File, list[_Wanted]]]:
        """Every selection is checked here, before a byte moves."""
        batches: list[tuple[File, list[_Wanted]]] = []
        for file in self._files:
            room = -1
            for stored in file.tensors:
                selection = ... if select is None else select(stored.name, stored.shape)
                if selection is None:
                    continue
                if not hasattr(torch, TYPES[stored.dtype].torch_name):
                    raise InvalidError(f"this torch has no type for {stored.name!r}, a {stored.dtype}; upgrade it")
                shape, rows = plan_slice(stored, selection)
                size = stored._replace(shape=shape).size
                if size > room:
                    batches.append((file, []))
                    room = batch_bytes
                batches[-1][1].append(_Wanted(stored, shape, rows))
                room -= size
        return batches

    def _fetch(
        self, batches: list[tuple[File, list[_Wanted]]], device: torch.device
    ) -> Iterator[tuple[str, torch.Tensor]]:
        started: deque[tuple[_native.Call[list[int]], deque[tuple[str, torch.Tensor]]]] = deque()
        waiting = deque(batches)
        try:
            while started or waiting:
                while waiting and len(started) < 2:
                    started.append(self._start(*waiting.popleft(), device))
                call, tensors = started[0]
                call.wait()
                # One at a time, so that a tensor which the caller is done with is freed.
                while tensors:
                    name, tensor = tensors.popleft()
                    yield name, tensor if tensor.device.type == device.type else tensor.to(device)
                started.popleft()
        finally:
            for call, _ in started:
                call.cancel()

    def _start(
        self, file: File, batch: list[_Wanted], device: torch.device
    ) -> tuple[_native.Call[list[int]], deque[tuple[str, torch.Tensor]]]:
        # Any other kind of device gets a copy from the CPU.
        is_direct = device.type == "cuda" and torch.version.hip is None
        tensors: deque[tuple[str, torch.Tensor]] = deque()
        ranges: list[tuple[int, Any, int, int]] = []
        for stored, shape, rows in batch:
            dtype = getattr(torch, TYPES[stored.dtype].torch_name)
            tensor = torch.empty(shape, dtype=dtype, device=device if is_direct else "cpu")
            tensors.append((stored.name, tensor))
            if not tensor.numel():
                continue
            memory = tensor.view(-1).view(torch.uint8)
            if not is_direct:
                memory = memory.numpy()
                _native.prefer_huge_pages(memory)
            for number, (offset, size, width, stride) in enumerate(rows):
                part = memory if size == len(memory) else memory[number * size : (number + 1) * size]
                ranges.append((offset, part, width, stride))
        call = self._bucket._native.read_ranges_into(file.key, file.head, ranges)
        call.start()
        return call, tensors


def load(bucket: Bucket, path: str, *, device: Any = "cpu", select: Select | None = None) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file or folder. See `Checkpoint`."""
    return Checkpoint(bucket, path).load(device, select)


def iterate(
    bucket: Bucket, path: str, *, device: Any = "cpu", select: Select | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """`load`, one tensor after another and in little memory."""
    return Checkpoint(bucket, path).iterate(device, select)


def save(
    bucket: Bucket,
    key: str,
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str] | None = None,
    *,
    ttl: Time | None = None,
) -> None:
    """Stores tensors, from any devices, as one safetensors file. It appears whole or not at all."""
    check_place(bucket, key)
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise TypeError("the tensors and the metadata must be mappings, such as a model's state_dict()")
    dtypes = {getattr(torch, known.torch_name, None): dtype for dtype, known in TYPES.items()}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name!r} is a {type(tensor).__name__}, and safetensors holds only tensors")
        if tensor.dtype not in dtypes or tensor.layout != torch.strided or tensor.is_meta:
            what = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
            raise InvalidError(
                f"safetensors cannot hold {name!r} ({what}); convert it to a dense tensor of a plain type"
            )
    # The widest elements first, which keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header = make_header([(name, dtypes[tensors[name].dtype], tensors[name].shape) for name in names], metadata)
    if not bucket.put(key, [header, *(_plain(tensors[name]) for name in names)], ttl=ttl):
        raise AlreadyExistsError(f"the immutable bucket {bucket.name!r} already has {key!r}; save under another key")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in memory that a put can read. It is a copy only where it has to be."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return tensor if tensor.is_cuda and torch.version.hip is None else tensor.cpu()
