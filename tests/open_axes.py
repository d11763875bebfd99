"""Random open sizes for the property tests, and the calls that each program is tried at."""

import rockfuse as rf
from rockfuse_dialects.sizes import resolve

GENEROUS_BOUNDS = [2**12, 2**20, 2**31 - 1]
# Where a bound is too large to run at, a call goes this far past the drawn size instead.
REACH = 40


def draw_dim(rng, name, value, least=1):
    """A Dim that `value` fits. `rng` is a `random.Random`."""
    step = rng.choice([step for step in (1, 1, 1, 2, 4, 8) if value % step == 0])
    smallest = min(rng.choice([least, 1, 1, value // 2 + 1, value]), value)
    if rng.random() < 0.5:
        return rf.Dim(name, value + step * rng.choice([1, 2, 6]), min=smallest, multiple_of=step)
    typical = rng.choice([None, value, value, 1000])
    return rf.Dim(
        name, rng.choice(GENEROUS_BOUNDS), min=smallest, multiple_of=step, typical=typical
    )


def meets(conditions, point):
    sides = ((resolve(c.left, point), c.relation, resolve(c.right, point)) for c in conditions)
    return all(left == right or (how == "<=" and left < right) for left, how, right in sides)


def calls(rng, dims, drawn, fits):
    """`drawn`, and as far as each `fits`: the least sizes, the largest, odd ones and a mixture.

    An odd multiple is one that no tile divides.
    """
    ranges = {
        dim.name: range(dim.min, min(dim.max, drawn[dim.name] + REACH) + 1, dim.multiple_of)
        for dim in dims
    }

    def odd(sizes):
        return (
            rng.sample(sizes[1 - sizes.start // sizes.step % 2 :: 2], 1) if len(sizes) > 1 else []
        )

    def either_end(sizes):
        return sizes[:: rng.choice([1, -1])]

    found = [drawn]
    for preferred in (list, reversed, odd, either_end):
        point = drawn
        for name in rng.sample(list(ranges), len(ranges)):
            tries = (point | {name: size} for size in preferred(ranges[name]))
            point = next(filter(fits, tries), point)
        if point not in found:
            found.append(point)
    return found
