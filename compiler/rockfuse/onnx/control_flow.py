"""If, Loop and Scan: folded where the path is known at import, and otherwise host steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import onnx

import rockfuse as rf
from rockfuse.graph import control
from rockfuse.graph.graph import Graph
from rockfuse.graph.operation import axis_of, fixed
from rockfuse.graph.primitives import agree_along, plainest
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.formulas import less
from rockfuse.onnx.values import Known, Node, Sizes, Unsigned, Value, as_tensor, of_elements
from rockfuse_dialects.sizes import Condition, Size, at_typical, lowest, maximum, minimum
from rockfuse_runtime import Error, dtypes

# A loop that is known to end within so many iterations is unrolled, and then fuses across them.
_MAX_UNROLLED = 32
_TRUE = Known(np.array(True))

# Imports a subgraph on these arguments, and gives its results.
Subgraph = Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class _Results:
    """Of an iteration, or of all."""

    goes_on: Value
    carried: Sequence[Value]
    rows: Sequence[Value]


# Takes the iteration's number, and the carried values.
_Body = Callable[[Size, Sequence[Value]], _Results]


def _if(n: Node, subgraph: Subgraph) -> list[Value]:
    arms, given = (n.get("else_branch"), n.get("then_branch")), n.inputs[0]
    assert given is not None
    condition, is_shape = _as_size(given, n.graph, "condition", 1), _is_shape(given)
    if isinstance(condition, int):
        return subgraph(arms[bool(condition)], [])
    results: list[Value] = []

    def arm(body: onnx.GraphProto) -> list[Tensor]:
        results[:] = subgraph(body, [])
        if is_shape and any(isinstance(result, Known | Sizes) for result in results):
            raise Error("later nodes may need these values at import")
        return [as_tensor(result, n.graph) for result in results]

    try:
        joined = control.branch(n.graph, condition, lambda: arm(arms[1]), lambda: arm(arms[0]))
        return _typed(joined, results)
    except Error:
        if not is_shape:
            raise
    # Exporters write an If for `squeeze`, whose branches differ in rank.
    taken = at_typical(condition)
    reason = f"If node {n.proto.name!r} is compiled for the branch that typical sizes take"
    n.graph.require(Condition(condition, "==", taken, reason))
    return subgraph(arms[bool(taken)], [])


def _loop(n: Node, subgraph: Subgraph) -> list[Value]:
    limit, starts, initial = n.value(0), n.value(1), _given(n.inputs[2:])

    def body(number: Size, carried: Sequence[Value]) -> _Results:
        counter = of_elements(np.array(number, object), dtypes.INT64)
        goes_on, *results = subgraph(n.get("body"), [counter, _TRUE, *carried])
        return _Results(goes_on, results[: len(carried)], results[len(carried) :])

    most = control.LARGEST if limit is None else _as_size(limit, n.graph, "trips", control.LARGEST)
    done = _repeated(n.graph, most, _TRUE if starts is None else starts, initial, body)
    return [*done.carried, *done.rows]


def _scan(n: Node, subgraph: Subgraph) -> list[Value]:
    if n.opset >= 9:
        return _scanned(n, subgraph, _given(n.inputs))
    if n.value(0) is not None:
        raise Error("sequence_lens, of opset 8, is not supported: convert the model to opset 9")
    given = _given(n.inputs[1:])
    tensors = [as_tensor(value, n.graph) for value in given]
    samples = [
        _scanned(n, subgraph, _typed([tensor[sample] for tensor in tensors], given))
        for sample in range(fixed(tensors[0].shape[0], "in opset 8, the batch"))
    ]
    return [_stacked(n.graph, results) for results in zip(*samples, strict=True)]


def _scanned(n: Node, subgraph: Subgraph, given: Sequence[Value]) -> list[Value]:
    count = n.get("num_scan_inputs")
    if not 1 <= count <= len(given):
        raise Error(f"num_scan_inputs is {count}, but it has {len(given)} inputs")
    initial, scanned = given[:-count], given[-count:]
    backwards = n.get("scan_input_directions") or n.get("directions") or [0] * count
    sequences = []
    for value, axis, reverse in zip(
        scanned, n.get("scan_input_axes") or [0] * count, backwards, strict=True
    ):
        x = as_tensor(value, n.graph)
        axis = axis_of(axis, x.ndim)
        x = x.permute(axis, *(other for other in range(x.ndim) if other != axis))
        sequences.append(x.flip(0) if reverse else x)
    length = plainest(*(x.shape[0] for x in sequences))
    sequences = [agree_along(x, {0: length}, "a Scan's inputs need one length") for x in sequences]

    def body(number: Size, carried: Sequence[Value]) -> _Results:
        rows = _typed([x[number] for x in sequences], scanned)
        results = subgraph(n.get("body"), [*carried, *rows])
        return _Results(_TRUE, results[: len(carried)], results[len(carried) :])

    done, outputs = _repeated(n.graph, length, _TRUE, initial, body), []
    zeros = [0] * len(done.rows)
    for value, axis, reverse in zip(
        done.rows,
        n.get("scan_output_axes") or zeros,
        n.get("scan_output_directions") or zeros,
        strict=True,
    ):
        y = as_tensor(value, n.graph)
        y, axis = y.flip(0) if reverse else y, axis_of(axis, y.ndim)
        outputs.append(y.permute(*range(1, axis + 1), 0, *range(axis + 1, y.ndim)))
    return [*done.carried, *_typed(outputs, done.rows)]


def _repeated(
    graph: Graph, most: Size, starts: Value, initial: Sequence[Value], body: _Body
) -> _Results:
    if isinstance(most, int) and (unrolled := _unrolled(graph, most, starts, initial, body)):
        return unrolled
    last = _Results(_TRUE, (), ())

    def iteration(number: Size, carried: Sequence[Tensor]) -> control.Iteration:
        nonlocal last
        # That it stays under the limit is what proves a slice at it to be one row long.
        within = minimum(number, most - 1) if lowest(most) >= 1 else number
        last = body(within, _typed(carried, initial))
        carried, rows = ([as_tensor(it, graph) for it in own] for own in (last.carried, last.rows))
        wants_more = _as_size(last.goes_on, graph, "condition", 1)
        return control.Iteration(minimum(wants_more, less(number + 1, most)), carried, rows)

    runs = minimum(_as_size(starts, graph, "condition", 1), less(0, most))
    firsts = [as_tensor(value, graph) for value in initial]
    carried, rows = control.loop(graph, runs, firsts, iteration, most)
    if _is_true(starts) and _is_true(last.goes_on):
        rows = [agree_along(own, {0: most}, "a loop must run to its end") for own in rows]
    return _Results(_TRUE, _typed(carried, initial), _typed(rows, last.rows))


def _unrolled(
    graph: Graph, most: int, starts: Value, initial: Sequence[Value], body: _Body
) -> _Results | None:
    """None if the end is not known or is far, or if there is no row to tell the rows' shape."""
    if _MAX_UNROLLED < most < control.LARGEST:
        return None
    done, rows = _Results(starts, initial, ()), list[Sequence[Value]]()
    while len(rows) < most and _is_true(done.goes_on):
        if len(rows) == _MAX_UNROLLED:
            return None
        done = body(len(rows), done.carried)
        rows.append(done.rows)
    if not rows or (len(rows) < most and not isinstance(done.goes_on, Known)):
        return None
    return _Results(_TRUE, done.carried, [_stacked(graph, own) for own in zip(*rows, strict=True)])


