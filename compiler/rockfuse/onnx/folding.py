"""Nodes that need no kernel: those on constants, and arithmetic on shapes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from rockfuse.onnx import formulas, opsets
from rockfuse.onnx.formulas import Formula, NoFormulaError, less, on_whole
from rockfuse.onnx.values import Known, Node, Sizes, is_open
from rockfuse_dialects.sizes import Size, maximum, minimum, product
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import Array, DType

# Larger arrays that hold an open size are left to kernels.
_MAX_SIZES = 4096

# Ops that only move elements, and which of their inputs they take them from.
_MOVES = {
    **dict.fromkeys(
        """Compress Expand Flatten Gather GatherElements GatherND Identity Reshape ReverseSequence
        Slice Split Squeeze Tile Transpose Unsqueeze""".split(),
        slice(0, 1),
    ),
    **dict.fromkeys(["Pad", "Scatter", "ScatterElements", "ScatterND"], slice(0, 3, 2)),
    "Concat": slice(None),
}


def _across(function: Callable[[Size, Size], Size]) -> Callable[..., Formula]:
    return on_whole(lambda *operands: functools.reduce(function, operands))


def _power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or not 0 <= exponent < 64:
        raise NoFormulaError(f"{base} to the power of {exponent} is no polynomial")
    return product([base] * exponent)


def _sum(*operands: Formula) -> Formula:
    """Only integers add up in any order."""
    return formulas.add(*operands) if len(operands) == 2 else _across(operator.add)(*operands)


def _no_rule(*operands: Formula) -> Formula:
    raise NoFormulaError("the result is no polynomial")


# Elementwise ops. `_apply` has those that also depend on the type or on attributes.
_RULES: dict[str, Callable[..., Formula]] = {
    "Add": formulas.add,
    "Sub": lambda a, b: formulas.add(a, formulas.negated(b)),
    "Neg": formulas.negated,
    "Mul": on_whole(operator.mul),
    "Div": formulas.integer_quotient,
    "Pow": on_whole(_power),
    "Sum": _sum,
    "Min": _across(minimum),
    "Max": _across(maximum),
    "Abs": on_whole(formulas.magnitude),
    "Relu": on_whole(lambda a: maximum(a, 0)),
    "Sign": on_whole(lambda a: maximum(minimum(a, 1), -1)),
    "Floor": formulas.floor,
    "Ceil": formulas.ceil,
    "Round": formulas.nearest,
    "Equal": formulas.is_equal,
    "Less": on_whole(less),
    "Greater": on_whole(lambda a, b: less(b, a)),
    "LessOrEqual": on_whole(lambda a, b: less(a, b + 1)),
    "GreaterOrEqual": on_whole(lambda a, b: less(b, a + 1)),
    "Not": on_whole(lambda a: 1 - a),
    "And": _across(minimum),
    "Or": _across(maximum),
    "Xor": on_whole(lambda a, b: a + b - 2 * a * b),
    "Where": on_whole(lambda condition, a, b: b + condition * (a - b)),
    **dict.fromkeys("Cast CastLike Clip Exp Log Mod Reciprocal Sqrt".split(), _no_rule),
}
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}


def evaluate(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    """The node's results on these inputs, by ONNX's reference where that keeps to the standard."""
    kind, x = node.proto.op_type, arrays[0] if arrays else None
    if kind == "Constant" and (value := node.get("value")) is not None:
        return [value]
    if x is None:
        return _by_reference(node, arrays)
    if kind == "Unsqueeze":  # it inserts the axes of old opsets one by one
        return [np.expand_dims(x, node.numbers(1, "axes"))]
    if kind == "Squeeze":  # it takes an empty list for no axes, and not for all
        return [x.squeeze(tuple(node.numbers(1, "axes", [])) or None)]
    if kind == "Slice" and node.opset >= 10:  # it does not clamp a start before the first element
        starts = node.numbers(1)
        firsts = [-x.shape[axis] for axis in node.numbers(3) or range(len(starts))]
        return _by_reference(node, [x, np.maximum(starts, firsts), *arrays[2:]])
    if kind == "Hardmax" and node.opset < 13:  # it does not flatten the axes from `axis` on
        rows = x.reshape(math.prod(x.shape[: node.get("axis", 1)]), -1)
        peaks = np.arange(rows.shape[1]) == rows.argmax(1, keepdims=True)
        return [peaks.astype(x.dtype).reshape(x.shape)]
    return _by_reference(node, arrays)


def _by_reference(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    names = ["" if array is None else f"x{number}" for number, array in enumerate(arrays)]
    outputs = [f"y{number}" for number in range(len(node.proto.output))]
    proto = onnx.NodeProto(op_type=node.proto.op_type, input=names, output=outputs)
    proto.attribute.extend(own for own in node.proto.attribute if not own.name.startswith("__"))
    feeds = {name: array for name, array in zip(names, arrays, strict=True) if name}
    # The evaluator heeds the opset of a graph, but not that of a lone node.
    ends = (list(map(helper.make_empty_tensor_value_info, group)) for group in (feeds, outputs))
    graph = helper.make_graph([proto], "folded", *ends)
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feeds)
    except Exception as error:
        raise Error(f"cannot be folded: {error.__cause__ or error}") from error
    return list(map(np.asarray, results))


def on_sizes(node: Node) -> list[tuple[Array, DType]] | None:
    """The elements and the type of each result of a node on `Sizes`, or None if it has no rule."""
    kind = node.proto.op_type
    given = [value for value in node.inputs if isinstance(value, Known | Sizes)]
    if any(value.array.size > _MAX_SIZES for value in given):
        return None
    if kind in _MOVES and node.get("reduction", "none") == "none":
        return _move(node)
    if kind in _RULES:
        return [_map(node, given[:1] if kind == "CastLike" else given)]
    if kind in _REDUCTIONS and len(given[0].shape) < 2 and not _steered(node, [0]):
        return [_reduce(node, given[0])]
    return None


def _steered(node: Node, sources: Sequence[int]) -> bool:
    """Whether an open size is among the indices, axes or counts."""
    others = (value for number, value in enumerate(node.inputs) if number not in sources)
    return any(isinstance(value, Sizes) for value in others)


def _stand_ins(node: Node) -> list[Array | None]:
    """The inputs with a 1 for each open element. What such an element touches must be replaced."""

    def stand_in(value: Any) -> Array | None:
        if isinstance(value, Sizes):
            return np.where(is_open(value.array), 1, value.array).astype(value.dtype)
        return None if value is None else value.array

    return list(map(stand_in, node.inputs))


def _move(node: Node) -> list[tuple[Array, DType]] | None:
    """Runs the op on the elements' places in a pool. Place 0 holds the zero that Pad adds."""
    sources = range(len(node.inputs))[_MOVES[node.proto.op_type]]
    if _steered(node, sources) or node.get("value"):
        return None
    arrays, pool = _stand_ins(node), [0]
    for number in sources:
        if isinstance(value := node.inputs[number], Known | Sizes):
            arrays[number] = (np.arange(value.array.size) + len(pool)).reshape(value.array.shape)
            pool += value.array.ravel().tolist()
            dtype = value.dtype
    elements = np.array(pool, object)
    return [
        (elements[places.ravel()].reshape(places.shape), dtype) for places in evaluate(node, arrays)
    ]


