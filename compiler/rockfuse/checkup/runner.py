"""Runs cases in a process of their own.

A kernel that faults makes HIP abort the process, or leaves CUDA's context useless, and one that
hangs never returns. So after any failure the next case gets a fresh process.
"""

from __future__ import annotations

import sys
import traceback

from rockfuse import api
from rockfuse.build.workers.process import Worker
from rockfuse.build.workers.serving import serve_parent
from rockfuse.checkup.cases import Case, Measurement
from rockfuse_runtime import Error, Program
from rockfuse_runtime.errors import RunError

_COMMAND = [sys.executable, "-P", "-m", "rockfuse.checkup.runner"]
# The first case may have to build the simulator, on a slow machine.
_SECONDS_PER_CASE = 120


class Runner:
    def __init__(self, device: str) -> None:
        self._device = device
        self._worker: Worker | None = None

    def run(self, case: Case, program: Program) -> Measurement:
        self._worker = self._worker or Worker(_COMMAND, "the process that ran it")
        try:
            reply = self._worker.ask((case, program, self._device), _SECONDS_PER_CASE)
            if isinstance(reply, Error):
                raise reply
        except Error:
            self.stop()
            raise
        return reply

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker = None


def _answer(request: tuple[Case, Program, str]) -> Measurement | Error:
    case, program, device = request
    try:
        return case.run(program, api.open_device(device, program.target))
    except Error as error:
        return error
    except Exception:
        return RunError(traceback.format_exc())


if __name__ == "__main__":
    serve_parent(_answer)
