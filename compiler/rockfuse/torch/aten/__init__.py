"""PyTorch's ATen ops as ours. A converter takes the op's own arguments, with our tensors in them.

Most of ATen decomposes into these. An entry serves all of an op's overloads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from rockfuse.graph.tensor import Tensor
from rockfuse.torch import fakes
from rockfuse.torch.aten import arithmetic, factories, shapes, windows
from rockfuse_runtime import Error

_OPS = arithmetic.OPS | shapes.OPS | windows.OPS
_NAMES = {*_OPS, *factories.OPS, "as_strided"}


def name_of(target: Any) -> str:
    return target.overloadpacket.__name__


def has(target: object) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return False
    reinterprets = target == torch.ops.aten.view.dtype
    return name_of(target) in _NAMES and not target._schema.is_mutable and not reinterprets


def apply(
    node: fx.Node, like: Tensor, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """`like` has the shape and type of the first result."""
    name = name_of(node.target)
    if name in factories.OPS:
        kept = {key: it for key, it in keywords.items() if key != "dtype"}
        return factories.OPS[name](like, *arguments, **kept)
    if name == "as_strided":
        return _as_strided(arguments[0], like, node.args[0].meta["val"], node.meta["val"])
    return _OPS[name](*arguments, **keywords)


def _as_strided(x: Tensor, like: Tensor, old: torch.Tensor, new: torch.Tensor) -> Tensor:
    """Where both sides are the same dense block of memory, it is a reshape in memory's order."""
    before, after = map(fakes.dense_layout, (old, new))
    offsets = fakes.hints([old.storage_offset(), new.storage_offset()])
    if before is None or after is None or offsets[0] != offsets[1]:
        raise Error("it is no reshape")
    stored = x.permute(before.order).reshape([like.shape[axis] for axis in after.order])
    return stored.permute([after.order.index(axis) for axis in range(like.ndim)])
