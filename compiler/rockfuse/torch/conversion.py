"""One node of PyTorch's graph as our ops, checked against the shapes and types that it traced."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Node
from rockfuse.graph.operation import labelled
from rockfuse.graph.primitives import agree, is_real, widen
from rockfuse.graph.primitives import convert as convert_type
from rockfuse.graph.tensor import Tensor
from rockfuse.torch import aten
from rockfuse.torch.bounds import any_count
from rockfuse.torch.fakes import is_supported, symbol_hints, tensors_in, tensors_of
from rockfuse.torch.symbols import Translation
from rockfuse_dialects.sizes import is_open
from rockfuse_runtime import Error, dtypes

# The traced result already shows what these ask for.
_IGNORED = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "implicit"}
# Like the pointwise ops, these take a number as data.
_FILLING = {"full", "full_like", "fill", "scalar_tensor", "arange"}
# These convert their operand, or only order its values.
_READ_ANY_TYPE = {"_to_copy", "copy", "cat", "sum", "mean", "prod", "cumsum", "argmax", "argmin"}


def draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def obstacle(node: fx.Node) -> str:
    """The op's name and why it cannot be converted, found by trying; empty if it can be."""
    if node.target is operator.getitem:
        return obstacle(node.args[0])
    if not aten.has(node.target) or not tensors_of(node):
        return str(node.target)
    symbols, place = symbol_hints(node), tensors_of(node)[0].device
    try:
        if not all(symbol.is_integer for symbol in symbols):
            raise Error("it takes a float that depends on the data")
        for operand in filter(tensors_of, node.all_input_nodes):
            fake = operand.meta["val"]
            if fake.device != place and (fake.ndim or fake.device.type != "cpu"):
                raise Error("it moves data between devices")
            _check_supported("on", fake)
        # A count stays open: PyTorch is better than a compile at each of its values.
        traced = {symbol: value for symbol, value in symbols.items() if value is not None}
        names = (f"u{number}" for number in itertools.count())
        convert_alone(node, Translation(Graph(), traced, lambda _: any_count(next(names))))
    except Error as error:
        return f"{node.target} ({error})"
    return ""


def convert_alone(node: fx.Node, sizes: Translation) -> None:
    """Raises if the op refuses these sizes."""
    traced = {operand: operand.meta["val"] for operand in filter(tensors_of, node.all_input_nodes)}
    operands = {
        operand: sizes.graph.input(operand.name, sizes.shape(fake), fake.dtype)
        for operand, fake in traced.items()
    }
    convert(node, operands, sizes)


def convert(node: fx.Node, tensors: Mapping[fx.Node, Any], sizes: Translation) -> Any:
    if node.target is operator.getitem:
        return tensors[node.args[0]][node.args[1]]
    traced, first, name = node.meta["val"], tensors_of(node)[0], aten.name_of(node.target)
    _check_supported("to", first)
    _check_unsigned(node)
    dtype = dtypes.as_dtype(first.dtype)
    like = sizes.graph.add(Node("splat", (), sizes.shape(first), dtype, {"number": 0}))

    numbers = [source for source in node.all_input_nodes if source not in tensors]
    computes_with_sizes = bool(numbers) and torch.Tag.pointwise in node.target.tags

    def operand(source: fx.Node) -> Any:
        if source in numbers:
            is_data = computes_with_sizes or name in _FILLING
            value = source.meta["val"]
            return sizes.data(value, like) if is_data else sizes.number(value)
        # A size is data only once the program runs, and must not be rounded to 16 bits then.
        return (
            widen(tensors[source])
            if computes_with_sizes and is_real(tensors[source])
            else tensors[source]
        )

    arguments, keywords = fx.map_arg((node.args, node.kwargs), operand)
    arguments = [list(it) if isinstance(it, list) else it for it in arguments]
    keywords = {key: it for key, it in keywords.items() if key not in _IGNORED}
    with labelled(name):
        try:
            results = aten.apply(node, like, arguments, keywords)
        except Exception as error:  # a converter knows only the arguments that it supports
            raise Error(str(error)) from None
        if isinstance(traced, torch.Tensor):
            return _as_traced(results, traced, sizes)
        return [_as_traced(*pair, sizes) for pair in zip(results, traced, strict=True)]


def _as_traced(result: Tensor | None, fake: Any, sizes: Translation) -> Tensor | None:
    """PyTorch's guards may prove sizes equal that we cannot. Those become conditions."""
    if result is None or fake is None:
        return None
    if result.shape != (shape := sizes.shape(fake)):
        complaint = f"its result has the shape {result.shape}, not {shape}"
        if not is_open(*result.shape, *shape):
            raise Error(complaint)
        result = agree(result, shape, complaint)
    # Only a view gives uint8, and we hold that as int32.
    return (
        result if fake.dtype == torch.uint8 else convert_type(result, dtypes.as_dtype(fake.dtype))
    )


def _check_supported(preposition: str, fake: torch.Tensor) -> None:
    if not is_supported(fake):
        unusual = [fake.layout] * (fake.layout != torch.strided) + [fake.device] * fake.is_meta
        raise Error(f"{preposition} {(*unusual, fake.dtype)[0]}")


def _check_unsigned(node: fx.Node) -> None:
    """We read uint8 as int32, which is right wherever nothing wraps and it is no mask."""
    if aten.is_view(node.target):
        return
    if any(result.dtype == torch.uint8 for result in tensors_of(node)):
        raise Error("to torch.uint8")
    operands = fx.map_arg((*node.args, *node.kwargs.values()), lambda source: source.meta["val"])
    if all(operand.dtype != torch.uint8 for operand in tensors_in(operands)):
        return
    if aten.name_of(node.target) in _READ_ANY_TYPE:
        return
    if torch.Tag.pointwise not in node.target.tags or aten.name_of(node.target) == "where":
        raise Error("on torch.uint8")
    # PyTorch first brings the operands to one type, also where the result has another.
    if len(operands) > 1 and torch.result_type(*operands[:2]) in (torch.uint8, torch.int8):
        for operand in operands[:2]:
            is_byte = isinstance(operand, int) and 0 <= operand < 256
            if not is_byte and getattr(operand, "dtype", None) != torch.uint8:
                raise Error("on torch.uint8, with an operand that may wrap")
