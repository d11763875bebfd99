"""A program that is loaded on a device, and launched on arrays that are known to fit it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

from rockfuse_runtime import settings, soundness, timing
from rockfuse_runtime.alternatives import Situation
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device, Dispatch, NoRoomError, OutOfMemoryError, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.loaded_kernels import LoadedKernels
from rockfuse_runtime.program import Argument, Launch, Program
from rockfuse_runtime.signals import Signals
from rockfuse_runtime.sizes import Sizes, resolve, value_of
from rockfuse_runtime.workspace import Workspace

# How many sets of addresses and sizes are remembered, each with its recorded graph.
_REMEMBERED_CALLS = 16

# The inputs and then the outputs, in the program's order; and then a segment's kept arrays.
Arrays = Sequence[DeviceArray]


@dataclass(frozen=True, eq=False)
class Segment:
    """Launches with no host step between them. `places` has each array's space and name."""

    numbers: range
    places: tuple[tuple[str, str], ...]

    @property
    def kept(self) -> list[str]:
        return [name for space, name in self.places if space == "kept"]


# The segments that one call launches, in order.
Trace = list[tuple[Segment, Arrays, Sizes]]


@dataclass
class _Replay:
    """The dispatches for one set of addresses and sizes; a graph once they come up again."""

    dispatches: list[Dispatch]
    # That of the workspace which they point into.
    generation: int
    launch_graph: Callable[[Stream], None] | None = None


@dataclass(frozen=True)
class _Call:
    """`buffers` has addresses and bytes, by space and name. `blocks` has offsets and bytes."""

    sizes: Sizes
    buffers: dict[tuple[str, str], tuple[int, int]]
    arenas: dict[str, int]
    blocks: list[tuple[int, int]]
    captured: bool
    # The grid and the scalars of each kernel that has come up.
    shapes: dict[int, tuple[tuple[int, int], list[int]]] = field(default_factory=dict)

    def span(self, argument: Argument) -> tuple[int, int]:
        """Its address and its bytes."""
        if argument.space not in self.arenas:
            return self.buffers[argument.space, argument.name]
        fixed = (argument.offset, argument.nbytes)
        offset, nbytes = fixed if argument.block is None else self.blocks[argument.block]
        return self.arenas[argument.space] + offset, nbytes


