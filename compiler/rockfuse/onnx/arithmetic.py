"""ONNX's elementwise ops, reductions, products and normalisations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

import rockfuse as rf
from rockfuse.graph.operation import axes_of, axis_of
from rockfuse.graph.ops.quantization import saturated
from rockfuse.graph.ops.reductions import moments
from rockfuse.graph.ops.remainders import remainder
from rockfuse.graph.primitives import convert, is_real, positions, reduce, size_of, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Known, Node, element_type, held_as
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

_SAME_NAME = """Abs Acos Add Asin Atan Ceil Cos Cosh Erf Exp Floor HardSwish IsNaN Log MatMul Mish
    Mul Neg Reciprocal Relu Round Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh Where"""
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
    if 6 <= n.opset < 11:
        largest = float(np.finfo(np.float32).max) if is_real(n[0]) else None
        low, high = n.get("min", largest and -largest), n.get("max", largest)
    else:
        low, high = (n[1], n[2]) if n.opset >= 11 else (n.get("min"), n.get("max"))
    return n[0] if low is None and high is None else rf.clamp(n[0], low, high)


def _celu(n: Node) -> Tensor:
    x, alpha = n[0], n.get("alpha", 1.0)
    return rf.where(x > 0, x, (x.clamp(max=0) / alpha).expm1() * alpha)


def _cast(n: Node, dtype: DType) -> Tensor:
    """A float becomes an 8-bit integer by way of int32, so that it wraps as in ONNX Runtime."""
    x = widen(n[0]) if n[0].dtype in dtypes.FLOAT8 else n[0]
    if dtype in dtypes.FLOAT8 and n.get("saturate", 1):
        return saturated(x, dtype)
    narrows = is_real(x) and dtype == dtypes.INT8
    return (x.to(dtypes.INT32) if narrows else x).to(held_as(dtypes.as_dtype(dtype)))


def _pow(n: Node) -> Tensor:
    base, given = n[0], n.inputs[1]
    number = float(given.array) if isinstance(given, Known) and not given.shape else None
    if is_real(base):
        return convert(rf.pow(widen(base), widen(n[1]) if number is None else number), base.dtype)
    if number is not None and number.is_integer() and 0 <= number < 64:
        return rf.pow(base, int(number))
    exponent = n[1]
    exact = rf.pow(convert(base, dtypes.INT64), convert(exponent, dtypes.INT64))
    if not is_real(exponent):
        return convert(exact, base.dtype)
    # A whole root must not come out just short, and be cut off.
    power = rf.pow(widen(base), widen(exponent))
    power = rf.where(abs(power - power.round()) < 1e-6 * abs(power), power.round(), power)
    return convert(rf.where(exponent == exponent.floor(), exact, power.to("int64")), base.dtype)


def _dropout(n: Node) -> list[Tensor]:
    if any(n.numbers(2, default=[])) and any(n.numbers(1, default=[0.5])):
        raise Error("training_mode is not supported")
    return [n[0], rf.ones_like(n[0], dtype="bool" if n.opset >= 10 else None)]


def _selu(n: Node) -> Tensor:
    alpha, gamma = (1.6732632, 1.050701) if n.opset >= 6 else (1.6732, 1.0507)
    return rf.elu(n[0], n.get("alpha", alpha)) * n.get("gamma", gamma)


def _reduced_axes(n: Node, x: Tensor) -> tuple[int, ...]:
    given = {axis_of(axis, x.ndim) for axis in n.numbers(1, "axes", [])}
    return () if not given and n.get("noop_with_empty_axes") else axes_of(list(given), x.ndim)


def _reduction(function: Callable[[Tensor, Callable[[Tensor, str], Tensor]], Tensor]) -> Converter:
    """`function` takes the input, and what combines a tensor along the node's axes."""

    def converter(n: Node) -> Tensor:
        x = n[0]
        axes = _reduced_axes(n, x)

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


