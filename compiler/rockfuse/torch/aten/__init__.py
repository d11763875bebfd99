"""PyTorch's ATen ops as ours. A converter takes the op's own arguments, with our tensors in them.

Most of ATen decomposes into these. An entry serves all of an op's overloads.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockfuse.graph.tensor import Tensor
from rockfuse.torch import fakes
from rockfuse.torch.aten import arithmetic, factories, resampling, shapes, windows
from rockfuse_runtime import Error

_OPS = arithmetic.OPS | shapes.OPS | windows.OPS
_NAMES = {*_OPS, *factories.OPS, *resampling.OPS, "as_strided"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


def name_of(target: Any) -> str:
    return target.overloadpacket.__name__


def has(target: object) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return False
    reinterprets = target == torch.ops.aten.view.dtype
    return name_of(target) in _NAMES and not target._schema.is_mutable and not reinterprets


def overloads() -> list[Any]:
    """All for which we have a converter."""
    packets = (getattr(torch.ops.aten, name) for name in _NAMES)
    ops = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return list(filter(has, ops))


def is_view(target: Any) -> bool:
    is_op = isinstance(target, torch._ops.OpOverload)
    return is_op and (target.is_view or name_of(target) in _UNDECLARED_VIEWS)


def apply(
    node: fx.Node, like: Tensor, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """`like` has the shape and type of the first result."""
    name = name_of(node.target)
    if name in factories.OPS:
        kept = {key: it for key, it in keywords.items() if key != "dtype"}
        return factories.OPS[name](like, *arguments, **kept)
    if name in resampling.OPS:
        return resampling.OPS[name](node.args[0].meta["val"], *arguments, **keywords)
    if name == "as_strided":
        return _as_strided(node, arguments[0], like)
    return _OPS[name](*arguments, **keywords)


def _as_strided(node: fx.Node, x: Tensor, like: Tensor) -> Tensor:
    """Where both sides are the same dense block of memory, it is a reshape in memory's order."""
    old, new = node.args[0].meta["val"], node.meta["val"]
    before, after = map(fakes.dense_layout, (old, new))
    if not (
        before
        and after
        and fakes.lies_as(old, before.order)
        and fakes.lies_as(new, after.order)
        and statically_known_true(old.numel() == new.numel())
        and statically_known_true(old.storage_offset() == new.storage_offset())
    ):
        raise Error("it is no reshape")
    base = node.args[0]
    while is_view(base.target) or base.target is operator.getitem:
        base = base.args[0]
    if base.op == "placeholder" and any(offset is not None for offset in node.args[3:]):
        raise Error("an input's storage offset may differ from call to call")
    stored = x.permute(before.order).reshape([like.shape[axis] for axis in after.order])
    return stored.permute([after.order.index(axis) for axis in range(like.ndim)])
