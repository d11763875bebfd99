"""The counters of a program's grid barriers, which also tell whether a kernel gave up at one."""

from __future__ import annotations

import numpy as np

from rockfuse_runtime import dtypes
from rockfuse_runtime.device import Device, Stream
from rockfuse_runtime.errors import RunError
from rockfuse_runtime.program import GAVE_UP


class Signals:
    def __init__(self, device: Device, nbytes: int, stream: Stream) -> None:
        self.counters = device.empty((nbytes // 8,), dtypes.INT64, stream=stream)
        # Once the device has let a cooperative kernel down, its alternatives are taken.
        self.failed = False
        self._reset()

    def check(self) -> None:
        """Waits for the work that is queued, if the program has a barrier at all."""
        if (self.counters.numpy() >= GAVE_UP).any():
            self._reset()
            self.failed = True
            raise RunError(
                "a recurrent kernel stopped waiting for its other workgroups, so the results are "
                "wrong: the GPU did not run them all at once. strategy='step' does not need that, "
                "and later calls take it by themselves if the strategy was left to 'auto'"
            )

    def _reset(self) -> None:
        self.counters.write(np.zeros(self.counters.shape, np.int64))