def _norm(x: Tensor, combine: Callable[[Tensor, str], Tensor]) -> Tensor:
    if is_real(x):
        return combine(x * x, "sum").sqrt()
    wide = convert(x, dtypes.INT64)
    square = combine(wide * wide, "sum")
    # A step of Newton's method from float32's root is the whole root, or one more.
    guess = square.sqrt().to("int64") + 1
    root = rf.div(guess + rf.div(square, guess, rounding_mode="trunc"), 2, rounding_mode="trunc")
    return rf.where(root * root > square, root - 1, root)


def _mean(n: Node) -> Tensor:
    x, keep = n[0], bool(n.get("keepdims", 1))
    if not (axes := _reduced_axes(n, x)):
        return x
    if is_real(x):
        return rf.mean(x, axes, keep)
    count = math.prod(size_of(x, x.shape[axis]) for axis in axes)
    return rf.div(x.sum(axes, keep), count, rounding_mode="trunc")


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
    x, axis = n[0], axis_of(n.numbers(1)[0], n[0].ndim)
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
    # Before opset 14, a node trains if it has more outputs than one.
    training = bool(n.get("training_mode")) if n.opset >= 14 else any(n.proto.output[1:])
    training, keep = training and not n.get("is_test"), n.get("momentum", 0.9)
    if not n.get("spatial", 1) and scale.ndim > 1:
        flat = [x.flatten(1), *(it.flatten() for it in (scale, bias, mean, variance))]
        return [_batch_norm(replace(n, inputs=flat))[0].reshape(x.shape)]
    fixed = (None, None) if training else (mean, variance)
    y = rf.batch_norm(x, fixed[0], fixed[1], scale, bias, training, eps=n.get("epsilon", 1e-5))
    if not training:
        return [y]
    axes = (0, *range(2, x.ndim))
    batch = moments(x, axes)
    seen = (convert(value.squeeze(axes), x.dtype) for value in (batch.mean, batch.variance()))
    return [
        y,
        *(old * keep + new * (1 - keep) for old, new in zip((mean, variance), seen, strict=True)),
    ]


def _layer_norm(n: Node) -> list[Tensor]:
    x, eps = n[0], n.get("epsilon", 1e-5)
    axes = list(range(axis_of(n.get("axis", -1), x.ndim), x.ndim))
    y = rf.layer_norm(widen(x), x.shape[axes[0] :], eps=eps) * n[1]
    stashed = dtypes.BFLOAT16 if n.get("stash_type") == TensorProto.BFLOAT16 else dtypes.FLOAT32
    seen = moments(x, axes)
    return [
        convert(y if n[2] is None else y + n[2], x.dtype),
        convert(seen.mean, stashed),
        convert((seen.variance() + eps).rsqrt(), stashed),
    ]


def _rms_norm(n: Node) -> Tensor:
    x = widen(n[0])
    axes = list(range(axis_of(n.get("axis", -1), x.ndim), x.ndim))
    scale = ((x * x).mean(axes, True) + n.get("epsilon", 1e-5)).rsqrt()
    return convert(x * scale * n[1], n[1].dtype)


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
    "Sign": lambda n: rf.where(n[0].isnan(), n[0], n[0].sign()),
    "Mod": lambda n: remainder(n[0], n[1], truncates=bool(n.get("fmod"))),
    "Pow": _pow,
    "Clip": _clip,
    "Cast": lambda n: _cast(n, element_type(n.get("to"))),
    "CastLike": lambda n: _cast(n, n[1].dtype),
    "Identity": lambda n: n[0],
    "Dropout": _dropout,
    "Elu": lambda n: rf.elu(n[0], n.get("alpha", 1.0)),
    "Celu": _celu,
    "Selu": _selu,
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
    "ReduceL2": _reduction(_norm),
    "ReduceSumSquare": _reduction(lambda x, combine: combine(x * x, "sum")),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMean": _mean,
    "ArgMax": _position(rf.argmax),
    "ArgMin": _position(rf.argmin),
    "CumSum": _cumsum,
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _local_response,
}
