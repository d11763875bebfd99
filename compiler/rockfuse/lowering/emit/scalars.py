"""A kernel's integer arguments: what the host works out of each call's sizes."""

from __future__ import annotations

import functools
import operator
from typing import Literal

from mlir import ir
from mlir.dialects import arith

from rockfuse.lowering.emit.values import Value, constant, type_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.expressions import polynomial, terms_of
from rockfuse_dialects.sizes import Size, highest, lowest

Role = Literal["value", "multiplier", "shift"]


def integer_type(low: int, high: int) -> str:
    return "i32" if max(-low, high) < 1 << 31 else "i64"


class Scalars:
    """Each becomes one more argument of `entry` when it is first asked for."""

    def __init__(self, entry: ir.Block) -> None:
        self._entry = entry
        self._arguments: dict[tuple[Size, Role, str], Value] = {}

    def listed(self) -> list[dict[str, object]]:
        return [
            {"size": size, "role": role, "bits": 8 * element_bytes(element)}
            for size, role, element in self._arguments
        ]

    def size(self, size: Size, element: str) -> Value:
        """Only products are passed. The sums of them are many, and cost a scalar addition."""
        parts = []
        for monomial, coefficient in terms_of(size).items():
            if not monomial:
                parts.append(constant(coefficient, element))
                continue
            product = polynomial({monomial: 1})
            passed = min(element, integer_type(lowest(product), highest(product)))
            value = self._argument(product, "value", passed)
            value = value.astype(element, unsigned=lowest(product) >= 0)
            parts.append(value if coefficient == 1 else value * coefficient)
        return functools.reduce(operator.add, parts)

    def divide(self, dividend: Value, divisor: Size) -> Value:
        """One that is not negative, by a multiplication: see `Scalar` in the runtime."""
        element = dividend.element
        multiplier = self._argument(divisor, "multiplier", element)
        high = arith.MulUIExtendedOp((dividend << 1).raw, multiplier.raw).high
        return Value(high, element).shift_right_unsigned(self._argument(divisor, "shift", element))

    def _argument(self, size: Size, role: Role, element: str) -> Value:
        if (size, role, element) not in self._arguments:
            raw = self._entry.add_argument(type_of(element), ir.Location.current)
            self._arguments[size, role, element] = Value(raw, element)
        return self._arguments[size, role, element]
