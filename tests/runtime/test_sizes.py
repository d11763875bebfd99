import random

import pytest

from rockfuse_runtime.program import Scalar
from rockfuse_runtime.sizes import Extent, solve


@pytest.mark.parametrize("bits", [32, 64])
def test_a_multiplier_divides_exactly(bits):
    rng, top = random.Random(bits), (1 << bits - 1) - 1
    divisors = [*range(1, 70), top, top + 1, top + 9, *(rng.randrange(1, top) for _ in range(200))]
    divisors += [(1 << shift) + nudge for shift in range(2, bits - 1) for nudge in (-1, 0, 1)]
    for divisor in divisors:
        multiplier, shift = (
            Scalar(Extent("d"), role, bits).resolve({"d": divisor})
            for role in ("multiplier", "shift")
        )
        assert multiplier < 1 << bits and shift < bits
        last = top - top % divisor
        for x in (0, divisor - 1, divisor, last - 1, last, top, rng.randrange(top)):
            if 0 <= x <= top:
                assert 2 * x * multiplier >> bits >> shift == x // divisor


def test_shapes_tell_the_symbols():
    axes = [(Extent("past + 2*new + 1"), 12), (Extent("(h + 1) // 2"), 4), (Extent("new"), 3)]
    assert solve(axes) == {"new": (3, 2), "past": (5, 0)}


@pytest.mark.parametrize(
    "formula", ["__import__('os')", "h.real", "h ** 2", "[h]", "min(h)", "1.5", "h h", "(" * 999]
)
def test_a_formula_holds_nothing_but_arithmetic(formula):
    with pytest.raises(ValueError, match="size"):
        Extent(formula).resolve({"h": 1})
