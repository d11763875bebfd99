"""Backpropagation through time, derived from the cell.

The backward pass is another `rnn`, whose cell is the gradient of the forward one. It gives the
gradient of the kept sums. Those sums are linear in the weights and in what is fed, so the rest
is plain products over all steps at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from rockfuse.graph.ops.arithmetic import detach, where
from rockfuse.graph.ops.products import gemm
from rockfuse.graph.primitives import convert, emit, splat, view
from rockfuse.graph.recurrence.cells import Tensors
from rockfuse.graph.recurrence.primitive import (
    Layer,
    Tracer,
    as_tokens,
    from_tokens,
    masked,
    results_of,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.transforms import Embed, Merge, Pad, Permute, Slice, Unmerge
from rockfuse_runtime import Error, dtypes

# autodiff's walk: from (tensor, gradient) pairs and the wanted tensors, to gradients by position.
Backward = Callable[[Sequence[tuple[Tensor, Tensor]], Tensors], dict[int, Tensor]]


def gradient(
    backward: Backward, given: Mapping[int, Tensor], node: Tensor, *operands: Tensor
) -> list[Tensor | None]:
    """`given` holds the gradients of the node's results, by their numbers."""
    recurrence, layer = node.node.settings["recurrence"], node.node.settings["layer"]
    if recurrence.backward or max(given) > recurrence.states:
        raise Error("a recurrent layer has no second derivative")
    (weights, states, sequences), results = recurrence.split(operands), results_of(node)
    fed = [it for it in sequences if it.dtype != dtypes.BOOL]
    active = sequences[-1][..., :1] if len(fed) < len(sequences) else None
    count = len(states)
    y, past, stored = results[count], results[count + 1 : 2 * count], results[2 * count :]
    past = [_previous_output(y, states[0], active, layer), *past]

    fed = list(map(_again, fed)) if layer.recompute else fed
    whole = _AllSteps(weights, None if layer.recompute else iter(stored))
    layer.cell(whole, fed, list(map(detach, past)))
    seeds = [
        given.get(i, splat(it, 0, it.shape, it.dtype)) for i, it in enumerate(results[: count + 1])
    ]
    is_single = y.shape[0] == 1 and layer.strategy == "auto"
    through = _through_one_step if is_single else _through_time
    of_states, of_sums = through(backward, layer, weights, seeds, fed, past, whole.values, active)
    found = backward(list(zip(whole.sums, of_sums, strict=True)), [*weights, *fed])
    return [
        *(found[it.position] for it in weights),
        *of_states,
        *(found[it.position] for it in fed),
        *[None] * (len(sequences) - len(fed)),
    ]


def _through_time(
    backward: Backward,
    layer: Layer,
    weights: Tensors,
    seeds: Tensors,
    fed: Tensors,
    past: Tensors,
    sums: Tensors,
    active: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients of the first states and of the sums, from those of the final states and y."""
    recalled: list[Tensor] = []

    def recall(computed: Tensor) -> Tensor:
        known = tracer.read(sums[len(recalled)])
        recalled.append(emit("recall", [computed, known], known.shape, known.dtype))
        return recalled[-1]

    tracer = Tracer(weights, seeds[:-1], recall)
    dy, old = tracer.read(seeds[-1]), list(map(tracer.read, past))
    y, new = tracer.advance(layer.cell, list(map(tracer.read, fed)), old, active)
    found = backward([(y, dy), *zip(new, tracer.states, strict=True)], old)
    outputs = [(found[it.position], weights[0].dtype) for it in recalled]
    reuses = list(zip(sums, range(len(sums)), strict=True))
    return tracer.run(layer, [found[it.position] for it in old], outputs, reuses, backward=True)


def _through_one_step(
    backward: Backward,
    layer: Layer,
    weights: Tensors,
    seeds: Tensors,
    fed: Tensors,
    past: Tensors,
    sums: Tensors,
    active: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The same for a layer that is called step by step, as a decoder is. It needs no `rnn`."""
    step, old = _Recalled(weights, sums), [detach(_wide(it)) for it in past]
    new = layer.cell(step, list(map(_wide, fed)), old)
    y, new = (new[0], new) if active is None else masked([active] * len(old), new, old)
    of_new = (it[None] for it in seeds[:-1])
    found = backward([(y, seeds[-1]), *zip(new, of_new, strict=True)], old)
    of_sums = [convert(found[it.position], weights[0].dtype) for it in step.sums]
    return [found[it.position][0] for it in old], of_sums


def _wide(x: Tensor) -> Tensor:
    return convert(x, dtypes.FLOAT32)


def _product(w: Tensor, vectors: Tensor) -> Tensor:
    rows = as_tokens(view(convert(vectors, w.dtype), Merge(3, 2))).transpose(0, 1)
    sums = gemm(rows, view(w, Merge(3, 2), Merge(1, 2)), fp16_alt=-1).transpose(0, 1)
    return from_tokens(view(sums, Unmerge(2, w.shape[1:3])), vectors.shape[:2])


class _Recalled:
    """A cell's `Step` in float32, whose sums are known."""

    def __init__(self, weights: Tensors, known: Tensors) -> None:
        self._weights, self._known = weights, iter(known)
        self.sums: list[Tensor] = []

    def product(self, number: int, vector: Tensor) -> Tensor:
        return _wide(_product(self._weights[number], vector))

    def keep(self, sums: Tensor) -> Tensor:
        self.sums.append(emit("recall", [sums, _wide(next(self._known))], sums.shape, sums.dtype))
        return self.sums[-1]


class _AllSteps:
    """A cell's `Step` for whole sequences whose states are known. It notes the sums."""

    def __init__(self, weights: Tensors, stored: Iterator[Tensor] | None) -> None:
        self._weights, self._stored = weights, stored
        self.sums: list[Tensor] = []
        self.values: list[Tensor] = []

    def product(self, number: int, vector: Tensor) -> Tensor:
        return _product(self._weights[number], vector)

    def keep(self, sums: Tensor) -> Tensor:
        self.sums.append(sums)
        self.values.append(detach(sums if self._stored is None else next(self._stored)))
        return self.values[-1]


def _previous_output(y: Tensor, first: Tensor, active: Tensor | None, layer: Layer) -> Tensor:
    """The first state, as each step found it."""
    if first.node.kind == "splat":
        return _shifted(y, layer.reverse)
    ran = splat(y, True, (*y.shape[:-1], 1), dtypes.BOOL) if active is None else active
    return where(_shifted(ran, layer.reverse), _shifted(y, layer.reverse), convert(first, y.dtype))


def _shifted(x: Tensor, reverse: tuple[bool, ...]) -> Tensor:
    """Each direction's step before, and zeros ahead of its first."""
    steps, count, swap = x.shape[0], len(reverse), Permute((0, 2, 1, 3, 4))
    skew = Embed(0, (steps, count), (count, 2 * count + 1), 2 * count * reverse[0])
    return view(x, Pad(0, 1, 1), swap, Merge(0, 2), skew, Slice(0, 0, steps), swap)


def _again(x: Tensor) -> Tensor:
    """`x`, from a second run of the product that it comes from, so that the first can be freed."""
    node, graph = x.node, x.graph
    if node.kind == "gemm":
        return graph.add(replace(node, settings={"fp16_alt": 0, "backward": True}))
    if (
        node.kind not in ("view", "elementwise")
        or graph.nodes[node.operands[0]].label != node.label
    ):
        return x
    first = _again(Tensor(graph, node.operands[0]))
    return graph.add(replace(node, operands=(first.position, *node.operands[1:])))
