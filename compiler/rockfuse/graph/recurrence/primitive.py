"""The `rnn` primitive, which runs a cell over time, and the forward layer that is made of it.

Weights are (directions, gates, units, gates of the vector, its units). A state is
(batch, directions, 1, units), and a sequence (steps, batch, directions, gates, units).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Network
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.shapes import flatten_front, unflatten_front
from rockfuse.graph.primitives import emit, expand, is_real
from rockfuse.graph.recurrence.cells import Cell, Tensors
from rockfuse.graph.simplify import simplify
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Shape
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import DType

T = TypeVar("T")


@dataclass(frozen=True)
class Layer:
    """`reverse` has an entry for each direction."""

    cell: Cell
    reverse: tuple[bool, ...]
    recompute: bool
    strategy: str


@dataclass(frozen=True)
class Recurrence:
    """`cell` takes the states and a step of each sequence, and gives the states and its outputs.

    Each pair in `reuses` is a sequence, and an output that may be written over it.
    """

    cell: Network
    weights: int
    states: int
    reverse: tuple[bool, ...]
    strategy: str
    reuses: tuple[tuple[int, int], ...]
    backward: bool

    def split(self, operands: Sequence[T]) -> tuple[list[T], ...]:
        """Weights, states and sequences."""
        ends = (self.weights, self.weights + self.states)
        return (
            list(operands[: ends[0]]),
            list(operands[ends[0] : ends[1]]),
            list(operands[ends[1] :]),
        )


class Tracer:
    """Builds a cell's graph, in float32. `on_keep` says what becomes of the sums that it keeps."""

    def __init__(
        self, weights: Tensors, states: Tensors, on_keep: Callable[[Tensor], Tensor]
    ) -> None:
        self.graph, self.keep = Graph(), on_keep
        self._weights, self._states = weights, states
        self._inputs: list[tuple[Tensor, Tensor]] = []
        self.states = [self.read(state) for state in states]

    def read(self, outer: Tensor) -> Tensor:
        """One step of a sequence."""
        dtype = dtypes.FLOAT32 if is_real(outer) else outer.dtype
        inner = self.graph.input(str(len(self._inputs)), outer.shape[-2:], dtype)
        self._inputs.append((inner, outer))
        return inner

    def product(self, number: int, vector: Tensor) -> Tensor:
        shape = self._weights[number].shape[1:3]
        return emit("product", [vector], shape, dtypes.FLOAT32, weights=number)

    def advance(
        self, cell: Cell, fed: Tensors, state: Tensors, active: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        """A step's output and state."""
        new = cell(self, fed, state)
        if active is None:
            return new[0], new
        masks = [self.read(expand(active, active.shape[:-1] + it.shape[-1:])) for it in state]
        return masked(masks, new, state)

    def run(
        self,
        layer: Layer,
        states: Tensors,
        outputs: Sequence[tuple[Tensor, DType]],
        reuses: Sequence[tuple[Tensor, int]],
        *,
        backward: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The final states and the output sequences. Sequences that go unused are left out."""
        for number, value in enumerate([*states, *(inner for inner, _ in outputs)]):
            self.graph.output(str(number), value)
        whole = simplify(self.graph.network(), {})[0]
        used = {it for node in whole.nodes for it in node.operands} | {
            it.node for it in whole.outputs
        }
        needed = [
            number
            for number, terminal in enumerate(whole.inputs)
            if number < len(states) or terminal.node in used
        ]
        cell = simplify(
            Network(whole.nodes, tuple(whole.inputs[it] for it in needed), whole.outputs, (), ()),
            {},
        )[0]
        sequences = [self._inputs[number][1] for number in needed[len(states) :]]
        places = {it.position: place for place, it in enumerate(sequences)}
        recurrence = Recurrence(
            cell,
            len(self._weights),
            len(states),
            tuple(it != backward for it in layer.reverse),
            layer.strategy,
            tuple((places[old.position], new) for old, new in reuses if old.position in places),
            backward,
        )
        types = [(it.shape, dtypes.FLOAT32) for it in self._states]
        types += [(sequences[0].shape[:3] + inner.shape, dtype) for inner, dtype in outputs]
        weights = [it.permute(0, 3, 4, 1, 2) if backward else it for it in self._weights]
        operands = [*weights, *self._states, *sequences]
        node = emit(
            "rnn",
            operands,
            (),
            dtypes.FLOAT32,
            recurrence=recurrence,
            layer=layer,
            results=tuple(types),
        )
        results = results_of(node)
        return results[: len(states)], results[len(states) :]


def masked(masks: Tensors, new: Tensors, old: Tensors) -> tuple[Tensor, Tensors]:
    """A step's output and state. Past its length, a sample keeps its state and gives zeros."""
    return where(masks[0], new[0], 0), list(map(where, masks, new, old))


def results_of(node: Tensor) -> list[Tensor]:
    types = enumerate(node.node.settings["results"])
    return [emit("result", [node], shape, dtype, number=number) for number, (shape, dtype) in types]


def run_layer(
    layer: Layer,
    weights: Tensors,
    states: Tensors,
    fed: Tensors,
    active: Tensor | None,
    past_type: DType,
) -> tuple[Tensor, list[Tensor]]:
    """The output and the final states.

    The primitive also offers what a backward pass needs: the past of each state but the first, and
    the kept sums. What nothing reads is never written.
    """
    kept: list[Tensor] = []

    def keep(sums: Tensor) -> Tensor:
        kept.append(sums)
        return sums

    tracer, dtype = Tracer(weights, states, keep), weights[0].dtype
    y, new = tracer.advance(layer.cell, list(map(tracer.read, fed)), tracer.states, active)
    past = [(it, past_type) for it in tracer.states[1:]]
    outputs = [(y, dtype), *past, *((it, dtype) for it in kept)]
    finals, sequences = tracer.run(layer, new, outputs, [(fed[0], 1 + len(past))])
    return sequences[0], finals


def as_tokens(sequence: Tensor) -> Tensor:
    """Merges steps and batch."""
    return flatten_front(sequence, 2)


def from_tokens(tokens: Tensor, steps_and_batch: Shape) -> Tensor:
    return unflatten_front(tokens, steps_and_batch)
