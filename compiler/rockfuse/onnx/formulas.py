"""ONNX's arithmetic on open sizes, in integers and in floats, as exact size expressions.

What has no exact result raises `NoFormulaError`. A comparison is an expression that is 0 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from rockfuse.graph.graph import Graph
from rockfuse.graph.scaling import scaled_size
from rockfuse_dialects.expressions import Call, atoms_of
from rockfuse_dialects.sizes import (
    Condition,
    Expression,
    Size,
    at_typical,
    bound,
    ceil_div,
    exact_quotient,
    highest,
    known_divisor,
    lowest,
    maximum,
    minimum,
)
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

# A factor such as float32(0.7) is taken for a fraction whose denominator is at most this.
_MAX_DENOMINATOR = 4096


class NoFormulaError(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; give the input a fixed shape")


def less(a: Size, b: Size) -> Size:
    return minimum(maximum(b - a, 0), 1)


def equal(a: Size, b: Size) -> Size:
    return 1 - minimum(magnitude(a - b), 1)


def magnitude(a: Size) -> Size:
    return maximum(a, -a)


def range_length(start: Size, stop: Size, step: int) -> Size:
    return maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)


def truncated(above: Size, below: Size) -> Size:
    """The quotient by a positive divisor, rounded towards zero."""
    if (exact := exact_quotient(above, below)) is not None:
        return exact
    return maximum(above, 0) // below - maximum(-above, 0) // below


@dataclass(frozen=True)
class Formula:
    """`above / below` in each call that meets the `needs`. `below` is positive.

    With an `error`, the float that the model holds is rounded. It is then off by at most
    `error / below` units of relative precision, which the needs keep too small to pass an integer.
    Where the fraction is an integer the float is too.
    """

    above: Size
    below: Size = 1
    needs: tuple[Condition, ...] = ()
    error: Size = 0
    # Set for a product of which no more is known than this, its floor.
    only_floor: Formula | None = None

    @staticmethod
    def of(element: Any) -> Formula:
        if isinstance(element, Formula):
            return element
        if isinstance(element, Expression):
            return Formula(element)
        if element is None or not math.isfinite(element):
            raise NoFormulaError(f"{element} has no formula")
        return Formula(
            *Fraction(element if isinstance(element, int) else float(element)).as_integer_ratio()
        )

    @property
    def is_whole(self) -> bool:
        return self.below == 1 and not self.error

    @property
    def whole(self) -> Size:
        if not self.is_whole:
            raise NoFormulaError(f"{self.above} / {self.below} is no integer at some sizes")
        return self.above

    def needing(self, *conditions: Condition) -> Formula:
        unproven = [condition for condition in conditions if not condition.always_holds]
        for condition in unproven:
            if condition.never_holds:
                raise NoFormulaError(condition.reason)
        return replace(self, needs=tuple(dict.fromkeys([*self.needs, *unproven])))

    def within(self, size: Size, low: int, high: int, reason: str) -> Formula:
        return self.needing(Condition(low, "<=", size, reason), Condition(size, "<=", high, reason))


def held(value: Formula, dtype: DType) -> Formula:
    """With what `dtype` needs to hold it."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        reason = f"arithmetic on sizes must not overflow {dtype}"
        return value.within(value.whole, limits.min, limits.max, reason)
    if dtype == dtypes.BOOL or value.only_floor:
        return value
    if not dtypes.is_float(dtype) and dtype != np.float64:
        raise NoFormulaError(f"sizes cannot be {dtype}")
    float_limits, digits = ml_dtypes.finfo(dtype), _digits(dtype)
    reason = f"{dtype} arithmetic on sizes is exact only up to {digits:,}"
    if value.error:
        return value.within(value.error, -digits, digits, reason)
    if highest(value.below) * float(float_limits.smallest_normal) > 1:
        raise NoFormulaError(reason)
    # A factor of two takes no digit.
    twos = known_divisor(value.above) & -known_divisor(value.above) or 1
    largest = min(digits * twos, int(float_limits.max))
    return value.within(value.above, -largest, largest, reason)


def _digits(dtype: DType) -> int:
    """A float type holds every integer up to this."""
    return 1 << ml_dtypes.finfo(dtype).nmant + 1


def on_whole(function: Callable[..., Size]) -> Callable[..., Formula]:
    return lambda *operands: Formula(function(*(operand.whole for operand in operands)))


def is_equal(a: Formula, b: Formula) -> Formula:
    """Exporters compare a shape with -1, which no size is in a call that can run."""
    for size, number in ((a.whole, b.whole), (b.whole, a.whole)):
        if isinstance(size, Expression) and number == -1 and at_typical(size) >= 0:
            return Formula(0).needing(Condition(0, "<=", size, "a size cannot be negative"))
    return Formula(equal(a.whole, b.whole))


def negated(a: Formula) -> Formula:
    return replace(_bounded(a), above=-a.above)


