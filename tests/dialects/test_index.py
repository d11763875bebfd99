import functools
import itertools
import operator
import random

import pytest

from rockfuse_dialects import index
from rockfuse_dialects.sizes import Symbol, resolve

EXTENTS = {"a": 5, "b": 8, "c": 3}
VARIABLES = {name: index.variable(name, extent) for name, extent in EXTENTS.items()}


def clamp(value, last):
    return index.clamp(value, last) if isinstance(value, index.Index) else max(min(value, last), 0)


def draw(rng, depth):
    """An expression as a function, to be applied both to indices and to plain integers."""
    if not depth:
        return operator.itemgetter(rng.choice("abc"))
    left, right = draw(rng, depth - 1), draw(rng, rng.randrange(depth))
    n, k = rng.choice([2, 3, 4, 6, 7, 8, 12]), rng.randint(-9, 9)
    return rng.choice(
        [
            lambda v: left(v) * n + right(v),
            lambda v: left(v) - right(v) * n + k,
            lambda v: (left(v) + k) // n,
            lambda v: (left(v) + k) % n,
            lambda v: left(v) // n * n + left(v) % n,
            lambda v: clamp(left(v) + k, n),
            lambda v: left(v) % 8 ^ right(v) % 4,
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_simplified_expressions_keep_their_values_and_ranges(seed):
    rng = random.Random(seed)
    unknowns = [next(iter(it.variables)) for it in VARIABLES.values()]
    for function in (draw(rng, 4) for _ in range(30)):
        expression = function(VARIABLES)
        guard = index.simplify_guard(expression)
        for point in itertools.product(*map(range, EXTENTS.values())):
            expected = function(dict(zip(EXTENTS, point, strict=True)))
            at = dict(zip(unknowns, point, strict=True))
            assert expression.low <= expression.evaluate(at) == expected <= expression.high
            assert (guard.evaluate(at) >= 0) == (expected >= 0)


def test_sums_come_apart_and_digits_rejoin():
    step, lane = index.variable("step", 100), index.variable("lane", 64)
    assert (step * 64 + lane) // 256 == step // 4
    assert index.weighted_sum(index.delinearize(step, (4, 5, 7)), (35, 7, 1)) == step


def test_a_table_that_is_a_line_needs_no_lookup():
    assert index.lookup([7, 9, 11], VARIABLES["c"]) == VARIABLES["c"] * 2 + 7


H, W = Symbol("h", 1, 6, 1, 6).size, Symbol("w", 2, 8, 2, 8).size
OPEN_EXTENTS = {"a": H, "b": W, "c": 3}
OPEN_VARIABLES = {name: index.variable(name, extent) for name, extent in OPEN_EXTENTS.items()}


def test_a_lookup_by_an_open_quotient_has_no_entry_for_each_value_of_its_bound():
    channels = Symbol("channels", 1, 2**20, 1, 4).size
    row, tap = index.variable("row", 2 * channels), index.variable("tap", 4)
    table, unknowns = (2, 3, 3, 0, 3, 3, 1, 3), [*row.variables, *tap.variables]
    found = index.lookup(table, row // channels * 4 + tap)
    assert len(found.key) < 500
    for point in itertools.product(range(10), range(4)):
        value = found.evaluate(dict(zip(unknowns, point, strict=True)), {"channels": 5})
        assert value == table[point[0] // 5 * 4 + point[1]]


def draw_open(rng, depth):
    """As `draw`. The function also takes what reads a size: as itself, or as a number."""
    if not depth:
        name = rng.choice("abc")
        return lambda v, size: v[name]
    left, right = draw_open(rng, depth - 1), draw_open(rng, rng.randrange(depth))
    n = rng.choice([2, 3, 4, H, W, H, W, 2 * W, H * W, W - 1, (H + 1) // 2])
    k = rng.choice([0, 0, 1, -1, -5, H, W - 1, -W])
    return rng.choice(
        [
            lambda v, size: left(v, size) * size(n) + right(v, size),
            lambda v, size: left(v, size) - right(v, size) * size(n) + size(k),
            lambda v, size: (left(v, size) + size(k)) // size(n),
            lambda v, size: (left(v, size) + size(k)) % size(n),
            lambda v, size: clamp(left(v, size) + size(k), size(n) - 1),
            lambda v, size: left(v, size) // size(n) * size(n) + left(v, size) % size(n),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_expressions_over_open_sizes_keep_their_values_and_ranges(seed):
    rng = random.Random(seed)
    unknowns = [next(iter(one.variables)) for one in OPEN_VARIABLES.values()]
    for function in (draw_open(rng, 4) for _ in range(25)):
        expression = function(OPEN_VARIABLES, lambda size: size)
        guard, ends = index.simplify_guard(expression), index.ends(expression)
        for call in ({"h": 1, "w": 2}, {"h": 5, "w": 4}, {"h": 6, "w": 8}):
            number = functools.partial(resolve, point=call)
            for point in itertools.product(*(range(number(n)) for n in OPEN_EXTENTS.values())):
                expected = function(dict(zip("abc", point, strict=True)), number)
                at = dict(zip(unknowns, point, strict=True))
                assert (
                    expression.low <= expression.evaluate(at, call) == expected <= expression.high
                )
                assert number(ends[0]) <= expected <= number(ends[1])
                assert (guard.evaluate(at, call) >= 0) == (expected >= 0)


def test_open_digits_rejoin_and_come_apart():
    pixel = index.variable("pixel", 1000)
    digits = index.delinearize(pixel, (9, H, W))
    assert index.weighted_sum(digits, (H * W * 64, W * 64, 64)) == pixel * 64
    row, column = OPEN_VARIABLES["a"], OPEN_VARIABLES["b"]
    assert index.delinearize(row * W + column, (H, W)) == (row, column)
