"""Adaptive pooling, and windows that overlap along the contiguous axis."""

import re

import numpy as np
import pytest

import rockfuse as rf
import support
from support import random, with_gradients

slow = pytest.mark.slow


def adaptive(size):
    return with_gradients(lambda ops, x: getattr(ops, f"adaptive_avg_pool{len(size)}d")(x, size))


@pytest.mark.parametrize(
    ("shape", "size", "dtype", "layout"),
    [
        ((2, 3, 64, 41), (51, 6), "float32", None),
        pytest.param((2, 8, 5, 14), (12, 7), "float16", "nhwc", marks=slow),
        pytest.param((2, 8, 3, 20), (9, 6), "bfloat16", "nhwc", marks=slow),
        pytest.param((3, 1000), (3,), "float32", None, marks=slow),
        pytest.param((1, 2, 7, 8, 9), (3, None, 4), "float16", None, marks=slow),
    ],
)
def test_adaptive_pooling_and_its_gradient_are_a_kernel_each(
    one_target, shape, size, dtype, layout
):
    program = support.check(adaptive(size), random(shape, dtype), target=one_target, layout=layout)
    assert len(program.launches) == 2


def test_a_bin_takes_no_infinity_from_its_neighbour(one_target):
    (x := random((1, 10)))[0, 4] = np.inf
    graph, inputs = support.graph_of(lambda ops, x: ops.adaptive_avg_pool1d(x, 7), x)
    expected = support.TORCH.adaptive_avg_pool1d(support.to_torch(x), 7)
    actual = support.run(rf.compile(graph, one_target), inputs)["y0"]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_adaptive_pooling_between_open_sizes_is_one_kernel(one_target):
    g, height, width, bins = rf.Graph(), *(rf.Dim(name, 5000, typical=20) for name in "hwb")
    g.input("bins", (0, bins))
    g.output("y", rf.adaptive_avg_pool2d(g.input("x", (2, height, width)), (bins, 5)))
    program = rf.compile(g, one_target)
    assert len(program.launches) == 1
    for h, w, b in [(1, 1, 1), (23, 10, 7), (6, 33, 14), (12, 3, 4)]:
        x = random((2, h, w))
        actual = support.run(program, {"x": x, "bins": np.zeros((0, b), np.float32)})["y"]
        support.assert_close(actual, support.TORCH.adaptive_avg_pool2d(support.to_torch(x), (b, 5)))


@pytest.mark.parametrize(
    ("image", "window", "dtype"),
    [
        ((16, 32), (3, 2, 1), "float16"),
        pytest.param((24, 28), (3, 1, 1), "float32", marks=slow),
        pytest.param((27, 55), (3, 2, 0), "bfloat16", marks=slow),
        pytest.param((16, 48), (2, 2, 0), "float16", marks=slow),
        pytest.param((30, 24), (5, 3, 2), "float16", marks=slow),
    ],
)
def test_pooling_in_nchw_with_a_run_of_a_row_for_each_thread(image, window, dtype):
    """A small chip has threads enough with little data. Equal maxima are common."""
    x = random((3, 24, *image)).round(1).astype(dtype)
    pooled = with_gradients(lambda ops, x: (ops.max_pool2d(x, *window), ops.avg_pool2d(x, *window)))
    support.check(pooled, x, target="gfx1036")


def test_the_gradient_of_a_max_pool_in_nchw_moves_vectors():
    g = rf.Graph()
    x = g.input("x", (128, 64, 112, 112), "float16")
    y = rf.max_pool2d(x, 3, 2, 1)
    g.output("dx", rf.grad(y, x, g.input("dy", y.shape, "float16"))[0])
    for kernel in rf.compile(g, "gfx1100").kernels:
        assert (
            2 * len(re.findall(r"buffer_(?:load|store)", kernel.assembly))
            <= 3 * kernel.config["tile"]
        )