def _stacked(graph: Graph, rows: Sequence[Value]) -> Value:
    if all(isinstance(row, Known) for row in rows):
        return Known(np.stack([row.array for row in rows if isinstance(row, Known)]))
    return _typed([rf.stack([as_tensor(row, graph) for row in rows])], rows[:1])[0]


def _as_size(value: Value, graph: Graph, stem: str, most: int) -> Size:
    """A scalar, held to the range from 0 to `most`. It is read back unless shapes tell it."""
    if _is_shape(value):
        (element,) = value.array.ravel().tolist()
        return maximum(minimum(int(element) if isinstance(element, int) else element, most), 0)
    scalar = as_tensor(value, graph).reshape(()).to(dtypes.INT64)
    return control.read_size(scalar.clamp(0, most), stem, most, usual=_MAX_UNROLLED)


def _is_shape(value: Value) -> TypeGuard[Known | Sizes]:
    return isinstance(value, Known) or (isinstance(value, Sizes) and value.at_run_time is None)


def _is_true(value: Value) -> bool:
    return isinstance(value, Known) and bool(value.array.all())


def _given(values: Sequence[Value | None]) -> list[Value]:
    if any(value is None for value in values):
        raise Error("only its first inputs may be left out")
    return [value for value in values if value is not None]


def _typed(tensors: Sequence[Tensor], like: Sequence[Value]) -> list[Value]:
    pairs = zip(tensors, like, strict=True)
    return [Unsigned(tensor) if own.dtype == dtypes.UINT8 else tensor for tensor, own in pairs]


OPS: dict[str, Callable[[Node, Subgraph], list[Value]]] = {"If": _if, "Loop": _loop, "Scan": _scan}
