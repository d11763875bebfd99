"""Building and reading `rock.rnn`, whose operands and results come in groups."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from rockfuse_dialects import attributes

# An LSTM's two, and a sum over time.
MAX_STATES = 3
# The slots of each group, as rock.irdl.mlir lists them.
_OPERAND_SLOTS, _RESULT_SLOTS = (2, MAX_STATES, 8, 3), (MAX_STATES, 4)
# Marks an rnn whose last sequence is the layer's input, and whose last weights multiply that.
INPUT_ADDED_TO = "input_added_to"


@dataclass(frozen=True)
class Rnn:
    op: ir.OpView
    weights: list[ir.Value]
    states: list[ir.Value]
    sequences: list[ir.Value]
    scratch: list[ir.Value]
    finals: list[ir.Value]
    outputs: list[ir.Value]

    @staticmethod
    def of(op: ir.OpView) -> Rnn:
        operands = _grouped(op.operands, op.attributes["operandSegmentSizes"], _OPERAND_SLOTS)
        results = _grouped(op.results, op.attributes["resultSegmentSizes"], _RESULT_SLOTS)
        return Rnn(op, *operands, *results)

    @staticmethod
    def create(
        operands: Sequence[Sequence[ir.Value]],
        results: Sequence[Sequence[ir.Type]],
        **settings: Any,
    ) -> Rnn:
        """From the groups of operands and of results. The cell is still to be added."""
        encoded = {name: attributes.encode(value) for name, value in settings.items()}
        encoded["operandSegmentSizes"] = _filled(operands, _OPERAND_SLOTS)
        encoded["resultSegmentSizes"] = _filled(results, _RESULT_SLOTS)
        types, values = (list(itertools.chain(*it)) for it in (results, operands))
        return Rnn.of(ir.Operation.create("rock.rnn", types, values, encoded, regions=1))

    def rebuilt(self, **groups: Sequence[ir.Value]) -> Rnn:
        """With other groups of operands. It takes the cell along, and so the op must go."""
        names = ("weights", "states", "sequences", "scratch")
        added = groups.get("states", ())[len(self.states) :]
        twin = Rnn.create(
            [groups.get(name, getattr(self, name)) for name in names],
            [[value.type for value in group] for group in ([*self.finals, *added], self.outputs)],
        )
        for name in set(self.op.attributes) - set(twin.op.attributes):
            twin.op.attributes[name] = self.op.attributes[name]
        self.cell.append_to(twin.op.regions[0])
        return twin

    @property
    def has_input(self) -> bool:
        return INPUT_ADDED_TO in self.op.attributes

    @property
    def cell(self) -> ir.Block:
        return self.op.regions[0].blocks[0]

    @property
    def products(self) -> list[ir.OpView]:
        """In the order in which a step forms them."""
        return [op for op in self.cell if op.operation.name == "rock.product"]

    @property
    def yielded(self) -> list[ir.Value]:
        return list(list(self.cell)[-1].operands)

    @property
    def weight_order(self) -> list[int]:
        """The numbers of each product's weights, and then those of the input."""
        numbers = [attributes.get(product, "weights") for product in self.products]
        return numbers + [len(self.weights) - 1] * self.has_input

    def weights_of(self, product: ir.OpView) -> ir.Value:
        return self.weights[attributes.get(product, "weights")]


def _filled(groups: Sequence[Sequence[object]], slots: Sequence[int]) -> ir.Attribute:
    pairs = zip(groups, slots, strict=True)
    return ir.DenseI32ArrayAttr.get([int(i < len(group)) for group, n in pairs for i in range(n)])


def _grouped(
    values: Sequence[ir.Value], filled: ir.Attribute, slots: Sequence[int]
) -> list[list[ir.Value]]:
    remaining, flags = iter(list(values)), iter(list(filled))
    return [[next(remaining) for flag in itertools.islice(flags, n) if flag] for n in slots]
