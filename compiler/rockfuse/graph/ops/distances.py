"""Vector norms, and what is built on them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rockfuse.graph.limits import check_table
from rockfuse.graph.operation import (
    Ints,
    axis_of,
    operation,
    require_at_most,
)
from rockfuse.graph.ops.arithmetic import cast, clamp, where
from rockfuse.graph.ops.indexing import index_select
from rockfuse.graph.ops.transcendental import sqrt
from rockfuse.graph.primitives import (
    agree_along,
    broadcast_shapes,
    convert,
    expand,
    in_float32,
    iota,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size
from rockfuse_runtime import Error, dtypes

# Up to here, a float32 root is near enough to tell which row a pair is in.
_MOST_OPEN_ROWS = 1 << 20


@operation
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        raise Error(f"p must be a number or 'fro', not {p!r}")
    order = 2 if p is None or isinstance(p, str) else p
    return _norm(input if dtype is None else cast(input, dtype), order, dim, keepdim)


@in_float32
def _norm(x: Tensor, p: float, dim: Ints | None, keepdim: bool = False) -> Tensor:
    """At zero, where a norm has no gradient, this gives zero as PyTorch does."""
    if abs(p) == math.inf:
        return (abs(x).amax if p > 0 else abs(x).amin)(dim, keepdim)
    if p in (0, 1):
        return (abs(x) if p else widen(x != 0)).sum(dim, keepdim)
    powers = x * x if p == 2 else where(x == 0, 0 if p > 0 else math.inf, abs(_nonzero(x)) ** p)
    total = powers.sum(dim, keepdim)
    root = sqrt(_nonzero(total)) if p == 2 else _nonzero(total) ** (1 / p)
    return where(total == 0, 0 if p > 0 else math.inf, root)


def _nonzero(x: Tensor) -> Tensor:
    return where(x == 0, 1, x)


@operation
@in_float32
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if input.ndim < 2 or p <= 0:
        raise Error(f"needs two axes or more and a positive p, not shape {input.shape} and p={p}")
    others = [axis for axis in range(input.ndim) if axis != axis_of(dim, input.ndim)]
    lengths = _norm(input, p, others, keepdim=True)
    too_long = lengths > maxnorm
    return input * (where(too_long, maxnorm, 1) / where(too_long, lengths + 1e-7, 1))


@operation
@in_float32
def normalize(input: Tensor, p: float = 2.0, dim: Ints = 1, eps: float = 1e-12) -> Tensor:
    return input / clamp(_norm(input, p, dim, keepdim=True), min=eps)


@operation
@in_float32
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return _norm(input - other, p, None)


@operation
@in_float32
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return _norm(x1 - x2 + eps, p, -1, keepdim)


@operation
@in_float32
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """Always from the differences, whatever the `compute_mode`: a product would lose digits."""
    complaint = f"needs rows of one length, but the shapes are {x1.shape} and {x2.shape}"
    if min(x1.ndim, x2.ndim) < 2:
        raise Error(complaint)
    x2 = agree_along(x2, {-1: x1.shape[-1]}, complaint)
    return _norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@operation
def pdist(input: Tensor, p: float = 2) -> Tensor:
    if input.ndim != 2:
        raise Error(f"needs a matrix, but the shape is {input.shape}")
    first, second = (index_select(input, 0, rows) for rows in _pairs(input, input.shape[0]))
    return pairwise_distance(first, second, p, eps=0)


def _pairs(beside: Tensor, rows: Size) -> list[Tensor]:
    """The rows and the columns of the upper triangle of a square."""
    if isinstance(rows, int):
        check_table(rows * (rows - 1) // 2, f"the pairs of {rows} rows")
        return [beside.graph.constant(side, "int32") for side in np.triu_indices(rows, 1)]
    require_at_most(beside, rows, _MOST_OPEN_ROWS, f"{rows} rows have too many pairs")
    # From the last pair backwards, each row starts at a triangular number.
    count = rows * (rows - 1) // 2
    behind = count - 1 - iota(beside, count, dtypes.INT64)
    guess = convert(sqrt(behind * 2), dtypes.INT64)
    above = where(guess * (guess + 1) > behind * 2, guess - 1, guess)
    return [rows - 2 - above, rows - 1 - behind + above * (above + 1) // 2]


@operation
@in_float32
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = (expand(it, broadcast_shapes(x1.shape, x2.shape)) for it in (x1, x2))
    first, second = (clamp(_norm(it, 2, dim), min=eps) for it in (x1, x2))
    return (x1 * x2).sum(dim) / (first * second)
