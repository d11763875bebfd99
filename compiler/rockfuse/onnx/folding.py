"""Nodes that need no kernel: those on constants, and arithmetic on shapes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from rockfuse.onnx import formulas, opsets
from rockfuse.onnx.formulas import Formula, NoFormulaError, Polynomial
from rockfuse.onnx.values import Known, Node, Sizes, is_open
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


def _across(function: Callable[[Formula, Formula], Formula]) -> Callable[..., Formula]:
    return lambda *operands: functools.reduce(function, operands)


def _power(base: Formula, exponent: Formula) -> Formula:
    if not isinstance(exponent, int) or not 0 <= exponent < 64:
        raise NoFormulaError(f"{base} to the power of {exponent} is no polynomial")
    return math.prod([base] * exponent)


def _no_rule(*operands: Formula) -> Formula:
    raise NoFormulaError(f"the result for {operands} is no polynomial")


# Elementwise ops on whole numbers. Div, Mod and Cast also depend on the type and on attributes.
_RULES: dict[str, Callable[..., Formula]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Pow": _power,
    "Div": formulas.truncating_divide,
    "Mod": formulas.remainder,
    "Sum": _across(operator.add),
    "Min": _across(formulas.minimum),
    "Max": _across(formulas.maximum),
    "Abs": lambda a: formulas.maximum(a, -a),
    "Relu": lambda a: formulas.maximum(a, 0),
    "Sign": lambda a: formulas.less(0, a) - formulas.less(a, 0),
    "Equal": formulas.equal,
    "Less": formulas.less,
    "Greater": lambda a, b: formulas.less(b, a),
    "LessOrEqual": lambda a, b: not formulas.less(b, a),
    "GreaterOrEqual": lambda a, b: not formulas.less(a, b),
    **dict.fromkeys(["Cast", "CastLike", "Ceil", "Floor", "Round"], lambda a: a),
    **dict.fromkeys("And Clip Exp Log Not Or Reciprocal Sqrt Where Xor".split(), _no_rule),
}
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}


def evaluate(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    """The node's results on these inputs, by ONNX's reference where that keeps to the standard."""
    kind, x = node.proto.op_type, arrays[0] if arrays else None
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
    """One element of a result, or None if it has no formula that `dtype` holds exactly."""
    if kind == "Where":
        condition, chosen, other = operands
        if condition is None:
            return chosen if chosen == other else None
        return chosen if condition else other
    try:
        result = _apply(node, kind, operands, dtype)
    except NoFormulaError:
        return None
    low, high = formulas.limits(result)
    return result if _whole_range(dtype)[0] <= low and high <= _whole_range(dtype)[1] else None


def _apply(node: Node, kind: str, operands: list[Any], dtype: DType) -> Formula:
    if kind in ("Mul", "Div") and dtypes.is_float(dtype):
        (a, below_a), (b, below_b) = map(_fraction, operands)
        above, below = (a * b, below_a * below_b) if kind == "Mul" else (a * below_b, b * below_a)
        return formulas.exact_divide(above, below)
    whole = [formulas.exact_divide(*_fraction(operand)) for operand in operands]
    if kind.startswith("Cast") and dtype == dtypes.BOOL:
        return not formulas.equal(whole[0], 0)
    if kind == "Mod" and node.get("fmod"):
        return whole[0] - formulas.truncating_divide(*whole) * whole[1]
    if kind == "Clip" and node.opset >= 11:
        rest = iter(whole[1:])
        for number, limit in ((1, formulas.maximum), (2, formulas.minimum)):
            whole[0] = whole[0] if node.value(number) is None else limit(whole[0], next(rest))
        return whole[0]
    return _RULES[kind](*whole)


def _fraction(element: Any) -> tuple[Formula, int]:
    if isinstance(element, Polynomial):
        return element, 1
    if element is None or not math.isfinite(element):
        raise NoFormulaError(f"{element} has no formula")
    return (element if isinstance(element, int) else float(element)).as_integer_ratio()


def _whole_range(dtype: DType) -> tuple[int, int]:
    """The type holds every integer from the first to the second."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtypes.is_float(dtype):
        largest = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        return -largest, largest
    return (0, 1) if dtype == dtypes.BOOL else (1, 0)
