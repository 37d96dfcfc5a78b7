"""GPU arrays without a framework, on the stand-in driver or, with HEADRACE_TEST_GPU=real, on the machine's own."""

import contextlib
import ctypes
import functools
import os
import threading
from ctypes import POINTER, Structure, byref, c_int, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

from local_node import NODE

IS_REAL = os.environ.get("HEADRACE_TEST_GPU") == "real"
NON_BLOCKING = 1
DLPACK_CUDA = 2


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1" if IS_REAL else os.path.join(os.path.dirname(NODE), "libcuda_stand_in.so"))
    assert library.cuInit(0) == 0
    return library


def gpu_count():
    count = c_int()
    assert driver().cuDeviceGetCount(byref(count)) == 0
    return count.value


def call(gpu, name, *arguments):
    context = c_void_p()
    assert driver().cuDevicePrimaryCtxRetain(byref(context), gpu) == driver().cuCtxPushCurrent_v2(context) == 0
    result = getattr(driver(), name)(*arguments)
    assert (result, driver().cuCtxPopCurrent_v2(byref(context))) == (0, 0), name


class Memory:
    """Never freed, so that work which a failed test has left behind has somewhere to go."""

    def __init__(self, data, gpu=0):
        self.gpu, self.size, self.address, self.stream = gpu % gpu_count(), len(data), c_uint64(), c_void_p()
        self.shape, self.strides, self.is_read_only = (self.size,), None, False
        call(self.gpu, "cuMemAlloc_v2", byref(self.address), c_size_t(max(self.size, 1)))
        self.write(data)

    def write(self, data):
        call(self.gpu, "cuMemcpyHtoD_v2", self.address, bytes(data), c_size_t(self.size))
        call(self.gpu, "cuStreamSynchronize", None)

    def read(self):
        data = ctypes.create_string_buffer(self.size)
        call(self.gpu, "cuMemcpyDtoH_v2", data, self.address, c_size_t(self.size))
        return data.raw

    @contextlib.contextmanager
    def being_filled(self, byte):
        """Moves to a stream that fills this memory once the block ends, or once the yielded event is set."""
        go_on = threading.Event()
        wait = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: go_on.wait())
        call(self.gpu, "cuStreamCreate", byref(self.stream), NON_BLOCKING)
        call(self.gpu, "cuLaunchHostFunc", self.stream, wait, None)
        call(self.gpu, "cuMemsetD8Async", self.address, byte, c_size_t(self.size), self.stream)
        try:
            yield go_on
        finally:
            go_on.set()
            call(self.gpu, "cuStreamSynchronize", self.stream)


class InterfaceArray(Memory):
    """As Numba's arrays are."""

    @property
    def __cuda_array_interface__(self):
        data = self.address.value if self.size else 0, self.is_read_only
        facts = {"shape": self.shape, "strides": self.strides, "typestr": "|u1", "stream": self.stream.value}
        return {"version": 3, "data": data, **facts}


class Tensor(Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("code_and_bits", c_uint8 * 2),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class VersionedTensor(Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("manager_and_deleter", c_void_p * 2),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class OldDlpackArray(Memory):
    """From before DLPack 1.0."""

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.gpu

    def __dlpack__(self, stream):
        self.exported = self.describe(stream)
        return capsule(self.exported, b"dltensor")

    def describe(self, stream):
        event = c_void_p()
        call(self.gpu, "cuEventCreate", byref(event), 0)
        call(self.gpu, "cuEventRecord", event, self.stream)
        call(self.gpu, "cuStreamWaitEvent", c_void_p(stream), event, 0)
        shape, strides = (values and (c_int64 * len(values))(*values) for values in (self.shape, self.strides))
        device = (DLPACK_CUDA, self.gpu)
        return Tensor(self.address.value - 256, device, len(self.shape), (1, 8), 1, shape, strides, 256)


class DlpackArray(OldDlpackArray):
    def __dlpack__(self, stream, max_version):
        self.exported = VersionedTensor(version=max_version, flags=self.is_read_only, tensor=self.describe(stream))
        return capsule(self.exported, b"dltensor_versioned")


def capsule(structure, name):
    new = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
    return new(ctypes.addressof(structure), name, None)
