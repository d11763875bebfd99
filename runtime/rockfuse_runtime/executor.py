"""A program that is loaded on a device, and launched on arrays that are known to fit it."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from rockfuse_runtime import dtypes, forking, settings, soundness, timing
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device, Dispatch, OutOfMemoryError, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error, RunError
from rockfuse_runtime.program import Argument, Launch, Port, Program, resolve
from rockfuse_runtime.signals import Signals

# How many sets of addresses and sizes are remembered, each with its recorded graph.
_REMEMBERED_CALLS = 16

# The inputs and then the outputs, in the program's order.
Arrays = Sequence[DeviceArray]
Sizes = Mapping[str, int]


@dataclass
class _Replay:
    """The dispatches for one set of addresses and sizes; a graph once they come up again."""

    dispatches: list[Dispatch]
    launch_graph: Callable[[Stream], None] | None = None


class Executor:
    """There is one workspace, so calls take turns: whoever touches `parameters` holds `lock`."""

    def __init__(self, program: Program, device: Device, fp16_alt: int | None = None) -> None:
        soundness.check(program)
        if not device.accepts(program):
            raise Error(
                f"the program was compiled for {program.target}, but the device is {device.name}: "
                f"compile it again with target={device.target!r}"
            )
        _check_room(program, device)
        self.program, self.device = program, device
        self.lock = forking.awaited_by_fork(threading.Lock())
        self._alt = settings.fp16_alt_override(fp16_alt)
        self._replays: OrderedDict[tuple[int, ...], _Replay] = OrderedDict()
        self._functions: dict[int, Any] = {}
        numbers = sorted({self._kernel_of(launch) for launch in program.launches})
        with ThreadPoolExecutor(device.loading_threads) as threads:
            list(threads.map(self._load_kernel, numbers))
        self.signals = Signals(device, program.signal_bytes)
        self._stream: Stream = 0
        weights = dict(program.weights)
        self.parameters = {
            port.name: _upload_parameter(device, port, weights.pop(f"p{number}"))
            for number, port in enumerate(program.parameters)
        }
        self._arenas = {
            "workspace": device.empty((program.workspace_bytes,), dtypes.INT8),
            "signals": self.signals.counters,
        }
        self._resident = {
            **{("constant", name): _upload(device, it) for name, it in weights.items()},
            **{("parameter", name): it for name, it in self.parameters.items()},
        }

    def enqueue(self, arrays: Arrays, sizes: Sizes, stream: Stream) -> None:
        key = (*[array.address for array in arrays], *sizes.values())
        with self.lock:
            self._move_to(stream)
            replay = self._replays.get(key)
            if replay is None:
                replay = _Replay(list(chain(*self._dispatches(arrays, sizes))))
                self._replays[key] = replay
                if len(self._replays) > _REMEMBERED_CALLS:
                    self._replays.popitem(last=False)
            elif replay.launch_graph is None:
                self._record(replay)
            self._replays.move_to_end(key)
            if replay.launch_graph is not None:
                replay.launch_graph(stream)
            else:
                for dispatch in replay.dispatches:
                    self.device.launch(dispatch, stream)

    def enqueue_for_capture(self, arrays: Arrays, sizes: Sizes, stream: Stream) -> None:
        """A stream that the caller records takes neither our graphs nor a wait for another."""
        for dispatch in chain(*self._dispatches(arrays, sizes)):
            self.device.launch(dispatch, stream)

    def time(self, arrays: Arrays, sizes: Sizes, repeats: int, *, apart: bool) -> list[float]:
        """The seconds of each launch `apart`, or of all together. Parameters keep their values."""
        with self.lock:
            self._move_to(0)
            launches = self._dispatches(arrays, sizes)
            runs = launches if apart else [list(chain(*launches))]
            before = [(it, it.numpy()) for it in self.parameters.values()]
            try:
                return [timing.median_seconds(self.device, run * repeats) / repeats for run in runs]
            finally:
                for parameter, array in before:
                    parameter.write(array)
                self.signals.check()

    def _load_kernel(self, number: int) -> None:
        self._functions[number], unload = self.device.load(self.program.kernels[number])
        _when_collected(self, unload)

    def _move_to(self, stream: Stream) -> None:
        if stream != self._stream:
            for array in (*self._arenas.values(), *self._resident.values()):
                array.use_on(stream)
            self._stream = stream

    def _record(self, replay: _Replay) -> None:
        if replay.dispatches and self.device.can_record(replay.dispatches):
            replay.launch_graph, destroy = self.device.record_graph(replay.dispatches)
            _when_collected(replay, destroy)

    def _dispatches(self, arrays: Arrays, sizes: Sizes) -> list[list[Dispatch]]:
        """Those of each launch."""
        program = self.program
        assert all(1 <= sizes[name] <= bound for name, bound in program.symbols.items())
        places = [("input", it.name) for it in program.inputs]
        places += [("output", it.name) for it in program.outputs]
        buffers = self._resident | dict(zip(places, arrays, strict=True))

        def span(argument: Argument) -> tuple[int, int]:
            buffer = self._arenas.get(argument.space) or buffers[argument.space, argument.name]
            return buffer.address + argument.offset, min(argument.nbytes, buffer.nbytes)

        dispatches = []
        for launch in program.launches:
            number = self._kernel_of(launch)
            kernel, spans = program.kernels[number], list(map(span, launch.arguments))
            scalars = [sizes[it] for it in kernel.symbols]
            (rounds,) = resolve((kernel.rounds,), sizes)
            fixed = (kernel, self._functions[number], kernel.grid(sizes), spans)
            dispatches.append(
                [Dispatch(*fixed, scalars + [it] * bool(rounds)) for it in range(rounds + 1)]
            )
        return dispatches

    def _kernel_of(self, launch: Launch) -> int:
        alt = launch.alt if self._alt is None else self._alt
        return launch.alt_kernel if alt and launch.alt_kernel is not None else launch.kernel


def _check_room(program: Program, device: Device) -> None:
    """Inputs and outputs count at their smallest."""
    smallest = dict.fromkeys(program.symbols, 1)
    ports = sum(port.nbytes(smallest) for port in (*program.inputs, *program.outputs))
    weights = sum(array.nbytes for array in program.weights.values())
    if (needed := program.workspace_bytes + weights + ports) > device.memory_bytes:
        raise OutOfMemoryError(
            f"the program needs {needed:,} bytes ({program.workspace_bytes:,} of workspace, "
            f"{weights:,} of weights and {ports:,} of inputs and outputs), but {device.name} has "
            f"{device.memory_bytes:,}: use a smaller batch or fewer steps"
        )


def _upload(device: Device, array: Array) -> DeviceArray:
    return device.empty(array.shape, array.dtype).write(array)


def _upload_parameter(device: Device, port: Port, stored: Array) -> DeviceArray:
    shape = resolve(port.shape, {})
    return device.empty(shape, stored.dtype, port.layout).write(port.layout.unpack(stored, shape))


def _when_collected(owner: object, cleanup: Callable[[], None]) -> None:
    def quietly() -> None:
        with suppress(RunError):  # a device that has faulted refuses every call
            cleanup()

    weakref.finalize(owner, quietly).atexit = False
