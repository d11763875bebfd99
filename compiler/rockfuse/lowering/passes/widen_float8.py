"""Gives a product 16-bit operands where the chip cannot multiply its 8-bit floats.

Both 16-bit types hold every such value. The sums stay f32.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.rewriting import before, main_of, ops_named, options_of
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import is_float8


def widen_float8(module: ir.Operation) -> None:
    chip = options_of(module).chip
    wide = "bf16" if chip.flushes_f16_subnormals else "f16"
    for op in ops_named(main_of(module), "rock.gemm", *rock.CONVOLUTIONS):
        element = element_of(op.operands[0])
        if is_float8(element) and element not in chip.instructions:
            with before(op):
                for number, operand in enumerate(op.operands):
                    base, view = rock.split_view(operand)
                    widened = rock.create("arith.extf", [base], shape_of(base), "f32")
                    widened = rock.create("arith.truncf", [widened], shape_of(base), wide)
                    op.operands[number] = rock.transform(widened, *view.chain)
