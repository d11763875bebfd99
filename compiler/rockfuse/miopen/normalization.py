"""What batch, layer and group norms share.

As in MIOpen, the forward pass may save its statistics, and the backward pass then reads them.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from rockfuse.graph.autodiff.backward import grad
from rockfuse.graph.ops.reductions import mean, moments
from rockfuse.graph.ops.transcendental import rsqrt
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen.flags import Flag
from rockfuse.miopen.layer import Layer, Ports
from rockfuse_runtime.dtypes import Array, DType

# What `layernorm` and `groupnorm` lines take. Mode 1 has a scale and a bias.
FLAGS = (Flag("e", "eps", 1e-5, minimum=0), Flag("m", "mode", 0, choices=(0, 1)))


@dataclass(frozen=True)
class Normalization(Layer):
    """x is seen in the shape `grouped`, and its statistics are taken over `axes` of that."""

    epsilon: float
    affine: bool
    saves: bool

    noise = 1e-5

    @property
    def grouped(self) -> tuple[int, ...]:
        return self.shape

    @property
    @abstractmethod
    def axes(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def shared_axes(self) -> tuple[int, ...]:
        """Those of `grouped` that share one scale and one bias."""

    @property
    def statistics_dtype(self) -> DType:
        return self.dtype

    @property
    def scale_dtype(self) -> DType:
        return self.dtype

    @property
    def gradient_dtype(self) -> DType:
        return self.dtype

    def activation(self, y: Tensor) -> Tensor:
        return y

    def build(self, direction: str, ports: Ports) -> None:
        x = ports.input("x").reshape(self.grouped)
        (self.forward if direction == "forward" else self.backward)(ports, x)

    def forward(self, ports: Ports, x: Tensor) -> None:
        centre, rstd = self._measure(x)
        self.finish(ports, (x - centre) * rstd)
        if self.saves:
            self.output_statistic(ports, "mean", centre)
            self.output_statistic(ports, "rstd", rstd)

    def backward(self, ports: Ports, x: Tensor) -> None:
        dy = ports.input("dy", dtype=self.gradient_dtype).reshape(self.grouped)
        saved = self.saves and [self.statistic(ports, name) for name in ("mean", "rstd")]
        centre, rstd = saved or self._measure(x)
        normalized = (x - centre) * rstd
        if self.has_activation:
            y = self._scaled(ports, normalized)
            (dy,) = grad(self.activation(y), y, dy)
        scaled = dy * self._parameter(ports, "scale") if self.affine else dy
        offset, slope = (mean(term, self.axes, True) for term in (scaled, scaled * normalized))
        dx = (scaled - offset - normalized * slope) * rstd
        ports.output("dx", dx.reshape(self.shape), self.gradient_dtype)
        for name, terms in (("dscale", dy * normalized), ("dbias", dy)):
            total = terms.sum(self.shared_axes) if self.shared_axes else terms
            ports.output(name, total, self.statistics_dtype)

    @property
    def has_activation(self) -> bool:
        return False

    def finish(self, ports: Ports, normalized: Tensor) -> None:
        ports.output("y", self.activation(self._scaled(ports, normalized)).reshape(self.shape))

    def statistic(self, ports: Ports, name: str) -> Tensor:
        return self._broadcast_input(ports, name, self.axes, self.statistics_dtype)

    def output_statistic(self, ports: Ports, name: str, value: Tensor) -> None:
        ports.output(name, value.reshape(self._without(self.axes)), self.statistics_dtype)

    def prepare(self, inputs: dict[str, Array]) -> None:
        for name in inputs.keys() & {"rstd", "variance"}:
            inputs[name] = (np.abs(inputs[name]) + 0.25).astype(inputs[name].dtype)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        seen = moments(x, self.axes)
        return seen.mean, seen.variance()

    def _measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centre, variance = self.moments(x)
        return centre, rsqrt(variance + self.epsilon)

    def _scaled(self, ports: Ports, normalized: Tensor) -> Tensor:
        if not self.affine:
            return normalized
        return normalized * self._parameter(ports, "scale") + self._parameter(ports, "bias")

    def _parameter(self, ports: Ports, name: str) -> Tensor:
        return self._broadcast_input(ports, name, self.shared_axes, self.scale_dtype)

    def _broadcast_input(
        self, ports: Ports, name: str, axes: tuple[int, ...], dtype: DType
    ) -> Tensor:
        kept = [1 if axis in axes else size for axis, size in enumerate(self.grouped)]
        return ports.input(name, self._without(axes), dtype).reshape(kept)

    def _without(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.grouped) if axis not in axes)
