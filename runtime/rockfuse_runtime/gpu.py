"""What HIP and CUDA devices share: the two driver APIs differ in little but their names."""

from __future__ import annotations

import ctypes
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from rockfuse_runtime.device import Device, Dispatch, Event, OutOfMemoryError, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import RunError
from rockfuse_runtime.program import Kernel

# Values that both vendors agree on.
_OUT_OF_MEMORY = 2
_NON_BLOCKING_STREAM = 1


class GpuDevice(Device):
    """Calls the driver by the names that both APIs have after their prefix."""

    api: Any
    prefix: str
    capture_mode: Any
    create_stream_call: str
    create_event_call: str
    cooperative_launch_call: str

    def __init__(self) -> None:
        super().__init__()
        self._capture_lock = threading.Lock()

    @abstractmethod
    def activate(self) -> None:
        """Makes this the calling thread's device."""

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the driver on this device."""
        self.activate()
        return self.call_anywhere(name, *arguments)

    def call_anywhere(self, name: str, *arguments: Any) -> Any:
        """Calls the driver and gives its last result, or raises the error that it reports."""
        status, *results = getattr(self.api, self.prefix + name)(*arguments)
        if status:
            error = OutOfMemoryError if status == _OUT_OF_MEMORY else RunError
            raise error(f"{self.prefix}{name} failed with {getattr(status, 'name', status)}")
        return results[-1] if results else None

    @cached_property
    def memory_bytes(self) -> int:
        return int(self.call("MemGetInfo"))

    def upload(self, address: int, array: Array, stream: Stream) -> None:
        self.call("MemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)
        self.synchronize(stream)

    def download(self, array: Array, address: int, stream: Stream) -> None:
        self.call("MemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
        self.synchronize(stream)

    def load(self, kernel: Kernel) -> tuple[Any, Callable[[], None]]:
        image = ctypes.create_string_buffer(kernel.code_object)  # PTX must end in a zero byte
        module = self.call("ModuleLoadData", ctypes.addressof(image))
        function = self.call("ModuleGetFunction", module, kernel.name.encode())

        def unload(_still_needed: object = image) -> None:
            self.call("ModuleUnload", module)

        return function, unload

    def launch(self, dispatch: Dispatch, stream: Stream) -> None:
        # On a little-endian host, an 8-byte slot serves a 32-bit scalar too.
        values = [*(address for address, _ in dispatch.buffers), *dispatch.scalars]
        slots = (ctypes.c_uint64 * len(values))(*values)
        first = ctypes.addressof(slots)
        pointers = (ctypes.c_void_p * len(values))(*range(first, first + 8 * len(values), 8))
        kernel = dispatch.kernel
        shape = (*dispatch.grid, 1, kernel.threads, 1, 1, kernel.dynamic_lds_bytes)
        arguments = (dispatch.function, *shape, stream, ctypes.addressof(pointers))
        try:
            if kernel.cooperative:
                self.call(self.cooperative_launch_call, *arguments)
            else:
                self.launch_function(*arguments)
        except RunError as error:
            advice = (
                f"; it needs {dispatch.grid[0]} workgroups on {self.name} at once, "
                "and strategy='step' does not"
            )
            raise RunError(f"kernel {kernel.name}: {error}{advice * kernel.cooperative}") from None

    @abstractmethod
    def launch_function(self, *arguments: Any) -> None:
        """Takes the function, grid, workgroup, bytes of dynamic LDS, stream and arguments."""

    def record_graph(
        self, dispatches: Sequence[Dispatch]
    ) -> tuple[Callable[[Stream], None], Callable[[], None]]:
        with self._capture_lock:
            self.call("StreamBeginCapture", self._capture_stream, self.capture_mode)
            try:
                for dispatch in dispatches:
                    self.launch(dispatch, self._capture_stream)
            finally:
                graph = self.call("StreamEndCapture", self._capture_stream)
        try:
            executable = self.instantiate(graph)
        finally:
            self.call("GraphDestroy", graph)
        return (
            partial(self.call, "GraphLaunch", executable),
            partial(self.call, "GraphExecDestroy", executable),
        )

    @abstractmethod
    def instantiate(self, graph: Any) -> Any: ...

    @cached_property
    def _capture_stream(self) -> Stream:
        """The default stream cannot be captured."""
        return self.create_stream()

    def create_stream(self) -> Stream:
        return int(self.call(self.create_stream_call, _NON_BLOCKING_STREAM))

    def synchronize(self, stream: Stream = 0) -> None:
        self.call("StreamSynchronize", stream)

    def record_event(self, stream: Stream = 0) -> Event:
        event = int(self.call(self.create_event_call, 0))
        self.call("EventRecord", event, stream)
        return event

    def destroy_event(self, event: Event) -> None:
        self.call("EventDestroy", event)

    def wait_event(self, stream: Stream, event: Event) -> None:
        self.call("StreamWaitEvent", stream, event, 0)

    def elapsed(self, start: Event, end: Event) -> float:
        self.call("EventSynchronize", end)
        return float(self.call("EventElapsedTime", start, end)) / 1000
