import itertools
import operator
import random

import pytest

from rockfuse_dialects import index

EXTENTS = {"a": 5, "b": 8, "c": 3}
VARIABLES = {name: index.variable(name, extent) for name, extent in EXTENTS.items()}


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
