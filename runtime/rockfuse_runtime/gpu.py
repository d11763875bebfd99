"""What HIP and CUDA devices share: the two driver APIs differ in little but their names.

The process may be shared with PyTorch. So each call puts back the thread's current device, and
none disturbs a stream capture, be it this thread's or another's.
"""

from __future__ import annotations

import ctypes
import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from rockfuse_runtime.device import (
    Device,
    Dispatch,
    Event,
    NoRoomError,
    OutOfMemoryError,
    Stream,
)
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error, RunError
from rockfuse_runtime.program import Kernel

# Values that both vendors agree on.
_NON_BLOCKING_STREAM, _RELAXED_CAPTURE_MODE = 1, 2


class _ImplicitCaptureError(RunError):
    """The default stream would have to wait for a blocking stream that is being captured."""


_ERRORS = {2: OutOfMemoryError, 720: NoRoomError, 906: _ImplicitCaptureError}


class KernelArguments:
    """`address` is that of a pointer to each argument, for as long as this object lives."""

    def __init__(self, dispatch: Dispatch) -> None:
        # On a little-endian host, an 8-byte slot serves a 32-bit scalar too.
        values = [*(address for address, _ in dispatch.buffers), *dispatch.scalars]
        self._slots = (ctypes.c_uint64 * len(values))(*values)
        first = ctypes.addressof(self._slots)
        self._pointers = (ctypes.c_void_p * len(values))(*range(first, first + 8 * len(values), 8))
        self.address = ctypes.addressof(self._pointers)


