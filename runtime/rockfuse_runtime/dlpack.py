"""Sharing device memory with other libraries through DLPack."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rockfuse_runtime.dtypes import SPELLINGS, DType
from rockfuse_runtime.errors import Error

CPU, CUDA, ROCM = 1, 2, 10
NO_SYNCHRONIZATION, CUDA_DEFAULT_STREAM = -1, 1

_TYPES = {(it.dlpack_code, dtype.itemsize * 8): dtype for dtype, it in SPELLINGS.items()}
_TYPES[2, 64] = np.dtype(np.float64)  # which a host array is converted from

# Where the DLTensor starts, by the name of the capsule.
_HEADER_BYTES = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class Tensor:
    """Strides count elements. The memory lives as long as `owner` does."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    owner: object

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.itemsize for stride in self.strides),
            "typestr": f"<u{self.dtype.itemsize}",
        }


def export(tensor: Tensor, device: tuple[int, int], version: tuple[int, int] | None) -> object:
    """NumPy builds the capsule and its deleter, and never touches the memory. We relabel it."""
    capsule = np.asarray(tensor).__dlpack__(max_version=version)
    described = _open(capsule)
    described.device_type, described.device_id = device
    described.code = SPELLINGS[tensor.dtype].dlpack_code
    return capsule


def borrow(foreign: Any, device: tuple[int, int], stream: int) -> Tensor:
    """The capsule stays unconsumed, so that its own destructor releases the memory."""
    if tuple(foreign.__dlpack_device__()) != device:
        raise Error(f"the array is on DLPack device {foreign.__dlpack_device__()}, not {device}")
    handle = {CPU: None, CUDA: stream or CUDA_DEFAULT_STREAM, ROCM: stream}[device[0]]
    if getattr(foreign, "requires_grad", False):  # PyTorch shares only what is outside autograd
        foreign = foreign.detach()
    try:
        capsule = foreign.__dlpack__(stream=handle)
    except (BufferError, RuntimeError) as error:
        raise Error(f"the array cannot be shared: {error}") from error
    described = _open(capsule)
    shape = tuple(described.shape[: described.ndim])
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if described.strides:
        strides = described.strides[: described.ndim]
    if (dtype := _TYPES.get((described.code, described.bits))) is None:
        raise Error(f"the array's type, {getattr(foreign, 'dtype', '?')}, is not supported")
    address = (described.data or 0) + described.byte_offset
    return Tensor(address, shape, tuple(strides), dtype, capsule)


def _open(capsule: object) -> _DLTensor:
    name = _capsule_name(capsule)
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + _HEADER_BYTES[name])
