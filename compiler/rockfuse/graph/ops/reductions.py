"""Reductions along axes, and softmax."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockfuse.graph.operation import (
    Ints,
    axes_of,
    axis_of,
    listed_axes,
    operation,
    require_at_most,
)
from rockfuse.graph.ops.arithmetic import cast, clamp, detach, where
from rockfuse.graph.ops.transcendental import exp, log, sqrt
from rockfuse.graph.primitives import (
    convert,
    first_maximum,
    float_type,
    holds,
    in_float32,
    is_real,
    reduce,
    size_of,
    splat,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Condition, minimum, product, volume
from rockfuse_dialects.transforms import Merge, Slice
from rockfuse_runtime import Error, dtypes


def _reduce(x: Tensor, combine: str, dim: Ints | None, keepdim: bool) -> Tensor:
    axes = axes_of(dim, x.ndim)
    if combine in ("max", "min"):
        _check_not_empty(x, dim, axes)
    result = reduce(x, combine, axes)
    return _with_axes(result, axes) if keepdim else result


def _check_not_empty(x: Tensor, dim: Ints | None, axes: Sequence[int]) -> None:
    for axis in axes:
        require_at_most(
            x, 1, x.shape[axis], f"dim {axis if dim is None else dim} of shape {x.shape} is empty"
        )


def _with_axes(result: Tensor, axes: Sequence[int]) -> Tensor:
    """Puts the reduced axes back, with a size of 1."""
    return view(result, *(Merge(axis, 0) for axis in axes))


def summable(x: Tensor, dtype: Any) -> Tensor:
    if dtype is not None:
        return cast(x, dtype)
    return x if dtypes.is_float(x.dtype) else convert(x, dtypes.INT64)


def count(x: Tensor, dim: Ints | None) -> Tensor | float:
    """How many elements a reduction combines: a float32 scalar where that is open."""
    total = size_of(x, product(x.shape[axis] for axis in axes_of(dim, x.ndim)))
    return widen(total) if isinstance(total, Tensor) else total


@dataclass(frozen=True)
class Moments:
    """In float32, with the reduced axes kept. The mean is `pivot + offset`, to extra precision.

    The pivot has no gradient, so `x - pivot` is as good as `x` wherever a shift does not matter.
    """

    pivot: Tensor
    offset: Tensor
    squared_distance: Tensor
    count: Tensor | float

    @property
    def mean(self) -> Tensor:
        return self.pivot + self.offset

    def variance(self, correction: float = 0) -> Tensor:
        freedom = self.count - correction if correction else self.count
        freedom = clamp(freedom, min=0) if isinstance(freedom, Tensor) else max(freedom, 0)
        return self.squared_distance / freedom


def moments(x: Tensor, axes: Sequence[int]) -> Moments:
    """They take one pass over `x` together."""
    # With no axes, each element is a group of its own.
    terms, reduced = (widen(x), axes) if axes else (view(widen(x), Merge(x.ndim, 0)), [x.ndim])
    pivot, offset, squared_distance = (
        _with_axes(reduce(terms, kind, reduced), axes)
        for kind in ("pivot", "offset", "squared_distance")
    )
    return Moments(detach(pivot), offset, squared_distance, count(terms, tuple(reduced)))


@operation
def sum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return _reduce(summable(input, dtype), "sum", dim, keepdim)


@operation
def prod(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return _reduce(summable(input, dtype), "prod", dim, keepdim)


@operation
def amax(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return _reduce(input, "max", dim, keepdim)


@operation
def amin(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return _reduce(input, "min", dim, keepdim)


@operation
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(None if dim is None else axis_of(dim, input.ndim), input.ndim)
    _check_not_empty(input, dim, axes)
    moved = input.permute(*(axis for axis in range(input.ndim) if axis not in axes), *axes)
    result = first_maximum(moved, len(axes))
    return _with_axes(result, axes) if keepdim else result


@operation
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return argmax(-input if is_real(input) else ~input, dim, keepdim)


@operation
def equal(input: Tensor, other: Tensor) -> Tensor:
    """A boolean tensor without axes, since the answer is known only when the program runs."""
    pairs = list(zip(input.shape, other.shape, strict=False))
    matches = [holds(input, Condition(first, "==", second)) for first, second in pairs]
    if input.ndim != other.ndim or builtins.any(match is False for match in matches):
        return splat(input, 0, (), dtypes.BOOL)
    overlap = [Slice(axis, 0, minimum(*pair)) for axis, pair in enumerate(pairs)]
    same = all(view(input, *overlap) == view(other, *overlap))
    for match in matches:
        same = same if match is True else same & match
    return same


@operation
def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    truths = convert(input, dtypes.BOOL)
    return sum(truths, dim, keepdim) > 0 if listed_axes(dim, input.ndim) else truths


@operation
def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return ~any(~convert(input, dtypes.BOOL), dim, keepdim)


@operation
def mean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = input if dtype is None else cast(input, dtype)
    return convert(sum(widen(x), dim, keepdim) / count(x, dim), float_type(x))


@operation
def var(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """As in PyTorch, a boolean in the place of `dim` is `unbiased`."""
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(bool(unbiased))
    elif unbiased is not None:
        raise Error("give unbiased or correction, not both")
    axes = axes_of(dim, input.ndim)
    variance = moments(input, axes).variance(correction)
    return convert(variance if keepdim else variance.squeeze(axes), float_type(input))


@operation
def std(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    spread = var(widen(input), dim, unbiased, keepdim, correction=correction)
    # Where all values are equal, the root has no gradient. PyTorch gives zero.
    return convert(where(spread == 0, 0, sqrt(where(spread == 0, 1, spread))), float_type(input))


def _softmax_axis(x: Tensor, dim: int | None) -> int:
    """Without a `dim`, torch.nn.functional guesses where the classes are."""
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def _below_peak(input: Tensor, dim: int, dtype: Any) -> tuple[Tensor, Any]:
    """`input` less its maximum, which keeps `exp` finite, and the type of the result."""
    x = input if dtype is None else cast(input, dtype)
    if not volume(x.shape):
        return widen(x), float_type(x)
    return widen(x) - _peak(x, axes_of(dim, x.ndim)), float_type(x)


def _peak(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Unlike `amax`, it takes an empty axis."""
    return _with_axes(detach(reduce(widen(x), "max", axes)), axes)


@operation
def softmax(
    input: Tensor, dim: int | None = None, dtype: Any = None, *, _stacklevel: int = 3
) -> Tensor:
    dim = _softmax_axis(input, dim)
    shifted, dtype = _below_peak(input, dim, dtype)
    powers = exp(shifted)
    return convert(powers * (1 / sum(powers, dim, keepdim=True)), dtype)


@operation
def log_softmax(
    input: Tensor, dim: int | None = None, dtype: Any = None, *, _stacklevel: int = 3
) -> Tensor:
    dim = _softmax_axis(input, dim)
    shifted, dtype = _below_peak(input, dim, dtype)
    return convert(shifted - log(sum(exp(shifted), dim, keepdim=True)), dtype)


@operation
@in_float32
def logsumexp(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    axes = axes_of(dim, input.ndim)
    peak = _peak(input, axes)
    peak = where(peak.isfinite(), peak, 0)
    result = log(sum(exp(input - peak), axes, keepdim=True)) + peak
    return result if keepdim else result.squeeze(axes)
