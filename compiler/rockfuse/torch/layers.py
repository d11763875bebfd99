"""A recurrent layer as two PyTorch ops of our own, which `aten/recurrent.py` converts.

`x` is (steps, batch, width), and a state is (directions, batch, width). The weights are in
torch.nn's order. Without a state, the layer starts from zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rockfuse.torch import standalone
from rockfuse.torch.aten import recurrent


def network(
    mode: str,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: int,
    directions: int,
    dropout: float,
) -> list[Tensor]:
    """The last layer's output, and the final states of all."""
    count, finals = len(weights) // layers, []
    for number in range(layers):
        x = torch.dropout(x, dropout, True) if number and dropout else x
        own = list(weights[number * count : (number + 1) * count])
        first = [it[number * directions : (number + 1) * directions] for it in state]
        x, *others = rnn(x, own, first if layers > 1 else list(state), mode, directions)
        finals.append(others[: _states(mode)])
    return [x, *(torch.cat(it) if layers > 1 else it[0] for it in zip(*finals, strict=True))]


def autocast(tensors: Sequence[Tensor]) -> list[Tensor]:
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    return [it.to(torch.get_autocast_dtype(kind)) for it in tensors]


def _states(mode: str) -> int:
    return 2 if mode == "LSTM" else 1


def _forward(
    x: Tensor, weights: list[Tensor], state: list[Tensor], mode: str, directions: int
) -> list[Tensor]:
    """The output, the final states, and what else the backward pass reads."""
    arguments = [x, weights, state, mode, directions]
    return standalone.run(recurrent.forward, arguments, ["tb", "", ".b"])


def _gradients(
    dy: Tensor,
    d_finals: list[Tensor],
    kept: list[Tensor],
    x: Tensor,
    weights: list[Tensor],
    state: list[Tensor],
    mode: str,
    directions: int,
    of_state: bool,
) -> list[Tensor]:
    """Those of `x`, the weights, and if `of_state` the state. `kept` starts with the output."""
    arguments = [dy, d_finals, kept, x, weights, state, mode, directions, of_state]
    return standalone.run(recurrent.backward, arguments, ["tb", ".b", "tb", "tb", "", ".b"])


def _empty_results(
    x: Tensor, weights: list[Tensor], state: list[Tensor], mode: str, directions: int
) -> list[Tensor]:
    steps, batch = x.shape[:2]
    gates = {"LSTM": 4, "GRU": 3}.get(mode, 1)
    hidden, width = weights[1].shape[0] // gates, weights[1].shape[1]

    def sequence(rows: int, units: int, dtype: torch.dtype = x.dtype) -> Tensor:
        return x.new_empty((steps, batch, directions, rows, units), dtype=dtype)

    finals = [x.new_empty((directions, batch, it)) for it in (width, hidden)[: _states(mode)]]
    # As the cells keep them: an LSTM's past c, the gates' sums, and a projection's.
    kept = [sequence(1, hidden, torch.float32)] if mode == "LSTM" else []
    kept.append(sequence(gates + (mode == "GRU"), hidden))
    kept += [sequence(1, width)] if len(weights) // directions % 2 else []
    return [x.new_empty((steps, batch, directions * width)), *finals, *kept]


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    x, weights, state, _, _, of_state = arguments[3:]
    return [it.new_empty(it.shape) for it in (x, *weights, *(state if of_state else []))]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weights, state, mode, directions = inputs
    kept = output[1 + _states(mode) :]
    ctx.mark_non_differentiable(*kept)
    ctx.save_for_backward(x, *weights, *state, output[0], *kept)
    ctx.counts = len(weights), len(state)
    ctx.settings = mode, directions, any(it.requires_grad for it in state)


def _backward(ctx: Any, seeds: Sequence[Tensor]) -> tuple[Any, ...]:
    (x, *saved), (count, states) = ctx.saved_tensors, ctx.counts
    weights, state, kept = saved[:count], saved[count : count + states], saved[count + states :]
    d_finals = list(seeds[1 : 1 + _states(ctx.settings[0])])
    dx, *others = rnn_backward(seeds[0], d_finals, kept, x, weights, state, *ctx.settings)
    return dx, others[:count], others[count:] or [None] * states, None, None


rnn = torch.library.custom_op("rockfuse::rnn", _forward, mutates_args=())
rnn_backward = torch.library.custom_op("rockfuse::rnn_backward", _gradients, mutates_args=())
rnn.register_fake(_empty_results)
rnn_backward.register_fake(_empty_gradients)
rnn.register_autograd(_backward, setup_context=_keep)
