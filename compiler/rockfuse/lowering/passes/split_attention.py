"""Splits an attention with too few blocks of rows, such as one query against a long cache.

Each part streams a share of the other side. Their results are f32, and merge in a fixed order.
"""

from __future__ import annotations

import math
from dataclasses import replace

from mlir import ir
from mlir.dialects import arith

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.kernels.attention.schedule import problem_of
from rockfuse.lowering.named import Named
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    is_used,
    main_of,
    ops_named,
    options_of,
    replace_results,
)
from rockfuse.lowering.splitting import merge
from rockfuse.tiling import attention as tiling
from rockfuse_dialects import attributes, rock, transforms
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.sizes import Size, ceil_div, maximum, minimum, narrowest, product, typical

_AXES = ("batch", "head", "group", "row", "column")
# A part streams at least so many rows, which pays for the kernels that merge.
_MIN_SHARE = 256
# With fewer parts than this, the chip was nearly full.
_MIN_PARTS = 3
_MAX_WORKGROUPS_PER_UNIT = 4


def split_attention(module: ir.Operation) -> None:
    main, chip = main_of(module), options_of(module).chip
    for op in ops_named(main, "rock.attention"):
        if "parts" not in op.attributes and (parts := _choose(op, chip)) is not None:
            with before(op):
                replace_results(op, _in_parts(op, parts))
    canonicalize(main)


def _choose(op: ir.OpView, chip: Chip) -> Size | None:
    direction, (attention, operands) = attributes.get(op, "direction"), rock.attention_of(op)
    if direction == "query" and any(map(is_used, list(op.results)[1:])):
        return None  # the gradient of the scores is no sum
    held, streamed = map(shape_of, operands[:2][:: -1 if direction == "key_value" else 1])
    length = streamed[-2]
    if attention.causal and direction != "key_value":
        length = minimum(length, held[-2] + attention.diagonal)

    # The config is that for a full chip, which the parts are to make it.
    problem = problem_of(op)
    problem = replace(problem, heads=problem.heads * chip.compute_units)
    config = tiling.ranked(problem, chip)[0]
    room = chip.compute_units * min(
        tiling.occupancy(problem, config, chip), _MAX_WORKGROUPS_PER_UNIT
    )
    blocks = maximum(product(held[:3]) * ceil_div(held[3], config.rows) * config.slices, 1)
    parts = maximum(minimum(room // blocks, length // _MIN_SHARE), 1)
    # An open length may grow while the rows stay few, as a cache does.
    fixed_rows = typical(held[3]) == typical(held[3], narrowest(1, length))
    most = max(typical(parts), typical(parts, narrowest(1, length)) * fixed_rows)
    return parts if most >= _MIN_PARTS else None


def _in_parts(op: ir.OpView, parts: Size) -> list[ir.Value]:
    (attention, operands), direction = rock.attention_of(op), attributes.get(op, "direction")
    is_forward = direction == "forward"
    partials = rock.attention(
        operands,
        [tensor_type((parts, *shape_of(result)), "f32") for result in op.results],
        attention=replace(attention, safe=True) if is_forward else attention,
        parts=parts,
        **{name: attributes.get(op, name) for name in ("direction", "precision", "fp16_alt")},
    )
    if is_forward:
        return _merged_softmax(partials, element_of(op.results[0]), attention.safe)
    return [
        _over_parts(part, "sum", element_of(whole))
        for part, whole in zip(partials, op.results, strict=True)
    ]


def _merged_softmax(partials: list[ir.Value], element: str, safe: bool) -> list[ir.Value]:
    """Each part's output counts by its share of the row's total."""
    outputs, logsumexps, remainders = partials
    peak = _over_parts(logsumexps, "max")
    level = _unless_equal(peak, -math.inf, 0)

    def shares(model: ir.Value) -> ir.Value:
        below = _apply("arith.subf", _like(logsumexps, model), _like(level, model))
        return _apply("math.exp", _apply("arith.addf", below, _like(remainders, model)))

    # Formed as widely as the outputs, the shares and their total need no kernel of their own.
    wide = shares(outputs)
    total = _over_parts(wide, "sum")
    weighted = _over_parts(_apply("arith.mulf", wide, outputs), "sum")
    output = _apply("arith.divf", weighted, _unless_equal(total, 0, 1) if safe else total)
    if element != "f32":
        output = rock.create("arith.truncf", [output], shape_of(output), element)

    logarithm = _apply("math.log", _unless_equal(_over_parts(shares(logsumexps), "sum"), 0, 1))
    logsumexp = _apply("arith.addf", peak, logarithm)
    lost = _apply("arith.subf", level, _unless_equal(logsumexp, -math.inf, 0))
    return [output, logsumexp, _apply("arith.addf", lost, logarithm)]


def _over_parts(partials: ir.Value, kind: str, element: str = "f32") -> ir.Value:
    return merge(Named.of(partials, ("part", *_AXES)), _AXES, kind, element, is_split=True).value


def _like(value: ir.Value, model: ir.Value) -> ir.Value:
    return rock.transform(value, *transforms.broadcast(shape_of(value), shape_of(model)))


def _apply(name: str, *operands: ir.Value) -> ir.Value:
    return rock.create(name, operands, shape_of(operands[-1]), "f32")


def _unless_equal(value: ir.Value, number: float, instead: float) -> ir.Value:
    shape = shape_of(value)
    results = [tensor_type(shape, "i1")]
    equal = arith.CmpFOp(
        arith.CmpFPredicate.OEQ, value, rock.splat(number, shape, "f32"), results=results
    )
    return _apply("arith.select", equal.result, rock.splat(instead, shape, "f32"), value)
