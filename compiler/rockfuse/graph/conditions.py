"""What a graph needs of its open sizes, as far as that could not be proven while it was built."""

from __future__ import annotations

from dataclasses import replace

from rockfuse.graph.operation import current_label
from rockfuse_dialects.expressions import Call, atoms_of
from rockfuse_dialects.sizes import Condition, Shape, Size, Symbol, product, symbols_in, volume
from rockfuse_runtime import Error
from rockfuse_runtime.soundness import MAX_ELEMENTS


class Conditions:
    """They keep their order, so that a call is told of the first op that it does not fit."""

    def __init__(self, outer: Conditions | None = None) -> None:
        self.symbols: dict[str, Symbol] = {} if outer is None else outer.symbols
        self._unproven: dict[Condition, str] = {}
        self._seen: set[Shape | Size] = set()

    def listed(self) -> tuple[Condition, ...]:
        return tuple(replace(bare, reason=reason) for bare, reason in self._unproven.items())

    def add(self, condition: Condition) -> None:
        bare, label = replace(condition, reason=""), current_label.get()
        if bare in self._unproven or condition.always_holds:
            return
        if condition.never_holds:
            raise Error(
                f"{condition.reason}, but never is {bare.left} {bare.relation} {bare.right}"
            )
        self.add_value(condition.left)
        self.add_value(condition.right)
        self._unproven[bare] = f"{label}: {condition.reason}" if label else condition.reason

    def add_shape(self, shape: Shape) -> None:
        if shape in self._seen:
            return
        for size in shape:
            self.add_value(size)
            self.add(Condition(0, "<=", size, "a size cannot be negative"))
        if volume(shape) > MAX_ELEMENTS:
            self.add(Condition(product(shape), "<=", MAX_ELEMENTS, "a tensor is past its limit"))
        self._seen.add(shape)

    def add_value(self, size: Size) -> None:
        if size in self._seen:
            return
        for symbol in symbols_in([size]):
            if (earlier := self.symbols.setdefault(symbol.name, symbol)) != symbol:
                what, own, other = next(
                    (field, value, getattr(earlier, field))
                    for field in ("max", "multiple_of", "min", "typical")
                    if (value := getattr(symbol, field)) != getattr(earlier, field)
                )
                raise Error(
                    f"Dim {symbol.name!r} has {what}={own} here, "
                    f"but {what}={other} in an earlier input"
                )
        for call in (atom for atom in atoms_of(size) if isinstance(atom, Call)):
            self.add_value(call.left)
            self.add_value(call.right)
            if call.function == "//":
                self.add(Condition(1, "<=", call.right, "a divisor must be positive"))
        self._seen.add(size)
