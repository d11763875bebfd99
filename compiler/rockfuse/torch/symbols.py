"""PyTorch's symbolic numbers: as our size expressions in a graph, and as plain code on the host."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from rockfuse.graph.graph import Graph
from rockfuse.graph.primitives import size_of
from rockfuse.graph.tensor import Tensor
from rockfuse.torch.fakes import SYMBOLIC
from rockfuse_dialects.sizes import Shape, Size, ceil_div, highest, lowest, maximum, minimum
from rockfuse_runtime import Error

# An expression of sympy's, over PyTorch's symbols.
Term = Any
# A numerator and a positive denominator.
_Ratio = tuple[Size, Size]

_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": maximum,
    "Min": minimum,
}
_DIVISIONS = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
}
_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(["FloorToInt", "TruncToInt"], operator.floordiv),
    "CeilToInt": ceil_div,
}
# A Python float holds every integer up to this.
_EXACT_IN_FLOAT = 1 << 53


def term_of(value: Any) -> Term:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def evaluator(symbols: Sequence[Term], values: Iterable[Any]) -> Callable[..., tuple[Any, ...]]:
    """A function from the symbols' numbers to those of traced values, or of integer terms.

    It is Python code, since sympy would take milliseconds at each new size.
    """

    def code(value: Any) -> str:
        if isinstance(value, int | float):
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        kind = value.node.pytype if isinstance(value, SYMBOLIC) else int
        return f"{kind.__name__}({PythonPrinter().doprint(term_of(value))})"

    results = "".join(f"{code(value)}, " for value in values)
    return eval(f"lambda {', '.join(map(str, symbols))}: ({results})", dict(SYMPY_INTERP))


class Translation:
    """The sizes of one graph. `fixed` symbols become numbers, and `open_size` stands for the rest.

    It is also asked for each integer that our expressions cannot state exactly, such as
    `int(0.7 * h)`, which float rounding decides. The host then works that out for each call.
    """

    def __init__(
        self,
        graph: Graph,
        fixed: Mapping[Term, int],
        open_size: Callable[[Term], Size] | None = None,
    ) -> None:
        self.graph, self._open_size = graph, open_size
        self._fixed = {symbol: sympy.Integer(number) for symbol, number in fixed.items()}
        self._sizes: dict[Term, Size] = {}
        # The floats and booleans that the graph takes as inputs, each with its traced value.
        self.scalars: dict[Term, tuple[Any, Tensor]] = {}

    def shape(self, fake: torch.Tensor) -> Shape:
        return tuple(map(self.number, fake.shape))

    def is_open(self, value: Any) -> bool:
        return isinstance(value, SYMBOLIC) and not value.node.expr.free_symbols <= set(self._fixed)

    def number(self, value: Any) -> Any:
        """A traced number as a plain one, or as a size expression."""
        if not isinstance(value, SYMBOLIC):
            return value
        term = value.node.expr.xreplace(self._fixed)
        if not term.free_symbols:
            return value.node.pytype(term)
        if not isinstance(value, torch.SymInt):
            raise Error(f"it needs the value of {term}")
        return self.size(term)

    def data(self, value: Any, beside: Tensor) -> Any:
        """A traced number as a plain one, or as a scalar tensor."""
        if not self.is_open(value):
            return self.number(value)
        if isinstance(value, torch.SymInt):
            return size_of(beside, self.number(value))
        if (term := value.node.expr) not in self.scalars:
            dtype = "bool" if isinstance(value, torch.SymBool) else "float32"
            self.scalars[term] = value, self.graph.input(f"scalar {len(self.scalars)}", (), dtype)
        return self.scalars[term][1]

    def size(self, term: Term) -> Size:
        if term not in self._sizes:
            if (size := self._exactly(term)) is None:
                assert self._open_size is not None
                size = self._open_size(term)
            self._sizes[term] = size
        return self._sizes[term]

    def _exactly(self, term: Term) -> Size | None:
        kind = type(term).__name__
        if term.is_Integer:
            return int(term)
        if kind in _ROUNDINGS:
            ratio = self._quotient(term.args[0])
            if ratio is None or (kind == "TruncToInt" and lowest(ratio[0]) < 0):
                return None
            return _ROUNDINGS[kind](*ratio)
        if not all(operand.is_integer for operand in term.args):
            return None
        if kind in _FOLDS:
            return reduce(_FOLDS[kind], map(self.size, term.args))
        if kind in _DIVISIONS:
            dividend, divisor = map(self.size, term.args)
            keeps_sign = lowest(divisor) >= 0 or highest(divisor) < 0
            return _DIVISIONS[kind](dividend, divisor) if keeps_sign else None
        if kind in ("Pow", "PowByNatural") and term.args[1].is_Integer and term.args[1] > 0:
            return reduce(operator.mul, [self.size(term.args[0])] * int(term.args[1]))
        return None

    def _quotient(self, term: Term) -> _Ratio | None:
        """A last division may round: that never carries a quotient to the next integer."""
        if type(term).__name__ not in ("IntTrueDiv", "FloatTrueDiv"):
            return self._unrounded(term)
        dividend, divisor = map(self._unrounded, term.args)
        if dividend is None or divisor is None or lowest(divisor[0]) < 1:
            return None
        return _if_exact(dividend[0] * divisor[1], dividend[1] * divisor[0])

    def _unrounded(self, term: Term) -> _Ratio | None:
        """None unless Python's floats compute the term without rounding, in every call."""
        kind = type(term).__name__
        if term.is_Float:
            return _if_exact(*float(term).as_integer_ratio())
        if kind == "ToFloat" or term.is_integer:
            return _if_exact(self.size(term.args[0] if kind == "ToFloat" else term), 1)
        if kind not in ("Add", "Mul"):
            return None
        total: _Ratio | None = (int(kind == "Mul"), 1)
        for operand in map(self._unrounded, term.args):
            if total is None or operand is None:
                return None
            added = total[0] * operand[1] + operand[0] * total[1]
            numerator = added if kind == "Add" else total[0] * operand[0]
            total = _if_exact(numerator, total[1] * operand[1])
        return total


def _if_exact(numerator: Size, denominator: Size) -> _Ratio | None:
    largest = max(highest(numerator), -lowest(numerator), highest(denominator))
    return (numerator, denominator) if largest < _EXACT_IN_FLOAT else None
