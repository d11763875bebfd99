"""Gives every computed tensor an order in memory, and makes that order its row-major shape.

A convolution's result is channels-last, and so is elementwise work that feeds one. Other work keeps
the order of its largest operand. The permutations that this adds cancel between neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from rockfuse.lowering.rewriting import before, canonicalize, main_of, replace
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.sizes import typical_volume
from rockfuse_dialects.transforms import Permute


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
            elif name == "rock.reduce":
                order, result = _reorder_reduction(op)
            elif rock.is_elementwise(op) and name != "rock.copy":
                order, result = _reorder_elementwise(op)
            else:
                continue
            replace(op, rock.transform(result, order.undo()))
    canonicalize(main)


def _reorder_elementwise(op: ir.OpView) -> tuple[Permute, ir.Value]:
    if any(rock.name_of(use.owner) in rock.CONVOLUTIONS for use in op.result.uses):
        order = _channels_last(op.result)
    else:
        strides = rock.split_view(max(op.operands, key=_stored_elements))[1].strides
        order = Permute(_by_stride(range(len(strides)), strides))
    shape = order.upper_shape(shape_of(op.result))
    operands = [rock.transform(operand, order) for operand in op.operands]
    return order, rock.like(op, operands, tensor_type(shape, element_of(op.result)))


def _reorder_reduction(op: ir.OpView) -> tuple[Permute, ir.Value]:
    strides = rock.split_view(op.operands[0])[1].strides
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


def _by_stride(axes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The slowest axis first. An axis that does not move keeps its place."""
    moving = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: -strides[axis]))
    return tuple(next(moving) if strides[axis] else axis for axis in axes)
