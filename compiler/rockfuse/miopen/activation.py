"""MIOpen's activation modes, which `activ`, `bnorm` and fused lines name by number."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from rockfuse.graph.ops import activations
from rockfuse.graph.ops.arithmetic import clamp, where
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen.flags import Flag


def _power(x: Tensor, alpha: float, beta: float, gamma: float) -> Tensor:
    base = x * beta + alpha
    # The inner choice keeps the NaN of a negative base out of the gradient.
    return where(base > 0, where(base > 0, base, 1) ** gamma, 0)


# As functions of x, alpha, beta and gamma.
_FUNCTIONS: tuple[Callable[[Tensor, float, float, float], Tensor], ...] = (
    lambda x, *_: x,
    lambda x, *_: activations.sigmoid(x),
    lambda x, alpha, beta, _: activations.tanh(x * alpha) * beta,
    lambda x, *_: activations.relu(x),
    lambda x, *_: activations.softplus(x),
    lambda x, *_: abs(x),
    _power,
    lambda x, alpha, *_: clamp(activations.relu(x), max=alpha),
    lambda x, alpha, *_: activations.leaky_relu(x, alpha),
    lambda x, alpha, *_: activations.elu(x, alpha),
    lambda x, alpha, beta, _: clamp(clamp(x, max=beta), min=alpha),
)
MODES = range(len(_FUNCTIONS))
POWER = _FUNCTIONS.index(_power)


def coefficient(short: str, name: str, default: float) -> Flag:
    """A clamp that is open at one end is logged with the largest float there."""
    return Flag(short, name, default, minimum=-math.inf, maximum=math.inf)


@dataclass(frozen=True)
class Activation:
    mode: int
    alpha: float
    beta: float
    gamma: float

    def __call__(self, x: Tensor) -> Tensor:
        return _FUNCTIONS[self.mode](x, self.alpha, self.beta, self.gamma)

    @property
    def root(self) -> float:
        """Where the base of a power is 0."""
        return -self.alpha / (self.beta or 1)

    @property
    def kinks(self) -> tuple[float, ...]:
        """Every value at which the slope of some mode jumps."""
        return 0, self.alpha, self.beta, self.root
