"""Reductions along axes, and softmax."""

from __future__ import annotations

from typing import Any

from rockfuse.graph.operation import Ints, axes_of, axis_of, operation
from rockfuse.graph.ops.arithmetic import cast, detach, where
from rockfuse.graph.ops.transcendental import exp, log, sqrt
from rockfuse.graph.primitives import (
    Operand,
    convert,
    first_maximum,
    float_type,
    in_float32,
    is_real,
    reduce,
    size_of,
    splat,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Symbol, volume
from rockfuse_dialects.transforms import Merge
from rockfuse_runtime import Error, dtypes


def _reduce(x: Tensor, combine: str, dim: Ints | None, keepdim: bool) -> Tensor:
    axes = axes_of(dim, x.ndim)
    if combine in ("max", "min") and not volume(x.shape[axis] for axis in axes):
        raise Error(f"dim {dim} of shape {x.shape} is empty")
    result = reduce(x, combine, axes)
    return view(result, *(Merge(axis, 0) for axis in axes)) if keepdim else result


def summable(x: Tensor, dtype: Any) -> Tensor:
    if dtype is not None:
        return cast(x, dtype)
    return x if dtypes.is_float(x.dtype) else convert(x, dtypes.INT64)


def count(x: Tensor, dim: Ints | None) -> Operand:
    """How many elements a reduction combines: a float32 scalar where that is symbolic."""
    sizes = [x.shape[axis] for axis in axes_of(dim, x.ndim)]
    total: Operand = volume(size for size in sizes if not isinstance(size, Symbol))
    for size in sizes:
        if isinstance(size, Symbol):
            total = size_of(x, size) * (total * 1.0)
    return total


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
    if not volume(input.shape[axis] for axis in axes):
        raise Error(f"dim {dim} of shape {input.shape} is empty")
    moved = input.permute(*(axis for axis in range(input.ndim) if axis not in axes), *axes)
    result = first_maximum(moved, len(axes))
    return view(result, *(Merge(axis, 0) for axis in axes)) if keepdim else result


@operation
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return argmax(-input if is_real(input) else ~input, dim, keepdim)


@operation
def equal(input: Tensor, other: Tensor) -> Tensor:
    """A boolean tensor without axes, since the answer is known only when the program runs."""
    return all(input == other) if input.shape == other.shape else splat(input, 0, (), dtypes.BOOL)


@operation
def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return sum(convert(input, dtypes.BOOL), dim, keepdim) > 0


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
    input: Tensor, dim: Ints | None = None, *, correction: int = 1, keepdim: bool = False
) -> Tensor:
    centred = widen(input) - mean(widen(input), dim, keepdim=True)
    spread = sum(centred * centred, dim, keepdim) / (count(input, dim) - correction)
    return convert(spread, float_type(input))


@operation
def std(
    input: Tensor, dim: Ints | None = None, *, correction: int = 1, keepdim: bool = False
) -> Tensor:
    spread = var(widen(input), dim, correction=correction, keepdim=keepdim)
    return convert(sqrt(spread), float_type(input))


def _below_peak(input: Tensor, dim: int, dtype: Any) -> tuple[Tensor, Any]:
    """`input` less its maximum, which keeps `exp` finite, and the type of the result."""
    x = input if dtype is None else cast(input, dtype)
    if not volume(x.shape):
        return widen(x), float_type(x)
    return widen(x) - detach(amax(widen(x), dim, keepdim=True)), float_type(x)


@operation
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    shifted, dtype = _below_peak(input, dim, dtype)
    powers = exp(shifted)
    return convert(powers * (1 / sum(powers, dim, keepdim=True)), dtype)


@operation
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    shifted, dtype = _below_peak(input, dim, dtype)
    return convert(shifted - log(sum(exp(shifted), dim, keepdim=True)), dtype)


@operation
@in_float32
def logsumexp(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    peak = detach(amax(widen(input), dim, keepdim=True))
    peak = where(peak.isfinite(), peak, 0)
    result = log(sum(exp(input - peak), dim, keepdim=True)) + peak
    return result if keepdim else result.squeeze(dim)
