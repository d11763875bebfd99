"""Runs one of PyTorch's graphs: supported nodes in segments, and PyTorch itself between them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import fx

from rockfuse.torch import conversion, fakes
from rockfuse.torch.runner import Settings
from rockfuse.torch.segments import Segment, Symbols, Values


class Schedule:
    def __init__(self, module: fx.GraphModule, settings: Settings) -> None:
        *nodes, self._end = module.graph.nodes
        self._inputs = [it for it in nodes if it.op == "placeholder"]
        self._constants = {
            it: operator.attrgetter(it.target)(module) for it in nodes if it.op == "get_attr"
        }
        self._origins = _origins(self._inputs)
        calls = [it for it in nodes if it.op == "call_function"]
        known = {it for it in calls if fakes.symbols_of(it) <= self._origins.keys()}
        # Sizes follow from the symbols, so they need no place in the order.
        sizes = {it: None for it in calls if it in known and fakes.is_size(it)}
        self._sizes = lru_cache(256)(partial(_evaluate, list(sizes), list(self._origins)))
        calls = _with_parts_attached([it for it in calls if it not in sizes])

        places, groups = _places(calls, known), []
        for place, run in itertools.groupby(calls, places.get):
            members = list(run)
            groups += [[it] for it in members] if place is None else [members]
        self._steps: list[Callable[[Values, Symbols], None]] = [
            Segment(it, places[it[0]], settings) if it[0] in places else partial(_in_pytorch, *it)
            for it in groups
        ]
        self._spent = _spent(groups, self._end)

    def __call__(self, *inputs: Any) -> Any:
        numbers = tuple(
            inputs[at] if axis is None else inputs[at].shape[axis]
            for at, axis in self._origins.values()
        )
        symbols = dict(zip(self._origins, numbers, strict=True))
        values = self._constants | self._sizes(numbers)
        values.update(zip(self._inputs, inputs, strict=True))
        for step, spent in zip(self._steps, self._spent, strict=True):
            step(values, symbols)
            for node in spent:
                del values[node]
        return fx.map_arg(self._end.args[0], values.__getitem__)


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
    return {it: fakes.evaluate(it.meta["val"], values) for it in nodes}


def _with_parts_attached(calls: list[fx.Node]) -> list[fx.Node]:
    """What picks from a node's several results follows it at once."""
    ordered: dict[fx.Node, None] = {}
    wanted = set(calls)
    for node in calls:
        parts = [it for it in node.users if it.target is operator.getitem and it in wanted]
        ordered |= dict.fromkeys([node, *parts])
    return list(ordered)


def _places(calls: list[fx.Node], known: set[fx.Node]) -> dict[fx.Node, torch.device]:
    """The device of each node that goes into a segment."""
    places: dict[fx.Node, torch.device] = {}
    for node in calls:
        whole = node.args[0] if node.target is operator.getitem else None
        if whole in places:
            places[node] = places[whole]
        elif whole is None and node in known and not conversion.obstacle(node):
            places[node] = fakes.tensors_of(node)[0].device
    for node in reversed(calls):
        # A program's outputs are dense, and PyTorch's op may rely on a view's own strides.
        foreign = any(it.op != "output" and it not in places for it in node.users)
        is_view = node in places and getattr(node.target, "is_view", False)
        if foreign and is_view and fakes.dense_layout(fakes.tensors_of(node)[0]) is None:
            for it in [node, *(it for it in node.users if it.target is operator.getitem)]:
                del places[it]
    return places


def _spent(groups: list[list[fx.Node]], end: fx.Node) -> list[list[fx.Node]]:
    """What each step is the last to read. Dropping it lets PyTorch use its memory again."""
    needed, made, spent = set(end.all_input_nodes), {it for own in groups for it in own}, []
    for group in reversed(groups):
        read = {it for node in group for it in node.all_input_nodes} - set(group)
        spent.append([it for it in read - needed if it in made])
        needed |= read
    return spent[::-1]


def _in_pytorch(node: fx.Node, values: Values, _: Symbols) -> None:
    arguments, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    values[node] = node.target(*arguments, **keywords)
