"""ONNX's elementwise ops, reductions, products and normalisations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import rockfuse as rf
from rockfuse.graph.primitives import convert, is_real, positions, reduce, size_of, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node, element_type
from rockfuse_runtime import Error, dtypes

_SAME_NAME = """Abs Acos Add Asin Atan Ceil Cos Cosh Erf Exp Floor HardSwish IsNaN Log MatMul Mish
    Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Sub Tan Tanh Where"""
_RENAMED = {
    "And": rf.bitwise_and,
    "Or": rf.bitwise_or,
    "Xor": rf.bitwise_xor,
    "Not": rf.bitwise_not,
    "Equal": rf.eq,
    "Greater": rf.gt,
    "GreaterOrEqual": rf.ge,
    "Less": rf.lt,
    "LessOrEqual": rf.le,
    **{name: getattr(rf, name.lower()) for name in _SAME_NAME.split()},
}


def _direct(function: Callable[..., Tensor]) -> Converter:
    return lambda n: function(*n.tensors)


def _across(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda n: functools.reduce(function, n.tensors)


def _clip(n: Node) -> Tensor:
    low, high = (
        n.get(name) if n[number] is None else n[number] for number, name in ((1, "min"), (2, "max"))
    )
    return n[0] if low is None and high is None else rf.clamp(n[0], low, high)


def _pow(n: Node) -> Tensor:
    exponent = n.inputs[1]
    number = (
        not isinstance(exponent, Tensor) and exponent is not None and exponent.array.shape == ()
    )
    power = rf.pow(widen(n[0]), float(n.numbers(1)[0]) if number else widen(n[1]))
    if is_real(n[0]):
        return convert(power, n[0].dtype)
    # A whole power must not come out just short, and be cut off.
    return convert(
        rf.where(abs(power - power.round()) < 1e-6 * abs(power), power.round(), power), n[0].dtype
    )


def _dropout(n: Node) -> list[Tensor]:
    if any(n.numbers(2, default=[])) and any(n.numbers(1, default=[0.5])):
        raise Error("training_mode is not supported")
    return [n[0], rf.ones_like(n[0], dtype="bool")]


def _reduction(function: Callable[[Tensor, Callable[[Tensor, str], Tensor]], Tensor]) -> Converter:
    """`function` takes the input, and what combines a tensor along the node's axes."""

    def converter(n: Node) -> Tensor:
        x, given = n[0], n.numbers(1, "axes", [])
        axes = sorted(it % x.ndim for it in given) or (
            [] if n.get("noop_with_empty_axes") else range(x.ndim)
        )

        def combine(value: Tensor, kind: str) -> Tensor:
            kept = (1 if axis in axes else size for axis, size in enumerate(x.shape))
            return reduce(value, kind, axes).reshape(tuple(kept))

        result = convert(function(widen(x) if is_real(x) else x, combine), x.dtype)
        return result if n.get("keepdims", 1) or not axes else result.squeeze(list(axes))

    return converter


def _log_sum_exp(x: Tensor, combine: Callable[[Tensor, str], Tensor]) -> Tensor:
    peak = combine(x, "max").detach()
    peak = rf.where(peak.isfinite(), peak, 0)
    return combine((x - peak).exp(), "sum").log() + peak


def _mean(n: Node) -> Any:
    axes = n.numbers(1, "axes", [])
    if not axes and n.get("noop_with_empty_axes"):
        return n[0]
    return convert(rf.mean(n[0], axes, bool(n.get("keepdims", 1))), n[0].dtype)


def _position(function: Callable[..., Tensor]) -> Converter:
    def converter(n: Node) -> Tensor:
        x, axis, keep = n[0], n.get("axis", 0), bool(n.get("keepdims", 1))
        if n.get("select_last_index"):
            return size_of(x, x.shape[axis]) - 1 - function(x.flip(axis), axis, keep)
        return function(x, axis, keep)

    return converter


def _softmax(function: Callable[..., Tensor]) -> Converter:
    def converter(n: Node) -> Tensor:
        if n.opset >= 13:
            return function(n[0], n.get("axis", -1))
        return function(n[0].flatten(n.get("axis", 1)), -1).reshape(n[0].shape)

    return converter


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The peak's own 1 stays out of the sum, so that a logarithm near zero keeps its digits."""
    shifted = widen(x) - widen(x).amax(axis, True).detach()
    terms = rf.where(
        positions(x, axis, dtypes.INT64) == x.argmax(axis, True), shifted.expm1(), shifted.exp()
    )
    return convert(shifted - terms.sum(axis, True).log1p(), x.dtype)


def _cumsum(n: Node) -> Tensor:
    x, axis = n[0], n.numbers(1)[0] % n[0].ndim
    turned = x.flip(axis) if n.get("reverse") else x
    if n.get("exclusive"):
        turned = rf.pad(turned, [0, 0] * (x.ndim - 1 - axis) + [1, -1])
    sums = convert(turned.cumsum(axis), x.dtype)
    return sums.flip(axis) if n.get("reverse") else sums


