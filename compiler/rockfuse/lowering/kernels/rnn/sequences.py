"""A thread's reads and writes of an rnn's states and sequences."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Guards
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors, Write
from rockfuse.lowering.emit.tiles import Place, places
from rockfuse.lowering.emit.values import Value, concat, where
from rockfuse.lowering.kernels.rnn.cell import gates_of, width_of
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.rnn import Rnn
from rockfuse_dialects.transforms import Coordinates


class Sequences:
    """A `step` of None means a state, which has no axis of time."""

    def __init__(
        self,
        group: Workgroup,
        rnn: Rnn,
        buffers: Mapping[ir.Value, Buffer],
        stores: Sequence[ir.OpView],
    ) -> None:
        self._group, self._buffers = group, buffers
        self._reverse = attributes.get(rnn.op, "reverse")
        self.steps = index.constant(shape_of(rnn.sequences[0])[0])
        self._stores: defaultdict[ir.Value, list[ir.OpView]] = defaultdict(list)
        for store in stores:
            self._stores[_result_under(store.operands[0])].append(store)

    def read(
        self, tensor: ir.Value, step: Index | None, reader: type[Tensors] = Tensors
    ) -> list[Value]:
        """A vector for each gate. Past the last step, it reads that one again."""
        front, kernel = self._time(step), self._group.kernel
        return [
            concat(
                [
                    reader(kernel, self._buffers, place.thread_tile).read(
                        tensor, at, 0.0, (), guards
                    )
                    for place, at, guards in self._places(tensor, front, gate)
                ]
            )
            for gate in range(gates_of(tensor))
        ]

    def writes(self, result: ir.Value, step: Index | None, gates: list[Value]) -> list[Write]:
        """The result's epilogues. Past the last step, they write nothing."""
        front, kernel, found = self._time(step), self._group.kernel, []
        running = () if step is None else access.inside((step,), shape_of(result)[:1])
        for number, gate in enumerate(gates):
            parts = gate.split(self._group.config.run(width_of(result)))
            for (place, at, guards), part in zip(
                self._places(result, front, number), parts, strict=True
            ):
                tensors = Tensors(kernel, self._buffers, place.thread_tile, {result: part})
                found += tensors.results(self._stores[result], at, guards + place.owned + running)
        return found

    def _time(self, step: Index | None) -> Coordinates:
        if step is None:
            return ()
        kernel = self._group.kernel
        # A step ahead of the last may need 64 bits where that one does not.
        element = max(kernel.emit(one).element for one in (step, self.steps - 1))
        now, last = kernel.emit(step, element), kernel.emit(self.steps - 1, element)
        forward = now.minimum(last)
        # As `last - forward`, LLVM makes this a saturating subtraction, which only AMD's vector
        # unit has. A load's scalar offset then takes a waterfall loop.
        backward = (last - now).maximum(0)
        reverse = index.lookup([int(it) for it in self._reverse], self._group.direction)
        time = where(kernel.emit(reverse).differs(0), backward, forward)
        return (kernel.as_index(time, self.steps.constant),)

    def _places(
        self, tensor: ir.Value, front: Coordinates, gate: int
    ) -> Iterator[tuple[Place, Coordinates, Guards]]:
        group, width = self._group, width_of(tensor)
        for place in places(group.kernel, group.layout(width)):
            sample, unit = group.first_sample + place.at[0], group.first_unit(width) + place.at[1]
            at = (sample, group.direction, index.constant(gate), unit)
            yield place, front + at, access.inside(at, shape_of(tensor)[-4:])


def _result_under(value: ir.Value) -> ir.Value:
    """The result of the rnn that an epilogue starts from."""
    pending, seen = [value], {value}
    while rock.producer(value := pending.pop()) != "rock.rnn":
        if rock.producer(value):
            pending += (operands := set(value.owner.operands) - seen)
            seen |= operands
    return value


def is_steady(sequence: ir.Value) -> bool:
    """Whether every step reads the same values, as of a bias."""
    if rock.producer(rock.split_view(sequence)[0]) == "arith.constant":
        return True
    at = access.axes(shape_of(sequence))
    return access.stored_access(sequence, at) == access.stored_access(
        sequence, (index.ZERO, *at[1:])
    )
