"""One node of PyTorch's graph as our ops, checked against the shapes and types that it traced."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Node
from rockfuse.graph.operation import labelled
from rockfuse.graph.primitives import convert as convert_type
from rockfuse.graph.primitives import is_real, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.torch import aten
from rockfuse.torch.fakes import evaluate, shape_of, symbol_hints, tensors_of
from rockfuse_dialects.sizes import Size
from rockfuse_runtime import Error, dtypes

# The traced result already shows what these ask for.
_IGNORED = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "implicit"}


def draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def obstacle(node: fx.Node) -> str:
    """The op's name and why it cannot be converted, found by trying; empty if it can be."""
    if node.target is operator.getitem:
        return obstacle(node.args[0])
    if not aten.has(node.target) or not tensors_of(node):
        return str(node.target)
    graph, symbols, place = Graph(), symbol_hints(node), tensors_of(node)[0].device
    try:
        if None in symbols.values():
            raise Error("a size depends on the data")
        operands = {}
        for operand in filter(tensors_of, node.all_input_nodes):
            fake = operand.meta["val"]
            if fake.device != place and (fake.ndim or fake.device.type != "cpu"):
                raise Error("it moves data between devices")
            if fake.layout != torch.strided or not _is_supported(fake.dtype):
                raise Error(f"on {fake.dtype if fake.layout == torch.strided else fake.layout}")
            operands[operand] = graph.input(operand.name, shape_of(fake, symbols), fake.dtype)
        convert(node, graph, operands, symbols)
    except Exception as error:  # a converter knows only the arguments that it supports
        return f"{node.target} ({error})"
    return ""


def convert(
    node: fx.Node, graph: Graph, tensors: Mapping[fx.Node, Any], symbols: Mapping[Any, Size]
) -> Any:
    if node.target is operator.getitem:
        return tensors[node.args[0]][node.args[1]]
    traced, first = node.meta["val"], tensors_of(node)[0]
    if not _is_supported(first.dtype):
        raise Error(f"to {first.dtype}")
    dtype = dtypes.as_dtype(first.dtype)
    like = graph.add(Node("splat", (), shape_of(first, symbols), dtype, {"number": 0}))

    sizes = [it for it in node.all_input_nodes if it not in tensors]
    computes_with_sizes = bool(sizes) and torch.Tag.pointwise in node.target.tags

    def operand(source: fx.Node) -> Any:
        if source in sizes:
            return evaluate(source.meta["val"], symbols, like if computes_with_sizes else None)
        # A size is data only once the program runs, and must not be rounded to 16 bits then.
        return (
            widen(tensors[source])
            if computes_with_sizes and is_real(tensors[source])
            else tensors[source]
        )

    arguments, keywords = fx.map_arg((node.args, node.kwargs), operand)
    arguments = [list(it) if isinstance(it, list) else it for it in arguments]
    keywords = {key: it for key, it in keywords.items() if key not in _IGNORED}
    with labelled(aten.name_of(node.target)):
        results = aten.apply(node, like, arguments, keywords)
        if isinstance(traced, torch.Tensor):
            return _as_traced(results, traced, symbols)
        return [_as_traced(*pair, symbols) for pair in zip(results, traced, strict=True)]


def _as_traced(result: Tensor | None, fake: Any, symbols: Mapping[Any, Size]) -> Tensor | None:
    if result is None or fake is None:
        return None
    if result.shape != shape_of(fake, symbols):
        raise Error(f"its result has the shape {result.shape}, not {tuple(fake.shape)}")
    if fake.dtype == torch.uint8:
        raise Error(f"to {fake.dtype}")
    return convert_type(result, dtypes.as_dtype(fake.dtype))


def _is_supported(dtype: torch.dtype) -> bool:
    return any(dtype == getattr(torch, it.name) for it in dtypes.SPELLINGS)
