"""PyTorch's ATen ops as ours. A converter takes the op's own arguments, with our tensors in them.

Most of ATen decomposes into these. An entry serves all of an op's overloads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from rockfuse.graph.tensor import Tensor
from rockfuse.torch.aten import (
    arithmetic,
    attention,
    ctc,
    factories,
    masks,
    recurrent,
    resampling,
    sampling,
    shapes,
    strided,
    windows,
)
from rockfuse.torch.aten.targets import is_view, name_of

__all__ = ["apply", "has", "is_view", "name_of", "overloads"]

_OPS = arithmetic.OPS | sampling.OPS | shapes.OPS | windows.OPS
# Those in the namespace `rockfuse`.
_OWN = attention.OPS | ctc.OPS | recurrent.OPS
# Those that take a tensor like their result first.
_SHAPED = factories.OPS | masks.OPS
_NAMES = {*_OPS, *_SHAPED, *resampling.OPS, *strided.OPS}


def has(target: object) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return False
    if target.namespace != "aten":
        return target.namespace == "rockfuse" and name_of(target) in _OWN
    reinterprets = target == torch.ops.aten.view.dtype
    return name_of(target) in _NAMES and not target._schema.is_mutable and not reinterprets


def overloads() -> list[Any]:
    """All for which we have a converter."""
    packets = (getattr(torch.ops.aten, name) for name in _NAMES)
    ops = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return list(filter(has, ops))


def apply(
    node: fx.Node, like: Tensor, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """`like` has the shape and type of the first result."""
    name = name_of(node.target)
    if name in _SHAPED:
        kept = {key: it for key, it in keywords.items() if key != "dtype"}
        return _SHAPED[name](like, *arguments, **kept)
    if name in resampling.OPS:
        return resampling.OPS[name](node.args[0].meta["val"], *arguments, **keywords)
    if name in strided.OPS:
        return strided.OPS[name](node, like, *arguments, **keywords)
    return (_OWN.get(name) or _OPS[name])(*arguments, **keywords)
