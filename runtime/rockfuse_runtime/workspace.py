"""The memory for intermediate results. It grows with the calls, and programs may share it."""

from __future__ import annotations

import threading

from rockfuse_runtime import dtypes, forking
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device, Stream

# It grows by at least this share, so that a size which creeps up does not allocate at each call.
_GROWTH = 1 / 8
# Each free stalls the call, so a block under this share of the device stays for later use.
_IDLE_SHARE = 1 / 256


class Workspace:
    """Whoever launches on it holds `lock`. `generation` changes whenever it moves."""

    def __init__(self, device: Device) -> None:
        self.device, self.lock = device, forking.awaited_by_fork(threading.Lock())
        self.generation, self.nbytes = 0, 0
        self._array: DeviceArray | None = None
        # The arenas that callers' graphs refer to.
        self._captured: dict[int, DeviceArray] = {}

    def take(self, nbytes: int, stream: Stream, *, captured: bool = False) -> int:
        """The address of at least so many bytes, for work on `stream`."""
        if self._array is None or nbytes > self.nbytes:
            self._grow(nbytes, stream, captured)
        assert self._array is not None
        if captured:
            self._captured[self._array.address] = self._array
        else:
            self._array.use_on(stream)
        return self._array.address

    def _grow(self, nbytes: int, stream: Stream, captured: bool) -> None:
        outgrown, self._array, self.nbytes = self.nbytes, None, 0
        self.generation += 1
        if outgrown and not captured:
            self.device.trim(int(self.device.memory_bytes * _IDLE_SHARE))
        wanted = max(nbytes, int(outgrown * (1 + _GROWTH)))
        self._array, self.nbytes = self.device.empty((wanted,), dtypes.INT8, stream=stream), wanted
