"""Any graph, evaluated in float64 by NumPy: what a compiled program is checked against."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from rockfuse.graph import pointwise
from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Node, ancestors
from rockfuse.graph.numpy_views import apply_view, concrete
from rockfuse.graph.ports import port_of, symbols_of
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.transforms import View
from rockfuse_runtime import binding, dtypes
from rockfuse_runtime.dtypes import Array, DType

_COMBINE: dict[str, Any] = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}


def reference(
    graph: Graph, inputs: Mapping[str, Any], state: MutableMapping[str, Array] | None = None
) -> dict[str, Array]:
    """The graph's outputs. Floats are float64, and are rounded only by an explicit cast.

    Parameters come from `state` where it has them, and their updates are written to it.
    """
    state = {} if state is None else state
    network = graph.network()
    ports = [port_of(network, terminal) for terminal in network.inputs]
    binding.check_names("input", inputs, ports, all_needed=True)
    sizes: dict[str, int] = {}
    given = {}
    for port in ports:
        label, array = f"input {port.name!r}", np.asarray(inputs[port.name])
        binding.match_shape(label, port, array.shape, symbols_of(network), sizes)
        given[port.name] = binding.convert(label, port, array)

    wanted = {terminal.node for terminal in (*network.outputs, *network.updates)}
    order = ancestors(network.nodes, wanted)
    last_use = {operand: user for user in order for operand in network.nodes[user].operands}
    values: dict[int, Array] = {}
    for position in order:
        node = network.nodes[position]
        if node.kind in ("input", "constant", "parameter"):
            known = {"input": given, "constant": graph.weights, "parameter": state}[node.kind]
            name = node.settings["name"]
            data = known[name] if name in known else graph.weights[node.settings["start"]]
            values[position] = np.asarray(data).astype(working_type(node.dtype))
            continue
        operands = [values[operand] for operand in node.operands]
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
        case "detach":
            return operands[0]
        case "gather":
            source, rows = operands
            inside = (rows >= 0) & (rows < source.shape[1])
            taken = np.full(shape, settings["fill"], source.dtype)
            taken[inside] = source[np.nonzero(inside)[0], rows[inside]]
            return taken
        case "scatter":
            values, rows = operands
            inside, totals = (rows >= 0) & (rows < shape[1]), np.zeros(shape, values.dtype)
            np.add.at(totals, (np.nonzero(inside)[0], rows[inside]), values[inside])
            return totals
        case "view":
            view = View(nodes[node.operands[0]].shape, settings["chain"])
            return apply_view(operands[0], view, sizes)
        case "convert":
            return operands[0].astype(node.dtype) if settings["rounds"] else operands[0]
        case "elementwise":
            return pointwise.FUNCTIONS[settings["function"]].evaluate(*operands)
        case "reduce":
            combine, axes = settings["combine"], tuple(range(-settings["axes"], 0))
            return _COMBINE[combine](
                operands[0], axes, initial=pointwise.neutral(combine, node.dtype)
            )
    first, second = (operand.astype(np.float64, copy=False) for operand in operands)
    if node.kind == "gemm":
        return first @ second.swapaxes(1, 2)
    return convolve(node.kind, settings["geometry"], shape, first, second)


def convolve(
    kind: str, geometry: Geometry, shape: tuple[int, ...], first: Array, second: Array
) -> Array:
    """One of the three convolution primitives, on float64 operands."""
    if 0 in first.shape or 0 in second.shape:
        return np.zeros(shape)
    directions = {
        "conv": _forward,
        "conv_bwd_data": _backward_data,
        "conv_bwd_weight": _backward_weight,
    }
    return directions[kind](first, second, geometry, shape)


def _forward(x: Array, w: Array, geometry: Geometry, shape: tuple[int, ...]) -> Array:
    y, filters = np.zeros(shape), _by_group(w, 0, geometry)
    for tap, pixels, positions in _taps(geometry, x.shape, w.shape, shape):
        patch, target = _by_group(x[pixels], 1, geometry), y[positions]
        target += (filters[tap] @ patch.reshape(*patch.shape[:3], -1)).reshape(target.shape)
    return y


def _backward_data(dy: Array, w: Array, geometry: Geometry, shape: tuple[int, ...]) -> Array:
    dx, filters = np.zeros(shape), _by_group(w, 0, geometry).swapaxes(1, 2)
    for tap, pixels, positions in _taps(geometry, shape, w.shape, dy.shape):
        patch, target = _by_group(dy[positions], 1, geometry), dx[pixels]
        target += (filters[tap] @ patch.reshape(*patch.shape[:3], -1)).reshape(target.shape)
    return dx


def _backward_weight(dy: Array, x: Array, geometry: Geometry, shape: tuple[int, ...]) -> Array:
    dw = np.zeros(shape)
    for tap, pixels, positions in _taps(geometry, x.shape, shape, dy.shape):
        left, right = (
            np.moveaxis(_by_group(patch, 1, geometry), 0, 2) for patch in (dy[positions], x[pixels])
        )
        left, right = (side.reshape(*side.shape[:2], -1) for side in (left, right))
        dw[tap] = (left @ right.swapaxes(1, 2)).reshape(shape[:2])
    return dw


def _by_group(array: Array, axis: int, geometry: Geometry) -> Array:
    return array.reshape(*array.shape[:axis], geometry.groups, -1, *array.shape[axis + 1 :])


def _taps(
    geometry: Geometry, x: Sequence[int], w: Sequence[int], y: Sequence[int]
) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap of the filter, the pixels of x that it meets, and the positions of y there."""
    for tap in itertools.product(*map(range, w[2:])):
        pixels, positions = [], []
        for axis, stride in enumerate(geometry.strides):
            origin = tap[axis] * geometry.dilations[axis] - geometry.pads_before[axis]
            first = max(0, -(origin // stride))
            stop = min(y[2 + axis], (x[2 + axis] - 1 - origin) // stride + 1)
            positions.append(slice(first, stop))
            pixels.append(slice(origin + first * stride, origin + (stop - 1) * stride + 1, stride))
        if all(span.start < span.stop for span in positions):
            yield (..., *tap), (..., *pixels), (..., *positions)
