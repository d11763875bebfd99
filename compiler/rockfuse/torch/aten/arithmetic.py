"""Elementwise ops, reductions and products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import rockfuse as rf
from rockfuse.graph.operation import axes_of
from rockfuse.graph.ops.reductions import moments
from rockfuse.graph.ops.remainders import remainder
from rockfuse.graph.primitives import is_real, widen
from rockfuse.graph.tensor import Tensor

_SAME = """abs acos add addmm all amax amin any argmax argmin asin atan atan2 bitwise_and
    bitwise_not bitwise_or bitwise_xor bmm cos cosh cumprod cumsum div eq erf erfinv exp expm1
    ge gelu gt hardsigmoid hardswish hardtanh isnan le leaky_relu log log10 log1p log2 lt maximum
    mean minimum mish mm mul ne neg pow prod reciprocal relu rsqrt sigmoid sign silu sin sinh
    softplus sqrt sub sum tan tanh topk where"""


def _logical(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(it.to("bool") for it in operands))


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if is_real(x) else x


def _extreme(largest: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return (rf.maximum if largest else rf.minimum)(x, dim)
    value, place = (rf.amax, rf.argmax) if largest else (rf.amin, rf.argmin)
    return value(x) if dim is None else (value(x, dim, keepdim), place(x, dim, keepdim))


def _var_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = axes_of(dim, x.ndim)
    seen = moments(x, axes)
    variance = seen.variance(1 if correction is None else correction)
    spread, mean = (it if keepdim else it.squeeze(axes) for it in (variance, seen.mean))
    return spread, mean


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """A limit that is NaN gives NaN."""
    raised = x if min is None else rf.maximum(x, min)
    return raised if max is None else rf.minimum(raised, max)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return rf.where(x > 0, widen(x), (widen(x) * input_scale).expm1() * alpha) * scale


OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(rf, name) for name in _SAME.split()},
    **{name: _rounding(getattr(rf, name)) for name in ("floor", "ceil", "round")},
    "trunc": _rounding(lambda x: rf.where(x < 0, x.ceil(), x.floor())),
    "logical_and": _logical(rf.bitwise_and),
    "logical_or": _logical(rf.bitwise_or),
    "logical_xor": _logical(rf.bitwise_xor),
    "logical_not": _logical(rf.bitwise_not),
    "isinf": lambda x: ~(x.isfinite() | x.isnan()),
    "fmod": partial(remainder, truncates=True),
    "remainder": partial(remainder, truncates=False),
    "sort": rf.sort,
    "clamp": _clamp,
    "elu": _elu,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "var_mean": _var_mean,
    "var": lambda *arguments, **keywords: _var_mean(*arguments, **keywords)[0],
    "_softmax": lambda x, dim, half_to_float: rf.softmax(widen(x), dim),
    "_log_softmax": lambda x, dim, half_to_float: rf.log_softmax(widen(x), dim),
}
