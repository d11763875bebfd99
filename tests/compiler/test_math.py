"""Each function's error in units in the last place, against PyTorch in float64."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

import rockfuse as rf
import support

UNARY = """exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh
    tanh sigmoid erf erfinv""".split()
BINARY = ["pow", "atan2"]
SPECIAL = np.array([0, 1, 0.5, 2, 3, 2.5, 1e-45, 3.4e38, np.inf, np.nan], np.float32)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def samples(count, seed):
    """Bit patterns spread evenly over all floats; then the ranges where functions change most."""
    rng, stride = np.random.default_rng(seed), 2**32 // count
    bits = np.arange(count, dtype=np.uint32) * np.uint32(stride)
    spread = (bits + rng.integers(stride, size=count, dtype=np.uint32)).view(np.float32)
    near = [rng.uniform(-limit, limit, count // 16) for limit in (1, 4, 100)]
    close_to_one = 1 + rng.uniform(-1, 1, count // 16) ** 9
    with np.errstate(invalid="ignore"):
        return np.concatenate([spread, *near, close_to_one], dtype=np.float32)


def operands(name, count):
    x = samples(count, 0)
    if name not in BINARY:
        return [np.concatenate([x, SPECIAL])]
    rng, y = np.random.default_rng(2), samples(count, 1)
    rng.shuffle(y[: count // 2])
    if name == "pow":  # most results should be neither zero nor infinite
        with np.errstate(all="ignore"):
            fitting = rng.uniform(-150, 128, x.size) / np.log2(np.abs(x))
            y[1::2] = np.where(x < 0, np.round(fitting), fitting)[1::2]
    pairs = np.meshgrid(SPECIAL, SPECIAL)
    return [np.concatenate([it, pair.ravel()]) for it, pair in zip((x, y), pairs, strict=True)]


def worst_error(name, count, target):
    arrays = operands(name, count)
    graph, inputs = support.graph_of(lambda ops, *xs: getattr(ops, name)(*xs), *arrays)
    actual = support.run(rf.compile(graph, target), inputs)["y0"]
    with np.errstate(all="ignore"):
        exact = getattr(torch, name)(*map(support.to_torch, arrays)).numpy()
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
        unit = 2.0 ** np.maximum(np.frexp(exact[finite])[1] - 24, -149)
        unit[exact[finite] == 0] = 2.0**-149
        return (np.abs(actual[finite] - exact[finite]) / unit).max()


@pytest.mark.parametrize("count", [2**17, pytest.param(2**24, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_within_4_ulp(one_target, name, count):
    worst = worst_error(name, count, one_target)
    print(f"{name}: {worst:.2f} ULP")
    assert worst <= 4


@pytest.mark.parametrize("target", ["gfx908", "gfx1030", "gfx1201", "sm_90"])
def test_no_function_needs_a_device_library(target):
    def function(ops, x):
        for name in [*UNARY, "abs", "floor", "ceil", "round"]:
            x = getattr(ops, name)(x)
        return ops.atan2(x, x**x)

    (kernel,) = rf.compile(support.graph_of(function, SPECIAL[:1])[0], target).kernels
    assert not re.search(r"\bcall\b|s_swappc", kernel.assembly)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu"])
def test_every_16_bit_activation_is_within_a_rounding(one_target, name, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    graph, inputs = support.graph_of(lambda ops, x: getattr(ops, name)(x), x)
    actual = support.run(rf.compile(graph, one_target), inputs)["y0"].astype(np.float64)
    with np.errstate(invalid="ignore"):
        exact = getattr(support.TORCH, name)(support.to_torch(x)).numpy()
    finite, kind = np.isfinite(exact), ml_dtypes.finfo(dtype)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    # Under 1e-10, even PyTorch's gelu in float64 has few digits left.
    unit = 2.0 ** (np.frexp(np.maximum(abs(exact[finite]), 1e-10))[1] - 1 - kind.nmant)
    unit = np.maximum(unit, float(kind.smallest_subnormal))
    assert (abs(actual[finite] - exact[finite]) / unit).max() <= 0.53
