"""An rnn's cell, cut at its products into segments, and its values as one thread holds them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from mlir import ir

from rockfuse.lowering.emit.tensors import evaluate
from rockfuse.lowering.emit.values import Value, constant
from rockfuse.tiling.recurrence import Product, RnnConfig, RnnProblem
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.rnn import INPUT_ADDED_TO, Rnn
from rockfuse_dialects.sizes import Size, bound, bounds, ceil_div, typical_shape

# For each tensor of the cell, a vector for each of its gates, over the thread's units.
Known = dict[ir.Value, list[Value]]

_INSTRUCTIONS = {"math.exp": 6, "math.tanh": 16, "arith.divf": 4}


def gates_of(value: ir.Value) -> int:
    return bound(shape_of(value)[-2])


def width_of(value: ir.Value) -> int:
    return bound(shape_of(value)[-1])


def flattened(*groups: Known) -> list[Value]:
    """As a loop carries them."""
    return [gate for known in groups for gates in known.values() for gate in gates]


def unflattened(values: Sequence[Value], *groups: Known) -> list[Known]:
    remaining = iter(values)
    return [
        {key: [next(remaining) for _ in gates] for key, gates in known.items()} for known in groups
    ]


class Cell:
    """Segment `k` lies between products `k - 1` and `k`. A sequence is read where first needed."""

    def __init__(self, rnn: Rnn) -> None:
        self.rnn, self.products = rnn, rnn.products
        arguments, count = list(rnn.cell.arguments), len(rnn.states)
        self.states, self.sequences = arguments[:count], arguments[count:]
        self.next_states, self.outputs = rnn.yielded[:count], rnn.yielded[count:]
        self.segments: list[list[ir.OpView]] = [[]]
        self._born: dict[ir.Value, int] = dict.fromkeys(self.states, 0)
        self._last_read: dict[ir.Value, int] = {}
        for op in rnn.cell:
            is_product = rock.name_of(op) == "rock.product"
            if is_product or rock.is_elementwise(op):
                self._note_reads(op.operands)
                self.segments.append([]) if is_product else self.segments[-1].append(op)
                self._born[op.result] = len(self.segments) - 1
        self._note_reads(self.next_states)

    def _note_reads(self, values: list[ir.Value]) -> None:
        for base in (rock.split_view(value)[0] for value in values):
            if rock.producer(base) != "arith.constant":
                self._born.setdefault(base, len(self.segments) - 1)
                self._last_read[base] = len(self.segments) - 1

    def segment_of(self, value: ir.Value) -> int:
        return self._born.get(rock.split_view(value)[0], 0)

    def waiting(self, product: int) -> list[ir.Value]:
        """The values from before a product that are needed after it."""
        return [
            it for it, born in self._born.items() if born <= product < self._last_read.get(it, 0)
        ]

    def held_floats(self, config: RnnConfig) -> int:
        """The most that a thread holds while it waits for a product."""
        return max(
            sum(gates_of(it) * config.per_thread(width_of(it)) for it in self.waiting(product))
            for product in range(len(self.products))
        )

    def grid(self, config: RnnConfig) -> list[Size]:
        """The blocks of the batch, the directions, and the slices of the units."""
        _, batch, directions = shape_of(self.rnn.sequences[0])[:3]
        return [ceil_div(batch, config.blocks * config.block_b), directions, config.slices]

    @cached_property
    def problem(self) -> RnnProblem:
        if not self.rnn.has_input:
            return self._problem_without_input()
        target = attributes.get(self.rnn.op, INPUT_ADDED_TO)
        return self.problem_with_input(target, width_of(self.sequences[-1]))

    def problem_with_input(self, target: int, width: int) -> RnnProblem:
        """Where the product of an input so wide is added to the sequence `target`."""
        sequence = self.sequences[target]
        reader, *others = (use.owner for use in sequence.uses)
        only_added = (
            not others
            and rock.name_of(reader) == "arith.addf"
            and self.products[0].result in list(reader.operands)
            and len(list(self.products[0].result.uses)) == 1
        )
        return replace(
            self._problem_without_input(),
            input=Product(gates_of(sequence), width_of(sequence), 1, width),
            shares_accumulators=only_added,
        )

    def _problem_without_input(self) -> RnnProblem:
        sequences = self.rnn.sequences[: len(self.sequences) - self.rnn.has_input]
        steps, batch, directions = typical_shape(shape_of(self.rnn.sequences[0]))[:3]
        ops = [op for segment in self.segments for op in segment]
        moved = sum(map(gates_of, [*sequences, *self.outputs]))
        loaded = sum(gates_of(it) * element_bytes(element_of(it)) for it in sequences)
        return RnnProblem(
            directions,
            batch,
            steps,
            tuple(
                Product(*bounds(shape_of(op.result) + shape_of(op.operands[0])))
                for op in self.products
            ),
            attributes.get(self.rnn.op, "precision", element_of(self.rnn.weights[0])),
            sum(gates_of(op.result) * _INSTRUCTIONS.get(rock.name_of(op), 1) for op in ops)
            + 2 * moved,
            loaded + 4 * sum(map(gates_of, self.waiting(0))),
        )

    def run(self, segment: int, known: Known, config: RnnConfig) -> None:
        for op in self.segments[segment]:
            width, results = config.per_thread(width_of(op.result)), []
            for gate in range(gates_of(op.result)):
                parts = [_gate(operand, gate, known) for operand in op.operands]
                if rock.name_of(op) == "arith.addf":  # gates are put side by side by adding padding
                    parts = [it for it in parts if isinstance(it, Value) or it] or parts
                operands = [_as_value(it, width) for it in parts]
                results.append(
                    evaluate(op, operands) if len(parts) == len(op.operands) else operands[0]
                )
            known[op.result] = results

    def gates(self, value: ir.Value, known: Known, config: RnnConfig) -> list[Value]:
        width = config.per_thread(width_of(value))
        return [_as_value(_gate(value, gate, known), width) for gate in range(gates_of(value))]


def _gate(value: ir.Value, gate: int, known: Known) -> Value | float:
    """Within a cell, a view only picks or pads gates."""
    base, view = rock.split_view(value)
    lower, paddings = view.locate((index.constant(gate), index.ZERO))
    if paddings:
        return paddings[0].fill
    if rock.producer(base) == "arith.constant":
        return base.owner.attributes["value"].get_splat_value().value
    return known[base][lower[0].low]


def _as_value(part: Value | float, width: int) -> Value:
    if not isinstance(part, Value):
        return constant(part, "f32", width)
    return part if part.element == "i1" else part.astype("f32")
