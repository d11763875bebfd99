"""The kernels of a program on a device. Each is loaded when it is first needed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rockfuse_runtime.device import Device, NoRoomError
from rockfuse_runtime.program import Launch, Program


class LoadedKernels:
    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._device = program, device
        self._functions: dict[int, Any] = {}

    def load(self, launches: Iterable[Launch]) -> None:
        numbers = sorted({launch.kernel for launch in launches} - self._functions.keys())
        with ThreadPoolExecutor(self._device.loading_threads) as threads:
            list(threads.map(self.function, numbers))

    def function(self, number: int) -> Any:
        if number not in self._functions:
            self._functions[number], unload = self._device.load(self._program.kernels[number])
            self._device.clean_up_after(self, unload)
        return self._functions[number]

    def refusal(
        self, launch: Launch, sizes: Mapping[str, int], *, captured: bool
    ) -> NoRoomError | None:
        """Why the launch's workgroups cannot all be resident at once, if they need to be."""
        kernel = self._program.kernels[launch.kernel]
        if not kernel.cooperative:
            return None
        workgroups, function = math.prod(kernel.grid(sizes)), self.function(launch.kernel)
        occupancy = self._program.multiprocessor.occupancy(kernel)
        obstacle = self._device.grid_obstacle(
            kernel, function, workgroups, occupancy, captured=captured
        )
        return None if obstacle is None else NoRoomError.of(kernel, workgroups, obstacle)
