"""Optimizers. Each adds the backward pass and its updates to the graph of the loss.

`params` defaults to every float parameter that the loss has a gradient for. `lr` may be a scalar
tensor, such as an input. `max_grad_norm` clips all gradients together.

`loss_scale` is a number, "dynamic", None, or "auto": dynamic if the loss is computed through
float16. A scaled step whose gradients overflow changes no weight.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from rockfuse.graph.autodiff.backward import backward
from rockfuse.graph.nodes import ancestors
from rockfuse.graph.operation import guarded, tensor
from rockfuse.graph.ops.arithmetic import clamp, isfinite, where
from rockfuse.graph.ops.transcendental import expm1, sqrt
from rockfuse.graph.primitives import Operand, convert, is_real, splat, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Shape, bounds, volume
from rockfuse_runtime import Error, dtypes

__all__ = ["adamw", "clip_grad_norm", "sgd"]

Parameters = Sequence[Tensor] | Mapping[str, Tensor] | None
LossScale = float | str | None

# As in torch.amp.GradScaler: an overflow halves the scale, and so many good steps double it.
_FIRST_SCALE, _GROWTH_INTERVAL = 65536.0, 2000


@guarded
def sgd(
    loss: Tensor,
    params: Parameters = None,
    *,
    lr: Tensor | float = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    max_grad_norm: float | None = None,
    loss_scale: LossScale = "auto",
) -> None:
    """`torch.optim.SGD`."""
    _check(lr=lr, momentum=momentum, weight_decay=weight_decay)
    if nesterov and (dampening or not momentum):
        raise Error("nesterov needs a momentum, and no dampening")
    step = _Step(loss, params, max_grad_norm, loss_scale)
    share = where(step.count() == 1, 1.0, 1.0 - dampening) if dampening else None
    for name, parameter, gradient in step.gradients:
        if weight_decay:
            gradient += widen(parameter) * weight_decay
        if momentum:
            velocity = step.state(f"momentum.{name}", parameter)
            moving = velocity * momentum + (gradient if share is None else gradient * share)
            step.update(velocity, moving)
            gradient = gradient + moving * momentum if nesterov else moving
        step.update(parameter, widen(parameter) - gradient * lr)


@guarded
def adamw(
    loss: Tensor,
    params: Parameters = None,
    *,
    lr: Tensor | float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    max_grad_norm: float | None = None,
    loss_scale: LossScale = "auto",
) -> None:
    """`torch.optim.AdamW`."""
    _check(lr=lr, eps=eps, weight_decay=weight_decay)
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise Error(f"betas must be two numbers, at least 0 and under 1, not {betas}")
    step = _Step(loss, params, max_grad_norm, loss_scale)
    count = widen(step.count())
    corrections = [-expm1(count * (math.log(it) if it else -math.inf)) for it in betas]
    rate, damping = lr / corrections[0], 1 / sqrt(corrections[1])
    for name, parameter, gradient in step.gradients:
        averages = []
        for kind, beta, observed in zip(
            ("exp_avg", "exp_avg_sq"), betas, (gradient, gradient * gradient), strict=True
        ):
            old = step.state(f"{kind}.{name}", parameter)
            averages.append(old * beta + observed * (1 - beta))
            step.update(old, averages[-1])
        change = averages[0] * rate / (sqrt(averages[1]) * damping + eps)
        step.update(parameter, widen(parameter) * (1 - lr * weight_decay) - change)


@guarded
def clip_grad_norm(gradients: Sequence[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, scaled down to a joint length of at most `max_norm`, and their old length."""
    _check(max_norm=max_norm)
    if not isinstance(gradients, tuple | list) or not gradients:
        raise Error("needs a list of gradients")
    length = sqrt(_total([widen(it) * widen(it) for it in gradients]))
    factor = clamp(max_norm / (length + 1e-6), max=1.0)
    return [convert(widen(it) * factor, it.dtype) for it in gradients], length


