"""Arrays in device memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rockfuse_runtime import dlpack, tensor_files
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.errors import Error
from rockfuse_runtime.layout import Layout

if TYPE_CHECKING:
    from rockfuse_runtime.device import Device, Stream

# Kernels move 16 bytes at a time.
ALIGNMENT = 16


class Memory:
    """A block from a device's pool, which goes back when nothing refers to it."""

    address = 0

    def __init__(self, device: Device, nbytes: int, stream: Stream = 0) -> None:
        self.device, self.nbytes, self.stream = device, nbytes, stream
        self.address = device.acquire(nbytes, stream)

    def __del__(self) -> None:
        if self.address:
            self.device.release(self.address, self.nbytes, self.stream)


class DeviceArray:
    """A dense array on a device. `shape` is logical, whatever the layout."""

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: DType,
        layout: Layout,
        address: int,
        owner: object,
        stream: Stream,
    ) -> None:
        self.device, self.shape, self.dtype, self.layout = device, shape, dtype, layout
        self.address, self._owner, self._stream = address, owner, stream
        # Raises if the work that wrote the array has failed.
        self.check: Callable[[], None] | None = None

    @staticmethod
    def allocate(
        device: Device, shape: tuple[int, ...], dtype: DType, layout: Layout, stream: Stream
    ) -> DeviceArray:
        memory = Memory(device, layout.elements(shape) * dtype.itemsize, stream)
        return DeviceArray(device, shape, dtype, layout, memory.address, memory, stream)

    @staticmethod
    def borrow(device: Device, foreign: Any, stream: Stream) -> DeviceArray:
        """Another library's array on the same device, without a copy."""
        tensor = dlpack.borrow(foreign, device.dlpack_device, stream)
        layout = Layout.of_strides(tensor.shape, tensor.strides)
        if layout is None or tensor.address % ALIGNMENT:
            raise Error(
                f"a device array must be dense and start on a multiple of {ALIGNMENT} bytes; "
                "make a contiguous copy first"
            )
        return DeviceArray(
            device, tensor.shape, tensor.dtype, layout, tensor.address, tensor.owner, stream
        )

    def unowned(self) -> DeviceArray:
        """The same place, without keeping its memory alive."""
        return DeviceArray(
            self.device, self.shape, self.dtype, self.layout, self.address, None, self._stream
        )

    @property
    def nbytes(self) -> int:
        return self.layout.elements(self.shape) * self.dtype.itemsize

    def numpy(self) -> Array:
        """A copy on the host, made once the work that writes the array is done."""
        if self.check is not None:
            self.check()
        stored = np.empty(self.layout.stored_shape(self.shape), self.dtype)
        if stored.size:
            self.device.download(stored, self.address, self._stream)
        return self.layout.unpack(stored, self.shape)

    def write(self, array: Array) -> DeviceArray:
        """Replaces the contents by those of a host array of the same shape and type."""
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise Error(f"cannot write {array.dtype}{list(array.shape)} to {self}")
        address = self.address
        for piece in tensor_files.pieces(self.layout.arrange(array)):
            self.device.upload(address, piece, self._stream)
            address += piece.nbytes
        return self

    def pieces(self) -> Iterator[Array]:
        """Its bytes in the logical row-major order. If it lies so, only a piece is ever held."""
        if not self.layout.matches(Layout.row_major(len(self.shape)), self.shape):
            yield from tensor_files.pieces(self.numpy())
            return
        for start in range(0, self.nbytes, tensor_files.PIECE_BYTES):
            piece = np.empty(min(tensor_files.PIECE_BYTES, self.nbytes - start), np.uint8)
            self.device.download(piece, self.address + start, self._stream)
            yield piece

    def use_on(self, stream: Stream) -> None:
        """Moves the array to `stream`, behind the work that is queued for it.

        A stream that is being captured cannot wait for another; its caller orders the replays.
        """
        if stream != self._stream and not (stream and self.device.is_capturing(stream)):
            self.device.order_after(stream, self._stream)
            self.hand_over(stream)

    def hand_over(self, stream: Stream) -> None:
        """Moves the array to a stream that is known to be behind all work on it."""
        self._stream = stream
        if isinstance(self._owner, Memory):
            self._owner.stream = stream

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        if options.get("copy") or options.get("dl_device") not in (None, self.device.dlpack_device):
            raise BufferError("a device array is exported only in place")
        if self.layout.block != 1:
            raise BufferError("strides cannot express a layout with channel blocks")
        if stream != dlpack.NO_SYNCHRONIZATION:
            self.use_on(0 if stream in (None, dlpack.CUDA_DEFAULT_STREAM) else stream or 0)
        strides = self.layout.strides(self.shape)
        tensor = dlpack.Tensor(self.address, self.shape, strides, self.dtype, owner=self)
        return dlpack.export(tensor, self.device.dlpack_device, options.get("max_version"))

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device.name}>"
