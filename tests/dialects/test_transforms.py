"""The index algebra's view of a chain against NumPy's, which shares no code with it."""

import random

import numpy as np
import pytest

from rockfuse.graph.numpy_views import apply_view
from rockfuse_dialects import index
from rockfuse_dialects import transforms as t
from rockfuse_dialects.sizes import ShapeError, Symbol


def draw_link(rng, shape):
    axis = rng.randrange(len(shape))
    size, start = shape[axis], rng.randrange(shape[axis])
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    return rng.choice(
        [
            t.Permute(tuple(rng.sample(range(len(shape)), len(shape)))),
            t.Pad(axis, rng.randrange(3), rng.randrange(3), -rng.randrange(3)),
            t.Extend(axis, start, rng.randrange(size), -rng.randrange(2)),
            t.Slice(axis, start, rng.randint(1, size - start)),
            t.Embed(axis, (start // 2 + 1, size - start), (2, 1)),
            t.Embed(axis, (size,), (-1,), size - 1),
            t.Merge(axis, rng.randint(0, len(shape) - axis)),
            t.Unmerge(axis, (factor, size // factor)),
            t.Broadcast(axis, 3) if size == 1 else t.Merge(axis, 0),
            t.Take(axis, tuple(rng.choices(range(size), k=3))),
        ]
    )


def element(view, source, point):
    lower, paddings = view.locate(tuple(map(index.constant, point)))
    for padding in paddings:
        if any(guard.constant < 0 for guard in padding.guards):
            return padding.fill
    return source[tuple(it.constant for it in lower)]


@pytest.mark.parametrize("seed", range(40))
def test_random_chain_matches_numpy(seed):
    rng, source = random.Random(seed), np.arange(1.0, 25.0).reshape(2, 3, 4)
    plain = tidy = t.View(source.shape)
    for _ in range(5):
        link = draw_link(rng, plain.shape)
        plain, tidy = t.View(plain.source, (*plain.chain, link)), tidy.then(link)
    expected = apply_view(source, plain)
    assert tidy.shape == expected.shape
    assert all(element(tidy, source, at) == expected[at] for at in np.ndindex(expected.shape))


def test_a_chain_and_its_inverse_cancel():
    view = t.View((2, 3, 4)).then(t.Permute((2, 0, 1)), *t.reshape((4, 2, 3), (2, 12)))
    assert view.then(*view.inverse().chain).chain == ()


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (t.Permute((0, 0)), "no order"),
        (t.Pad(1, -1, 0), "negative"),
        (t.Extend(1, 4, 0, -1), "cannot extend"),
        (t.Extend(1, 1, 1, 2), "slope"),
        (t.Slice(1, 3, 2), "do not fit"),
        (t.Slice(0, 7, 2), "do not fit"),
        (t.Embed(1, (2, 2), (2, 2)), "0 to 4 do not fit"),
        (t.Unmerge(1, (3, 2)), "cannot split"),
        (t.Broadcast(1, 8), "cannot broadcast"),
        (t.Take(1, (4,)), "do not fit"),
        (t.Merge(2, 1), "lacks"),
    ],
)
def test_a_link_that_does_not_fit_is_refused(link, message):
    with pytest.raises(ShapeError, match=message):
        t.View((Symbol("batch", 1, 8, 1, 8).size, 4)).then(link)
