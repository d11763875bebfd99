"""Runs one of PyTorch's graphs: supported nodes in segments, and PyTorch itself between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from rockfuse.torch import conversion, fakes, placement, scalars
from rockfuse.torch.bounds import Bounds
from rockfuse.torch.runner import Settings
from rockfuse.torch.segments import Segment, Values, run_in_pytorch
from rockfuse.torch.symbols import Term, evaluator
from rockfuse.torch.variants import Numbers, Refusal
from rockfuse_runtime import Program

_Step = Callable[[Values, Numbers], None]


class Schedule:
    def __init__(self, module: fx.GraphModule, settings: Settings, bounds: Bounds) -> None:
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
        self._sizes, symbols = list(sizes), list(self._origins)
        self._evaluate = evaluator(symbols, (node.meta["val"] for node in sizes))
        self._on_host = scalars.on_host([node for node in calls if node in known])
        early = {*sizes, *self._on_host}
        groups = placement.groups([node for node in calls if node not in early], known, self._end)
        self._in_pytorch = [node for it in groups if it.place is None for node in it.nodes]

        def step(group: placement.Group) -> _Step:
            if group.place is None:
                return lambda values, _: run_in_pytorch(group.nodes, values)
            results = (node for node in group.nodes if node in needed)
            outputs = [node for node in results if not placement.is_view(node)]
            return Segment(group, outputs, symbols, settings, bounds)

        # Each step, and the values that it is the last to read: dropping them frees their memory.
        self._steps: list[tuple[_Step, list[fx.Node]]] = []
        needed, made = set(self._end.all_input_nodes), set(calls) - early
        for group in reversed(groups):
            spent = [node for node in group.operands if node in made and node not in needed]
            self._steps.append((step(group), spent))
            needed.update(group.operands)
        self._steps.reverse()

    def __call__(self, *inputs: Any) -> Any:
        numbers = self._numbers(inputs)
        values = dict(self._constants)
        values.update(zip(self._sizes, self._evaluate(*numbers), strict=True))
        values.update(zip(self._inputs, inputs, strict=True))
        run_in_pytorch(self._on_host, values)
        for step, spent in self._steps:
            step(values, numbers)
            for node in spent:
                del values[node]
        return fx.map_arg(self._end.args[0], values.__getitem__)

    def preview(self) -> tuple[list[tuple[Program, int]], list[str]]:
        """For a call at the traced sizes: each program with its workspace, and PyTorch's ops."""
        traced = [node.meta.get("val") for node in self._inputs]
        numbers = tuple(fakes.hints(self._numbers(traced)))
        programs, left = [], list(map(_name_of, filter(_is_work, self._in_pytorch)))
        for step, _ in self._steps:
            try:
                if isinstance(step, Segment) and (found := step.preview(numbers)):
                    programs.append(found)
            except Refusal as refusal:
                left.append(str(refusal))
        return programs, left

    def _numbers(self, inputs: Sequence[Any]) -> Numbers:
        return tuple(
            inputs[at] if axis is None else inputs[at].shape[axis]
            for at, axis in self._origins.values()
        )


def _is_work(node: fx.Node) -> bool:
    picks = node.target is operator.getitem or placement.is_view(node)
    return bool(fakes.tensors_of(node)) and not picks


def _name_of(node: fx.Node) -> str:
    return conversion.obstacle(node) or str(node.target)


def _origins(inputs: list[fx.Node]) -> dict[Term, tuple[int, int | None]]:
    """For each symbol, the input that tells its value, and the axis if that is a tensor."""
    found = {}
    for at, node in enumerate(inputs):
        value = node.meta.get("val")
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                found[size.node.expr] = (at, axis)
    return found
