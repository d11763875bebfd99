import numpy as np
import pytest

import rockfuse as rf
from support import (
    TORCH,
    assert_close,
    check,
    graph_of,
    random,
    run,
    to_torch,
    with_gradients,
)

PADDINGS = ["zeros", "border", "reflection"]
SHAPES = [((2, 3, 5, 7), (2, 4, 6, 2)), ((1, 2, 1, 4), (1, 3, 3, 2))]
VOLUME = ((2, 2, 3, 4, 5), (2, 2, 3, 2, 3))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_values_and_gradients_are_pytorchs(mode, padding, aligned):
    function = with_gradients(lambda ops, x, grid: ops.grid_sample(x, grid, mode, padding, aligned))
    for image, points in SHAPES + [VOLUME] * (mode != "bicubic"):
        arrays = random(image), random(points, seed=1) * 2
        actual = rf.reference(*graph_of(function, *arrays)).values()
        for own, wanted in zip(actual, function(TORCH, *map(to_torch, arrays)), strict=True):
            np.testing.assert_allclose(own, wanted.detach(), 1e-6, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "padding", "dtype"),
    [
        ("bilinear", "zeros", "float16"),
        ("bicubic", "reflection", "float32"),
        ("nearest", "border", "float32"),
    ],
)
def test_kernels_and_their_gradients(mode, padding, dtype):
    function = with_gradients(lambda ops, x, grid: ops.grid_sample(x, grid, mode, padding, False))
    arrays = random((2, 8, 5, 7), dtype), random((2, 4, 6, 2), dtype, 1)
    check(function, *arrays, target="gfx1100", layout="nhwc")


@pytest.mark.slow
def test_points_far_outside_read_zeros(one_target):
    x, grid = random((1, 2, 3, 3)), np.float32([[[[1e30, 0], [0, -3e9], [2**31, 2**31], [0, 0]]]])
    graph, inputs = graph_of(lambda ops, x, grid: ops.grid_sample(x, grid), x, grid)
    expected = np.zeros((1, 2, 1, 4), np.float32)
    expected[:, :, 0, 3] = x[:, :, 1, 1]
    assert_close(run(rf.compile(graph, one_target), inputs)["y0"], expected)
