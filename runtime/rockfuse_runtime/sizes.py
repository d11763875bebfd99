"""A program's open sizes: their ranges, the formulas over them, and what a call must satisfy."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from rockfuse_runtime.errors import Error

# The value of each open size in one call, by name.
Sizes = Mapping[str, int]

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}


@dataclass(frozen=True)
class OpenSize:
    """An `rf.Dim`."""

    name: str
    min: int
    max: int
    multiple_of: int
    typical: int

    def objection(self, value: int) -> str | None:
        if self.min <= value <= self.max and not value % self.multiple_of:
            return None
        steps = f" in steps of {self.multiple_of}" * (self.multiple_of > 1)
        cure = "; compile it with a larger bound" * (value > self.max)
        return f"the program takes {self.name} from {self.min} to {self.max}{steps}{cure}"


@dataclass(frozen=True)
class Extent:
    """A size that follows the call, in Python's syntax: integers, names, + - * //, min and max.

    A name that is no identifier is a string. A divisor under 1 counts as 1.
    """

    formula: str

    LISTED = ("symbol", "scale", "divisor")

    def resolve(self, sizes: Sizes) -> int:
        return self._parsed.evaluate(sizes)

    @property
    def symbols(self) -> frozenset[str]:
        """Raises ValueError if the formula is none."""
        return self._parsed.symbols

    def solve(self, value: int, known: Sizes) -> tuple[str, int] | None:
        """The one unknown symbol, and its value rounded down, if the formula is linear in it."""
        unknown = self.symbols - known.keys()
        if len(unknown) != 1 or not unknown <= self._parsed.linear_in:
            return None
        (name,) = unknown
        offset = self.resolve({**known, name: 0})
        slope = self.resolve({**known, name: 1}) - offset
        return (name, (value - offset) // slope) if slope else None

    # A plain multiple is `scale` times `symbol` over `divisor`. Of another size, they are None.

    @property
    def symbol(self) -> str | None:
        solved = self.solve(0, {})
        return solved[0] if solved and not self.resolve({solved[0]: 0}) else None

    @property
    def scale(self) -> int | None:
        return self.resolve({self.symbol: 1}) if self.symbol else None

    @property
    def divisor(self) -> int | None:
        return 1 if self.symbol else None

    @cached_property
    def _parsed(self) -> _Formula:
        return _parse(self.formula)

    def __reduce__(self) -> tuple[type[Extent], tuple[str]]:
        return Extent, (self.formula,)

    def __repr__(self) -> str:
        return self.symbol if self.symbol and self.scale == 1 else self.formula


def value_of(size: int | Extent, sizes: Sizes) -> int:
    return size if isinstance(size, int) else size.resolve(sizes)


def resolve(shape: Iterable[int | Extent], sizes: Sizes) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else size.resolve(sizes) for size in shape)


def listed(sizes: Sizes, *used: int | Extent) -> str:
    """The values of the symbols that are `used`, for a message."""
    names = {name for size in used if isinstance(size, Extent) for name in size.symbols}
    return ", ".join(f"{name} = {value}" for name, value in sizes.items() if name in names)


@dataclass(frozen=True)
class Requirement:
    """What the compiler could not prove of the sizes, and so each call checks."""

    left: int | Extent
    relation: Literal["<=", "=="]
    right: int | Extent
    reason: str

    def check(self, sizes: Sizes) -> None:
        left, right = resolve((self.left, self.right), sizes)
        if left == right or (self.relation == "<=" and left < right):
            return
        raise Error(
            f"{self.reason}: that needs {self.left} {self.relation} {self.right}, "
            f"but {listed(sizes, self.left, self.right)} makes the two {left} and {right}"
        )


def solve(axes: Sequence[tuple[Extent, int]]) -> dict[str, tuple[int, int]]:
    """The value of each symbol that the lengths of axes tell, and the number of the axis."""
    known: dict[str, int] = {}
    sources: dict[str, int] = {}
    while True:
        count = len(known)
        for number, (extent, length) in enumerate(axes):
            if found := extent.solve(length, known):
                known[found[0]], sources[found[0]] = found[1], number
        if len(known) == count:
            return {name: (value, sources[name]) for name, value in known.items()}


@dataclass(frozen=True)
class _Formula:
    evaluate: Callable[[Sizes], int]
    symbols: frozenset[str]
    linear_in: frozenset[str]


@lru_cache(1 << 14)
def _parse(formula: str) -> _Formula:
    """A file is not trusted: the code is written anew, from the few nodes that are allowed."""
    try:
        code, degrees = _translate(ast.parse(formula, mode="eval").body)
        evaluate = eval(f"lambda sizes: {code}", {"__builtins__": {}, "min": min, "max": max})
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{formula!r:.60} is no size") from error
    linear = (name for name, degree in degrees.items() if degree == 1)
    return _Formula(evaluate, frozenset(degrees), frozenset(linear))


def _translate(node: ast.expr) -> tuple[str, dict[str, int]]:
    """The code, and the degree of each symbol, where 2 stands for all that is not linear."""
    match node:
        case ast.Constant(int(number)):
            return str(int(number)), {}
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return str(-number), {}
        case ast.Name(name) | ast.Constant(str(name)):
            return f"sizes[{name!r}]", {name: 1}
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            (first, ours), (second, theirs) = _translate(left), _translate(right)
            combine = sum if isinstance(op, ast.Mult) else max
            degrees = {name: combine([ours.get(name, 0), theirs.get(name, 0)]) for name in ours}
            return f"({first} {_OPERATORS[type(op)]} {second})", theirs | degrees
        case ast.BinOp(left, ast.FloorDiv(), right):
            pattern = "({} // max({}, 1))"
        case ast.Call(ast.Name("min" | "max" as function), [left, right], []):
            pattern = function + "({}, {})"
        case _:
            raise ValueError(f"a size cannot hold {ast.unparse(node):.60}")
    (first, ours), (second, theirs) = _translate(left), _translate(right)
    return pattern.format(first, second), dict.fromkeys(ours | theirs, 2)
