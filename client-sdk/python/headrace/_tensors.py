"""Buffers for objects that lack the buffer protocol, which torch tensors do."""

import sys
from typing import Any

from ._errors import InvalidError


def as_buffer(value: Any) -> Any:
    """A buffer that shares the memory of `value`."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        raise TypeError(f"expected a buffer, such as bytes, a numpy array or a CPU tensor, not {kind}")
    if value.device.type != "cpu":
        raise InvalidError(f"the tensor is on {value.device}; pass one in CPU memory")
    if value.layout != torch.strided or not value.is_contiguous():
        raise InvalidError("the tensor is not contiguous; pass tensor.contiguous()")
    # As bytes, because numpy lacks bfloat16 and the 8-bit floats. This also stops torch from moving the storage.
    return value.detach().as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