class Executor:
    """Calls on one workspace take turns: whoever touches `parameters` holds `lock`."""

    def __init__(
        self,
        program: Program,
        device: Device,
        fp16_alt: int | None = None,
        workspace: Workspace | None = None,
    ) -> None:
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
        self.workspace = workspace or Workspace(device)
        self.lock = self.workspace.lock
        self._alt = settings.fp16_alt_override(fp16_alt)
        self._replays: OrderedDict[tuple[object, ...], _Replay] = OrderedDict()
        self._segments: dict[tuple[int, int, bool], Segment] = {}
        self.whole = self.segment(0, len(program.launches), with_outputs=True)
        # The arrays that callers' graphs refer to.
        self._captured: dict[int, DeviceArray] = {}
        self._stream = device.loading_stream
        self.signals = Signals(device, program.signal_bytes, self._stream)
        self._kernels = LoadedKernels(program, device)
        self._load_kernels()
        self._load_memory()

    def segment(self, first: int, stop: int, *, with_outputs: bool) -> Segment:
        if (key := (first, stop, with_outputs)) not in self._segments:
            program = self.program
            places = [("input", port.name) for port in program.inputs]
            places += [("output", port.name) for port in program.outputs if with_outputs]
            forms = (form for launch in program.launches[first:stop] for form in launch.forms())
            used = ((buffer.space, buffer.name) for form in forms for buffer in form.arguments)
            places += sorted({place for place in used if place[0] == "kept"})
            self._segments[key] = Segment(range(first, stop), tuple(places))
        return self._segments[key]

    def enqueue(self, arrays: Arrays, sizes: Sizes, stream: Stream) -> None:
        """A call of a program that has no host steps."""
        if stream and self.device.is_capturing(stream):
            self.enqueue_for_capture(arrays, sizes, stream)
            return
        with self.lock:
            self.enqueue_segment(self.whole, arrays, sizes, stream)

    def enqueue_segment(
        self, segment: Segment, arrays: Arrays, sizes: Sizes, stream: Stream
    ) -> None:
        """The caller holds `lock`."""
        key = (segment, self.signals.failed, *[array.address for array in arrays], *sizes.values())
        if stream != self._stream:
            self._move_to(stream)
        replay = self._replays.get(key)
        if replay is None or replay.generation != self.workspace.generation:
            dispatches = self._launch_each(segment, arrays, sizes, stream)
            self._replays[key] = _Replay(dispatches, self.workspace.generation)
            if len(self._replays) > _REMEMBERED_CALLS:
                self._replays.popitem(last=False)
            return
        if replay.launch_graph is None:
            self.device.clean_up()
            replay.launch_graph, destroy = self.device.record_graph(replay.dispatches)
            self.device.clean_up_after(replay, destroy)
        self._replays.move_to_end(key)
        self.workspace.take(0, stream)
        replay.launch_graph(stream)

    def enqueue_for_capture(self, arrays: Arrays, sizes: Sizes, stream: Stream) -> None:
        """A stream that the caller records takes neither our graphs nor a wait for another."""
        with self.lock:
            self._captured |= {array.address: array for array in arrays}
            self._launch_each(self.whole, arrays, sizes, stream, captured=True)

    @contextmanager
    def keeping_parameters(self) -> Iterator[None]:
        """They get their values back after the block. The caller holds `lock`."""
        self._move_to(0)
        before = [(parameter, parameter.numpy()) for parameter in self.parameters.values()]
        try:
            yield
        finally:
            for parameter, array in before:
                parameter.write(array)
            self.signals.check()

    def time(self, trace: Trace, repeats: int, *, apart: bool) -> list[float]:
        """The seconds of each launch `apart`, or of all together. The caller holds `lock`."""
        if self.program.signal_bytes:  # only a launch shows whether the driver takes it
            for segment, arrays, sizes in trace:
                self._launch_each(segment, arrays, sizes, 0)
        launches, in_order = self.program.launches, []
        by_launch: list[list[Dispatch]] = [[] for _ in launches]
        for segment, arrays, sizes in trace:
            call = self._call(segment, arrays, sizes, 0)
            for number in segment.numbers:
                in_order += (dispatches := self._dispatches(launches[number], call))
                by_launch[number] += dispatches
        runs = by_launch if apart else [in_order]
        return [timing.median_seconds(self.device, run * repeats) / repeats for run in runs]

    def _load_kernels(self) -> None:
        """Those that calls are expected to need; and refuses a program that no call could run."""
        steps, bounds = self.program.launches, self.program.symbols
        for situation in (
            Situation(bounds, self._alt, lacks_room=lambda _: False),
            self._situation(bounds, captured=False),
            self._situation(bounds, captured=True),
        ):
            self._kernels.load(chain(*map(situation.at_any_size, steps)))
        for step in steps:
            self._choose(step, self.program.least_sizes, captured=False)

    def _load_memory(self) -> None:
        program, device, stream = self.program, self.device, self._stream

        def upload(array: Array, layout: Layout | None = None) -> DeviceArray:
            return device.empty(array.shape, array.dtype, layout, stream).write(array)

        constants = dict(program.weights)
        self.parameters = {}
        for number, port in enumerate(program.parameters):
            start = port.layout.unpack(constants.pop(f"p{number}"), resolve(port.shape, {}))
            self.parameters[port.name] = upload(start, port.layout)
        if not program.blocks:
            with self.lock:
                self.workspace.take(program.workspace_bytes, stream)
        self._resident = {
            **{("constant", name): upload(array) for name, array in constants.items()},
            **{("parameter", name): array for name, array in self.parameters.items()},
        }
        self._resident_spans = {
            place: (array.address, array.nbytes) for place, array in self._resident.items()
        }
        device.synchronize(stream)

    def _move_to(self, stream: Stream) -> None:
        if self._stream != self.device.loading_stream:  # where nothing is left to wait for
            self.device.order_after(stream, self._stream)
        for array in (self.signals.counters, *self._resident.values()):
            array.hand_over(stream)
        self._stream = stream

    def _launch_each(
        self,
        segment: Segment,
        arrays: Arrays,
        sizes: Sizes,
        stream: Stream,
        *,
        captured: bool = False,
    ) -> list[Dispatch]:
        """Gives what it has launched. All is chosen first, so that a refusal changes nothing."""
        call = self._call(segment, arrays, sizes, stream, captured)
        steps = self.program.launches[segment.numbers.start : segment.numbers.stop]
        chosen = [self._dispatches(step, call) for step in steps]
        for number, step in enumerate(steps):
            try:
                self._launch(chosen[number], stream)
            except NoRoomError:
                self.signals.failed = True
                chosen[number] = self._dispatches(step, call)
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

    def _call(
        self, segment: Segment, arrays: Arrays, sizes: Sizes, stream: Stream, captured: bool = False
    ) -> _Call:
        program = self.program
        assert not any(size.objection(sizes[size.name]) for size in program.open_sizes)
        blocks, nbytes = program.arena(sizes)
        arenas = {
            "workspace": self.workspace.take(nbytes, stream, captured=captured),
            "signals": self.signals.counters.address,
        }
        spans = ((array.address, array.nbytes) for array in arrays)
        buffers = self._resident_spans | dict(zip(segment.places, spans, strict=True))
        return _Call(sizes, buffers, arenas, blocks, captured)

    def _dispatches(self, step: Launch, call: _Call) -> list[Dispatch]:
        dispatches, sizes = [], call.sizes
        for launch in self._choose(step, sizes, captured=call.captured):
            kernel = self.program.kernels[launch.kernel]
            if launch.kernel not in call.shapes:
                soundness.check_launch(kernel, sizes)
                scalars = [scalar.resolve(sizes) for scalar in kernel.scalars]
                call.shapes[launch.kernel] = kernel.grid(sizes), scalars
            grid, scalars = call.shapes[launch.kernel]
            if not all(grid):
                continue
            spans = list(map(call.span, launch.arguments))
            fixed = (kernel, self._kernels.function(launch.kernel), grid, spans)
            rounds = range(value_of(kernel.rounds, sizes) + 1)
            dispatches += [Dispatch(*fixed, scalars + [n] * bool(kernel.rounds)) for n in rounds]
        return dispatches
