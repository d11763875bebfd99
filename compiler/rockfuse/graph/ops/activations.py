"""Activation functions. `inplace` is accepted as PyTorch's functions do, and changes nothing."""

from __future__ import annotations

import math

from rockfuse.graph.operation import operation
from rockfuse.graph.ops.arithmetic import clamp, where
from rockfuse.graph.ops.convolution import per_channel
from rockfuse.graph.ops.transcendental import exp, expm1, log1p
from rockfuse.graph.primitives import convert, elementwise, float_type, is_real, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime.errors import unknown


@operation
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return elementwise("relu", input)


@operation
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6)


@operation
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if not is_real(input):  # as in PyTorch, integers stay integers
        min_val, max_val = (
            int(limit) if isinstance(limit, float) and math.isfinite(limit) else limit
            for limit in (min_val, max_val)
        )
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


@operation
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return where(input > 0, input, input * negative_slope)


@operation
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    shared = weight.shape in ((), (1,))
    slope = weight.reshape(()) if shared else per_channel("weight", weight, input)
    return where(input > 0, input, input * slope)


@operation
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return where(input > 0, input, expm1(clamp(input, max=0)) * alpha)


@operation
def sigmoid(input: Tensor) -> Tensor:
    return elementwise("sigmoid", input)


@operation
def tanh(input: Tensor) -> Tensor:
    return elementwise("tanh", input)


@operation
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return input * sigmoid(input)


@operation
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return convert(relu6(widen(input) + 3) * (1 / 6), float_type(input))


@operation
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return input * hardsigmoid(input)


@operation
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return input * elementwise("normal_cdf", input)
    if approximate != "tanh":
        raise unknown("approximation", approximate, ["none", "tanh"])
    x = widen(input)
    gate = sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return convert(x * gate, float_type(input))


@operation
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    x = widen(input)
    smooth = log1p(exp(clamp(x * beta, max=threshold))) / beta
    return convert(where(x * beta > threshold, x, smooth), float_type(input))


@operation
def logsigmoid(input: Tensor) -> Tensor:
    return -softplus(-input)


@operation
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return input * tanh(softplus(input))
