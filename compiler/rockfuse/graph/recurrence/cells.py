"""The cells. Each is written once, and serves forward, backward and for the weights' gradients.

The last two axes of every tensor are (gates, units). `fed` is what does not depend on the state,
and the first state is the layer's output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from rockfuse.graph.ops.activations import relu, sigmoid, tanh
from rockfuse.graph.ops.shapes import pad
from rockfuse.graph.tensor import Tensor

Tensors = Sequence[Tensor]


class Step(Protocol):
    def product(self, number: int, vector: Tensor) -> Tensor:
        """`vector` times one of the layer's weights."""

    def keep(self, sums: Tensor) -> Tensor:
        """What the backward pass starts from. All that is fed or multiplied passes through here."""


def _plain(
    activation: Callable[[Tensor], Tensor], step: Step, fed: Tensors, state: Tensors
) -> Tensors:
    return [activation(step.keep(fed[0] + step.product(0, state[0])))]


def _lstm(step: Step, fed: Tensors, state: Tensors) -> Tensors:
    h, c = state
    i, f, g, o = step.keep(fed[0] + step.product(0, h)).chunk(4, -2)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return [sigmoid(o) * tanh(c), c]


def _projected_lstm(step: Step, fed: Tensors, state: Tensors) -> Tensors:
    h, c = _lstm(step, fed, state)
    return [step.keep(step.product(1, h)), c]


def _gru(step: Step, fed: Tensors, state: Tensors) -> Tensors:
    """The input comes as (n, r, z), so that each product's gates lie side by side in the sums."""
    (x, bias), (h,) = fed, state
    sums = pad(x, (0, 0, 0, 1)) + pad(step.product(0, h), (0, 0, 1, 0)) + pad(bias, (0, 0, 3, 0))
    fed_new, reset, keep, recurrent_new = step.keep(sums).chunk(4, -2)
    new = tanh(fed_new + sigmoid(reset) * recurrent_new)
    return [new + sigmoid(keep) * (h - new)]


def _gru_reset_first(step: Step, fed: Tensors, state: Tensors) -> Tensors:
    (x,), (h,) = fed, state
    reset, keep = step.keep(x[..., :2, :] + step.product(0, h)).chunk(2, -2)
    new = tanh(step.keep(x[..., 2:, :] + step.product(1, sigmoid(reset) * h)))
    return [new + sigmoid(keep) * (h - new)]


CELLS: dict[str, Callable[[Step, Tensors, Tensors], Tensors]] = {
    "tanh": partial(_plain, tanh),
    "relu": partial(_plain, relu),
    "lstm": _lstm,
    "projected_lstm": _projected_lstm,
    "gru": _gru,
    "gru_reset_first": _gru_reset_first,
}
