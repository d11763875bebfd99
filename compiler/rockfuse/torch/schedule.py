"""Runs one of PyTorch's graphs: supported nodes in segments, and PyTorch itself between them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from rockfuse.torch import conversion, counts, fakes, origins, placement, scalars
from rockfuse.torch.bounds import Bounds
from rockfuse.torch.runner import Settings
from rockfuse.torch.segments import Segment, Values, run_in_pytorch
from rockfuse.torch.symbols import Term, evaluator
from rockfuse.torch.variants import Numbers, Refusal
from rockfuse_runtime import Program

# Each program with its workspace, and PyTorch's ops.
Preview = tuple[list[tuple[Program, int]], list[str]]


class Schedule:
    """Its programs take the `frozen` inputs as constants, so those must not change."""

    def __init__(
        self,
        module: fx.GraphModule,
        settings: Settings,
        bounds: Bounds,
        frozen: Collection[fx.Node],
    ) -> None:
        *nodes, self._end = module.graph.nodes
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        frozen = set(frozen)
        self._positions = {node: at for at, node in enumerate(self._inputs)}
        self._live = [(node, at) for node, at in self._positions.items() if node not in frozen]
        self._constants = {
            node: operator.attrgetter(node.target)(module)
            for node in nodes
            if node.op == "get_attr"
        }
        calls = [node for node in nodes if node.op == "call_function"]
        self._origins = found = origins.Origins(self._inputs, calls)
        # It grows with each size that is read back, and so do a call's numbers.
        symbols = list(found.of_inputs)
        # Sizes follow from the symbols, so they need no place in the order.
        pending = list(found.sizes)
        self._first_sizes = _Sizes(pending, symbols)
        first = (node for node in calls if fakes.symbols_of(node) <= found.of_inputs.keys())
        self._on_host = scalars.on_host(list(first))
        later = [node for node in found.calls if node not in self._on_host]
        groups = placement.groups(later, found.known, self._end)
        self._in_pytorch = [node for it in groups if it.place is None for node in it.nodes]

        # What each group gives to later ones, and what it is the last to read, which is then freed.
        lifetimes = []
        needed, made = set(self._end.all_input_nodes), set(later)
        for group in reversed(groups):
            outputs = [
                node for node in group.nodes if node in needed and not placement.is_view(node)
            ]
            spent = [node for node in group.operands if node in made and node not in needed]
            lifetimes.append((outputs, spent))
            needed.update(group.operands)

        self._steps: list[tuple[Segment | _HostStep, list[fx.Node]]] = []
        for group, (outputs, spent) in zip(groups, reversed(lifetimes), strict=True):
            if group.place is not None:
                segment = Segment(group, outputs, [*symbols], settings, bounds, frozen)
                self._steps.append((segment, spent))
                continue
            (node,) = group.nodes
            revealed = found.revealed.get(node, {})
            symbols += revealed
            sizes = _Sizes(pending, symbols) if revealed else None
            self._steps.append((_HostStep(node, revealed, sizes), spent))

    def __call__(self, inputs: Sequence[Any]) -> Any:
        numbers = self._numbers(inputs)
        values = _Values(self._constants)
        values.inputs, values.positions = inputs, self._positions
        self._first_sizes.add_to(values, numbers)
        for node, at in self._live:
            values[node] = inputs[at]
        run_in_pytorch(self._on_host, values)
        for step, spent in self._steps:
            numbers += step(values, numbers) or ()
            for node in spent:
                del values[node]
        return fx.map_arg(self._end.args[0], values.__getitem__)

    def preview(self, weights: Values) -> Preview:
        """For a call at the traced sizes, with these values of the frozen inputs."""
        traced = [node.meta.get("val") for node in self._inputs]
        numbers = tuple(fakes.hints(self._numbers(traced)))
        values = dict(zip(self._inputs, fakes.hints(traced), strict=True))
        self._first_sizes.add_to(values, numbers)
        programs, left = [], list(map(_name_of, filter(_is_work, self._in_pytorch)))
        for step, _ in self._steps:
            try:
                if isinstance(step, _HostStep):
                    numbers += step.preview(values, numbers)
                elif found := step.preview(numbers, weights):
                    programs.append(found)
            except Refusal as refusal:
                left.append(str(refusal))
        return programs, left

    def _numbers(self, inputs: Sequence[Any]) -> Numbers:
        places = self._origins.of_inputs.values()
        return tuple([origins.read(inputs[at], axis) for at, axis in places])


class _Values(dict[fx.Node, Any]):
    """Looks a frozen input up only if PyTorch reads it, or a program is built."""

    __slots__ = ("inputs", "positions")
    inputs: Sequence[Any]
    positions: dict[fx.Node, int]

    def __missing__(self, node: fx.Node) -> Any:
        return self.inputs[self.positions[node]]


class _Sizes:
    """Takes from `pending` the nodes that follow from these symbols."""

    def __init__(self, pending: list[fx.Node], symbols: Sequence[Term]) -> None:
        self._nodes = [node for node in pending if origins.symbols_in(node) <= set(symbols)]
        self._evaluate = evaluator(symbols, (node.meta["val"] for node in self._nodes))
        pending[:] = [node for node in pending if node not in self._nodes]

    def add_to(self, values: Values, numbers: Numbers) -> None:
        values.update(zip(self._nodes, self._evaluate(*numbers), strict=True))


@dataclass(frozen=True)
class _HostStep:
    """A node that PyTorch runs. It gives the values of the symbols that its result reveals."""

    node: fx.Node
    revealed: origins.Axes
    sizes: _Sizes | None

    def __call__(self, values: Values, numbers: Numbers) -> Numbers:
        run_in_pytorch([self.node], values)
        return self._learn(values, numbers)

    def preview(self, values: Values, numbers: Numbers) -> Numbers:
        """With stand-ins for what would be read back."""
        (values[self.node],) = fakes.hints([self.node.meta.get("val")])
        operands = (values.get(operand) for operand in self.node.all_input_nodes)
        if self.node.target in counts.LENGTHS and all(type(it) is int for it in operands):
            run_in_pytorch([self.node], values)
        return self._learn(values, numbers)

    def _learn(self, values: Values, numbers: Numbers) -> Numbers:
        if self.sizes is None:
            return ()
        shown = (origins.read(values[self.node], axis) for axis in self.revealed.values())
        new = tuple(fakes.hints(shown))
        self.sizes.add_to(values, numbers + new)
        return new


def _is_work(node: fx.Node) -> bool:
    picks = node.target is operator.getitem or placement.is_view(node)
    return bool(fakes.tensors_of(node)) and not picks


def _name_of(node: fx.Node) -> str:
    return conversion.obstacle(node) or str(node.target)
