"""Elementwise nodes, as ops of upstream dialects."""

from __future__ import annotations

import math

import numpy as np
from mlir import ir
from mlir.dialects import arith

from rockfuse.lowering.emit.tensors import contract
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.elements import element_bytes, is_float

# A function's op on floats, on integers, and on booleans. Any other is the `math` op of its name.
_OPS = {
    "add": ("arith.addf", "arith.addi", "arith.ori"),
    "sub": ("arith.subf", "arith.subi", ""),
    "mul": ("arith.mulf", "arith.muli", "arith.andi"),
    "div": ("arith.divf", "", ""),
    "neg": ("arith.negf", "", ""),
    "abs": ("math.absf", "math.absi", ""),
    "maximum": ("arith.maximumf", "arith.maxsi", "arith.ori"),
    "minimum": ("arith.minimumf", "arith.minsi", "arith.andi"),
    "round": ("math.roundeven", "", ""),
    "pow": ("math.powf", "", ""),
    "quotient": ("", "arith.divsi", ""),
    "erfinv": ("rock.erfinv", "", ""),
    "shift_left": ("", "arith.shli", ""),
    "shift_right": ("", "arith.shrsi", ""),
    "and": ("", "arith.andi", "arith.andi"),
    "or": ("", "arith.ori", "arith.ori"),
    "xor": ("", "arith.xori", "arith.xori"),
    "where": ("arith.select", "arith.select", "arith.select"),
}
_PREDICATES = {
    "eq": ("OEQ", "eq", "eq"),
    "ne": ("UNE", "ne", "ne"),
    "lt": ("OLT", "slt", "ult"),
    "le": ("OLE", "sle", "ule"),
}


def elementwise(function: str, *operands: ir.Value) -> ir.Value:
    x = operands[-1]
    shape, element = shape_of(x), element_of(x)
    category = 0 if is_float(element) else 2 if element == "i1" else 1

    def number(value: float) -> ir.Value:
        return rock.splat(value, shape, element)

    if function == "relu":
        return elementwise("maximum", x, number(0))
    if function == "sigmoid":
        decay = elementwise("exp", elementwise("neg", elementwise("abs", x)))
        top = elementwise("where", elementwise("lt", x, number(0)), decay, number(1))
        return elementwise("div", top, elementwise("add", decay, number(1)))
    if function == "normal_cdf":
        centred = elementwise("erf", elementwise("mul", x, number(math.sqrt(0.5))))
        return elementwise("mul", elementwise("add", centred, number(1)), number(0.5))
    if function == "ordinal":
        return _ordinal(x)
    if function == "nearest":
        return _nearest(*operands)
    if function == "saturate":  # NaN gives 0, as it does in an instruction's own clamp
        positive = rock.create("arith.maxnumf", [x, number(0)], shape, element)
        return rock.create("arith.minnumf", [positive, number(1)], shape, element)
    if function == "neg" and category:
        return elementwise("sub", number(0), x)
    if function in _PREDICATES:
        op, kinds = (
            (arith.CmpIOp, arith.CmpIPredicate) if category else (arith.CmpFOp, arith.CmpFPredicate)
        )
        results = [tensor_type(shape, "i1")]
        return op(kinds[_PREDICATES[function][category]], *operands, results=results).result
    name = _OPS[function][category] if function in _OPS else f"math.{function}"
    return rock.create(name, operands, shape, element)


def _ordinal(x: ir.Value) -> ir.Value:
    """Adding zero makes -0.0 and 0.0 equal. Negative floats count downwards."""
    shape = shape_of(x)
    plain = elementwise("add", x, rock.splat(0, shape, "f32"))
    bits = rock.create("arith.bitcast", [plain], shape, "i32")
    top = rock.splat(2**31 - 1, shape, "i32")
    negative = elementwise("lt", bits, rock.splat(0, shape, "i32"))
    ordered = elementwise("where", negative, elementwise("xor", bits, top), bits)
    return elementwise("where", elementwise("ne", x, x), top, ordered)


def _nearest(x: ir.Value, offset: ir.Value) -> ir.Value:
    """A sum rounds it into the low bits. Conversions run at a fraction of a sum's rate."""
    shape, anchor = shape_of(x), np.float32(1.5 * 2**23)
    shifted = elementwise(
        "add", x, elementwise("add", offset, rock.splat(float(anchor), shape, "f32"))
    )
    bits = rock.create("arith.bitcast", [shifted], shape, "i32")
    return elementwise("sub", bits, rock.splat(int(anchor.view(np.int32)), shape, "i32"))


def convert(x: ir.Value, element: str, rounds: bool, unsigned: bool) -> ir.Value:
    source, shape = element_of(x), shape_of(x)
    if element == source:  # int8 and uint8
        return x
    if element == "i1":
        return elementwise("ne", x, rock.splat(0, shape, source))
    if rounds and not is_float(source) and element in ("f16", "bf16"):
        # Kernels hold 16-bit floats in f32, and only a truncf rounds them.
        return convert(convert(x, "f32", rounds, unsigned), element, rounds, unsigned)
    if is_float(source) and is_float(element):
        wide = x if source == "f32" else rock.create("arith.extf", [x], shape, "f32")
        if element == "f32":
            return wide
        narrow = rock.create("arith.truncf", [wide], shape, element)
        if not rounds:
            narrow.owner.attributes["fastmath"] = contract()
        return narrow
    sign = "ui" if unsigned or source == "i1" else "si"
    if is_float(source) or is_float(element):
        name = "fptosi" if is_float(source) else f"{sign}tofp"
    else:
        name = (
            f"ext{sign}"
            if source == "i1" or element_bytes(element) > element_bytes(source)
            else "trunci"
        )
    return rock.create(f"arith.{name}", [x], shape, element)
