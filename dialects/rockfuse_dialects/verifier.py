"""The checks on `rock` ops that IRDL cannot express."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from mlir import ir

from rockfuse_dialects import attention, attributes, declarations, hints, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.declarations import Declarations, Declared
from rockfuse_dialects.elements import ELEMENTS, is_float
from rockfuse_dialects.rnn import INPUT_ADDED_TO, Rnn
from rockfuse_dialects.sizes import Shape, ShapeError, bound, known_divisor
from rockfuse_dialects.transforms import View


class VerificationError(ValueError):
    """IR that breaks a rule of the dialect."""


def verify(root: ir.Operation, declared: Declarations = declarations.OPS) -> None:
    """Runs MLIR's verifier, and then checks the attributes and the shapes of every op."""
    try:
        root.verify()
    except ir.MLIRError as error:
        raise VerificationError(str(error)) from None
    # The rule of an rnn reads its cell, so all attributes come first.
    ops = list(_walk(root))
    for op, name in ops:
        if name in declared or name.startswith("rock."):
            _check_attributes(op, declared.get(name, {}))
            _check_types(op)
    for op, name in ops:
        if check := _CHECKS.get(name):
            try:
                check(op)
            except (ValueError, KeyError, TypeError, IndexError) as error:
                raise fault(op, error) from None


def fault(op: ir.OpView, reason: object) -> VerificationError:
    """It names the line, for an op that was parsed from text without locations."""
    line = f"line {op.location.start_line}: " if op.location.is_a_file() else ""
    return VerificationError(f"{line}{rock.name_of(op)}: {reason}")


def _walk(op: ir.OpView) -> Iterator[tuple[ir.OpView, str]]:
    """Thread-level code is long, and all upstream's."""
    yield op, (name := rock.name_of(op))
    if name.startswith(("rock.", "func.", "builtin.")):
        for inner in (inner for region in op.regions for block in region for inner in block):
            yield from _walk(inner)


def _check_attributes(op: ir.OpView, declared: Mapping[str, Declared]) -> None:
    for name in op.attributes:
        if name not in declared:
            known = ", ".join(sorted(declared)) or "none"
            raise fault(op, f"unknown attribute {name!r}; it may have: {known}")
        if misfit := _misfit(name, op.attributes[name], declared[name].holds):
            raise fault(op, misfit)


def _check_types(op: ir.OpView) -> None:
    for value in (*op.operands, *op.results):
        if misfit := _misfit_of_type(value.type):
            raise fault(op, misfit)


@lru_cache(maxsize=4096)
def _misfit_of_type(tensor: ir.Type) -> str | None:
    if not isinstance(tensor, ir.RankedTensorType):
        return None
    if str(tensor.element_type) not in ELEMENTS:
        return f"{tensor} has an unknown element type"
    if tensor.encoding is None and not tensor.has_static_shape:
        return f"{tensor} has a size that is neither a number nor a symbol"
    return None


@lru_cache(maxsize=4096)  # a program repeats its attributes, and is verified at each stage
def _misfit(name: str, attribute: ir.Attribute, hint: Any) -> str | None:
    if hint is Any:
        return None
    try:
        value = attributes.decode(attribute)
    except (AttributeError, KeyError, TypeError, ValueError):
        return f"{name} holds what is no number, string, size or transform: {attribute}"
    return next(hints.misfits(name, value, hint), None)


def _expect(what: str, actual: Shape, expected: Shape) -> None:
    if actual != expected:
        raise ShapeError(f"{what} is {actual}, but should be {expected}")


def _same_element(*values: ir.Value) -> None:
    elements = [element_of(value) for value in values]
    if len(set(elements)) > 1:
        raise TypeError(f"element types {elements} differ")


def _transform(op: ir.OpView) -> None:
    _same_element(op.operands[0], op.result)
    view = View(shape_of(op.operands[0]), attributes.get(op, "chain"))
    _expect("the view", shape_of(op.result), view.shape)


def _concat(op: ir.OpView) -> None:
    _same_element(*op.operands, op.result)
    (first, second), axis = map(shape_of, op.operands), attributes.get(op, "axis")
    if axis >= min(len(first), len(second)):
        raise ShapeError(f"{first} and {second} must each have an axis {axis}")
    outer, inner = first[:axis], first[axis + 1 :]
    _expect("the second operand", second, (*outer, second[axis], *inner))
    _expect("the result", shape_of(op.result), (*outer, first[axis] + second[axis], *inner))


def _convolution(op: ir.OpView) -> None:
    _same_element(*op.operands)
    shapes = [shape_of(value) for value in (*op.operands, op.result)]
    x, w, y = (shapes[position] for position in rock.CONVOLUTIONS[rock.name_of(op)])
    geometry = rock.geometry_of(op)
    by_axis = (geometry.strides, geometry.dilations, geometry.pads_before, geometry.pads_after)
    if len(set(map(len, by_axis))) > 1:
        raise ShapeError("strides, dilations and pads must each have an entry for each axis")
    if min((*geometry.strides, *geometry.dilations, geometry.groups)) < 1:
        raise ShapeError("strides, dilations and groups must be at least 1")
    _expect("the output", y, geometry.output_shape(x, w))


