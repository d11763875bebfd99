"""The cells. Each is written once, and serves forward, backward and for the weights' gradients.

The last two axes of every tensor are (gates, units). `fed` is what does not depend on the state,
and the first state is the layer's output.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from rockfuse.graph.ops.activations import elu, leaky_relu, relu, sigmoid, softplus, tanh
from rockfuse.graph.ops.arithmetic import clamp, where
from rockfuse.graph.ops.shapes import pad
from rockfuse.graph.tensor import Tensor

Tensors = Sequence[Tensor]


class Step(Protocol):
    def product(self, number: int, vector: Tensor) -> Tensor:
        """`vector` times one of the layer's weights."""

    def keep(self, sums: Tensor) -> Tensor:
        """What the backward pass starts from. All that is fed or multiplied passes through here."""


# Each takes its input, alpha and beta.
ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "sigmoid": lambda x, a, b: sigmoid(x),
    "tanh": lambda x, a, b: tanh(x),
    "relu": lambda x, a, b: relu(x),
    "affine": lambda x, a, b: x * a + b,
    "leakyrelu": lambda x, a, b: leaky_relu(x, a),
    "thresholdedrelu": lambda x, a, b: where(x >= a, x, 0),
    "scaledtanh": lambda x, a, b: tanh(x * b) * a,
    "hardsigmoid": lambda x, a, b: clamp(x * a + b, 0, 1),
    "elu": lambda x, a, b: elu(x, a),
    "softsign": lambda x, a, b: x / (abs(x) + 1),
    "softplus": lambda x, a, b: softplus(x),
}
Activation = tuple[str, float, float]
SIGMOID, TANH = ("sigmoid", 0.0, 0.0), ("tanh", 0.0, 0.0)


@dataclass(frozen=True)
class Cell(ABC):
    """`activations` are in ONNX's order, and `clip` bounds the sums that they take."""

    activations: tuple[Activation, ...]
    clip: float | None = None
    gates: ClassVar[int]

    @abstractmethod
    def __call__(self, step: Step, fed: Tensors, state: Tensors) -> Tensors: ...

    def _activate(self, number: int, x: Tensor, *, clipped: bool = True) -> Tensor:
        name, alpha, beta = self.activations[number]
        return ACTIVATIONS[name](
            clamp(x, -self.clip, self.clip) if self.clip and clipped else x, alpha, beta
        )


@dataclass(frozen=True)
class Plain(Cell):
    gates = 1

    def __call__(self, step: Step, fed: Tensors, state: Tensors) -> Tensors:
        return [self._activate(0, step.keep(fed[0] + step.product(0, state[0])))]


@dataclass(frozen=True)
class Lstm(Cell):
    """A second sequence holds peephole weights, as (i, f, o). If `coupled`, f is 1 - i."""

    activations: tuple[Activation, ...] = (SIGMOID, TANH, TANH)
    projected: bool = False
    coupled: bool = False
    gates = 4

    def __call__(self, step: Step, fed: Tensors, state: Tensors) -> Tensors:
        (h, c), peeps = state, len(fed) > 1
        sums = fed[0] + step.product(0, h)
        if peeps:
            i, f, g = step.keep(sums[..., :3, :] + pad(fed[1][..., :2, :] * c, (0, 0, 0, 1))).chunk(
                3, -2
            )
        else:
            i, f, g, o = step.keep(sums).chunk(4, -2)
        admit = self._activate(0, i)
        c = (1 - admit if self.coupled else self._activate(0, f)) * c + admit * self._activate(1, g)
        if peeps:
            o = step.keep(sums[..., 3:, :] + fed[1][..., 2:, :] * c)
        h = self._activate(0, o) * self._activate(2, c, clipped=False)
        return [step.keep(step.product(1, h)) if self.projected else h, c]


@dataclass(frozen=True)
class Gru(Cell):
    """If `reset_first`, the reset gate scales h. Otherwise it scales h's product, and the input
    comes as (n, r, z), so that each product's gates lie side by side in the sums."""

    activations: tuple[Activation, ...] = (SIGMOID, TANH)
    reset_first: bool = False
    gates = 3

    def __call__(self, step: Step, fed: Tensors, state: Tensors) -> Tensors:
        x, h = fed[0], state[0]
        if self.reset_first:
            reset, keep = step.keep(x[..., :2, :] + step.product(0, h)).chunk(2, -2)
            new = step.keep(x[..., 2:, :] + step.product(1, self._activate(0, reset) * h))
        else:
            sums = pad(x, (0, 0, 0, 1)) + pad(step.product(0, h), (0, 0, 1, 0))
            fed_new, reset, keep, late = step.keep(sums + pad(fed[1], (0, 0, 3, 0))).chunk(4, -2)
            new = fed_new + self._activate(0, reset) * late
        new = self._activate(1, new)
        return [new + self._activate(0, keep) * (h - new)]
