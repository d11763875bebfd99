"""Sizes as text: in the IR, which declares each symbol in place, and in a program's file."""

from __future__ import annotations

import ast
import copyreg
import keyword
import operator
from functools import lru_cache

from rockfuse_dialects.expressions import (
    Expression,
    ShapeError,
    Size,
    Symbol,
    maximum,
    minimum,
    spell,
)

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"min": minimum, "max": maximum}


def formula(size: Size) -> str:
    """Such as `(h + 1) // 2`, for the runtime to evaluate."""
    return spell(size, _quoted)


def declared(size: Size) -> str:
    """Such as `h[8:4096:8, 512] + 1`: the least, the bound, the multiple and the typical size."""
    return spell(size, _with_range)


@lru_cache(4096)
def parse(text: str) -> Size:
    """Undoes `declared`."""
    try:
        return _size(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ShapeError(f"{text!r:.80} is no size: {error}") from None


# As text, equal sizes are equal bytes, and flat ones.
copyreg.pickle(Expression, lambda size: (parse, (declared(size),)))  # type: ignore[arg-type, return-value]


def _with_range(symbol: Symbol) -> str:
    step = f":{symbol.multiple_of}" if symbol.multiple_of > 1 else ""
    typical = f", {symbol.typical}" if symbol.typical != symbol.max else ""
    return f"{_quoted(symbol)}[{symbol.min}:{symbol.max}{step}{typical}]"


def _quoted(symbol: Symbol) -> str:
    """Any name but a plain one is a string."""
    name = symbol.name
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if plain else repr(name)


def _size(node: ast.expr) -> Size:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_size(left), _size(right))
        case ast.Call(ast.Name(name), [left, right]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_size(left), _size(right))
        case ast.Subscript(ast.Name(name) | ast.Constant(str(name)), ast.Slice() as span):
            return _symbol(name, span, None).size
        case ast.Subscript(
            ast.Name(name) | ast.Constant(str(name)), ast.Tuple([ast.Slice() as span, typical])
        ):
            return _symbol(name, span, typical).size
    raise ValueError(f"it cannot hold {ast.unparse(node)}")


def _symbol(name: str, span: ast.Slice, typical: ast.expr | None) -> Symbol:
    parts = (span.lower, span.upper, span.step or ast.Constant(1), typical or span.upper)
    least, most, step, usual = (_size(part) if part else None for part in parts)
    match least, most, step, usual:
        case int(least), int(most), int(step), int(usual) if step > 0 <= least <= usual <= most:
            if not least % step and not most % step:
                return Symbol(name, least, most, step, usual)
    raise ValueError(f"the range of {name!r} is impossible")
