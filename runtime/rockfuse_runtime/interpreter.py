"""One call of a program that has host steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import assert_never

from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Stream
from rockfuse_runtime.errors import Error
from rockfuse_runtime.executor import Arrays, Executor, Trace
from rockfuse_runtime.host_steps import Assign, Branch, HostStep, Loop, Read, Run
from rockfuse_runtime.sizes import Sizes, resolve, value_of


class Interpreter:
    """With a `trace`, each segment that is launched is added to it, with its arrays and sizes."""

    def __init__(
        self,
        executor: Executor,
        inputs: Arrays,
        sizes: Sizes,
        stream: Stream,
        trace: Trace | None = None,
    ) -> None:
        program = executor.program
        self._executor, self._stream, self._trace = executor, stream, trace
        self._ports = {port.name: port for port in program.kept}
        self._ranges = {size.name: size for size in program.open_sizes}
        # No launch uses a size before it is set, but the workspace is laid out for all at once.
        self._sizes = program.least_sizes | dict(sizes)
        self._inputs, self._kept = inputs, dict[str, DeviceArray]()

    def run(self, bind_outputs: Callable[[Sizes], Arrays]) -> Arrays:
        """Gives the outputs, whose shapes are known only ahead of the last step.

        The caller holds the executor's lock.
        """
        if self._executor.device.is_capturing(self._stream):
            raise Error(
                "this program's sizes or control flow depend on its data, "
                "so a stream capture cannot hold it: call it outside the capture"
            )
        *steps, last = self._executor.program.steps
        assert isinstance(last, Run)
        self._take(steps)
        self._check(last)
        outputs = bind_outputs(self._sizes)
        self._launch(last, outputs)
        return outputs

    def _take(self, steps: Sequence[HostStep]) -> None:
        for step in steps:
            match step:
                case Run():
                    self._check(step)
                    self._kept |= {name: self._allocate(name) for name in step.writes}
                    self._launch(step, ())
                case Read():
                    self._read(step)
                case Assign():
                    self._assign(step)
                case Branch():
                    self._take(
                        step.then if value_of(step.condition, self._sizes) else step.otherwise
                    )
                case Loop():
                    self._loop(step)
                case _:
                    assert_never(step)

    def _check(self, step: Run) -> None:
        for requirement in step.requirements:
            requirement.check(self._sizes)

    def _allocate(self, name: str) -> DeviceArray:
        port = self._ports[name]
        shape = resolve(port.shape, self._sizes)
        return self._executor.device.empty(shape, port.element, port.layout, self._stream)

    def _array(self, name: str) -> DeviceArray:
        array = self._kept.get(name)
        if array is None or array.nbytes != self._ports[name].nbytes(self._sizes):
            raise Error(f"the program is damaged: its array {name!r} is missing or does not fit")
        return array

    def _launch(self, step: Run, outputs: Arrays) -> None:
        segment = self._executor.segment(step.first, step.stop, with_outputs=bool(outputs))
        arrays = [*self._inputs, *outputs, *map(self._array, segment.kept)]
        sizes = dict(self._sizes)
        self._executor.enqueue_segment(segment, arrays, sizes, self._stream)
        if self._trace is not None:
            self._trace.append((segment, arrays, sizes))

    def _read(self, step: Read) -> None:
        values = self._array(step.array).numpy().ravel().tolist()
        self._executor.signals.check()
        for name, value in zip(step.sizes, values, strict=False):
            self._set(name, int(value), f"{step.op}: the data gives")

    def _assign(self, step: Assign) -> None:
        arrays = {move.target: self._array(move.source) for move in step.arrays}
        for name, value in [(new.size, value_of(new.value, self._sizes)) for new in step.sizes]:
            self._set(name, value, "a branch or a loop gives")
        self._kept |= arrays

    def _set(self, name: str, value: int, source: str) -> None:
        if objection := self._ranges[name].objection(value):
            raise Error(f"{source} {name} = {value}, but {objection}")
        self._sizes[name] = value

    def _loop(self, step: Loop) -> None:
        iterations = []
        while value_of(step.condition, self._sizes):
            self._take(step.body)
            if step.stacks:
                iterations.append([self._array(move.source) for move in step.stacks])
        for number, move in enumerate(step.stacks):
            self._kept[move.target] = self._stack(move.target, [own[number] for own in iterations])

    def _stack(self, name: str, rows: Arrays) -> DeviceArray:
        whole, offset = self._allocate(name), 0
        if sum(row.nbytes for row in rows) != whole.nbytes:
            raise Error(f"the program is damaged: a loop's rows do not fill {name!r}")
        for row in rows if whole.nbytes else ():
            whole.device.copy(whole.address + offset, row.address, row.nbytes, self._stream)
            offset += row.nbytes
        return whole
