"""Narrow groups, which are merged into wider ones with block-diagonal weights."""

import random
from dataclasses import replace

import numpy as np
import pytest

import convolutions
import rockfuse as rf
import support
from convolutions import Case

SOLVER = "block_diagonal"
NHWC = ("nhwc",) * 3
NARROW = Case(batch=1, channels=4, filters=4, groups=6, image=(5, 6), layouts=NHWC)


@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("gfx1100", replace(NARROW, constant_weights=True)),
        ("gfx1201", replace(NARROW, direction="backward_data", filters=8, stride=(2, 2))),
        ("gfx942", replace(NARROW, direction="backward_weight", dims=(rf.Dim("axis1", 40),))),
    ],
)
def test_each_direction(family, case):
    convolutions.check(case, family, solver=SOLVER)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(36))
def test_random_groups(request, one_target, seed):
    rng, case = random.Random(seed), convolutions.draw(seed)
    dims = tuple(dim for dim in case.dims if dim.name not in ("channels", "filters"))
    widths = {name: rng.choice([2, 4, 4, 6, 8, 16, 24, 32]) for name in ("channels", "filters")}
    dtype = "float16" if case.dtype in ("float32", "int8") and seed % 3 else case.dtype
    case = replace(case, groups=rng.choice([2, 3, 5, 8, 13]), dims=dims, dtype=dtype, **widths)
    target = one_target if request.config.getoption("--gpu") else support.FAMILIES[seed % 3]
    (offers,) = rf.solvers(
        convolutions.build(case, convolutions.operands(case))[0], target
    ).values()
    if not next(offer.applies for offer in offers if offer.solver == SOLVER):
        pytest.skip("no matrix instruction for the type, or no count of groups makes whole vectors")
    convolutions.check(case, target, solver=SOLVER)


@pytest.mark.parametrize(
    "case",
    [
        NARROW,
        *(
            pytest.param(replace(NARROW, **changes), marks=pytest.mark.slow)
            for changes in [
                {"layouts": (None,) * 3, "dtype": "bfloat16", "filters": 8},
                {"direction": "backward_data", "channels": 8, "constant_weights": True},
                {"direction": "backward_data", "stride": (2, 2), "channels": 32, "filters": 16},
                {"direction": "backward_weight"},
            ]
        ),
    ],
)
def test_what_is_not_finite_stays_in_its_group(one_target, case):
    arrays = convolutions.operands(case)
    image = arrays["x" if "x" in arrays else "y"]
    width = image.shape[1] // case.groups
    image[0, 1, 1, 1], image[0, 3 * width, 1, 2] = np.inf, np.nan
    graph, inputs = convolutions.build(case, arrays)
    actual = support.run(rf.compile(graph, one_target, solver=SOLVER), inputs)["result"]
    expected = convolutions.pytorch(case, arrays)
    assert np.isinf(expected).any() and np.isnan(expected).any()
    if case.stride == (1, 1):
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=1e-2, atol=1e-2)
    clean = np.repeat([group not in (0, 3) for group in range(case.groups)], actual.size // 6)
    by_group = [it if case.result == "w" else it[0] for it in (actual, expected)]
    support.assert_close(*(it.ravel()[clean] for it in by_group))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_90"])
@pytest.mark.parametrize("direction", convolutions.DIRECTIONS[:3])
def test_it_is_chosen_for_narrow_groups_but_not_for_depthwise_layers(target, direction):
    def chosen(width, groups):
        g, shape = rf.Graph(), (64, width * groups, 28, 28)
        x, dy = (g.input(name, shape, "float16", "nhwc") for name in ("x", "dy"))
        w = g.input("w", (width * groups, width, 3, 3), "float16")
        y = rf.conv2d(x, w, padding=1, groups=groups)
        g.output("y", [y, *rf.grad(y, [x, w], dy)][convolutions.DIRECTIONS.index(direction)])
        (offers,) = rf.solvers(g, target).values()
        return next(offer.solver for offer in offers if offer.chosen)

    assert (chosen(4, 32), chosen(1, 128)) == (SOLVER, "direct")