def _bounded(a: Formula) -> Formula:
    if a.only_floor:
        raise NoFormulaError("the float misses an integer at only some sizes")
    return a


def add(a: Formula, b: Formula) -> Formula:
    if not a.error and not b.error:
        return _reduced(a.above * b.below + b.above * a.below, a.below * b.below)
    rounded, other = (a, b) if a.error else (b, a)
    above = rounded.above + other.whole * rounded.below
    return replace(_bounded(rounded), above=above, error=rounded.error + magnitude(above))


def signs_moved(a: Formula, b: Formula) -> tuple[Size, Size, Formula]:
    """`a / b` with a positive divisor, which keeps the sign of its typical value, and that need."""
    above, below = a.above * b.below, a.below * b.above
    sign = -1 if at_typical(below) < 0 else 1
    positive = Condition(1, "<=", below * sign, f"the divisor {b.above} must not reach zero")
    return above * sign, below * sign, Formula(0).needing(positive)


def integer_quotient(a: Formula, b: Formula) -> Formula:
    """A chain of quotients, as exporters write for a stack of filters, must stay above zero.

    To follow both signs would double the expression at each link.
    """
    above, below, needed = signs_moved(a, b)
    is_chained = any(isinstance(atom, Call) and atom.function == "//" for atom in atoms_of(above))
    is_mostly_positive = highest(above) > -lowest(above)
    if is_chained and is_mostly_positive and exact_quotient(above, below) is None:
        reason = "a length that is divided again cannot be negative"
        return replace(needed, above=above // below).needing(Condition(0, "<=", above, reason))
    return replace(needed, above=truncated(above, below))


def remainder(a: Formula, b: Formula, *, truncates: bool) -> Formula:
    above, below, needed = signs_moved(a, b)
    quotient = truncated(above, below) if truncates else above // below
    return replace(needed, above=a.whole - quotient * b.whole)


def scaled(a: Formula, b: Formula, dtype: DType, *, divides: bool) -> Formula:
    """A product or a quotient of floats."""
    if a.error or b.error:
        raise NoFormulaError("a product of rounded floats has no formula")
    if not divides and isinstance(a.above, int):
        a, b = b, a
    factor, (b, excess) = b, _simplest(b)
    if divides:
        *ratio, needed = signs_moved(a, b)
        result, excess = _reduced(*ratio).needing(*needed.needs), 1 / (1 + excess) - 1
    else:
        result = _reduced(a.above * b.above, a.below * b.below)
    is_plain_product = not divides and a.below == 1 and isinstance(factor.above, int)
    # Rounding undoes half a unit of relative precision, so an integer comes out whole.
    is_close = 2 * abs(excess) * _digits(dtype) <= 1
    if is_close:
        return replace(result, error=3 * magnitude(result.above)) if excess else result
    if not is_plain_product or dtype not in (np.float32, np.float64):
        raise NoFormulaError("the factor is no simple fraction")
    scale, scratch = bound(factor.above) / bound(factor.below), Graph()
    if scale <= 0:
        raise NoFormulaError("the factor is no simple fraction")
    floored = Formula(scaled_size(scratch, a.above, scale, dtype.type)).needing(
        Condition(0, "<=", a.above, "a size cannot be negative"), *scratch.conditions
    )
    return replace(result, error=1, only_floor=floored)


def _simplest(factor: Formula) -> tuple[Formula, Fraction]:
    """The fraction that a constant was rounded from, and its relative excess over that."""
    if isinstance(factor.above, int) and isinstance(factor.below, int):
        exact = Fraction(factor.above, factor.below)
        for limit in (64, _MAX_DENOMINATOR):
            simple = exact.limit_denominator(limit)
            if simple and abs(exact / simple - 1) < 2**-24:
                return Formula(*simple.as_integer_ratio()), exact / simple - 1
        # Any excess that rounding cannot undo will do.
        return factor, Fraction(factor.below > _MAX_DENOMINATOR and abs(factor.above) > 1)
    return factor, Fraction(0)


def _reduced(above: Size, below: Size) -> Formula:
    """The result of one operation on floats that are not rounded."""
    if (exact := exact_quotient(above, below)) is not None:
        return Formula(exact)
    common = math.gcd(known_divisor(above), known_divisor(below))
    above, below = above // common, below // common
    is_binary = isinstance(below, int) and below.bit_count() == 1
    return Formula(above, below, error=0 if is_binary else magnitude(above))


def floor(a: Formula) -> Formula:
    return a.only_floor or Formula(a.above // a.below)


def ceil(a: Formula) -> Formula:
    return Formula(ceil_div(_bounded(a).above, a.below))


def trunc(a: Formula) -> Formula:
    return a.only_floor or Formula(truncated(a.above, a.below))


def nearest(a: Formula) -> Formula:
    """A tie goes to the even integer."""
    if a.error:
        raise NoFormulaError("a rounded float may be taken for a tie")
    above, below = 2 * a.above + a.below, 2 * a.below
    return Formula(above // below - equal(above % (2 * below), below))
