"""What PyTorch traced for each node: fake tensors, whose sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from rockfuse_runtime import dtypes
from rockfuse_runtime.layout import Layout

_TYPES = {getattr(torch, dtype.name) for dtype in dtypes.SPELLINGS}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Stands in for a size that depends on data, until a call shows it.
USUAL_COUNT = 16
_aten = torch.ops.aten


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return tensors_in(node.meta.get("val"))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def has_gpu(nodes: Iterable[fx.Node]) -> bool:
    return any(fake.is_cuda for node in nodes for fake in tensors_of(node))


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
                backed = _traced_values(number.node.shape_env)
                known = symbol.is_integer and symbol in backed
                found[symbol] = int(backed[symbol]) if known else None
    return found


def hints(sizes: Iterable[Any]) -> list[int]:
    """The values that the sizes had as PyTorch traced them. Asking for them adds no guard.

    A size that depends on data had none, and gets a stand-in. One that comes from a float has None.
    """
    return [_hint(it.node) if isinstance(it, torch.SymInt) else it for it in sizes]


def _hint(size: Any) -> Any:
    if size.hint is not None or not all(symbol.is_integer for symbol in size.expr.free_symbols):
        return size.hint
    environment, values = size.shape_env, {}
    for symbol in size.expr.free_symbols:
        span = environment.var_to_range[symbol]
        # Under its bound, at which a slice would look dense; and over 1, which hides strides.
        stand_in = max(min(USUAL_COUNT, span.upper - 1), span.lower, 2)
        values[symbol] = _traced_values(environment).get(symbol, stand_in)
    try:
        return int(size.expr.subs(values))
    except ZeroDivisionError:
        return None


def _traced_values(environment: Any) -> Any:
    backed = getattr(environment, "backed_var_to_val", None)
    return environment.var_to_val if backed is None else backed


def counts(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether a size of its result is a mask's count, or a sum of repeats."""
    if op in (_aten.index.Tensor, _aten._unsafe_index.Tensor):
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments[1]))
    if op is _aten.repeat_interleave.Tensor:
        return keywords.get("output_size") is None
    return op in (_aten.nonzero.default, _aten.masked_select.default)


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
