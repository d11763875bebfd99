"""Gives each attention its precision, and matrices whose rows can be loaded 16 bytes at a time.

A view that allows this stays a view. Any other is copied, which is linear work beside quadratic.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import access
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace_results,
)
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attention import result_shapes
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import round_up
from rockfuse_dialects.transforms import Pad, Slice

_MATRICES = ("query", "key", "value", "output_gradient")
_COLUMNS = 4


def plan_attention(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    for op in ops_named(main, "rock.attention"):
        if "precision" not in op.attributes:
            with before(op):
                replace_results(op, _planned(op, options))
    canonicalize(main)


def _planned(op: ir.OpView, options: Options) -> list[ir.Value]:
    (attention, operands), direction = rock.attention_of(op), attributes.get(op, "direction")
    matrices = {name: it for name in _MATRICES if (it := getattr(operands, name)) is not None}
    operands = operands._replace(**{name: _loadable(it) for name, it in matrices.items()})
    shapes = result_shapes(direction, shape_of(operands.query), shape_of(operands.value), True)
    results = rock.attention(
        operands,
        [
            tensor_type(shape, element_of(old))
            for shape, old in zip(shapes, op.results, strict=False)
        ],
        direction=direction,
        attention=attention,
        fp16_alt=attributes.get(op, "fp16_alt"),
        precision=_precision(element_of(operands.query), options),
    )
    pairs = zip(results, op.results, strict=True)
    return [rock.transform(new, Slice(_COLUMNS, 0, shape_of(old)[-1])) for new, old in pairs]


def _precision(element: str, options: Options) -> str:
    """wgmma transposes only 16-bit operands, and the values need that."""
    precision = options.precision(element)
    return element if options.chip.instructions[precision].reads_lds else precision


def _loadable(matrix: ir.Value) -> ir.Value:
    """With zeros to fill the last load of each row."""
    (base, view), shape = rock.split_view(matrix), shape_of(matrix)
    chunk, at = ACCESS_BYTES // element_bytes(element_of(matrix)), access.axes(shape)
    is_stored = rock.producer(base) != "arith.constant"
    pads_with_zeros = not any(padding.fill for padding in view.locate(at)[1])
    if is_stored and pads_with_zeros and access.stored_access(matrix, at).width(at[-1]) == chunk:
        return matrix
    return rock.copy(
        rock.transform(matrix, Pad(_COLUMNS, 0, round_up(shape[-1], chunk) - shape[-1]))
    )
