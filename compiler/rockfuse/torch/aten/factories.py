"""Ops whose result's shape and type say most. Each takes a tensor like its result first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import rockfuse as rf
from rockfuse.graph.ops.dropout import normal, uniform, uniform_in_type
from rockfuse.graph.primitives import expand, iota, is_real
from rockfuse.graph.tensor import Tensor
from rockfuse.torch.aten import float8


def _full(like: Tensor, value: Any) -> Tensor:
    return expand(value, like.shape) if isinstance(value, Tensor) else rf.full_like(like, value)


def _arange(like: Tensor, start: Any, end: Any = None, step: Any = 1) -> Tensor:
    counted = iota(like, like.shape[0]).to("float32" if is_real(like) else like.dtype)
    return counted if end is None else counted * step + _full(counted, start)


def _dropout(like: Tensor, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, rf.ones_like(x, dtype="bool")
    kept = uniform(like) >= p
    return rf.where(kept, x * (1 / (1 - p) if p < 1 else 0), 0), kept


OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["empty", "empty_strided", "empty_permuted"], lambda like, *_: like),
    "new_empty_strided": lambda like, *_: like,
    **dict.fromkeys(["full", "full_like", "fill"], lambda like, _, value: _full(like, value)),
    **dict.fromkeys(["rand", "rand_like"], lambda like, *_: uniform_in_type(like)),
    **dict.fromkeys(["randn", "randn_like"], lambda like, *_: normal(like)),
    "scalar_tensor": _full,
    "arange": _arange,
    "copy": lambda like, _, source, non_blocking=False: expand(
        float8.cast(source, like.dtype), like.shape
    ),
    **float8.OPS,
    "_to_copy": lambda like, x: float8.cast(x, like.dtype),
    "bernoulli": lambda like, x, p=None: uniform(like) < (x if p is None else p),
    "native_dropout": _dropout,
}
