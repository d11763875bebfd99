"""The ops of `torch/layers.py`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import rockfuse as rf
from rockfuse.graph.primitives import agree, view
from rockfuse.graph.recurrence.primitive import results_of
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.transforms import Unmerge

Tensors = Sequence[Tensor]

# By torch.nn's `mode`. Each takes the input, the named weights, and a list of states.
NETWORKS: dict[str, Callable[..., Any]] = {
    "LSTM": lambda x, weights, state, **options: rf.lstm(x, weights, state or None, **options),
    "GRU": lambda x, weights, state, **options: rf.gru(x, weights, *state, **options),
    "RNN_TANH": lambda x, weights, state, **options: rf.rnn(x, weights, *state, **options),
    "RNN_RELU": lambda x, weights, state, **options: rf.rnn(
        x, weights, *state, nonlinearity="relu", **options
    ),
}


def forward(x: Tensor, weights: Tensors, state: Tensors, mode: str, directions: int) -> Tensors:
    results, primitive = _layer(x, weights, state, mode, directions)
    return [*results, *results_of(primitive)[len(results) :]]


def backward(
    dy: Tensor,
    d_finals: Tensors,
    kept: Tensors,
    x: Tensor,
    weights: Tensors,
    state: Tensors,
    mode: str,
    directions: int,
    of_state: bool,
) -> Tensors:
    """Differentiates the layer, and then puts what was kept in the place of its results."""
    x, weights = x.detach(), [it.detach() for it in weights]
    state = [it.detach() for it in state] if of_state else state
    y, *others = kept
    sequences = [view(y, Unmerge(2, (directions, 1, y.shape[2] // directions))), *others]
    sequences = [agree(it, x.shape[:2] + it.shape[2:]) for it in sequences]
    results, primitive = _layer(x, weights, state, mode, directions)
    wanted = [x, *weights, *(state if of_state else [])]
    gradients = rf.grad(results, wanted, [dy, *d_finals])
    _recall(primitive, dict(enumerate(sequences, len(d_finals))))
    return gradients


def _layer(
    x: Tensor, weights: Tensors, state: Tensors, mode: str, directions: int
) -> tuple[Tensors, Tensor]:
    """The output and the final states, and the `rnn` node that they come from."""
    count = len(weights) // directions
    roles = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * (count > 3)]
    roles += ["weight_hr"] * (count % 2)
    names = [f"{role}_l0{suffix}" for suffix in ("", "_reverse")[:directions] for role in roles]
    if all(it.node.kind == "splat" and not it.node.settings["number"] for it in state):
        state = []  # the weights' gradient then reads y in place
    first = len(x.graph.nodes)
    named = dict(zip(names, weights, strict=True))
    # The op's results have their types before the steps' bound is known.
    y, finals = NETWORKS[mode](x, named, list(state), wide_states=True)
    made = (Tensor(x.graph, position) for position in range(first, len(x.graph.nodes)))
    (primitive,) = (it for it in made if it.node.kind == "rnn")
    return [y, *finals] if isinstance(finals, tuple) else [y, finals], primitive


def _recall(primitive: Tensor, known: Mapping[int, Tensor]) -> None:
    """`known` has results by their numbers, from nodes ahead of the primitive."""
    nodes = primitive.graph.nodes
    for position, node in enumerate(nodes[primitive.position :], primitive.position):
        is_result = node.kind == "result" and node.operands == (primitive.position,)
        if is_result and (given := known.get(node.settings["number"])) is not None:
            nodes[position] = replace(node, kind="detach", operands=(given.position,), settings={})


OPS: dict[str, Callable[..., Any]] = {"rnn": forward, "rnn_backward": backward}
