"""One step of a recurrent layer, with PyTorch's order of gates."""

from __future__ import annotations

from collections.abc import Sequence

from rockfuse.graph.operation import operation
from rockfuse.graph.ops.activations import relu, sigmoid, tanh
from rockfuse.graph.ops.products import linear
from rockfuse.graph.primitives import agree
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime import Error

Bias = Tensor | None


def _gates(count: int, x: Tensor, h: Tensor, weight: Tensor, bias: Bias) -> tuple[Tensor, ...]:
    rows = count * h.shape[-1]
    complaint = f"a state of shape {h.shape} needs weights of {rows} rows, not {weight.shape}"
    weight = agree(weight, (rows, *weight.shape[1:]), complaint)
    return tuple(linear(x, weight, bias).chunk(count, -1))


@operation
def lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Bias = None,
    b_hh: Bias = None,
) -> tuple[Tensor, Tensor]:
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise Error("hx must be the pair (h, c)")
    h, c = hx
    pairs = zip(_gates(4, input, h, w_ih, b_ih), _gates(4, h, h, w_hh, b_hh), strict=True)
    i, f, g, o = (fed + recurrent for fed, recurrent in pairs)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


@operation
def gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> Tensor:
    fed, recurrent = _gates(3, input, hx, w_ih, b_ih), _gates(3, hx, hx, w_hh, b_hh)
    reset, keep = (sigmoid(fed[i] + recurrent[i]) for i in range(2))
    new = tanh(fed[2] + reset * recurrent[2])
    return new + keep * (hx - new)


@operation
def rnn_tanh_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> Tensor:
    return tanh(linear(input, w_ih, b_ih) + linear(hx, w_hh, b_hh))


@operation
def rnn_relu_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> Tensor:
    return relu(linear(input, w_ih, b_ih) + linear(hx, w_hh, b_hh))
