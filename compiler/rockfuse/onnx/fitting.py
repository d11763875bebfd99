"""What a model's conditions tell of its open sizes: their real ranges, and typical values."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rockfuse.graph.ports import requirement_of
from rockfuse_dialects.expressions import evaluate
from rockfuse_dialects.sizes import Condition, Size, Symbol, round_up, symbols_in
from rockfuse_runtime.sizes import Requirement, resolve

# A typical value is sought among this many multiples around the old one, and from zero on.
_SEARCH_RADIUS = 1024
_STRIDE_FACTORS = (2, 3, 5, 7)


def substituted(size: Size, replacements: Mapping[Symbol, Size]) -> Size:
    result: Size = evaluate(size, lambda symbol: replacements.get(symbol, symbol.size))
    return result


def rewritten(condition: Condition, replacements: Mapping[Symbol, Size]) -> Condition:
    left, right = (substituted(side, replacements) for side in (condition.left, condition.right))
    return replace(condition, left=left, right=right)


def symbols_of(condition: Condition) -> list[Symbol]:
    return symbols_in([condition.left, condition.right])


def equalities(conditions: Sequence[Condition]) -> Iterator[tuple[Symbol, Symbol | int]]:
    """Each symbol that must be another, or a number."""
    for condition in conditions:
        sides = (condition.left, condition.right)
        plain = [symbol for symbol in symbols_of(condition) if symbol.size in sides]
        numbers = [side for side in sides if isinstance(side, int)]
        if condition.relation == "==" and plain and len(plain) + len(numbers) == 2:
            yield plain[0], numbers[0] if numbers else plain[1]


def narrowed(symbol: Symbol, conditions: Sequence[Condition]) -> Symbol:
    """Without the small values, and those between multiples, that are proven to be refused."""
    own = [condition for condition in conditions if symbols_of(condition) == [symbol]]

    def is_refused(values: Size) -> bool:
        return any(rewritten(condition, {symbol: values}).never_holds for condition in own)

    step = symbol.multiple_of
    for factor in _STRIDE_FACTORS:
        while round_up(max(symbol.min, 1), step * factor) <= symbol.max:
            count = Symbol(symbol.name, 0, symbol.max // step // factor, 1, 0).size
            if not all(is_refused((count * factor + rest) * step) for rest in range(1, factor)):
                break
            step *= factor
    values = range(round_up(symbol.min, step), symbol.max + 1, step)

    def may_run_up_to(most: int) -> bool:
        return not is_refused(Symbol(symbol.name, values[0], most, step, most).size)

    least = values[min(bisect.bisect_left(values, True, key=may_run_up_to), len(values) - 1)]
    typical = min(max(round_up(symbol.typical, step), least), values[-1])
    return Symbol(symbol.name, least, values[-1], step, typical)


def typical_values(movable: Sequence[Symbol], conditions: Sequence[Condition]) -> Mapping[str, int]:
    """Values near the typical ones that meet the conditions, if a short search finds any."""
    symbols = [*movable, *(symbol for condition in conditions for symbol in symbols_of(condition))]
    point = {symbol.name: symbol.typical for symbol in symbols}
    linked = {symbol: {symbol} for symbol in symbols}
    met: list[Requirement] = []
    for condition in conditions:
        checks = [requirement_of(condition), *met]
        if _shortfall(checks[0], point):
            own = [symbol for symbol in reversed(movable) if symbol in symbols_of(condition)]
            # Sizes that are alike, as a height and a width, stay so if they can.
            alike = (
                set().union(
                    *(linked[other] for other in own if point[other.name] == point[one.name])
                )
                for one in own
            )
            groups = [
                sorted(group, key=movable.index)
                for group in (*alike, *(linked[symbol] for symbol in own))
                if group.issubset(movable)
            ]
            moves = sorted(
                (move for group in groups for move in _moves(group, point, checks[0])),
                key=lambda move: max(
                    abs(math.log((move[name] + 1) / (point[name] + 1))) for name in move
                ),
            )
            fits = (
                move
                for move in moves
                if not any(_shortfall(check, point | move) for check in checks)
            )
            point |= next(fits, {})
        if not _shortfall(checks[0], point):
            met.append(checks[0])
        for first, second in equalities([condition]):
            if isinstance(second, Symbol):
                joined = linked[first] | linked[second]
                linked |= dict.fromkeys(joined, joined)
    return point


def _shortfall(requirement: Requirement, point: Mapping[str, int]) -> int:
    """By how much the left side is too large, or too small. 0 if the requirement is met."""
    left, right = resolve((requirement.left, requirement.right), point)
    return left - right if requirement.relation == "==" else max(left - right, 0)


def _moves(
    group: Sequence[Symbol], point: dict[str, int], requirement: Requirement
) -> Iterator[dict[str, int]]:
    """Values for all of a group, around its own, around zero, and where the requirement turns."""
    step = math.lcm(*(symbol.multiple_of for symbol in group))
    least, most = max(symbol.min for symbol in group), min(symbol.max for symbol in group)
    values = range(round_up(least, step), most + 1, step)
    if not values:
        return

    def move(value: int) -> dict[str, int]:
        return {symbol.name: value for symbol in group}

    def sign(value: int) -> int:
        return max(min(_shortfall(requirement, point | move(value)), 1), -1)

    turn = bisect.bisect_left(values, True, key=lambda value: sign(value) != sign(values[0]))
    for middle in (bisect.bisect_left(values, point[group[0].name]), turn, 0):
        near = values[max(middle - _SEARCH_RADIUS, 0) : middle + _SEARCH_RADIUS]
        yield from (move(value) for value in near if not sign(value))
