import itertools
import operator
import pickle
import random

import pytest

from rockfuse_dialects import size_text
from rockfuse_dialects.sizes import (
    Condition,
    ShapeError,
    Symbol,
    ceil_div,
    exact_quotient,
    highest,
    is_at_most,
    known_divisor,
    lowest,
    maximum,
    minimum,
    resolve,
    round_up,
)

SYMBOLS = [Symbol("h", 1, 13, 1, 5), Symbol("w", 4, 24, 4, 24), Symbol("a 'name'", 0, 5, 1, 5)]
H, W, N = (symbol.size for symbol in SYMBOLS)
POINTS = [
    dict(zip([symbol.name for symbol in SYMBOLS], values, strict=True))
    for values in itertools.product(*(range(s.min, s.max + 1, s.multiple_of) for s in SYMBOLS))
]


def draw(rng, depth):
    """A size, and its values at all points by plain integer arithmetic."""
    if not depth or rng.random() < 0.15:
        if rng.random() < 0.35:
            number = rng.randint(-6, 9)
            return number, [number] * len(POINTS)
        symbol = rng.choice(SYMBOLS)
        return symbol.size, [point[symbol.name] for point in POINTS]
    (left, lefts), (right, rights) = draw(rng, depth - 1), draw(rng, depth - 1)
    ours, plain = rng.choice(
        [(op, op) for op in (operator.add, operator.sub, operator.mul)]
        + [(operator.floordiv,) * 2] * 2
        + [(operator.mod,) * 2, (minimum, min), (maximum, max)]
    )
    if plain in (operator.floordiv, operator.mod) and (min(rights) < 1 or rng.random() < 0.6):
        right = rng.choice([2, 3, 4, 8, -2])
        rights = [right] * len(POINTS)
    return ours(left, right), list(map(plain, lefts, rights))


@pytest.mark.parametrize("seed", range(8))
def test_random_sizes_keep_their_values_and_their_ranges_hold(seed):
    rng = random.Random(seed)
    for _ in range(25):
        size, values = draw(rng, 4)
        assert [resolve(size, point) for point in POINTS[::7]] == values[::7], size
        assert lowest(size) <= min(values) and max(values) <= highest(size), size
        assert not any(value % (known_divisor(size) or 1) for value in values)
        assert size_text.parse(size_text.declared(size)) == size
        assert pickle.loads(pickle.dumps(size)) == size


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (W // 4 * 4, W),
        (W % 2, 0),
        (((H - 1) // 2 + 1 - 1) // 2 + 1, ceil_div(H, 4)),
        (-(-H // 4), (H + 3) // 4),
        (H // 4 * 4 + H % 4, H),
        (round_up(H, 4) % 4, 0),
        ((2 * H + 1) // 4, H // 2),
        (3 * (H - 2) * W // (H - 2), 3 * W),
        ((H * W - 1) // W, H - 1),
        (minimum(H, 512), H),
        (maximum(H - H // 2 * 2, 1), 1),
    ],
)
def test_equal_sizes_have_one_normal_form(left, right):
    assert left == right


def test_proofs():
    assert is_at_most(4 * (H // 2) * (N // 2), H * N)
    assert is_at_most(H, ceil_div(H, W) * W)
    assert is_at_most(H % W + 1, W)
    assert Condition((H + 1) // 2 + H // 2, "==", H).always_holds
    assert Condition(H, "==", H + 1).never_holds
    assert not Condition(H, "==", W).never_holds and not Condition(H, "<=", W).always_holds
    assert exact_quotient(H * W, H + 1) is None


def test_a_comparison_that_depends_on_the_call_is_refused():
    assert H < 14 and not H > 13
    with pytest.raises(ShapeError, match="known only when the program runs"):
        assert H < 5


def test_text():
    assert repr(2 * H) == "2*h" and repr(ceil_div(H, 2) * W - 1) == "w*((h + 1) // 2) - 1"
    assert size_text.formula(N + W // 2) in (
        "2*(w // 4) + \"a 'name'\"",
        "\"a 'name'\" + 2*(w // 4)",
    )
    with pytest.raises(ShapeError, match="is no size"):
        size_text.parse("__import__('os')")
