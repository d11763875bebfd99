"""Any graph, evaluated in float64 by NumPy: what a compiled program is checked against."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from rockfuse.graph import numpy_attention, pointwise
from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Network, Node, Region, ancestors
from rockfuse.graph.numpy_convolutions import convolve
from rockfuse.graph.numpy_suppression import suppress
from rockfuse.graph.numpy_views import apply_view, concrete
from rockfuse.graph.ports import input_sizes, open_sizes_in, port_of, requirement_of
from rockfuse_dialects.attention import in_slots
from rockfuse_dialects.sizes import Condition, ceil_div, resolve, symbols_in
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
    shapes = [array.shape for array in arrays]
    sizes = binding.sizes_of(ports, shapes, open_sizes_in(input_sizes(network)), ())
    given = {
        port.name: binding.convert(f"input {port.name!r}", port, array)
        for port, array in zip(ports, arrays, strict=True)
    }

    sources = {"input": given, "constant": graph.weights, "parameter": state}
    ports_out = (*network.outputs, *network.updates)
    whole = Region(tuple(port.node for port in ports_out), network.host_nodes, network.conditions)
    found = map(np.array, _Evaluation(network.nodes, sources).region(whole, {}, sizes))
    outputs = {terminal.name: next(found) for terminal in network.outputs}
    state.update({terminal.name: next(found) for terminal in network.updates})
    return outputs


@dataclass(frozen=True)
class _Evaluation:
    """`sources` has the data of inputs, constants and parameters, by kind and name."""

    nodes: Sequence[Node]
    sources: Mapping[str, Mapping[str, Array]]

    def region(self, region: Region, values: dict[int, Any], sizes: dict[str, int]) -> list[Any]:
        """Its results, given the `values` outside. Its host nodes add to `sizes`."""
        order = ancestors(self.nodes, (*region.results, *region.host_nodes), values)
        order = [position for position in order if position not in values]
        last_use = {operand: user for user in order for operand in self.nodes[user].operands}
        unchecked = _checked(region.conditions, sizes)
        for position in order:
            node = self.nodes[position]
            values[position] = self._node(node, [values[at] for at in node.operands], sizes)
            if position in region.host_nodes:
                unchecked = _checked(unchecked, sizes)
            for operand in set(node.operands) - set(region.results):
                if last_use[operand] == position:
                    del values[operand]
        return [values[position] for position in region.results]

    def _node(self, node: Node, operands: list[Any], sizes: dict[str, int]) -> Any:
        settings = node.settings
        match node.kind:
            case "input" | "constant" | "parameter":
                known, name = self.sources[node.kind], settings["name"]
                data = known[name] if name in known else self.sources["constant"][settings["start"]]
                return np.asarray(data).astype(working_type(node.dtype))
            case "rnn":
                return _recur(settings["recurrence"], operands)
            case "attention":
                return _attend(settings, operands, sizes)
            case "read":
                return _set_sizes(node, np.ravel(operands[0]).tolist(), sizes)
            case "branch":
                arm, own = int(not resolve(settings["condition"], sizes)), dict(sizes)
                outside = dict(zip(node.operands, operands, strict=True))
                results = self.region(settings["arms"][arm], outside, own)
                _set_sizes(node, concrete(settings["values"][arm], own), sizes)
                return results
            case "loop":
                return self._loop(node, operands, sizes)
        return evaluate(self.nodes, node, operands, sizes)

    def _loop(self, node: Node, operands: list[Any], sizes: dict[str, int]) -> list[Array]:
        carried, (before, after) = node.settings["carried"], node.settings["values"]
        count, iterations = len(carried), []
        current, outside = operands[:count], dict(zip(node.operands, operands, strict=True))
        _set_sizes(node, concrete(before, sizes), sizes)
        while resolve(node.settings["condition"], sizes):
            own, values = dict(sizes), outside | dict(zip(carried, current, strict=True))
            iterations.append(self.region(node.settings["body"], values, own))
            current = iterations[-1][:count]
            _set_sizes(node, concrete(after, own), sizes)
        stacked = (
            np.array([results[number] for results in iterations], working_type(dtype)).reshape(
                concrete(shape, sizes)
            )
            for number, (shape, dtype) in enumerate(node.settings["results"][count:], count)
        )
        return [*current, *stacked]


def _set_sizes(node: Node, values: Sequence[int], sizes: dict[str, int]) -> None:
    for size, value in zip(open_sizes_in(node.settings["sizes"]), values, strict=True):
        if objection := size.objection(value):
            raise Error(f"the data gives {size.name} = {value}, but {objection}")
        sizes[size.name] = value


def _checked(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> list[Condition]:
    """Gives those that have to wait for a size."""
    waiting = []
    for condition in conditions:
        if all(symbol.name in sizes for symbol in symbols_in([condition.left, condition.right])):
            requirement_of(condition).check(sizes)
        else:
            waiting.append(condition)
    return waiting


def working_type(dtype: DType) -> DType:
    return np.dtype(np.float64) if dtypes.is_float(dtype) or dtype in dtypes.FLOAT8 else dtype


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
        case "detach" | "recall" | "derived":
            return operands[-1]
        case "trellis":
            return _trellis(*operands)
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
        case "suppress":
            return suppress(operands[0], operands[1], operands[2], shape[1])
        case "sort":
            order = np.argsort(operands[0] >> settings["bits"].start, stable=True)
            return np.take_along_axis(operands[0], order, 1)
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
        case "quantize":
            return _quantized(node, *operands)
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


def _quantized(node: Node, x: Array, scale: Array, zero: Array) -> Array:
    """The quotient is rounded to float32, as ONNX has it."""
    ratios = x.astype(np.float32) / scale.astype(np.float32)
    if node.dtype == dtypes.INT8:
        return np.clip(np.rint(ratios) + zero, -128, 127)
    largest = float(ml_dtypes.finfo(node.dtype).max) if node.settings["saturates"] else np.inf
    return np.clip(ratios + zero.astype(np.float32), -largest, largest).astype(node.dtype)


def _bin_sums(x: Array, axis_and_count: tuple[int, int]) -> Array:
    axis, count = axis_and_count
    size, rows = x.shape[axis], np.moveaxis(x, axis, 0)
    spans = ((i * size // count, ceil_div((i + 1) * size, count)) for i in range(count))
    return np.stack([rows[start:stop].sum(0) for start, stop in spans], axis)


def _trellis(emissions: Array, skips: Array, row: Array) -> Array:
    arrivals = np.empty(emissions.shape)
    for step in range(emissions.shape[1]):
        padded = np.pad(row, ((0, 0), (2, 0)), constant_values=-np.inf)
        moves = [row, padded[:, 1:-1], np.where(skips, padded[:, :-2], -np.inf)]
        arrivals[:, step] = np.logaddexp.reduce(moves)
        row = arrivals[:, step] + emissions[:, step]
    return arrivals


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