def _gemm(op: ir.OpView) -> None:
    _same_element(*op.operands)
    a, b = (shape_of(operand) for operand in op.operands)
    if len(a) != 3 or len(b) != 3:
        raise ShapeError(f"operands {a} and {b} must each have 3 axes")
    _expect("b", b, (a[0], b[1], a[2]))
    _expect("c", shape_of(op.result), (a[0], a[1], b[1]))
    k_limits = attributes.get(op, "k_limits")
    if k_limits and (len(k_limits) != a[0] or max(k_limits) > bound(a[2])):
        raise ShapeError(f"k_limits {k_limits} do not fit a of shape {a}")


def _attention(op: ir.OpView) -> None:
    (settings, operands), direction = rock.attention_of(op), attributes.get(op, "direction")
    query, value = shape_of(operands.query), shape_of(operands.value)
    if len(query) != 5 or len(value) != 5:
        raise ShapeError(f"query {query} and value {value} must each have 5 axes")
    _same_element(*filter(None, (*operands[:3], operands.output_gradient)))
    shapes = attention.operand_shapes(query, value)
    for name, operand, shape in zip(operands._fields, operands, shapes, strict=True):
        if operand is not None:
            _expect(name, shape_of(operand), shape or ())
    for_gradients = (operands.output_gradient, operands.logsumexp, operands.delta)
    if any((operand is None) != (direction == "forward") for operand in for_gradients):
        raise TypeError("gradients, and only they, take output_gradient, logsumexp and delta")
    if not 0 <= settings.dropout < 1 or bool(settings.dropout) != (operands.seeds is not None):
        raise TypeError("dropout must be at least 0 and under 1, and goes with seeds")
    additive = operands.mask is not None and is_float(element_of(operands.mask))
    parts = (attributes.get(op, "parts"),) if "parts" in op.attributes else ()
    expected = attention.result_shapes(direction, query, value, additive)
    if len(op.results) != len(expected):
        raise TypeError(f"it has {len(op.results)} results, but should have {len(expected)}")
    for result, shape in zip(op.results, expected, strict=True):
        _expect("a result", shape_of(result), parts + shape)


def _reduce(op: ir.OpView) -> None:
    source, axes = shape_of(op.operands[0]), attributes.get(op, "axes")
    if not 0 <= axes <= len(source):
        raise ShapeError(f"cannot combine {axes} axes of {source}")
    _expect("the result", shape_of(op.result), source[: len(source) - axes])
    kind, allowed = attributes.get(op, "kind"), (1, 2, 4) if rock.is_moment(op) else (1,)
    if len(op.operands) not in allowed:
        raise TypeError(f"kind {kind} cannot take {len(op.operands)} operands")
    if rock.is_moment(op) and {element_of(op.operands[0]), element_of(op.result)} != {"f32"}:
        raise TypeError(f"kind {kind} is for f32")


def _gather(op: ir.OpView) -> None:
    _same_element(op.operands[0], op.result)
    source, rows = map(shape_of, op.operands)
    if len(source) != 3 or len(rows) != 2 or element_of(op.operands[1]) not in ("i32", "i64"):
        raise ShapeError(f"source {source} must have 3 axes, and rows {rows} 2, of i32 or i64")
    _expect("the batch of the rows", rows[:1], source[:1])
    _expect("the result", shape_of(op.result), (*rows, source[2]))


def _scatter(op: ir.OpView) -> None:
    values, rows = map(shape_of, op.operands)
    if len(values) != 3 or element_of(op.operands[1]) not in ("i32", "i64"):
        raise ShapeError(f"values {values} must have 3 axes, and rows be of i32 or i64")
    _expect("the shape of the rows", rows, values[:2])
    _expect("the result", shape_of(op.result), (values[0], shape_of(op.result)[1], values[2]))


def _segment_reduce(op: ir.OpView) -> None:
    source, edges, _, *order = map(shape_of, op.operands)
    if len(source) != 3 or {element_of(it) for it in op.operands[1:]} != {"i32"}:
        raise ShapeError(f"source {source} must have 3 axes, and the other operands be of i32")
    for shape in (edges, *order):
        _expect("the shape of an operand", shape, (source[0], shape[1]))
    _expect("the result", shape_of(op.result), (*edges, source[2]))


def _search(op: ir.OpView) -> None:
    _same_element(*op.operands)
    ascending, wanted = map(shape_of, op.operands)
    if len(ascending) != 2 or element_of(op.result) != "i32":
        raise ShapeError(f"the rows {ascending} must have 2 axes, and the result be of i32")
    _expect("the shape of what is wanted", wanted, (ascending[0], wanted[1]))
    _expect("the result", shape_of(op.result), wanted)


def _radix_pass(op: ir.OpView) -> None:
    words, counts = (*op.operands, op.result)[:2]
    if len(shape_of(words)) != 2 or (element_of(words), element_of(counts)) != ("i64", "i32"):
        raise TypeError("the words must be a matrix of i64, and the counts of i32")
    if known_divisor(tile := attributes.get(op, "tile")) % rock.RADIX or bound(tile) < 1:
        raise ShapeError(f"the tile of {tile} words is no multiple of {rock.RADIX}")
    expected = (shape_of(words)[0], shape_of(counts)[1], rock.RADIX)
    _expect("the shape of the counts", shape_of(counts), expected)


