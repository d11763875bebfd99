"""What the executor needs of a device. HIP, CUDA and the simulator each supply it."""

from __future__ import annotations

import gc
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from rockfuse_runtime import dtypes, forking
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.errors import Error, RunError
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.program import Kernel, Program

# The vendor's own handles, as integers. Stream 0 is the default stream, which PyTorch's is too.
Stream = int
Event = int


class OutOfMemoryError(RunError):
    pass


class NoRoomError(RunError):
    """A cooperative kernel's workgroups cannot all be resident at once."""

    @staticmethod
    def of(kernel: Kernel, workgroups: int, obstacle: str) -> NoRoomError:
        return NoRoomError(
            f"kernel {kernel.name} needs {workgroups} workgroups resident at once, but {obstacle}: "
            "compile it again with strategy='auto' or strategy='step'"
        )


@dataclass(frozen=True)
class Dispatch:
    """One launch with everything filled in. `buffers` are (address, bytes) pairs."""

    kernel: Kernel
    function: Any
    grid: tuple[int, int]
    buffers: Sequence[tuple[int, int]]
    scalars: Sequence[int]


class Device(ABC):
    """A GPU, or the simulator. `kind` is "hip", "cuda" or "sim"; `target` names the chip."""

    kind: str
    name: str
    target: str
    dlpack_device: tuple[int, int]
    # HIP has been seen to deadlock when modules load at once, and has little to gain from that.
    loading_threads = 1

    def __init__(self) -> None:
        self._spare: defaultdict[tuple[int, Stream], list[int]] = defaultdict(list)
        self._spare_lock = forking.freed_in_child(threading.RLock())
        self._cleanups: deque[Callable[[], None]] = deque()
        self.allocated_bytes = 0

    def put(self, array: Array, layout: str | None = None) -> DeviceArray:
        """Copies an array to the device. Without a `layout`, its order in memory is kept."""
        array = np.asarray(array)
        array = array.astype(dtypes.for_array(array), copy=False)
        kept = Layout.of_strides(array.shape, [step // array.itemsize for step in array.strides])
        order = kept if layout is None and kept else Layout.parse(layout, array.ndim)
        return self.empty(array.shape, array.dtype, order).write(array)

    def empty(
        self, shape: Sequence[int], dtype: DType, layout: Layout | None = None, stream: Stream = 0
    ) -> DeviceArray:
        """An array whose contents are undefined."""
        layout = layout or Layout.row_major(len(shape))
        return DeviceArray.allocate(self, tuple(shape), dtypes.as_dtype(dtype), layout, stream)

    def acquire(self, nbytes: int, stream: Stream) -> int:
        """Memory for work on `stream`. Freeing stalls a GPU, so released memory is used again."""
        with self._spare_lock:
            if spare := self._spare[_size_class(nbytes), stream]:
                return spare.pop()
            # A model that is loaded takes over the memory of one that ran on the default stream.
            spare = self._spare[_size_class(nbytes), 0]
            if spare and stream == self.loading_stream and not self.is_capturing(0):
                self.order_after(stream, 0)
                return spare.pop()
        try:
            address = self.allocate(_size_class(nbytes))
        except OutOfMemoryError:
            gc.collect()
            self.trim()
            try:
                address = self.allocate(_size_class(nbytes))
            except OutOfMemoryError:
                message = f"{self.name} has no room for {nbytes:,} more bytes"
                raise OutOfMemoryError(
                    f"{message}; rockfuse holds {self.allocated_bytes:,}"
                ) from None
        with self._spare_lock:
            self.allocated_bytes += _size_class(nbytes)
        return address

    def release(self, address: int, nbytes: int, stream: Stream) -> None:
        with self._spare_lock:
            self._spare[_size_class(nbytes), stream].append(address)

    def trim(self, least_bytes: int = 0) -> None:
        """Gives released memory back to the driver: the blocks of so many bytes or more."""
        self.clean_up()
        with self._spare_lock:
            spare = {
                key: self._spare.pop(key) for key in list(self._spare) if key[0] >= least_bytes
            }
            self.allocated_bytes -= sum(size * len(it) for (size, _), it in spare.items())
        for addresses in spare.values():
            for address in addresses:
                self.free(address)

    def clean_up_after(self, owner: object, cleanup: Callable[[], None]) -> None:
        """Python may collect `owner` in the midst of a capture, so this waits for `clean_up`."""
        weakref.finalize(owner, self._cleanups.append, cleanup).atexit = False

    def clean_up(self) -> None:
        while self._cleanups:
            # Another thread may take the last one, and a device that has faulted refuses all calls.
            with suppress(IndexError, RunError):
                self._cleanups.popleft()()

    @cached_property
    def loading_stream(self) -> Stream:
        """Ours alone, since the default stream is out of bounds during some captures."""
        return self.create_stream()

    def is_capturing(self, stream: Stream) -> bool:
        """Whether work on `stream` would go into a caller's graph, or would break its capture."""
        return False

    def grid_obstacle(
        self, kernel: Kernel, function: Any, workgroups: int, occupancy: int, *, captured: bool
    ) -> str | None:
        """Why a cooperative launch would fail. `occupancy` is our count for one multiprocessor."""
        return None

    @property
    @abstractmethod
    def memory_bytes(self) -> int: ...

    def accepts(self, program: Program) -> bool:
        return program.target == self.target

    def __repr__(self) -> str:
        return f"<{self.kind} device {self.name}>"

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, array: Array, stream: Stream) -> None:
        """Copies a contiguous array, which is free to change once this returns."""

    @abstractmethod
    def download(self, array: Array, address: int, stream: Stream) -> None:
        """Fills a contiguous array, after the work that is queued on `stream`."""

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """From one address of the device to another, in the order of `stream`."""
        staged = np.empty(nbytes, np.uint8)
        self.download(staged, source, stream)
        self.upload(target, staged, stream)

    @abstractmethod
    def load(self, kernel: Kernel) -> tuple[Any, Callable[[], None]]:
        """The kernel's function, and what unloads it."""

    @abstractmethod
    def launch(self, dispatch: Dispatch, stream: Stream) -> None: ...

    @abstractmethod
    def record_graph(
        self, dispatches: Sequence[Dispatch]
    ) -> tuple[Callable[[Stream], None], Callable[[], None]]:
        """What replays the dispatches on a stream in one call, and what destroys it."""

    @abstractmethod
    def create_stream(self) -> Stream: ...

    @abstractmethod
    def synchronize(self, stream: Stream = 0) -> None:
        """Waits for the work on `stream`."""

    @abstractmethod
    def record_event(self, stream: Stream = 0) -> Event: ...

    @abstractmethod
    def destroy_event(self, event: Event) -> None: ...

    @abstractmethod
    def wait_event(self, stream: Stream, event: Event) -> None:
        """Holds later work on `stream` back until `event` has happened."""

    @abstractmethod
    def elapsed(self, start: Event, end: Event) -> float:
        """Waits for `end`, and gives the seconds between the two."""

    def order_after(self, stream: Stream, earlier: Stream) -> None:
        """Holds later work on `stream` back until what is now queued on `earlier` is done."""
        if stream != earlier:
            if self.is_capturing(earlier):
                raise Error(
                    "the model or array was last used on a stream that is now being captured, "
                    "so nothing can wait for it: try again once the capture has ended"
                )
            event = self.record_event(earlier)
            self.wait_event(stream, event)
            self.destroy_event(event)


@lru_cache(1024)
def _size_class(nbytes: int) -> int:
    """Rounds up by at most 1/32, so that sizes which change a little share their memory."""
    step = max(512, 1 << max(nbytes.bit_length() - 6, 0))
    return max(-(-nbytes // step), 1) * step
