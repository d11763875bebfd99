"""What PyTorch traced for each node: fake tensors, whose sizes may be symbolic."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from rockfuse.graph.primitives import size_of
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Shape, Size
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.layout import Layout

_TYPES = {getattr(torch, dtype.name) for dtype in dtypes.SPELLINGS}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATIONS = {
    **dict.fromkeys(["Add", "ToFloat"], operator.add),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    "Mul": operator.mul,
}


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return tensors_in(node.meta.get("val"))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_supported(fake: torch.Tensor) -> bool:
    return fake.dtype in _TYPES and fake.layout == torch.strided and (fake.is_cpu or fake.is_cuda)


def is_size(node: fx.Node) -> bool:
    """Whether the node gives a number that needs no tensor's values."""
    reads = any(map(tensors_of, node.all_input_nodes)) and "sym_" not in str(node.target)
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)) and not reads


def symbols_of(node: fx.Node) -> set[Any]:
    return set(symbol_hints(node))


def symbol_hints(node: fx.Node) -> dict[Any, Any]:
    """The symbols in the node's results and operands, each with its traced value if it has one."""
    found = {}
    for value in tree_leaves([it.meta.get("val") for it in (node, *node.all_input_nodes)]):
        for number in value.shape if isinstance(value, torch.Tensor) else [value]:
            for symbol in number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else ():
                environment = number.node.shape_env
                backed = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
                known = symbol.is_integer and symbol in backed
                found[symbol] = int(backed[symbol]) if known else None
    return found


def hints(sizes: Iterable[Any]) -> list[int]:
    """The values that the sizes had as PyTorch traced them. Asking for them adds no guard."""
    return [it.node.hint if isinstance(it, torch.SymInt) else it for it in sizes]


def evaluate(value: Any, symbols: Mapping[Any, Size], beside: Tensor | None = None) -> Any:
    """A traced number, as a plain one or a multiple of the open size; or as a tensor `beside`."""
    if not isinstance(value, SYMBOLIC):
        return value
    fixed = {key: sympy.Integer(it) for key, it in symbols.items() if isinstance(it, int)}
    expression = value.node.expr.xreplace(fixed)
    if not expression.free_symbols:
        return value.node.pytype(expression)
    if beside is not None:
        return _as_tensor(expression, symbols, beside)
    factor, symbol = expression.as_coeff_Mul()
    if symbol not in symbols or not (factor.is_Integer and factor > 0):
        raise Error(f"the size {expression} is no multiple of an open one")
    return symbols[symbol] * int(factor)


def _as_tensor(expression: Any, symbols: Mapping[Any, Size], beside: Tensor) -> Any:
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression.is_Symbol:
        return size_of(beside, symbols[expression])
    if (operation := _OPERATIONS.get(type(expression).__name__)) is None:
        raise Error(f"cannot compute {expression} from an open size")
    return reduce(operation, (_as_tensor(it, symbols, beside) for it in expression.args))


def shape_of(fake: torch.Tensor, symbols: Mapping[Any, Size]) -> Shape:
    return tuple(evaluate(size, symbols) for size in fake.shape)


def dense_layout(fake: torch.Tensor) -> Layout | None:
    return Layout.of_strides(hints(fake.shape), hints(fake.stride()))


def may_overlap(fake: torch.Tensor) -> bool:
    if fake.layout != torch.strided:
        return False
    return None not in hints([*fake.shape, *fake.stride()]) and dense_layout(fake) is None


def lies_as(fake: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether it is dense with its axes in this order, at every value of its open sizes."""
    stride = 1
    for axis in reversed(order):
        size = fake.shape[axis]
        if not any(map(statically_known_true, (size == 1, fake.stride(axis) == stride))):
            return False
        stride *= size
    return True


def fills_storage(fake: torch.Tensor) -> bool:
    """Whether it is dense, has strides that follow from its sizes, and is all of its storage."""
    nbytes = math.prod(hints(fake.shape)) * fake.itemsize
    return (
        dense_layout(fake) is not None
        and hints([fake.untyped_storage().nbytes(), fake.storage_offset()]) == [nbytes, 0]
        and set(free_symbols([*fake.stride(), fake.storage_offset()]))
        <= set(free_symbols(list(fake.shape)))
    )
