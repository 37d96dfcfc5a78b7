"""The memory of objects that lack the buffer protocol: torch tensors, and GPU arrays of any library."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._errors import InvalidError
from ._native import GpuStream, read_dlpack

# DLPack's numbers for CUDA memory, plain and managed.
DLPACK_CUDA_DEVICES = (2, 13)
DEFAULT_STREAM = 0


class GpuArray(NamedTuple):
    address: int
    size: int
    # A call starts once this stream has done the work that it has now.
    stream: int
    # Keeps the memory and the stream alive.
    owner: object


class Finder:
    """Finds the memory of one call's arrays. It asks for each GPU's stream once."""

    def __init__(self, will_write: bool) -> None:
        self._will_write = will_write
        self._torch_streams: dict[int, int] = {}
        self._own_streams: dict[int, GpuStream] = {}

    def on_gpu(self, value: Any) -> GpuArray | None:
        """None unless `value` is in GPU memory."""
        if _is_tensor(value):
            return self._from_torch(value) if value.is_cuda else None
        if hasattr(value, "__dlpack_device__"):
            kind, ordinal = value.__dlpack_device__()
            return self._from_dlpack(value, ordinal) if kind in DLPACK_CUDA_DEVICES else None
        interface = getattr(value, "__cuda_array_interface__", None)
        return None if interface is None else self._from_array_interface(value, interface)

    def _from_torch(self, tensor: Any) -> GpuArray:
        """Several times quicker than DLPack, and it takes parameters and every element type."""
        _check_tensor(tensor)
        ordinal = tensor.get_device()
        if ordinal not in self._torch_streams:
            self._torch_streams[ordinal] = sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream
        # The storage, because the tensor may be given another while the call runs.
        return GpuArray(tensor.data_ptr(), tensor.nbytes, self._torch_streams[ordinal], tensor.untyped_storage())

    def _from_dlpack(self, array: Any, ordinal: int) -> GpuArray:
        # JAX takes an array for constant, and would go on showing the copy that it has made on the host.
        if self._will_write and getattr(array, "_npy_value", None) is not None:
            raise InvalidError("JAX has cached this array's values; read into a new one, as from jax.numpy.empty")
        if ordinal not in self._own_streams:
            self._own_streams[ordinal] = GpuStream(ordinal)
        stream = self._own_streams[ordinal]
        # The producer makes the stream that it is given wait for its own.
        try:
            capsule = array.__dlpack__(stream=stream.handle, max_version=(1, 0))
        except TypeError:
            capsule = array.__dlpack__(stream=stream.handle)
        address, shape, strides, bits, is_writable = read_dlpack(capsule)
        self._check(array, is_writable, _is_c_order(shape, strides, 1))
        return GpuArray(address, -(-math.prod(shape) * bits // 8), stream.handle, (capsule, stream))

    def _from_array_interface(self, array: Any, interface: dict[str, Any]) -> GpuArray:
        (address, is_read_only), shape = interface["data"], interface["shape"]
        # As in "<f4", or "<M8[ns]" for a time.
        item_bytes = int(interface["typestr"][2:].partition("[")[0])
        if interface.get("mask") is not None:
            raise InvalidError("the array is masked; pass a plain one")
        self._check(array, not is_read_only, _is_c_order(shape, interface.get("strides"), item_bytes))
        return GpuArray(address, math.prod(shape) * item_bytes, interface.get("stream") or DEFAULT_STREAM, array)

    def _check(self, array: Any, is_writable: bool, is_contiguous: bool) -> None:
        if not is_contiguous:
            raise InvalidError("the array is not contiguous in C order; pass a copy, as from ascontiguousarray")
        if self._will_write and not is_writable:
            raise TypeError(f"this {type(array).__name__} is read-only; use a writable array")


def as_buffer(value: Any) -> Any:
    """A buffer that shares the host memory of `value`."""
    if not _is_tensor(value):
        raise TypeError(f"expected a buffer, such as bytes, a numpy array or a tensor, not {type(value).__name__}")
    if value.device.type != "cpu":
        raise InvalidError(f"the tensor is on {value.device}; pass one in CPU memory, or to a get or put one on a GPU")
    _check_tensor(value)
    # As bytes, because numpy lacks bfloat16 and the 8-bit floats. This also stops torch from moving the storage.
    return value.detach().as_strided((value.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy()


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _check_tensor(tensor: Any) -> None:
    if tensor.layout != sys.modules["torch"].strided or not tensor.is_contiguous():
        raise InvalidError("the tensor is not contiguous; pass tensor.contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidError("the tensor's memory does not hold its values yet; pass tensor.resolve_conj().resolve_neg()")


def _is_c_order(shape: Sequence[int], strides: Sequence[int] | None, item_size: int) -> bool:
    if strides is None or 0 in shape:
        return True
    expected = item_size
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True
