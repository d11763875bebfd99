"""MLIR scalars and vectors with Python's operators, so that emitters read like kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import arith, llvm, vector

from rockfuse_dialects.attributes import scalar_type
from rockfuse_dialects.elements import element_bytes, is_float, is_float8, is_unsigned
from rockfuse_runtime.dtypes import BY_MLIR_NAME


def type_of(element: str, width: int = 1) -> ir.Type:
    return _type_in(ir.Context.current, element, width)


@lru_cache(256)
def _type_in(context: ir.Context, element: str, width: int) -> ir.Type:
    scalar = scalar_type("i8" if is_float8(element) else element)  # LLVM has no 8-bit floats
    return scalar if width == 1 else ir.VectorType.get([width], scalar)


def _binary(on_float: str, on_integer: str, *, reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, other: Value | float) -> Value:
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        return apply(f"arith.{on_float if is_float(self.element) else on_integer}", *operands)

    return method


def _comparison(on_float: str, on_integer: str) -> Callable[..., Value]:
    def method(self: Value, other: Value | float) -> Value:
        if is_float(self.element):
            raw = arith.cmpf(arith.CmpFPredicate[on_float], self.raw, self.like(other).raw)
        else:
            raw = arith.cmpi(arith.CmpIPredicate[on_integer], self.raw, self.like(other).raw)
        return Value(raw, "i1", self.width)

    return method


class Value:
    """`width` elements; a width of 1 is a scalar. Integers are signed unless a method says not."""

    __slots__ = ("element", "raw", "width")

    def __init__(self, raw: ir.Value, element: str, width: int = 1) -> None:
        self.raw, self.element, self.width = raw, element, width

    @staticmethod
    def of(raw: ir.Value) -> Value:
        if isinstance(raw.type, ir.VectorType):
            return Value(raw, str(raw.type.element_type), raw.type.shape[0])
        return Value(raw, str(raw.type))

    __add__ = __radd__ = _binary("addf", "addi")
    __mul__ = __rmul__ = _binary("mulf", "muli")
    __sub__, __rsub__ = _binary("subf", "subi"), _binary("subf", "subi", reflected=True)
    __truediv__, __rtruediv__ = _binary("divf", ""), _binary("divf", "", reflected=True)
    __and__, __or__, __xor__ = _binary("", "andi"), _binary("", "ori"), _binary("", "xori")
    __lshift__, __rshift__ = _binary("", "shli"), _binary("", "shrsi")
    shift_right_unsigned, divide_unsigned = _binary("", "shrui"), _binary("", "divui")
    maximum, minimum = _binary("maximumf", "maxsi"), _binary("minimumf", "minsi")
    __lt__, __le__ = _comparison("OLT", "slt"), _comparison("OLE", "sle")
    __gt__, __ge__ = _comparison("OGT", "sgt"), _comparison("OGE", "sge")
    equals, differs = _comparison("OEQ", "eq"), _comparison("UNE", "ne")
    at_most_unsigned, less_unsigned = _comparison("", "ule"), _comparison("", "ult")

    def __neg__(self) -> Value:
        return apply("arith.negf", self) if is_float(self.element) else 0 - self

    def __abs__(self) -> Value:
        return apply("math.absf" if is_float(self.element) else "math.absi", self)

    def like(self, other: Value | float) -> Value:
        """`other` with this value's type."""
        if isinstance(other, Value):
            return other.splat(self.width)
        return constant(other, self.element, self.width)

    def splat(self, width: int) -> Value:
        if self.width == width:
            return self
        return Value(vector.broadcast(type_of(self.element, width), self.raw), self.element, width)

    def astype(self, element: str, *, unsigned: bool = False) -> Value:
        """Converts by value. Narrowing an integer keeps its low bits."""
        if element == self.element:
            return self
        if is_float8(self.element) or is_float8(element):
            from rockfuse.lowering.emit import float8  # which is written with this class

            wide = float8.widened(self) if is_float8(self.element) else self.astype("f32")
            return float8.narrowed(wide, element) if is_float8(element) else wide.astype(element)
        source, sign = self.element, "ui" if unsigned or is_unsigned(self.element) else "si"
        wider = element_bytes(element) > element_bytes(source) or source == "i1"
        if is_float(source) and is_float(element):
            if "f32" not in (source, element):
                return self.astype("f32").astype(element)
            name = "extf" if wider else "truncf"
        elif is_float(source) or is_float(element):
            name = "fptosi" if is_float(source) else f"{sign}tofp"
        else:
            name = f"ext{sign}" if wider else "trunci"
        return apply(f"arith.{name}", self, element=element)

    def bitcast(self, element: str) -> Value:
        """The same bits, as more or fewer elements where the sizes differ."""
        if element == self.element:
            return self
        width = self.width * element_bytes(self.element) // element_bytes(element)
        if type_of(element, width) == self.raw.type:
            return Value(self.raw, element, width)
        raw = ir.Operation.create("llvm.bitcast", [type_of(element, width)], [self.raw]).result
        return Value(raw, element, width)

    def __getitem__(self, picks: int | slice | Sequence[int]) -> Value:
        if isinstance(picks, slice):
            picks = range(self.width)[picks]
        places = [picks] if isinstance(picks, int) else list(picks)
        if self.width == 1 or places == list(range(self.width)):
            return self.splat(len(places))
        if len(places) == 1:
            return Value(vector.extract(self.raw, [], places), self.element)
        return Value(vector.shuffle(self.raw, self.raw, places), self.element, len(places))

    def split(self, width: int) -> list[Value]:
        return [self[start : start + width] for start in range(0, self.width, width)]