class _Step:
    """What optimizers share: gradients in float32, state, and skipping a step that overflowed."""

    def __init__(
        self, loss: Tensor, params: Parameters, max_norm: float | None, loss_scale: LossScale
    ) -> None:
        if not is_real(tensor("the loss", loss)) or volume(loss.shape) != 1:
            raise Error(f"the loss must be one float, but it is {loss.type}")
        self._graph = loss.graph
        taken = {name.partition(".")[0] for name in self._graph.parameters}
        prefixes = (f"optim{number or ''}" for number in itertools.count())
        self._prefix = next(it for it in prefixes if it not in taken)

        candidates, scale = self._candidates(params), self._scale(loss, loss_scale)
        seed = splat(loss, 1, (), dtypes.FLOAT32) if scale is None else scale
        found = backward([(widen(loss).reshape(()), seed)], candidates)
        trained = [it for it in candidates if it.position in found]
        if not trained:
            raise Error("the loss depends on no parameter: make weights with graph.parameter")
        gradients = [widen(found[it.position]) for it in trained]

        self._finite: Tensor | None = None
        if scale is not None:
            inverse = 1 / scale
            gradients = [it * inverse for it in gradients]
            self._finite = isfinite(_total(gradients))
            if scale.node.kind == "parameter":
                self._adapt(scale, self._finite)
        if max_norm is not None:
            gradients = clip_grad_norm(gradients, max_norm)[0]
        names = (it.node.settings["name"] for it in trained)
        self.gradients = list(zip(names, trained, gradients, strict=True))

    def state(self, name: str, like: Tensor) -> Tensor:
        return self._parameter(name, np.zeros(bounds(like.shape), np.float32))

    def count(self) -> Tensor:
        """The number of this step, from 1. Skipped steps do not count."""
        done = self._parameter("step", np.int64(0))
        self.update(done, done + 1)
        return done + 1

    def update(self, parameter: Tensor, value: Tensor) -> None:
        value = convert(value, parameter.dtype)
        kept = value if self._finite is None else where(self._finite, value, parameter)
        self._graph.update(parameter, kept)

    def _parameter(self, name: str, start: Any) -> Tensor:
        return self._graph.parameter(f"{self._prefix}.{name}", start)

    def _candidates(self, params: Parameters) -> list[Tensor]:
        if params is None:
            return [it for it in self._graph.parameters.values() if is_real(it)]
        listed = list(params.values() if isinstance(params, Mapping) else params)
        for parameter in listed:
            self._graph.updated(parameter)  # refuses what is no parameter
        return list({it.position: it for it in listed if is_real(it)}.values())

    def _scale(self, loss: Tensor, choice: LossScale) -> Tensor | None:
        if choice == "auto":
            nodes = self._graph.nodes
            types = {nodes[position].dtype for position in ancestors(nodes, [loss.position])}
            choice = "dynamic" if dtypes.FLOAT16 in types else None
        if choice == "dynamic":
            return self._parameter("loss_scale", np.float32(_FIRST_SCALE))
        if isinstance(choice, str) or (choice is not None and not 0 < choice < math.inf):
            raise Error(f"loss_scale must be 'auto', 'dynamic', None or positive, not {choice!r}")
        return None if choice is None else splat(loss, choice, (), dtypes.FLOAT32)

    def _adapt(self, scale: Tensor, finite: Tensor) -> None:
        streak = self._parameter("good_steps", np.int32(0))
        due = streak + 1 >= _GROWTH_INTERVAL
        grown = where(due & isfinite(scale * 2), scale * 2, scale)
        self._graph.update(scale, where(finite, grown, scale * 0.5))
        self._graph.update(streak, where(finite & ~due, streak + 1, 0))


def _total(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of one shape are added first, so that they take one reduction."""
    by_shape: dict[Shape, Tensor] = {}
    for it in tensors:
        by_shape[it.shape] = by_shape[it.shape] + it if it.shape in by_shape else it
    return functools.reduce(operator.add, (it.sum() for it in by_shape.values()))


def _check(**settings: Operand) -> None:
    for name, value in settings.items():
        if isinstance(value, Tensor) and value.shape == ():
            continue
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise Error(f"{name} must be a number that is not negative, not {value!r}")
