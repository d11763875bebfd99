"""Tells how far a long run in the simulator has come."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rockfuse.cli.output import complain
from rockfuse_runtime import Model

_SECONDS_BETWEEN_NOTES = 5.0


@contextmanager
def with_progress(model: Model) -> Iterator[None]:
    """Plain lines, so that they reach a log too. A GPU's run needs none."""
    if model.device.kind != "sim":
        yield
        return
    from rockfuse.simulator.device import Simulator  # loads LLVM

    simulator, done = model.device, threading.Event()
    assert isinstance(simulator, Simulator)
    start, earlier, total = time.monotonic(), simulator.launch_count, len(model.program.launches)

    def report() -> None:
        while not done.wait(_SECONDS_BETWEEN_NOTES):
            # Loops and alternatives make a call's count differ from the program's.
            number = simulator.launch_count - earlier
            place = f"launch {number}" + f" of about {total}" * (number <= total)
            complain(f"simulating {place}, after {time.monotonic() - start:.0f} s", "note")

    (reporter := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
