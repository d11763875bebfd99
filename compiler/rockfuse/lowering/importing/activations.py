"""Activations in the forms that may use the chip's approximate instructions."""

from __future__ import annotations

import math

from mlir import ir

from rockfuse.lowering.importing.elementwise import convert, elementwise
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of, shape_of


def gate(function: str, x: ir.Value, coarse: bool) -> ir.Value:
    """An rnn's sigmoid or tanh. If `coarse`, its error may be that of a 16-bit float near 1."""
    if function == "tanh":
        value = _approximate("tanh", x)
        if coarse:
            value.owner.attributes["coarse"] = ir.UnitAttr.get()
        return value
    if coarse:
        half = _like(x, 0.5)
        turned = gate("tanh", elementwise("mul", x, half), coarse)
        return elementwise("add", elementwise("mul", turned, half), half)
    return _sigmoid(x)


def in_16_bits(function: str, x: ir.Value) -> ir.Value:
    """One of `QUICK_IN_16_BITS`, whose error the rounding of its result hides."""
    wide = convert(x, "f32", rounds=False, unsigned=False)
    return convert(QUICK_IN_16_BITS[function](wide), element_of(x), rounds=False, unsigned=False)


def _sigmoid(x: ir.Value) -> ir.Value:
    one = _like(x, 1)
    decay = _approximate("exp", elementwise("neg", x))
    return _approximate("div", one, elementwise("add", decay, one))


def _normal_cdf(x: ir.Value) -> ir.Value:
    twice = _approximate("erfc", elementwise("mul", x, _like(x, -math.sqrt(0.5))))
    return elementwise("mul", twice, _like(x, 0.5))


QUICK_IN_16_BITS = {"sigmoid": _sigmoid, "normal_cdf": _normal_cdf}


def _approximate(function: str, *operands: ir.Value) -> ir.Value:
    value = elementwise(function, *operands)
    value.owner.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<afn>")
    return value


def _like(x: ir.Value, number: float) -> ir.Value:
    return rock.splat(number, shape_of(x), element_of(x))