def _suppress(op: ir.OpView) -> None:
    elements = [element_of(value) for value in (*op.operands, op.result)]
    if elements != ["f32", "i32", "f32", "i32"] or len(shape_of(op.result)) != 2:
        raise TypeError("it takes f32 boxes, i32 counts and f32 thresholds to a matrix of i32")
    rows, (boxes, *for_each_row) = shape_of(op.result)[0], map(shape_of, op.operands)
    _expect("the shape of the boxes", boxes, (rows, *boxes[1:2], 4))
    for shape in for_each_row:
        _expect("the shape of an operand", shape, (rows,))


def _rnn(op: ir.OpView) -> None:
    rnn, directions = Rnn.of(op), len(attributes.get(op, "reverse"))
    if not rnn.sequences or not rnn.products or len(rnn.weight_order) != len(rnn.weights):
        raise TypeError("it needs a sequence, and one product in its cell for each of its weights")
    front = (*shape_of(rnn.sequences[0])[:2], directions)
    for states, sequences, inner in (
        (rnn.states, rnn.sequences, list(rnn.cell.arguments)),
        (rnn.finals, rnn.outputs, rnn.yielded),
    ):
        fronts = [front[1:]] * len(states) + [front] * len(sequences)
        expected = tuple(axes + shape_of(it) for axes, it in zip(fronts, inner, strict=False))
        if len(inner) != len(fronts) or len(states) != len(rnn.states):
            raise TypeError(f"the cell has {len(inner)} values where the op has {len(fronts)}")
        for value, shape in zip([*states, *sequences], expected, strict=True):
            _expect("a state or sequence", shape_of(value), shape)
    for read, written in attributes.get(op, "reuses", ()):
        if read >= len(rnn.sequences) or written >= len(rnn.outputs):
            raise TypeError(f"reuses names sequence {read} and output {written}, and lacks one")
    if any(attributes.get(product, "weights") >= len(rnn.weights) for product in rnn.products):
        raise TypeError("a product names weights that it lacks")
    if rnn.has_input:
        if (target := attributes.get(op, INPUT_ADDED_TO)) >= len(rnn.sequences) - 1:
            raise TypeError(f"its input is added to sequence {target}, which it lacks")
        if "config" not in op.attributes:
            shape = shape_of(rnn.sequences[target])[2:] + shape_of(rnn.sequences[-1])[3:]
            _expect("the input's weights", shape_of(rnn.weights[-1]), shape)
    if "config" not in op.attributes:
        for product in rnn.products:
            shape = (directions, *shape_of(product.result), *shape_of(product.operands[0]))
            _expect("a weight", shape_of(rnn.weights_of(product)), shape)


def _trellis(op: ir.OpView) -> None:
    emissions, skips, start = op.operands
    if len(shape_of(emissions)) != 3 or list(map(element_of, op.operands)) != ["f32", "i1", "f32"]:
        raise TypeError("the emissions must have 3 axes, the skips be of i1, and the rest of f32")
    for row in (skips, start):
        _expect("the shape of a row of states", shape_of(row), shape_of(emissions)[::2])


def _iota(op: ir.OpView) -> None:
    if len(shape_of(op.result)) != 1 or is_float(element_of(op.result)):
        raise TypeError("the result must be a vector of integers")


def _size(op: ir.OpView) -> None:
    if shape_of(op.result) or element_of(op.result) != "i64":
        raise TypeError("the result must be an i64 without axes")


def _update(op: ir.OpView) -> None:
    if rock.producer(op.operands[1]) != "rock.parameter":
        raise TypeError("the destination is no parameter")


def _store(op: ir.OpView) -> None:
    if rock.producer(op.operands[1]):
        raise TypeError("the destination is no argument")
    rock.space_of(op).shapes  # noqa: B018  (raises if the chain does not fit)


def _alternative(op: ir.OpView) -> None:
    siblings = list(op.operation.block)
    place = siblings.index(op)
    if not place or rock.name_of(siblings[place - 1]) not in ("func.call", "rock.alternative"):
        raise TypeError("it follows no call")


_CHECKS: dict[str, Callable[[ir.OpView], None]] = {
    "rock.transform": _transform,
    "rock.concat": _concat,
    **dict.fromkeys(rock.CONVOLUTIONS, _convolution),
    "rock.gemm": _gemm,
    "rock.attention": _attention,
    "rock.reduce": _reduce,
    "rock.rnn": _rnn,
    "rock.gather": _gather,
    "rock.scatter": _scatter,
    "rock.segment_reduce": _segment_reduce,
    "rock.search": _search,
    "rock.histogram": _radix_pass,
    "rock.distribute": _radix_pass,
    "rock.suppress": _suppress,
    "rock.trellis": _trellis,
    "rock.iota": _iota,
    "rock.size": _size,
    "rock.update": _update,
    "rock.store": _store,
    "rock.alternative": _alternative,
}
