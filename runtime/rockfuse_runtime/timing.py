"""Timing work on a device."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from contextlib import ExitStack

from rockfuse_runtime.device import Device, Dispatch

_ROUNDS = 5


def median_seconds(device: Device, dispatches: Sequence[Dispatch]) -> float:
    """Replays a graph back to back, so that the host's launch cost stays out."""
    if not dispatches:
        return 0.0
    with ExitStack() as cleanup:
        run, destroy = device.record_graph(dispatches)
        cleanup.callback(destroy)
        events = []
        for _ in range(_ROUNDS + 1):
            run(0)
            events.append(device.record_event())
            cleanup.callback(device.destroy_event, events[-1])
        return statistics.median(map(device.elapsed, events, events[1:]))