def apply(name: str, *operands: Value, element: str | None = None, **attributes: Any) -> Value:
    """An elementwise op. Its result is like its last operand, unless `element` says otherwise."""
    element, width = element or operands[-1].element, operands[-1].width
    raws = [operand.raw for operand in operands]
    op = ir.Operation.create(name, [type_of(element, width)], raws, attributes)
    return Value(op.result, element, width)


def constant(number: float, element: str, width: int = 1) -> Value:
    if is_float8(element):
        return constant(bits_of(number, element), "i8", width).bitcast(element)
    if is_float(element):
        attribute = ir.FloatAttr.get(type_of(element), float(number))
    else:
        half = 1 << (8 * element_bytes(element) - 1)
        attribute = ir.IntegerAttr.get(type_of(element), (int(number) + half) % (2 * half) - half)
    result = type_of(element, width)
    if width > 1:
        attribute = ir.DenseElementsAttr.get_splat(result, attribute)
    op = ir.Operation.create("arith.constant", [result], [], {"value": attribute})
    return Value(op.result, element, width)


def bits_of(number: float, element: str) -> int:
    """Of an 8-bit float."""
    return int(np.array(number, np.float32).astype(BY_MLIR_NAME[element]).view(np.uint8))


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    model = chosen if isinstance(chosen, Value) else otherwise
    assert isinstance(model, Value)
    return apply("arith.select", condition, model.like(chosen), model.like(otherwise))


def fma(left: Value, right: Value | float, addend: Value | float) -> Value:
    if not is_float(left.element):
        return left * right + addend
    return apply("math.fma", left, left.like(right), left.like(addend))


def concat(parts: Sequence[Value]) -> Value:
    """Joins scalars, or vectors."""
    element, width = parts[0].element, sum(part.width for part in parts)
    if len(parts) == 1:
        return parts[0]
    if width == len(parts):
        raw = vector.from_elements(type_of(element, width), [part.raw for part in parts])
        return Value(raw, element, width)
    half = (len(parts) + 1) // 2
    left, right = concat(parts[:half]), concat(parts[half:])
    # LLVM shuffles only vectors of one length.
    longest = max(left.width, right.width)
    padded = [side[[min(i, side.width - 1) for i in range(longest)]] for side in (left, right)]
    places = [*range(left.width), *range(longest, longest + right.width)]
    return Value(vector.shuffle(padded[0].raw, padded[1].raw, places), element, width)


def intrinsic(name: str, like: Value, *operands: Value) -> Value:
    """A call of an LLVM intrinsic whose result has the type of `like`."""
    raws = [operand.raw for operand in operands]
    op = llvm.CallIntrinsicOp(like.raw.type, name, raws, [], ir.DenseI32ArrayAttr.get([]))
    return Value(op.results[0], like.element, like.width)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest order first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def with_sign_of(x: Value, magnitude: Value) -> Value:
    return apply("math.copysign", magnitude, x)
