"""Narrow layers: groups merged under block-diagonal weights, and pixels taken in blocks."""

import math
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


def test_blocks_of_pixels(one_target):
    case = replace(NARROW, groups=2, channels=8, image=(5, 7), dilation=(1, 2))
    convolutions.check(case, one_target, solver="pixel_blocks")


@pytest.mark.parametrize(
    ("direction", "dtype"),
    [("forward", "float16"), ("forward", "int8"), ("backward_data", "float16")],
)
def test_blocks_of_a_stem(direction, dtype, one_target):
    geometry = {"taps": (7, 7), "stride": (2, 2), "padding": ((3, 3),) * 2, "image": (21, 26)}
    case = convolutions.Case(direction, dtype, channels=3, filters=16, **geometry)
    convolutions.check(case, one_target, solver="pixel_blocks")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [seed for seed in range(100, 160) if seed % 4 != 2])
def test_random_blocks_of_pixels(request, one_target, seed):
    case = convolutions.draw(seed, open_odds=0.4)
    dims = tuple(dim for dim in case.dims if dim.name not in ("channels", "filters"))
    stride, phases = case.stride[-1], math.prod(case.stride)
    case = replace(
        case,
        channels=min(case.channels, 33 if case.direction == "forward" else 64 // phases),
        filters=min(case.filters, 33),
        dtype="float16" if case.dtype == "float32" else case.dtype,
        stride=(*case.stride[:-1], stride),
        dilation=(*case.dilation[:-1], case.dilation[-1] if stride == 1 else 1),
        taps=(*case.taps[:-1], max(case.taps[-1], stride + 1)),
        padding="same"
        if case.direction != "transposed" and seed % 3
        else ((2, 1),) * len(case.taps),
        dims=dims if case.direction != "transposed" else (),
    )
    if min(case.reach) < 0:
        pytest.skip("the window does not fit")
    target = one_target if request.config.getoption("--gpu") else support.FAMILIES[seed % 3]
    convolutions.check(case, target, solver="pixel_blocks")


@pytest.mark.slow
@pytest.mark.parametrize("direction", convolutions.DIRECTIONS[:2])
def test_merged_groups_with_blocks_of_pixels_keep_a_nan_to_its_group(direction):
    """On a small chip, blocks pay for a small layer."""
    case = Case(direction, "float16", 8, 4, 4, 12, (30, 31), (5, 5), layouts=NHWC)
    case = replace(case, padding=((2, 2), (2, 2)))
    arrays = convolutions.operands(case)
    arrays["x" if "x" in arrays else "y"][1, 5, 7, 7] = np.nan
    graph, inputs = convolutions.build(case, arrays)
    program = rf.compile(graph, "gfx1153", solver=SOLVER)
    assert 'kind = "embed", offset = 1, sizes = [2, 6]' in program.kernels[-1].source.replace(
        " : i64", ""
    )
    actual, expected = support.run(program, inputs)["result"], convolutions.pytorch(case, arrays)
    assert np.isnan(actual[np.isnan(expected)]).all()
    actual[1, 4:8, 4:11, 4:11] = expected[1, 4:8, 4:11, 4:11] = 0
    support.assert_close(actual, expected)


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
