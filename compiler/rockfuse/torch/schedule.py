"""Runs one of PyTorch's graphs: supported nodes in segments, and PyTorch itself between them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import fx

from rockfuse.torch import fakes, placement
from rockfuse.torch.runner import Settings
from rockfuse.torch.segments import Segment, Symbols, Values, run_in_pytorch


class Schedule:
    def __init__(self, module: fx.GraphModule, settings: Settings) -> None:
        *nodes, self._end = module.graph.nodes
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._constants = {
            node: operator.attrgetter(node.target)(module)
            for node in nodes
            if node.op == "get_attr"
        }
        self._origins = _origins(self._inputs)
        calls = [node for node in nodes if node.op == "call_function"]
        known = {node for node in calls if fakes.symbols_of(node) <= self._origins.keys()}
        # Sizes follow from the symbols, so they need no place in the order.
        sizes = {node: None for node in calls if node in known and fakes.is_size(node)}
        self._sizes = lru_cache(256)(partial(_evaluate, list(sizes), list(self._origins)))
        groups = placement.groups([node for node in calls if node not in sizes], known, self._end)

        # Each step, and the values that it is the last to read: dropping them frees their memory.
        self._steps: list[tuple[Callable[[Values, Symbols], None], list[fx.Node]]] = []
        needed, made = set(self._end.all_input_nodes), set(calls) - sizes.keys()
        for group in reversed(groups):
            spent = [node for node in group.operands if node in made and node not in needed]
            self._steps.append((_step(group, needed, settings), spent))
            needed.update(group.operands)
        self._steps.reverse()

    def __call__(self, *inputs: Any) -> Any:
        numbers = tuple(
            inputs[at] if axis is None else inputs[at].shape[axis]
            for at, axis in self._origins.values()
        )
        symbols = dict(zip(self._origins, numbers, strict=True))
        values = self._constants | self._sizes(numbers)
        values.update(zip(self._inputs, inputs, strict=True))
        for step, spent in self._steps:
            step(values, symbols)
            for node in spent:
                del values[node]
        return fx.map_arg(self._end.args[0], values.__getitem__)


def _step(
    group: placement.Group, needed: set[fx.Node], settings: Settings
) -> Callable[[Values, Symbols], None]:
    if group.place is None:
        return lambda values, _: run_in_pytorch(group.nodes, values)
    outputs = [node for node in group.nodes if node in needed and not placement.is_view(node)]
    return Segment(group, outputs, settings)


def _origins(inputs: list[fx.Node]) -> dict[Any, tuple[int, int | None]]:
    """For each symbol, the input that tells its value, and the axis if that is a tensor."""
    found = {}
    for at, node in enumerate(inputs):
        value = node.meta.get("val")
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                found[size.node.expr] = (at, axis)
    return found


def _evaluate(nodes: list[fx.Node], symbols: list[Any], numbers: tuple[int, ...]) -> Values:
    values = dict(zip(symbols, numbers, strict=True))
    return {node: fakes.evaluate(node.meta["val"], values) for node in nodes}
