"""A program that is loaded on a device, and launched on arrays that are known to fit it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from rockfuse_runtime import dtypes, forking, settings, soundness, timing
from rockfuse_runtime.alternatives import Situation
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device, Dispatch, NoRoomError, OutOfMemoryError, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.loaded_kernels import LoadedKernels
from rockfuse_runtime.program import Argument, Launch, Program, resolve
from rockfuse_runtime.signals import Signals

# How many sets of addresses and sizes are remembered, each with its recorded graph.
_REMEMBERED_CALLS = 16

# The inputs and then the outputs, in the program's order.
Arrays = Sequence[DeviceArray]
Sizes = Mapping[str, int]
# By space and name.
Buffers = dict[tuple[str, str], DeviceArray]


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
        if need := soundness.lack_of_memory(program, device.memory_bytes):
            raise OutOfMemoryError(
                f"{need}, but {device.name} has {device.memory_bytes:,}: "
                "use a smaller batch or fewer steps"
            )
        device.clean_up()
        self.program, self.device = program, device
        self.lock = forking.awaited_by_fork(threading.Lock())
        self._alt = settings.fp16_alt_override(fp16_alt)
        self._replays: OrderedDict[tuple[int, ...], _Replay] = OrderedDict()
        # The arrays that callers' graphs refer to.
        self._captured: dict[int, DeviceArray] = {}
        self._stream = device.loading_stream
        self.signals = Signals(device, program.signal_bytes, self._stream)
        self._kernels = LoadedKernels(program, device)
        self._load_kernels()
        self._load_memory()

    def enqueue(self, arrays: Arrays, sizes: Sizes, stream: Stream) -> None:
        if stream and self.device.is_capturing(stream):
            self.enqueue_for_capture(arrays, sizes, stream)
            return
        key = (self.signals.failed, *[array.address for array in arrays], *sizes.values())
        with self.lock:
            if stream != self._stream:
                self._move_to(stream)
            replay = self._replays.get(key)
            if replay is None:
                self._replays[key] = _Replay(self._launch_each(arrays, sizes, stream))
                if len(self._replays) > _REMEMBERED_CALLS:
                    self._replays.popitem(last=False)
                return
            if replay.launch_graph is None:
                self.device.clean_up()
                replay.launch_graph, destroy = self.device.record_graph(replay.dispatches)
                self.device.clean_up_after(replay, destroy)
            self._replays.move_to_end(key)
            replay.launch_graph(stream)

    def enqueue_for_capture(self, arrays: Arrays, sizes: Sizes, stream: Stream) -> None:
        """A stream that the caller records takes neither our graphs nor a wait for another."""
        with self.lock:
            self._captured |= {array.address: array for array in arrays}
            self._launch_each(arrays, sizes, stream, captured=True)

    def time(self, arrays: Arrays, sizes: Sizes, repeats: int, *, apart: bool) -> list[float]:
        """The seconds of each launch `apart`, or of all together. Parameters keep their values."""
        with self.lock:
            self._move_to(0)
            before = [(parameter, parameter.numpy()) for parameter in self.parameters.values()]
            try:
                if self.program.signal_bytes:  # only a launch shows whether the driver takes it
                    self._launch_each(arrays, sizes, 0)
                buffers = self._buffers(arrays)
                steps = [self._dispatches(step, buffers, sizes) for step in self.program.launches]
                runs = steps if apart else [list(chain(*steps))]
                return [timing.median_seconds(self.device, run * repeats) / repeats for run in runs]
            finally:
                for parameter, array in before:
                    parameter.write(array)
                self.signals.check()

    def _load_kernels(self) -> None:
        """Those that calls are expected to need; and refuses a program that no call could run."""
        steps, bounds = self.program.launches, self.program.symbols
        for situation in (
            Situation(bounds, self._alt, lacks_room=lambda _: False),
            self._situation(bounds, captured=False),
            self._situation(bounds, captured=True),
        ):
            self._kernels.load(chain(*map(situation.choose, steps)))
        for step in steps:
            self._choose(step, dict.fromkeys(bounds, 1), captured=False)

    def _load_memory(self) -> None:
        program, device, stream = self.program, self.device, self._stream

        def upload(array: Array, layout: Layout | None = None) -> DeviceArray:
            return device.empty(array.shape, array.dtype, layout, stream).write(array)

        constants = dict(program.weights)
        self.parameters = {}
        for number, port in enumerate(program.parameters):
            start = port.layout.unpack(constants.pop(f"p{number}"), resolve(port.shape, {}))
            self.parameters[port.name] = upload(start, port.layout)
        self._arenas = {
            "workspace": device.empty((program.workspace_bytes,), dtypes.INT8, stream=stream),
            "signals": self.signals.counters,
        }
        self._resident: Buffers = {
            **{("constant", name): upload(array) for name, array in constants.items()},
            **{("parameter", name): array for name, array in self.parameters.items()},
        }
        device.synchronize(stream)

    def _move_to(self, stream: Stream) -> None:
        if self._stream != self.device.loading_stream:  # where nothing is left to wait for
            self.device.order_after(stream, self._stream)
        for array in (*self._arenas.values(), *self._resident.values()):
            array.hand_over(stream)
        self._stream = stream

    def _launch_each(
        self, arrays: Arrays, sizes: Sizes, stream: Stream, *, captured: bool = False
    ) -> list[Dispatch]:
        """Gives what it has launched. All is chosen first, so that a refusal changes nothing."""
        buffers, steps = self._buffers(arrays), self.program.launches
        chosen = [self._dispatches(step, buffers, sizes, captured=captured) for step in steps]
        for number, step in enumerate(steps):
            try:
                self._launch(chosen[number], stream)
            except NoRoomError:
                self.signals.failed = True
                chosen[number] = self._dispatches(step, buffers, sizes, captured=captured)
                self._launch(chosen[number], stream)
        return list(chain(*chosen))

    def _launch(self, dispatches: Sequence[Dispatch], stream: Stream) -> None:
        for dispatch in dispatches:
            self.device.launch(dispatch, stream)

    def _situation(self, sizes: Sizes, *, captured: bool) -> Situation:
        def lacks_room(launch: Launch) -> bool:
            return self.signals.failed or bool(
                self._kernels.refusal(launch, sizes, captured=captured)
            )

        return Situation(sizes, self._alt, lacks_room)

    def _choose(self, step: Launch, sizes: Sizes, *, captured: bool) -> list[Launch]:
        launches = [step]
        if step.alternatives:
            launches = list(self._situation(sizes, captured=captured).choose(step))
        for launch in launches:
            if refusal := self._kernels.refusal(launch, sizes, captured=captured):
                raise refusal
        return launches

    def _buffers(self, arrays: Arrays) -> Buffers:
        places = [("input", port.name) for port in self.program.inputs]
        places += [("output", port.name) for port in self.program.outputs]
        return self._resident | dict(zip(places, arrays, strict=True))

    def _dispatches(
        self, step: Launch, buffers: Buffers, sizes: Sizes, *, captured: bool = False
    ) -> list[Dispatch]:
        assert all(1 <= sizes[name] <= bound for name, bound in self.program.symbols.items())

        def span(argument: Argument) -> tuple[int, int]:
            buffer = self._arenas.get(argument.space) or buffers[argument.space, argument.name]
            return buffer.address + argument.offset, min(argument.nbytes, buffer.nbytes)

        dispatches = []
        for launch in self._choose(step, sizes, captured=captured):
            kernel, spans = self.program.kernels[launch.kernel], list(map(span, launch.arguments))
            scalars = [sizes[name] for name in kernel.symbols]
            (rounds,) = resolve((kernel.rounds,), sizes)
            fixed = (kernel, self._kernels.function(launch.kernel), kernel.grid(sizes), spans)
            dispatches += [
                Dispatch(*fixed, scalars + [number] * bool(rounds)) for number in range(rounds + 1)
            ]
        return dispatches
