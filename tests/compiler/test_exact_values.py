"""Results that rounding cannot excuse: integers past float32's 24 bits, floors, and ties."""

import ml_dtypes
import numpy as np
import pytest
import torch

import rockfuse as rf
import support
from rockfuse_runtime import dtypes
from support import TORCH


def check_exactly(function, *arrays, target, layout=None):
    graph, inputs = support.graph_of(function, *arrays, layout=layout)
    expected = support.as_list(function(TORCH, *map(torch.tensor, arrays)))
    actual, reference = support.run(rf.compile(graph, target), inputs), rf.reference(graph, inputs)
    for name, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual[name], wanted.detach().numpy(), name, strict=True)
        np.testing.assert_array_equal(reference[name], wanted.detach().numpy(), name)


def hard_integers(dtype, seed):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, limits.max, -3, -2, -1, 0, 1, 2, 3, 13, 17, 63, 64]
    powers = [1 << limits.bits // 2 - 1, 1 << limits.bits - 2]
    drawn = np.random.default_rng(seed).integers(limits.min, limits.max, 15)
    return np.array([*edges, *powers, *drawn], dtype)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_powers_are_exact_and_wrap(one_target, dtype):
    def function(_, base, exponent):
        return [base**exponent, 3**exponent, *(base**number for number in (0, 1, 2, 5, 17, 100))]

    base, exponent = hard_integers(dtype, 0)[:, None], hard_integers(dtype, 1)
    check_exactly(function, base, exponent, target=one_target)


def test_a_negative_number_is_no_exponent_for_integers():
    with pytest.raises(rf.Error, match=r"\.float\(\)"):
        rf.Graph().input("x", (2,), "int32") ** -1


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_no_integer_op_goes_through_float32(one_target, dtype):
    large = int(np.iinfo(dtype).max) - 2

    def function(ops, x, y):
        divisor = ops.where((y == 0) | (y == -1), 7, y)
        return [
            *(ops.div(x[:, None], divisor, rounding_mode=mode) for mode in ("floor", "trunc")),
            *(getattr(ops, name)(x) for name in "floor ceil round sign abs square relu6".split()),
            *(getattr(ops, name)(x) for name in "hardtanh sum prod amax amin argmin".split()),
            ops.clamp(x, -large, large),
            ops.cumsum(x, 0),
            ops.cumprod(x | 1, 0),
            ops.dot(x, y),
            ops.add(x, y, alpha=large),
            ops.pad(x, (1, 1), value=2**30 + 1),
            ops.full_like(x, large),
            x > large,
            x == large + 2,
            ops.avg_pool2d(
                x.to(torch.int64)[None, None] & -(2**40), (1, 3), 1, (0, 1), False, False
            ),
        ]

    check_exactly(function, hard_integers(dtype, 0), hard_integers(dtype, 1), target=one_target)


def test_floor_division_floors_the_exact_quotient(one_target):
    def function(ops, x, y):
        pairs = [(x[:, None], y), (x, 0.1), (x, -3)]
        return [ops.div(a, b, rounding_mode="floor") for a, b in pairs]

    x = np.float32([1, -1, 0, 0.3, 0.9, 6, -7.5, 1000, 1e-30, np.inf, -np.inf, np.nan])
    y = np.float32([0.1, -0.1, 0.3, 0.01, 3, -2.5, 0, 1e30, np.inf, -np.inf])
    check_exactly(function, x, y, target=one_target)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_max_pooling_never_chooses_the_padding(one_target, dtype):
    def function(ops, x):
        return [
            *ops.max_pool2d(x, 3, 2, 1, return_indices=True),
            *ops.max_pool2d(x, (4, 3), 1, (2, 1), (2, 3), True, return_indices=True),
            *ops.max_pool3d(x[None], 2, 1, 1, return_indices=True),
        ]

    least = np.iinfo(dtype).min if dtype == "int64" else -np.inf
    x = np.where(support.random((2, 7, 8)) > 1.5, 1, least).astype(dtype)
    x[0] = least
    support.check(support.with_gradients(function), x, target=one_target)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_first_maximum_of_16_bit_floats_is_exact(one_target, dtype):
    """Among zeros of both signs, subnormals, and neighbours in the last bit."""
    dtype = dtypes.as_dtype(dtype)
    limits = ml_dtypes.finfo(dtype)
    values = [0.0, float(limits.smallest_subnormal), 1, 1 + float(limits.eps), np.inf]
    values = np.float32([*values, *(-value for value in values)])
    rng = np.random.default_rng(0)
    pairs = rng.choice(values, (64, 2))
    x = np.stack([rng.choice(pair, 255) for pair in pairs])
    x[:8, :-1], x[8, [7, 200]] = pairs[:8, :1], np.nan

    def function(ops, x):
        return [x.argmax(1), x.argmin(1), x[:, :16].argmax(1)]

    graph, inputs = support.graph_of(function, x.astype(dtype))
    actual = support.run(rf.compile(graph, one_target), inputs)
    for own, wanted in zip(actual.values(), function(TORCH, torch.tensor(x)), strict=True):
        np.testing.assert_array_equal(own, wanted)


def test_a_padded_max_pool_trains_in_as_many_kernels_as_an_unpadded_one():
    def kernels(padding):
        function = support.with_gradients(lambda ops, x: ops.max_pool2d(x, 3, 2, padding))
        graph, _ = support.graph_of(function, np.zeros((2, 64, 16, 16), np.float16), layout="nhwc")
        return len(rf.compile(graph, "gfx942").launches)

    assert kernels(1) == kernels(0)


def test_rows_that_are_gathered_under_a_padded_window(one_target):
    def function(api, x):
        picked = api.interpolate(x, (1, 2), mode="nearest-exact")
        return api.max_pool2d(api.pad(picked, (2, 1), value=0.5), 3, stride=1, padding=1)

    x = np.random.default_rng(0).standard_normal((4, 16, 5, 2)).astype(np.float32)
    check_exactly(function, x, target=one_target, layout="wchn")