def _gemm(n: Node) -> Tensor:
    a, b = (
        n[i].transpose(-1, -2) if n.get(name) else n[i]
        for i, name in enumerate(["transA", "transB"])
    )
    product = a @ b if n.get("alpha", 1) == 1 else a @ b * n.get("alpha")
    return (
        product
        if n[2] is None or n.get("beta") == 0
        else rf.add(product, n[2], alpha=n.get("beta", 1))
    )


def _batch_norm(n: Node) -> list[Tensor]:
    x, scale, bias, mean, variance = n.tensors
    training, keep = bool(n.get("training_mode")), n.get("momentum", 0.9)
    fixed = (None, None) if training else (mean, variance)
    y = rf.batch_norm(x, fixed[0], fixed[1], scale, bias, training, eps=n.get("epsilon", 1e-5))
    if not training:
        return [y]
    axes = (0, *range(2, x.ndim))
    seen = (x.mean(axes), x.var(axes, correction=0))
    return [
        y,
        *(old * keep + new * (1 - keep) for old, new in zip((mean, variance), seen, strict=True)),
    ]


def _layer_norm(n: Node) -> list[Tensor]:
    x, eps = n[0], n.get("epsilon", 1e-5)
    axes = list(range(n.get("axis", -1) % x.ndim, x.ndim))
    y = rf.layer_norm(widen(x), x.shape[axes[0] :], eps=eps) * n[1]
    spread = rf.var(widen(x), axes, correction=0, keepdim=True)
    return [
        convert(y if n[2] is None else y + n[2], x.dtype),
        widen(x).mean(axes, True),
        (spread + eps).rsqrt(),
    ]


def _group_norm(n: Node) -> Tensor:
    x, groups = n[0], n.get("num_groups", n[0].shape[1])
    # Before opset 21, GroupNormalization had a scale for each group.
    scale, bias = (
        it[:, None].expand(-1, x.shape[1] // it.shape[0]).flatten() for it in (n[1], n[2])
    )
    return rf.group_norm(x, groups, scale, bias, n.get("epsilon", 1e-5))


def _local_response(n: Node) -> Tensor:
    x, size = widen(n[0]).transpose(1, -1), n.get("size")
    squares = rf.pad(x * x, [(size - 1) // 2, size // 2]).flatten(0, -2)
    means = rf.avg_pool1d(squares, size, 1).reshape(x.shape)
    y = x * (means * n.get("alpha", 1e-4) + n.get("bias", 1.0)) ** -n.get("beta", 0.75)
    return convert(y.transpose(1, -1), n[0].dtype)


OPS: dict[str, Converter] = {
    **{name: _direct(function) for name, function in _RENAMED.items()},
    "Sum": _across(rf.add),
    "Max": _across(rf.maximum),
    "Min": _across(rf.minimum),
    "Mean": lambda n: functools.reduce(rf.add, n.tensors) / len(n.inputs),
    "Div": lambda n: rf.div(n[0], n[1], rounding_mode=None if is_real(n[0]) else "trunc"),
    "Pow": _pow,
    "Clip": _clip,
    "Cast": lambda n: n[0].to(element_type(n.get("to"))),
    "CastLike": lambda n: n[0].to(n[1].dtype),
    "Identity": lambda n: n[0],
    "Dropout": _dropout,
    "Elu": lambda n: rf.elu(n[0], n.get("alpha", 1.0)),
    "Celu": lambda n: rf.elu(n[0] / n.get("alpha", 1.0)) * n.get("alpha", 1.0),
    "Selu": lambda n: rf.elu(n[0], n.get("alpha", 1.6732632)) * n.get("gamma", 1.050701),
    "Gelu": lambda n: rf.gelu(n[0], n.get("approximate", "none")),
    "HardSigmoid": lambda n: rf.clamp(n[0] * n.get("alpha", 0.2) + n.get("beta", 0.5), 0, 1),
    "LeakyRelu": lambda n: rf.leaky_relu(n[0], n.get("alpha", 0.01)),
    "PRelu": lambda n: rf.where(n[0] < 0, n[0] * n[1], n[0]),
    "Softsign": lambda n: n[0] / (abs(n[0]) + 1),
    "Softmax": _softmax(rf.softmax),
    "LogSoftmax": _softmax(_log_softmax),
    "ReduceSum": _reduction(lambda x, combine: combine(x, "sum")),
    "ReduceProd": _reduction(lambda x, combine: combine(x, "prod")),
    "ReduceMax": _reduction(lambda x, combine: combine(x, "max")),
    "ReduceMin": _reduction(lambda x, combine: combine(x, "min")),
    "ReduceL1": _reduction(lambda x, combine: combine(abs(x), "sum")),
    "ReduceL2": _reduction(lambda x, combine: combine(x * x, "sum").sqrt()),
    "ReduceSumSquare": _reduction(lambda x, combine: combine(x * x, "sum")),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMean": _mean,
    "ArgMax": _position(rf.argmax),
    "ArgMin": _position(rf.argmin),
    "CumSum": _cumsum,
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _local_response,
}
