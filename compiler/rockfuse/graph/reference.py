"""Any graph, evaluated in float64 by NumPy: what a compiled program is checked against."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rockfuse.graph import numpy_attention, pointwise
from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Network, Node, ancestors
from rockfuse.graph.numpy_convolutions import convolve
from rockfuse.graph.numpy_views import apply_view, concrete
from rockfuse.graph.ports import input_sizes, open_sizes_in, port_of, requirement_of
from rockfuse_dialects.attention import in_slots
from rockfuse_dialects.sizes import ceil_div
from rockfuse_dialects.transforms import View
from rockfuse_runtime import Error, binding, dtypes
from rockfuse_runtime.dtypes import Array, DType

_COMBINE: dict[str, Any] = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}
_UFUNCS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def reference(
    graph: Graph, inputs: Mapping[str, Any], state: MutableMapping[str, Array] | None = None
) -> dict[str, Array]:
    """The graph's outputs. Floats are float64, and are rounded only by an explicit cast.

    Parameters come from `state` where it has them, and their updates are written to it.
    """
    if not isinstance(graph, Graph) or not isinstance(inputs, Mapping):
        raise Error("reference: needs an rf.Graph, and a dictionary of its inputs by name")
    state = {} if state is None else state
    network = graph.network()
    ports = [port_of(network, terminal) for terminal in network.inputs]
    binding.check_names("input", inputs, ports, all_needed=True)
    arrays = [np.asarray(inputs[port.name]) for port in ports]
    sizes = binding.sizes_of(
        ports,
        [array.shape for array in arrays],
        open_sizes_in(input_sizes(network)),
        map(requirement_of, network.conditions),
    )
    given = {
        port.name: binding.convert(f"input {port.name!r}", port, array)
        for port, array in zip(ports, arrays, strict=True)
    }

    wanted = {terminal.node for terminal in (*network.outputs, *network.updates)}
    order = ancestors(network.nodes, wanted)
    last_use = {operand: user for user in order for operand in network.nodes[user].operands}
    values: dict[int, Any] = {}
    for position in order:
        node = network.nodes[position]
        if node.kind in ("input", "constant", "parameter"):
            known = {"input": given, "constant": graph.weights, "parameter": state}[node.kind]
            name = node.settings["name"]
            data = known[name] if name in known else graph.weights[node.settings["start"]]
            values[position] = np.asarray(data).astype(working_type(node.dtype))
            continue
        operands = [values[operand] for operand in node.operands]
        if node.kind == "rnn":
            values[position] = _recur(node.settings["recurrence"], operands)
        elif node.kind == "attention":
            values[position] = _attend(node.settings, operands, sizes)
        else:
            values[position] = evaluate(network.nodes, node, operands, sizes)
        for operand in set(node.operands) - wanted:
            if last_use[operand] == position:
                del values[operand]
    state.update({terminal.name: np.array(values[terminal.node]) for terminal in network.updates})
    return {terminal.name: np.array(values[terminal.node]) for terminal in network.outputs}


def working_type(dtype: DType) -> DType:
    return np.dtype(np.float64) if dtypes.is_float(dtype) else dtype


def evaluate(
    nodes: Sequence[Node], node: Node, operands: Sequence[Array], sizes: Mapping[str, int]
) -> Array:
    """One node, in its working type."""
    with np.errstate(all="ignore"):
        result = _evaluate(nodes, node, operands, sizes)
        return np.asarray(result).astype(working_type(node.dtype), copy=False)


def _evaluate(
    nodes: Sequence[Node], node: Node, operands: Sequence[Array], sizes: Mapping[str, int]
) -> Any:
    settings, shape = node.settings, concrete(node.shape, sizes)
    match node.kind:
        case "splat":
            return np.broadcast_to(np.array(settings["number"], working_type(node.dtype)), shape)
        case "iota":
            return np.arange(shape[0])
        case "size":
            return concrete([settings["size"]], sizes)[0]
        case "result":
            return operands[0][settings["number"]]
        case "detach" | "recall":
            return operands[-1]
        case "gather":
            source, rows = operands[:2]
            inside = (rows >= 0) & (rows < source.shape[1])
            taken = np.full(shape, settings["fill"], source.dtype)
            taken[inside] = source[np.nonzero(inside)[0], rows[inside]]
            return taken
        case "scatter":
            values, rows = operands
            inside, kind = (rows >= 0) & (rows < shape[1]), settings["kind"]
            totals = np.full(shape, pointwise.neutral(kind, node.dtype), values.dtype)
            _UFUNCS[kind].at(totals, (np.nonzero(inside)[0], rows[inside]), values[inside])
            return totals
        case "bin_sums":
            return functools.reduce(
                _bin_sums, list(enumerate(shape))[-settings["rank"] :], operands[0]
            )
        case "view":
            view = View(nodes[node.operands[0]].shape, settings["chain"])
            return apply_view(operands[0], view, sizes)
        case "concat":
            return np.concatenate(operands, settings["axis"])
        case "convert":
            return operands[0].astype(node.dtype) if settings["rounds"] else operands[0]
        case "elementwise":
            return pointwise.FUNCTIONS[settings["function"]].evaluate(*operands)
        case "reduce":
            combine, axes = settings["combine"], tuple(range(-settings["axes"], 0))
            if combine not in _COMBINE:
                return _moment(combine, operands[0], axes)
            return _COMBINE[combine](
                operands[0], axes, initial=pointwise.neutral(combine, node.dtype)
            )
    first, second = (operand.astype(np.float64, copy=False) for operand in operands)
    if node.kind == "gemm":
        return first @ second.swapaxes(1, 2)
    geometry = settings["geometry"]
    before, after = concrete(geometry.pads_before, sizes), concrete(geometry.pads_after, sizes)
    geometry = replace(geometry, pads_before=before, pads_after=after)
    return convolve(node.kind, geometry, shape, first, second)


def _bin_sums(x: Array, axis_and_count: tuple[int, int]) -> Array:
    axis, count = axis_and_count
    size, rows = x.shape[axis], np.moveaxis(x, axis, 0)
    spans = ((i * size // count, ceil_div((i + 1) * size, count)) for i in range(count))
    return np.stack([rows[start:stop].sum(0) for start, stop in spans], axis)


def _moment(kind: str, x: Array, axes: tuple[int, ...]) -> Any:
    """In float64 the mean itself is the pivot, and leaves no offset."""
    mean = x.sum(axes, keepdims=True) / np.prod([x.shape[axis] for axis in axes])
    if kind == "squared_distance":
        return np.square(x - mean).sum(axes)
    return (mean if kind == "pivot" else np.zeros_like(mean)).squeeze(axes)


def _attend(
    settings: Mapping[str, Any], operands: Sequence[Array], sizes: Mapping[str, int]
) -> list[Array]:
    (diagonal,) = concrete([settings["attention"].diagonal], sizes)
    attention = replace(settings["attention"], diagonal=diagonal)
    with np.errstate(all="ignore"):
        return numpy_attention.attend(
            settings["direction"], attention, in_slots(operands, settings["slots"])
        )


def _recur(recurrence: Any, operands: Sequence[Array]) -> list[Array]:
    """The results of an `rnn` node. Within the cell, the batch is an extra last axis."""
    weights, firsts, sequences = recurrence.split(operands)
    by_direction = []
    for direction, reverse in enumerate(recurrence.reverse):
        own, order = [it[direction] for it in weights], slice(None, None, -1 if reverse else 1)
        states, outputs = [np.moveaxis(it[:, direction], 0, -1) for it in firsts], []
        for step in range(len(sequences[0]))[order]:
            given = [np.moveaxis(it[step, :, direction], 0, -1) for it in sequences]
            results = _cell(recurrence.cell, own, [*states, *given])
            states = results[: len(states)]
            outputs.append(results[len(states) :])
        stacked = map(np.stack, zip(*outputs[order], strict=True))
        by_direction.append([np.moveaxis(it, -1, -3) for it in (*states, *stacked)])
    return [np.stack(parts, -3) for parts in zip(*by_direction, strict=True)]


def _cell(cell: Network, weights: Sequence[Array], given: Sequence[Array]) -> list[Array]:
    values = {terminal.node: it for terminal, it in zip(cell.inputs, given, strict=True)}
    batch = given[0].shape[-1:]
    for position, node in enumerate(cell.nodes):
        operands = [values[operand] for operand in node.operands]
        if node.kind == "product":
            values[position] = np.tensordot(weights[node.settings["weights"]], operands[0])
        elif node.kind == "view":
            values[position] = apply_view(
                operands[0], View(operands[0].shape, node.settings["chain"])
            )
        elif node.kind != "input":
            values[position] = evaluate(
                cell.nodes, replace(node, shape=node.shape + batch), operands, {}
            )
    return [values[terminal.node] for terminal in cell.outputs]
