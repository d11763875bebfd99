"""The ops of the domain com.microsoft that ONNX Runtime's quantizer writes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

import rockfuse as rf
from rockfuse.graph.ops.quantization import dequantized
from rockfuse.graph.primitives import widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import arithmetic, quantization, recurrent, windows
from rockfuse.onnx.quantization import (
    dynamically_quantized,
    integer_matmul,
    real,
    requantized,
    type_of,
)
from rockfuse.onnx.values import Converter, Known, Node, Unsigned
from rockfuse_runtime import Error

DOMAIN = "com.microsoft"


def _as(n: Node, kind: str, *inputs: object) -> Node:
    """A standard node with the same attributes."""
    proto = onnx.NodeProto(op_type=kind, output=n.proto.output, attribute=n.proto.attribute)
    return replace(n, proto=proto, inputs=inputs)  # type: ignore[arg-type]


def _unary(kind: str) -> Converter:
    """Its inputs are x with its scale and zero point, and then the result's."""
    standard = (arithmetic.OPS | windows.OPS)[kind]

    def converter(n: Node) -> Tensor | Unsigned:
        x, is_last = real(n, 0), n.get("channels_last")
        x = x.permute(0, -1, *range(1, x.ndim - 1)) if is_last else x
        y = standard(replace(_as(n, kind, x), opset=n.get("opset", n.opset)))
        assert isinstance(y, Tensor)
        y = y.permute(0, *range(2, y.ndim), 1) if is_last else y
        return requantized(n, y, 3, type_of(n, 0))

    return converter


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda n: requantized(n, function(real(n, 0), real(n, 3)), 6, type_of(n, 0))


def _concat(n: Node) -> Tensor | Unsigned:
    parts = [real(n, first) for first in range(2, len(n.inputs), 3)]
    return requantized(n, rf.cat(parts, n.get("axis")), 0, type_of(n, 2))


def _where(n: Node) -> Tensor | Unsigned:
    return requantized(n, rf.where(n[0], real(n, 1), real(n, 4)), 7, type_of(n, 1))


def _gemm(n: Node) -> Tensor | Unsigned:
    a, b = real(n, 0), real(n, 3, 0 if n.get("transB") else 1)
    y = (a.T if n.get("transA") else a) @ (b.T if n.get("transB") else b)
    y = y if n[6] is None else y + widen(n[6]) * (n[1].reshape(()) * n[4])
    y = y if n.get("alpha", 1) == 1 else y * n.get("alpha")
    return y if n[7] is None else requantized(n, y, 7, type_of(n, 8, type_of(n, 0)))


def _scaled(sums: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    y = widen(sums) * (widen(a_scale) * widen(b_scale))
    return (y if bias is None else y + bias).to(b_scale.dtype)


def _dynamic_matmul(n: Node) -> Tensor:
    values, scale, zero = dynamically_quantized(n[0])
    return _scaled(integer_matmul(values, zero, n[1], n[3]), scale, n[2], n[4])


def _dynamic_lstm(n: Node) -> list[Tensor]:
    """The hidden state stays in floats, where ONNX Runtime quantizes it anew at each step."""

    def weights(number: int, first: int) -> Known:
        given = [n.value(number), n.value(first), n.value(first + 1)]
        arrays = [value.array for value in given if isinstance(value, Known)]
        if len(arrays) < len(given):
            raise Error("its weights, their scales and their zero points must be constants")
        values, scale, zero = (it.reshape(len(it), 1, -1) if it.ndim < 3 else it for it in arrays)
        return Known(((values.astype(np.float32) - zero) * scale).transpose(0, 2, 1))

    x = dequantized(*dynamically_quantized(n[0]))
    standard = _as(n, "LSTM", x, weights(1, 8), weights(2, 10), *n.inputs[3:8])
    return recurrent.OPS["LSTM"](standard)  # type: ignore[return-value]


_UNARY = "AveragePool GlobalAveragePool LeakyRelu Sigmoid Softmax".split()
OPS: dict[str, Converter] = {
    **{f"QLinear{kind}": _unary(kind) for kind in _UNARY},
    "QLinearAdd": _binary(operator.add),
    "QLinearMul": _binary(operator.mul),
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QGemm": _gemm,
    "QuantizeLinear": quantization.quantize_linear,
    "DequantizeLinear": quantization.dequantize_linear,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": lambda n: _scaled(
        integer_matmul(n[0], n[4], n[1], n[5]), n[2], n[3], n[6]
    ),
    "DynamicQuantizeLSTM": _dynamic_lstm,
}
