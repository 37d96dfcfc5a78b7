"""An engine's KV tensors, seen as one row of bytes for each block."""

import itertools
from collections.abc import Sequence

import torch

from .._errors import InvalidError

# Copy kernels move one element at a time, so the widest that fits is the fastest.
WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


class Pages:
    """A block's row is its page of each layer in turn, each in the order that it has in memory.

    Every layer has its blocks on dimension 0, with any strides. A block may span several indexes there, as it does
    when the attention kernel has smaller blocks than the scheduler.
    """

    def __init__(self, layers: Sequence[torch.Tensor], num_blocks: int) -> None:
        # Layers that share their KV appear more than once.
        layers = list({(layer.data_ptr(), layer.shape, layer.stride()): layer for layer in layers}.values())
        _check(layers, num_blocks)
        by_block = [layer.unflatten(0, (num_blocks, -1)) for layer in layers]
        orders = [_memory_order(layer) for layer in by_block]
        self.device: torch.device = layers[0].device
        self.num_blocks = num_blocks
        self.row_bytes: int = sum(layer[0].nbytes for layer in by_block)
        # Rows are interchangeable between engines with equal layouts, however many blocks each has.
        self.layout = [
            (str(layer.dtype), list(layer.shape[1:]), order) for layer, order in zip(by_block, orders, strict=True)
        ]
        pages = [layer.squeeze(_single(layer)) for layer in by_block]
        self._stacks = _stack(_as_words([page.permute(0, *_memory_order(page)) for page in pages]))

    def new_rows(self, count: int) -> torch.Tensor:
        word = self._stacks[0].dtype
        return torch.empty((count, self.row_bytes // word.itemsize), dtype=word, device=self.device)

    def gather(self, blocks: torch.Tensor, rows: torch.Tensor) -> None:
        for stack, part in self._parts(rows):
            torch.index_select(stack, 0, blocks, out=part)

    def scatter(self, blocks: torch.Tensor, rows: torch.Tensor) -> None:
        for stack, part in self._parts(rows):
            stack.index_copy_(0, blocks, part)

    def _parts(self, rows: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        columns = rows.split([stack[0].numel() for stack in self._stacks], dim=1)
        return [(stack, part.unflatten(1, stack.shape[1:])) for stack, part in zip(self._stacks, columns, strict=True)]


def _check(layers: Sequence[torch.Tensor], num_blocks: int) -> None:
    devices = {layer.device for layer in layers}
    if len(devices) != 1:
        raise InvalidError(f"the KV tensors must be on one device, and are on {sorted(map(str, devices))}")
    (device,) = devices
    # torch calls AMD's GPUs "cuda" too.
    if device.type != "cpu" and (device.type != "cuda" or torch.version.hip):
        raise InvalidError(f"the KV tensors are on {device}; Headrace reaches only the CPU and NVIDIA's GPUs")
    for layer in layers:
        if layer.dim() < 2 or layer.numel() == 0 or layer.shape[0] % num_blocks:
            shape = tuple(layer.shape)
            raise InvalidError(f"a KV tensor of shape {shape} does not have its {num_blocks} blocks on dimension 0")


def _single(layer: torch.Tensor) -> tuple[int, ...]:
    """A page's dimensions of size one, whose strides mean nothing."""
    return tuple(dim for dim in range(1, layer.dim()) if layer.shape[dim] == 1)


def _memory_order(layer: torch.Tensor) -> list[int]:
    """A page's other dimensions, the outermost first."""
    return sorted((dim for dim in range(1, layer.dim()) if layer.shape[dim] > 1), key=layer.stride, reverse=True)


def _as_words(layers: list[torch.Tensor]) -> list[torch.Tensor]:
    """Integers, because torch cannot index every type that a KV cache may have, such as the 8-bit floats."""
    # To change the size of its elements, a tensor needs a last dimension with no gaps that is not the blocks'.
    layers = [layer if layer.dim() > 1 and layer.stride(-1) == 1 else layer.unsqueeze(-1) for layer in layers]
    layers = [layer.view(torch.uint8) for layer in layers]
    lengths = [size for layer in layers for size in (layer.shape[-1], layer.storage_offset(), *layer.stride()[:-1])]
    word = next(word for word in WORDS if all(length % word.itemsize == 0 for length in lengths))
    return [layer.view(word) for layer in layers]


def _stack(layers: list[torch.Tensor]) -> list[torch.Tensor]:
    """Joins evenly spaced layers of one allocation into [block, layer, ...], so that one kernel copies them all."""
    stacks = []
    for _, alike in itertools.groupby(layers, lambda it: (it.untyped_storage().data_ptr(), it.shape, it.stride())):
        run = list(alike)
        steps = {later.storage_offset() - earlier.storage_offset() for earlier, later in itertools.pairwise(run)}
        if len(steps) == 1 and (step := steps.pop()) > 0:
            (blocks, *shape), (block_stride, *strides) = run[0].shape, run[0].stride()
            stacks.append(run[0].as_strided((blocks, len(run), *shape), (block_stride, step, *strides)))
        else:
            stacks += run
    return stacks