class GpuDevice(Device):
    """Calls the driver by the names that both APIs have after their prefix."""

    api: Any
    prefix: str
    create_stream_call: str
    create_event_call: str
    cooperative_launch_call: str
    occupancy_call: str
    instantiate_call: str
    has_cooperative_nodes: bool

    ordinal: int
    # How many GPUs this driver sees.
    device_count: int
    total_bytes: int
    # As the driver counts them: compute units, RDNA's pairs of them (WGPs), or NVIDIA's SMs.
    multiprocessors: int
    launches_cooperatively: bool
    captures_cooperative_launches: bool

    @abstractmethod
    def make_current(self) -> Any:
        """Makes this the calling thread's device, and gives what `restore_current` needs."""

    @abstractmethod
    def restore_current(self, previous: Any) -> None: ...

    @abstractmethod
    def exchange_capture_mode(self, mode: int) -> int:
        """Sets how this thread's calls bear on captures, and gives the mode that it had."""

    def forget_error(self) -> None:
        """Clears the thread's last error, which PyTorch would take for its own."""

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the driver on this device.

        In the default capture mode, an allocation or a wait would invalidate any thread's capture.
        """
        with ExitStack() as restore:
            # CUDA may want a context even to change the mode.
            restore.callback(self.restore_current, self.make_current())
            mode = self.exchange_capture_mode(_RELAXED_CAPTURE_MODE)
            restore.callback(self.exchange_capture_mode, mode)
            return self.call_anywhere(name, *arguments)

    def enqueue(self, name: str, *arguments: Any) -> Any:
        """A quicker `call`, for what concerns one stream alone."""
        previous = self.make_current()
        try:
            return self.call_anywhere(name, *arguments)
        finally:
            self.restore_current(previous)

    def call_anywhere(self, name: str, *arguments: Any) -> Any:
        """Calls the driver and gives its last result, or raises the error that it reports."""
        results = getattr(self.api, self.prefix + name)(*arguments)
        if status := results[0]:
            self.forget_error()
            error = _ERRORS.get(status, RunError)
            raise error(f"{self.prefix}{name} failed with {getattr(status, 'name', status)}")
        return results[-1]

    @property
    def memory_bytes(self) -> int:
        return self.total_bytes

    def is_capturing(self, stream: Stream) -> bool:
        try:
            return bool(self.enqueue("StreamIsCapturing", stream))
        except _ImplicitCaptureError:
            return True

    def upload(self, address: int, array: Array, stream: Stream) -> None:
        self._transfer("MemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)

    def download(self, array: Array, address: int, stream: Stream) -> None:
        self._transfer("MemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        self.call("MemcpyDtoDAsync", target, source, nbytes, stream)

    def _transfer(self, name: str, to: int, source: int, nbytes: int, stream: Stream) -> None:
        if self.is_capturing(stream):
            raise Error(
                "a copy to or from the host would break the stream capture that is under way: "
                "pass device arrays, and read the results once the capture has ended"
            )
        self.call(name, to, source, nbytes, stream)
        self.synchronize(stream)

    def load(self, kernel: Kernel) -> tuple[Any, Callable[[], None]]:
        image = ctypes.create_string_buffer(kernel.code_object)  # PTX must end in a zero byte
        module = self.call("ModuleLoadData", ctypes.addressof(image))
        function = self.call("ModuleGetFunction", module, kernel.name.encode())

        def unload(_still_needed: object = image) -> None:
            self.call("ModuleUnload", module)

        return function, unload

    def grid_obstacle(
        self, kernel: Kernel, function: Any, workgroups: int, occupancy: int, *, captured: bool
    ) -> str | None:
        if not self.launches_cooperatively:
            return f"{self.name} has no cooperative launch"
        if captured and not self.captures_cooperative_launches:
            return f"the driver of {self.name} cannot capture a cooperative launch"
        # Some releases of HIP count too many, and some too few: one always fits.
        each = max(min(occupancy, self.occupancy(kernel, function)), 1)
        if workgroups > (room := each * self.multiprocessors):
            return f"{self.name} has room for {room}"
        return None

    def occupancy(self, kernel: Kernel, function: Any) -> int:
        """The driver's count of the workgroups that one multiprocessor holds."""
        arguments = (function, kernel.threads, kernel.dynamic_lds_bytes)
        return int(self.call(self.occupancy_call, *arguments))

    def launch(self, dispatch: Dispatch, stream: Stream) -> None:
        kernel, pointers = dispatch.kernel, KernelArguments(dispatch)
        shape = (*dispatch.grid, 1, kernel.threads, 1, 1, kernel.dynamic_lds_bytes)
        arguments = (dispatch.function, *shape, stream, pointers.address)
        try:
            if kernel.cooperative:
                self.enqueue(self.cooperative_launch_call, *arguments)
            else:
                self.launch_function(*arguments)
        except NoRoomError as error:
            raise NoRoomError.of(kernel, dispatch.grid[0], f"on {self.name} {error}") from None
        except RunError as error:
            raise RunError(f"kernel {kernel.name}: {error}") from None

    @abstractmethod
    def launch_function(self, *arguments: Any) -> None:
        """Takes the function, grid, workgroup, bytes of dynamic LDS, stream and arguments."""

    def record_graph(
        self, dispatches: Sequence[Dispatch]
    ) -> tuple[Callable[[Stream], None], Callable[[], None]]:
        """Built from kernel nodes: another thread's synchronous call would break a capture."""

        def fits_in_graph(dispatch: Dispatch) -> bool:
            return self.has_cooperative_nodes or not dispatch.kernel.cooperative

        parts: list[Callable[[Stream], None]] = []
        with ExitStack() as cleanup:
            for fits, run in itertools.groupby(dispatches, fits_in_graph):
                if fits:
                    executable = self._instantiate(list(run))
                    cleanup.callback(self.call, "GraphExecDestroy", executable)
                    parts.append(partial(self.enqueue, "GraphLaunch", executable))
                else:
                    parts += [partial(self.launch, dispatch) for dispatch in run]
            destroy = cleanup.pop_all().close

        def replay(stream: Stream) -> None:
            for part in parts:
                part(stream)

        return parts[0] if len(parts) == 1 else replay, destroy

    def _instantiate(self, dispatches: Sequence[Dispatch]) -> Any:
        graph = self.call("GraphCreate", 0)
        try:
            self.add_nodes(graph, dispatches)
            return self.call(self.instantiate_call, graph, 0)
        finally:
            self.call("GraphDestroy", graph)

    @abstractmethod
    def add_nodes(self, graph: Any, dispatches: Sequence[Dispatch]) -> None:
        """A chain of kernel nodes."""

    def create_stream(self) -> Stream:
        return int(self.call(self.create_stream_call, _NON_BLOCKING_STREAM))

    def synchronize(self, stream: Stream = 0) -> None:
        self.call("StreamSynchronize", stream)

    def record_event(self, stream: Stream = 0) -> Event:
        event = int(self.call(self.create_event_call, 0))
        self.enqueue("EventRecord", event, stream)
        return event

    def destroy_event(self, event: Event) -> None:
        self.call("EventDestroy", event)

    def wait_event(self, stream: Stream, event: Event) -> None:
        self.enqueue("StreamWaitEvent", stream, event, 0)

    def elapsed(self, start: Event, end: Event) -> float:
        self.call("EventSynchronize", end)
        return float(self.call("EventElapsedTime", start, end)) / 1000
