"""A recurrent line's problem: its graphs, and the check of their results."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from rockfuse.graph.autodiff.backward import grad
from rockfuse.graph.graph import Graph
from rockfuse.graph.ops import recurrent
from rockfuse.graph.reference import reference
from rockfuse.miopen.tasks import Arrays, Task, Verdict, is_written
from rockfuse.verification.accuracy import relative_error, tolerance
from rockfuse_runtime.dtypes import Array, DType

GATES = {"relu": 1, "tanh": 1, "lstm": 4, "gru": 3}
DIRECTIONS = ("forward", "backward_data", "backward_weight")
# Beyond this, only a few samples are checked. They do not depend on each other.
_FULL_MULTIPLY_ADDS, _SAMPLES = 1 << 31, 4


@dataclass(frozen=True)
class RnnProblem:
    """With `batch_sizes`, the sequences are packed. With `lengths`, they are padded."""

    cell: str
    dtype: DType
    steps: int
    batch: int
    batch_sizes: tuple[int, ...] | None
    width: int
    hidden: int
    layers: int
    bidirectional: bool
    bias: bool
    skip_input: bool
    dropout: float
    seed: int
    directions: tuple[str, ...]
    lengths: tuple[int, ...] | None = None
    batch_first: bool = False

    @property
    def tokens(self) -> tuple[int, ...]:
        if self.batch_sizes:
            return (sum(self.batch_sizes),)
        return (self.batch, self.steps) if self.batch_first else (self.steps, self.batch)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        rows, suffixes = GATES[self.cell] * self.hidden, ("", "_reverse")[: 1 + self.bidirectional]
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(self.layers):
            own: dict[str, tuple[int, ...]] = {"weight_hh": (rows, self.hidden)}
            if layer or not self.skip_input:
                own["weight_ih"] = (rows, self.hidden * len(suffixes) if layer else self.width)
            own |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
            shapes |= {
                f"{role}_l{layer}{it}": shape for it in suffixes for role, shape in own.items()
            }
        return shapes

    @property
    def multiply_adds(self) -> int:
        """Of the forward pass."""
        matrices = (math.prod(it) for it in self.weight_shapes.values() if len(it) == 2)
        return math.prod(self.tokens) * sum(matrices)

    def options(self) -> dict[str, Any]:
        return {}

    def tasks(self) -> list[Task]:
        """A backward direction includes the passes that it builds on."""
        return [
            Task(
                it,
                self.graph(it),
                self.multiply_adds * (DIRECTIONS.index(it) + 1),
                partial(self._verify, it),
                self._prepare,
            )
            for it in self.directions
        ]

    def graph(self, only: str | None = None) -> Graph:
        g = Graph(seed=self.seed)
        directions = [only] if only else self.directions
        count = 1 + self.bidirectional
        x = g.input("x", (*self.tokens, self.width), self.dtype)
        shape = (self.layers * count, self.batch, self.hidden)
        states = {
            it: g.input(it, shape, self.dtype) for it in ("hx", "cx")[: 1 + (self.cell == "lstm")]
        }
        weights = {name: g.input(name, it, self.dtype) for name, it in self.weight_shapes.items()}
        options: dict[str, Any] = {
            "batch_sizes": self.batch_sizes,
            "lengths": self.lengths,
            "batch_first": self.batch_first,
            "dropout": self.dropout,
            "skip_input": self.skip_input,
        }
        if self.cell == "lstm":
            y, (h, c) = recurrent.lstm(x, weights, list(states.values()), **options)
            results = {"y": y, "hy": h, "cy": c}
        else:
            layer = (
                recurrent.gru
                if self.cell == "gru"
                else partial(recurrent.rnn, nonlinearity=self.cell)
            )
            results = dict(
                zip(("y", "hy"), layer(x, weights, states["hx"], **options), strict=True)
            )
        wanted = ({"x": x, **states} if "backward_data" in directions else {}) | (
            weights if "backward_weight" in directions else {}
        )
        outputs = results if "forward" in directions else {}
        if wanted:
            given = [g.input(f"d{name}", it.shape, self.dtype) for name, it in results.items()]
            gradients = grad(list(results.values()), list(wanted.values()), given)
            outputs = outputs | {f"d{name}": it for name, it in zip(wanted, gradients, strict=True)}
        for name, tensor in outputs.items():
            g.output(name, tensor)
        return g

    def _samples(self) -> Array:
        """The first, the last and some others. Dropout's masks need the whole batch."""
        if self.multiply_adds <= _FULL_MULTIPLY_ADDS or self.dropout:
            return np.arange(self.batch)
        return np.unique(
            [0, self.batch - 1, *np.random.default_rng(0).integers(self.batch, size=_SAMPLES - 2)]
        )

    def _part(self, name: str) -> Any:
        """The index of the checked samples in a tensor."""
        if name.removeprefix("d") in self.weight_shapes:
            return ...
        is_sequence = name.removeprefix("d") in ("x", "y")
        if is_sequence and self.batch_first:
            return self._samples()
        if is_sequence and self.batch_sizes:
            numbers = np.concatenate([np.arange(it) for it in self.batch_sizes])
            return np.isin(numbers, self._samples())
        return slice(None), self._samples()

    def _prepare(self, inputs: dict[str, Array]) -> None:
        """Weights of PyTorch's starting size keep the states from chaos. Only the checked samples
        get a gradient, so that those of the weights can be checked too."""
        for name in self.weight_shapes:
            inputs[name] = inputs[name] * self.dtype.type(
                2.0 ** -math.ceil(math.log2(self.hidden) / 2)
            )
        for name in inputs.keys() & {"dy", "dhy", "dcy"}:
            given, inputs[name] = inputs[name], np.zeros_like(inputs[name])
            inputs[name][self._part(name)] = given[self._part(name)]

    def _verify(self, direction: str, inputs: Arrays, outputs: Arrays) -> Verdict:
        samples = self._samples()
        sizes = self.batch_sizes and tuple(int((samples < it).sum()) for it in self.batch_sizes)
        lengths = self.lengths and tuple(self.lengths[sample] for sample in samples)
        few = replace(self, batch=len(samples), batch_sizes=sizes, lengths=lengths).graph(direction)
        expected = reference(few, {name: it[self._part(name)] for name, it in inputs.items()})
        error = max(
            relative_error(outputs[name][self._part(name)], it) for name, it in expected.items()
        )
        limit = tolerance([self.dtype])
        if self.cell == "relu" and direction != "forward":  # rounding flips this share of the ReLUs
            limit += 2 * math.sqrt(ml_dtypes.finfo(self.dtype).eps)
        points = sum(it.size for it in expected.values()) if len(samples) < self.batch else None
        return Verdict(error <= limit and all(map(is_written, outputs.values())), error, points)
