"""Gives every computed tensor an order in memory, and makes that order its row-major shape.

A convolution's result is channels-last, and so is elementwise work that feeds one. Other work keeps
the order of its largest operand. The permutations that this adds cancel between neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse.lowering.rewriting import before, canonicalize, main_of, replace, replace_results
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.sizes import typical, typical_volume
from rockfuse_dialects.transforms import Permute, View

# How far to look along an axis for the next pixel.
_MAX_REPEATS = 32


def choose_layouts(module: ir.Operation) -> None:
    main = main_of(module)
    for op in list(main):
        name = rock.name_of(op)
        with before(op):
            if name in rock.CONVOLUTIONS:
                order = _channels_last(op.result)
                result = rock.copy(
                    rock.transform(rock.like(op, op.operands, op.result.type), order)
                )
            elif name == "rock.attention":
                _order_attention(op)
                continue
            elif name == "rock.reduce":
                order, result = _reorder_reduction(op)
            elif name == "rock.concat":
                order, result = _reorder_concat(op)
            elif rock.is_elementwise(op) and name != "rock.copy":
                order, result = _reorder_elementwise(op)
            else:
                continue
            replace(op, rock.transform(result, order.undo()))
    canonicalize(main)


def _natural_order(op: ir.OpView) -> Permute:
    if any(rock.name_of(use.owner) in rock.CONVOLUTIONS for use in op.result.uses):
        return _channels_last(op.result)
    strides = _slopes(rock.split_view(max(op.operands, key=_stored_elements))[1])
    return Permute(_by_stride(range(len(strides)), strides))


def _reorder_concat(op: ir.OpView) -> tuple[Permute, ir.Value]:
    """One that is only an output lies as that does, so that its parts can be written there."""
    order = _order_as_output(op.result) or _natural_order(op)
    first, second = (rock.transform(operand, order) for operand in op.operands)
    return order, rock.concat(first, second, order.order.index(attributes.get(op, "axis")))


def _order_as_output(value: ir.Value) -> Permute | None:
    while len(users := [use.owner for use in value.uses]) == 1 and len(users[0].results) == 1:
        if rock.name_of(users[0]) == "rock.copy" and rock.is_output(users[0].result):
            match rock.split_view(value)[1].chain:
                case ():
                    return Permute(tuple(range(len(shape_of(value)))))
                case (Permute() as order,):
                    return order
        if rock.name_of(users[0]) != "rock.transform":
            break
        value = users[0].result
    return None


def _reorder_elementwise(op: ir.OpView) -> tuple[Permute, ir.Value]:
    order = _natural_order(op)
    shape = order.upper_shape(shape_of(op.result))
    operands = [rock.transform(operand, order) for operand in op.operands]
    return order, rock.like(op, operands, tensor_type(shape, element_of(op.result)))


def _order_attention(op: ir.OpView) -> None:
    """Results lie as their operands do, so heads that were split from a token's join it again."""
    models = op.operands[1:3] if attributes.get(op, "direction") == "key_value" else op.operands[:1]
    results = list(rock.clone(op, op.operands).results)
    for number, model in enumerate(models):
        strides = rock.split_view(model)[1].strides
        order = Permute((*_by_stride(range(len(strides) - 1), strides), len(strides) - 1))
        stored = rock.copy(rock.transform(results[number], order))
        results[number] = rock.transform(stored, order.undo())
    replace_results(op, results)


def _reorder_reduction(op: ir.OpView) -> tuple[Permute, ir.Value]:
    strides = _slopes(rock.split_view(op.operands[0])[1])
    split = len(strides) - attributes.get(op, "axes")
    kept, reduced = (
        _by_stride(axes, strides) for axes in (range(split), range(split, len(strides)))
    )
    sources = [rock.transform(operand, Permute(kept + reduced)) for operand in op.operands]
    result = tensor_type(shape_of(sources[0])[:split], element_of(op.result))
    return Permute(kept), rock.like(op, sources, result)


def _channels_last(value: ir.Value) -> Permute:
    return Permute((0, *range(2, len(shape_of(value))), 1))


def _stored_elements(value: ir.Value) -> int:
    base = rock.split_view(value)[0]
    if rock.producer(base) in ("arith.constant", "rock.iota", "rock.size"):
        return 0
    return min(typical_volume(shape_of(base)), typical_volume(shape_of(value)))


def _slopes(view: View) -> list[int]:
    """The strides. Where a first step stays on a repeated pixel, the first that does not."""
    at = access.axes(view.shape)
    read, slopes = view.offset(at), list(view.strides)
    for axis, own in enumerate(at):
        if not slopes[axis] and not own.variables.isdisjoint(read.variables):
            steps = range(2, min(typical(view.shape[axis]), _MAX_REPEATS + 1))
            moves = (
                read.evaluate(dict.fromkeys(own.variables, n)) - read.evaluate({}) for n in steps
            )
            slopes[axis] = abs(next(filter(None, moves), 0))
    return slopes


def _by_stride(axes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The slowest axis first. An axis that does not move keeps its place."""
    moving = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: -strides[axis]))
    return tuple(next(moving) if strides[axis] else axis for axis in axes)
