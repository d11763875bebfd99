"""The simulator as a device of the runtime. All its work is done by the time a call returns."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from rockfuse.build import settings
from rockfuse.hardware import chips
from rockfuse.simulator import abi, machine
from rockfuse_runtime import Error, Program, dlpack
from rockfuse_runtime.device import Device, Dispatch, Event, OutOfMemoryError, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.program import Kernel, Launch

# Fresh memory up to this size is filled with NaNs, which shows what a kernel failed to write.
# Larger blocks stay unmapped until they are touched.
_POISONED_BYTES = 1 << 28
_WORKGROUPS_PER_TASK = 1 << 16
_PROBED_BARRIERS = 16

# Picks workgroups of a kernel, given how many it has.
Selection = Callable[[Kernel, int], Sequence[int]]


class Simulator(Device):
    """`only` picks the workgroups to run; `resident` keeps that many alive at once."""

    kind = "sim"
    loading_threads = settings.cores()
    dlpack_device = (dlpack.CPU, 0)

    def __init__(
        self,
        target: str = chips.DEFAULT_TARGET,
        *,
        only: Selection | None = None,
        resident: int = 1,
    ) -> None:
        super().__init__()
        self.chip = chips.find(target)
        if not self.chip.simulated:
            raise Error(
                f"the simulator runs AMD kernels, not {target}'s: run this program on an NVIDIA "
                f"GPU, or compile it with a target such as {chips.DEFAULT_TARGET!r}"
            )
        self.target, self.name = self.chip.name, f"simulator ({self.chip.name})"
        self._only, self._resident = only, resident
        self._blocks: dict[int, mmap.mmap] = {}
        self._events: dict[Event, float] = {}
        self._handles = itertools.count(1)
        self.launch_count = 0

    def accepts(self, program: Program) -> bool:
        if program.simulator_abi > abi.VERSION:
            raise Error("the program's kernels are for a newer simulator: upgrade rockfuse")
        return super().accepts(program)

    @property
    def memory_bytes(self) -> int:
        """A few chosen workgroups touch little of their tensors."""
        return sys.maxsize if self._only else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def acquire(self, nbytes: int, stream: Stream) -> int:
        address = self.allocate(nbytes)
        with self._spare_lock:
            self.allocated_bytes += nbytes
        return address

    def release(self, address: int, nbytes: int, stream: Stream) -> None:
        self.free(address)
        with self._spare_lock:
            self.allocated_bytes -= nbytes

    def allocate(self, nbytes: int) -> int:
        try:
            block = machine.reserve(nbytes)
        except (OSError, OverflowError):
            raise OutOfMemoryError(f"{self.name} has no room for {nbytes:,} more bytes") from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        if nbytes <= _POISONED_BYTES:
            ctypes.memset(address, 0xFF, nbytes)
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        self._blocks.pop(address).close()

    def upload(self, address: int, array: Array, stream: Stream) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, address: int, stream: Stream) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def load(self, kernel: Kernel) -> tuple[Any, Callable[[], None]]:
        return machine.NativeKernel(kernel), _nothing

    def launch(self, dispatch: Dispatch, stream: Stream) -> None:
        self.launch_count += 1
        count = dispatch.grid[0] * dispatch.grid[1]
        chosen = range(count) if self._only is None else self._only(dispatch.kernel, count)
        resident = len(chosen) if dispatch.kernel.cooperative else self._resident
        if resident > 1 or len(chosen) == 1:
            machine.run(dispatch, self.chip, chosen, resident)
            return
        tasks = max(min(settings.cores(), len(chosen)), len(chosen) // _WORKGROUPS_PER_TASK)
        shares = (chosen[first::tasks] for first in range(tasks))
        running = [_threads().submit(machine.run, dispatch, self.chip, share) for share in shares]
        # Every share must end before a fault frees the memory that they use.
        faults = [task.exception() for task in running]
        if fault := next(filter(None, faults), None):
            raise fault

    def lds_cycles(self, program: Program, launch: Launch) -> machine.LdsCycles:
        """Over the first steps of a launch's first workgroup, on memory that holds zeros."""
        kernel = program.kernels[launch.kernel]
        sizes = program.typical_sizes
        blocks = [machine.reserve(program.bytes_of(buffer, sizes)) for buffer in launch.arguments]
        buffers = [(np.frombuffer(it, np.int8).ctypes.data, len(it)) for it in blocks]
        scalars = [scalar.resolve(sizes) for scalar in kernel.scalars] + [1] * bool(kernel.rounds)
        dispatch = Dispatch(kernel, self.load(kernel)[0], kernel.grid(sizes), buffers, scalars)
        count = int(kernel.config["slices"]) if kernel.cooperative else 1
        return machine.run(dispatch, self.chip, range(count), count, _PROBED_BARRIERS)

    def record_graph(
        self, dispatches: Sequence[Dispatch]
    ) -> tuple[Callable[[Stream], None], Callable[[], None]]:
        def replay(stream: Stream) -> None:
            for dispatch in dispatches:
                self.launch(dispatch, stream)

        return replay, _nothing

    def create_stream(self) -> Stream:
        return next(self._handles)

    def synchronize(self, stream: Stream = 0) -> None:
        pass

    def record_event(self, stream: Stream = 0) -> Event:
        event = next(self._handles)
        self._events[event] = time.perf_counter()
        return event

    def destroy_event(self, event: Event) -> None:
        del self._events[event]

    def wait_event(self, stream: Stream, event: Event) -> None:
        pass

    def elapsed(self, start: Event, end: Event) -> float:
        return self._events[end] - self._events[start]


def _nothing() -> None:
    pass


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(settings.cores(), "rockfuse-simulator")


# A forked child has none of the pool's threads, and would wait for them forever.
os.register_at_fork(after_in_child=_threads.cache_clear)
