"""A run of PyTorch's nodes as a program, compiled when it is first called.

Of the sizes that PyTorch left open, one becomes a `Dim` if every op allows that. Each set of values
of the others gets a program of its own.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from rockfuse.build.compilation import Source
from rockfuse.graph.graph import Dim, Graph
from rockfuse.torch import conversion, fakes
from rockfuse.torch.aten.windows import PLACES_OF_MAXIMA
from rockfuse.torch.placement import Group
from rockfuse.torch.runner import Runner, Settings, Strides, is_capturing, random_state
from rockfuse_dialects.sizes import Shape, Size
from rockfuse_runtime import Error
from rockfuse_runtime.layout import Layout

Values = dict[fx.Node, Any]
Symbols = Mapping[Any, int]

# PyTorch derives bounds of its own, which are far too large to plan memory by.
_MAX_STATED_BOUND = 4096


@dataclass(frozen=True)
class _Built:
    """It serves the open size up to `bound`. Without a `runner`, PyTorch runs the nodes."""

    runner: Runner | None
    bound: int = 0


class Segment:
    def __init__(self, group: Group, outputs: list[fx.Node], settings: Settings) -> None:
        self._nodes, self._outputs, self._settings = group.nodes, outputs, settings
        self._place: torch.device = group.place
        self._inputs = list(filter(fakes.tensors_of, group.operands))
        self._draws = any(map(conversion.draws, self._nodes))
        self._symbols = sorted(set().union(*map(fakes.symbols_of, self._nodes)), key=str)
        self._open, self._stated_bound = _leading_symbol(self._inputs)
        self._built: dict[tuple[int, ...], _Built] = {}
        self._strides = lru_cache(256)(self._traced_strides)

    def __call__(self, values: Values, symbols: Symbols) -> None:
        if not self._outputs:
            return
        if (runner := self._runner_for(symbols)) is None:
            own = dict(values)
            run_in_pytorch(self._nodes, own)
            values.update((node, own[node]) for node in self._outputs)
            return
        inputs = [values[node] for node in self._inputs]
        inputs += [random_state(self._place)] if self._draws else []
        sizes = dict.fromkeys(runner.program.symbols, symbols.get(self._open, 0))
        strides = self._strides(*map(symbols.__getitem__, self._symbols))
        values.update(zip(self._outputs, runner(inputs, sizes, strides), strict=True))

    def _traced_strides(self, *numbers: int) -> list[Strides | None]:
        """None for a result that only programs read, since eager would not have it dense."""
        symbols = dict(zip(self._symbols, numbers, strict=True))
        return [
            tuple(fakes.evaluate(stride, symbols) for stride in fake.stride())
            if fakes.fills_storage(fake := node.meta["val"])
            else None
            for node in self._outputs
        ]

    def _runner_for(self, symbols: Symbols) -> Runner | None:
        """A capture allows neither the loading of a program nor the copies of CPU tensors."""
        if self._place.type == "cpu" and is_capturing():
            return None
        key = tuple(symbols[symbol] for symbol in self._symbols if symbol != self._open)
        size = symbols.get(self._open, 0)
        if key in self._built and size <= self._built[key].bound:
            return self._built[key].runner
        if is_capturing():
            _warn("these sizes first came up during a capture; call with them once before it")
            return None
        if self._open is None:
            self._built[key] = self._with_fixed_sizes(symbols)
            return self._built[key].runner
        bound = max(self._settings.max_size, 1 << (size - 1).bit_length())
        bound = self._stated_bound if 0 < size <= self._stated_bound else bound
        try:
            graph = self._graph({**symbols, self._open: Dim(str(self._open), bound)})
            self._built[key] = _Built(Runner(Source.of(graph), self._place, self._settings), bound)
        except Error:  # an op needs the size itself; any other cause shows again
            self._open, self._built = None, {}
        return self._runner_for(symbols)

    def _with_fixed_sizes(self, symbols: Symbols) -> _Built:
        try:
            graph = self._graph(symbols)
        except Error as error:  # each op was tried alone, and at the traced sizes
            _warn(str(error))
            return _Built(None)
        return _Built(Runner(Source.of(graph), self._place, self._settings))

    def _graph(self, symbols: Mapping[Any, Size]) -> Graph:
        graph = Graph()
        tensors: dict[fx.Node, Any] = {}
        for node in self._inputs:
            fake = node.meta["val"]
            shape = fakes.shape_of(fake, symbols)
            tensors[node] = graph.input(node.name, shape, fake.dtype, _layout(fake, shape))
        if self._draws:
            graph.random_state = graph.input("random state", (), "int64")
        for node in self._nodes:
            tensors[node] = conversion.convert(node, graph, tensors, symbols)
        for node in self._outputs:
            graph.output(node.name, tensors[node], _layout(node.meta["val"], tensors[node].shape))
        return graph


def run_in_pytorch(nodes: list[fx.Node], values: Values) -> None:
    for node in nodes:
        arguments, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target in PLACES_OF_MAXIMA and arguments[-1] is None:
            arguments = (*arguments[:-1], PLACES_OF_MAXIMA[node.target](*arguments[1:-1])[1])
        values[node] = node.target(*arguments, **keywords)


def _warn(reason: str) -> None:
    warnings.warn(f"rockfuse leaves a part of the graph to PyTorch: {reason}", stacklevel=2)


def _layout(fake: torch.Tensor, shape: Shape) -> Layout:
    """The order of PyTorch's strides."""
    strides = fakes.hints(fake.stride())
    return Layout(tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis])))


def _leading_symbol(inputs: list[fx.Node]) -> tuple[Any, int]:
    """The symbol of the inputs' first open size, and the bound that `mark_dynamic` gave, or 0."""
    for node in inputs:
        for size in node.meta["val"].shape:
            if isinstance(size, torch.SymInt):
                symbol = size.node.expr.as_coeff_Mul()[1]
                if symbol.is_Symbol:
                    upper = size.node.shape_env.var_to_range[symbol].upper
                    return symbol, int(upper) if upper <= _MAX_STATED_BOUND else 0
    return None, 0
