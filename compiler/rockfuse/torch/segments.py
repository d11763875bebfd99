"""A run of PyTorch's nodes as a program, compiled when it is first called.

Of the sizes that PyTorch left open, one becomes a `Dim` if every op allows that. Each set of values
of the others gets a program of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from rockfuse.build.compilation import Source
from rockfuse.graph.graph import Dim, Graph, symbolic_first
from rockfuse.graph.tensor import Tensor
from rockfuse.torch import conversion, fakes
from rockfuse.torch.runner import Runner, Settings, random_state
from rockfuse_dialects.sizes import Shape, Size, Symbol
from rockfuse_runtime import Error
from rockfuse_runtime.layout import Layout

Values = dict[fx.Node, Any]
Symbols = Mapping[Any, int]

# PyTorch derives bounds of its own, which are far too large to plan memory by.
_MAX_STATED_BOUND = 4096


@dataclass(frozen=True)
class _Built:
    """`reordered` gives the outputs that the program lays out otherwise than PyTorch expects."""

    runner: Runner
    bound: int
    draws: bool
    reordered: dict[int, Layout]


class Segment:
    def __init__(self, nodes: list[fx.Node], place: torch.device, settings: Settings) -> None:
        self._nodes, self._place, self._settings, inside = nodes, place, settings, set(nodes)
        operands = dict.fromkeys(it for node in nodes for it in node.all_input_nodes)
        self._inputs = [it for it in operands if it not in inside and fakes.tensors_of(it)]
        self._outputs = [it for it in nodes if not inside.issuperset(it.users)]
        symbols = set().union(*map(fakes.symbols_of, nodes))
        self._open, self._stated_bound = _leading_symbol(self._inputs)
        self._fixed = sorted(symbols - {self._open}, key=str)
        self._built: dict[tuple[int, ...], _Built] = {}

    def __call__(self, values: Values, symbols: Symbols) -> None:
        if not self._outputs:
            return
        built = self._built_for(symbols)
        inputs = [values[it] for it in self._inputs]
        inputs += [random_state(self._place)] if built.draws else []
        sizes = dict.fromkeys(built.runner.program.symbols, symbols.get(self._open, 0))
        outputs = built.runner(inputs, sizes)
        for number, layout in built.reordered.items():
            own = outputs[number]
            outputs[number] = own.new_empty_strided(own.shape, layout.strides(own.shape)).copy_(own)
        values.update(zip(self._outputs, outputs, strict=True))

    def _built_for(self, symbols: Symbols) -> _Built:
        key, size = tuple(symbols[it] for it in self._fixed), symbols.get(self._open, 0)
        if key not in self._built or self._built[key].bound < size:
            if self._open is None:
                self._built[key] = self._build(symbols, 0)
                return self._built[key]
            bound = self._stated_bound or max(self._settings.max_size, 1 << (size - 1).bit_length())
            try:
                dim = Dim(str(self._open), bound)
                self._built[key] = self._build({**symbols, self._open: dim}, bound)
            except Error:  # an op needs the size itself; any other cause shows again
                self._fixed, self._open, self._built = [*self._fixed, self._open], None, {}
                return self._built_for(symbols)
        return self._built[key]

    def _build(self, symbols: Mapping[Any, Size], bound: int) -> _Built:
        graph = Graph()
        reordered: dict[int, Layout] = {}
        tensors: dict[fx.Node, Any] = {}
        for node in self._inputs:
            fake = node.meta["val"]
            shape = fakes.shape_of(fake, symbols)
            tensors[node] = graph.input(node.name, shape, fake.dtype, _layouts(fake, shape)[1])
        if draws := any(map(conversion.draws, self._nodes)):
            graph.random_state = graph.input("random state", (), "int64")
        for node in self._nodes:
            tensors[node] = conversion.convert(node, graph, tensors, symbols)
        for number, node in enumerate(self._outputs):
            result: Tensor = tensors[node]
            expected, possible = _layouts(node.meta["val"], result.shape)
            graph.output(node.name, result, possible)
            reordered |= {number: expected} if expected != possible else {}
        return _Built(
            Runner(Source.of(graph), self._place, self._settings), bound, draws, reordered
        )


def _layouts(fake: torch.Tensor, shape: Shape) -> tuple[Layout, Layout]:
    """The order of PyTorch's strides, and the nearest one with the open size outermost."""
    strides = fakes.hints(fake.stride())
    own = Layout(tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis])))
    inner = [shape[axis] for axis in own.order if shape[axis] != 1][1:]
    return own, symbolic_first(shape) if any(isinstance(it, Symbol) for it in inner) else own


def _leading_symbol(inputs: list[fx.Node]) -> tuple[Any, int | None]:
    """The first open size of the inputs, and the bound that `mark_dynamic` gave it."""
    for node in inputs:
        for size in node.meta["val"].shape:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                upper = size.node.shape_env.var_to_range[size.node.expr].upper
                return size.node.expr, int(upper) if upper <= _MAX_STATED_BOUND else None
    return None, None