def _map(node: Node, operands: Sequence[Known | Sizes]) -> tuple[Array, DType]:
    (plain,) = evaluate(node, _stand_ins(node))
    dtype = opsets.result_type(node, 0) or plain.dtype
    columns = [np.broadcast_to(value.array.astype(object), plain.shape) for value in operands]
    elements = plain.astype(dtype).astype(object)
    for place in np.argwhere(functools.reduce(np.logical_or, map(is_open, columns))):
        own = [column[tuple(place)] for column in columns]
        elements[tuple(place)] = _element(node, node.proto.op_type, own, dtype)
    return elements, dtype


def _reduce(node: Node, operand: Known | Sizes) -> tuple[Array, DType]:
    (plain,) = evaluate(node, _stand_ins(node))
    if plain.size != 1:
        return operand.array, operand.dtype
    kind = _REDUCTIONS[node.proto.op_type]
    total = functools.reduce(
        lambda a, b: _element(node, kind, [a, b], operand.dtype), operand.array.ravel().tolist()
    )
    return np.full(plain.shape, total, object), operand.dtype


def _element(node: Node, kind: str, operands: list[Any], dtype: DType) -> Any:
    """One element of a result: a size, a `Formula` if it is more than that, or else None."""
    if kind == "Where" and isinstance(operands[0], int):
        return operands[1] if operands[0] else operands[2]
    try:
        given = list(map(Formula.of, operands))
        result = formulas.held(_apply(node, kind, given, dtype), dtype)
        result = result.needing(*(need for operand in given for need in operand.needs))
    except NoFormulaError:
        return None
    return result.above if result.is_whole and not result.needs else result


def _apply(node: Node, kind: str, operands: list[Formula], dtype: DType) -> Formula:
    first, is_real = operands[0], dtype.kind not in "biu"
    if kind in ("Mul", "Div") and is_real:
        return formulas.scaled(first, operands[1], dtype, divides=kind == "Div")
    if kind == "Mod":
        return formulas.remainder(first, operands[1], truncates=bool(node.get("fmod")))
    if kind.startswith("Cast"):
        if dtype == dtypes.BOOL:
            return Formula(1 - formulas.equal(first.whole, 0))
        if not is_real:
            return formulas.trunc(first)
        if not first.error or node.inputs[0].dtype == dtype:  # type: ignore[union-attr]
            return first
    if kind == "Clip" and node.opset >= 11:
        size, limits = first.whole, iter(operands[1:])
        for number, limit in ((1, maximum), (2, minimum)):
            size = size if node.value(number) is None else limit(size, next(limits).whole)
        return Formula(size)
    return _RULES[kind](*operands)
