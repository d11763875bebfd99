"""ONNX's LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rockfuse as rf
from rockfuse.graph import operation
from rockfuse.graph.ops.recurrent import network
from rockfuse.graph.recurrence.cells import ACTIVATIONS, Activation, Cell, Gru, Lstm, Plain
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node
from rockfuse_runtime import Error
from rockfuse_runtime.errors import unknown

# Each op's usual activations, and where PyTorch's gates are among its own.
_KINDS = {
    "LSTM": (["Sigmoid", "Tanh", "Tanh"], [0, 2, 3, 1]),
    "GRU": (["Sigmoid", "Tanh"], [1, 0, 2]),
    "RNN": (["Tanh"], [0]),
}
# The alpha, and perhaps beta, of the activations that take them from the node's lists.
_PARAMETERS = {
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
}


def _recurrent(n: Node) -> list[Tensor]:
    suffixes = {"forward": [""], "reverse": ["_reverse"], "bidirectional": ["", "_reverse"]}[
        n.choice("direction", "forward", "reverse", "bidirectional")
    ]
    directions, _, hidden = n.inputs[2].shape  # type: ignore[union-attr]
    if (directions, hidden) != (len(suffixes), n.get("hidden_size", hidden)):
        raise Error("direction and hidden_size must agree with the shape of R")
    cells = _cells(n, len(suffixes))
    # Directions share a kernel unless their activations differ.
    groups = [range(len(cells))] if len(set(cells)) == 1 else [range(0, 1), range(1, 2)]
    parts = [_run(n, cells[own[0]], own, suffixes) for own in groups]
    y, *states = (
        rf.cat(list(it), 2 if not i else 0) for i, it in enumerate(zip(*parts, strict=True))
    )
    if n.get("layout"):
        return [y, *(it.transpose(0, 1) for it in states)]
    return [y.transpose(1, 2), *states]


def _run(n: Node, cell: Cell, directions: range, suffixes: Sequence[str]) -> list[Tensor]:
    order, own = _KINDS[n.proto.op_type][1], slice(directions.start, directions.stop)

    def in_order(gates: Tensor, order: Sequence[int] = order) -> Tensor:
        parts = gates.chunk(len(order))
        return rf.cat([parts[it] for it in order])

    weights: dict[str, Tensor] = {}
    for direction in directions:
        given = {"weight_ih": n[1][direction], "weight_hh": n[2][direction]}
        if n[3] is not None:
            given |= dict(zip(["bias_ih", "bias_hh"], n[3][direction].chunk(2), strict=True))
        weights |= {f"{role}_l0{suffixes[direction]}": in_order(it) for role, it in given.items()}
    states = [
        None if it is None else it.transpose(0, n.get("layout", 0))[own] for it in (n[5], n[6])
    ]
    present = [it for it in states if isinstance(it, Tensor)]
    state = (
        [it if isinstance(it, Tensor) else rf.zeros_like(present[0]) for it in states]
        if present
        else None
    )
    peepholes = (
        None
        if n[7] is None
        else rf.stack([in_order(it, [0, 2, 1]).reshape(3, -1) for it in n[7][own]])
    )
    options: dict[str, Any] = {"lengths": n[4], "batch_first": bool(n.get("layout"))}
    name = n.proto.op_type.lower()
    with operation.labelled(name):
        x, weights, state, peepholes = operation.adapted(name, [n[0], weights, state, peepholes])
        y, finals = network(
            cell, x, weights, state and state[: 1 + isinstance(cell, Lstm)], peepholes, **options
        )
    return [y.reshape(*y.shape[:2], len(directions), -1), *finals]


def _cells(n: Node, directions: int) -> list[Cell]:
    usual = _KINDS[n.proto.op_type][0]
    lists = [iter(n.get(it, [])) for it in ("activation_alpha", "activation_beta")]

    def activation(name: str) -> Activation:
        if name not in ACTIVATIONS:
            raise unknown("activation", name, ACTIVATIONS)
        taken = [
            next(values, default)
            for values, default in zip(lists, _PARAMETERS.get(name, ()), strict=False)
        ]
        alpha, beta = [*taken, 0.0, 0.0][:2]
        return name, alpha, beta

    listed = [activation(it.lower()) for it in n.get("activations", usual * directions)]
    cells: list[Cell] = []
    for start in range(0, directions * len(usual), len(usual)):
        shared = (tuple(listed[start : start + len(usual)]), n.get("clip"))
        if n.proto.op_type == "LSTM":
            cells.append(Lstm(*shared, coupled=bool(n.get("input_forget"))))
        else:
            cells.append(
                Gru(*shared, reset_first=not n.get("linear_before_reset"))
                if n.proto.op_type == "GRU"
                else Plain(*shared)
            )
    return cells


OPS: dict[str, Converter] = dict.fromkeys(_KINDS, _recurrent)
