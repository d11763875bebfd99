"""Variance and the norms, on data that spoil the usual one-pass formulas."""

import numpy as np
import pytest

import rockfuse as rf
from rockfuse.graph.ops.reductions import moments
from support import check, random, run, with_gradients

WAVE64_AND_WAVE32 = ["gfx942", "gfx1100"]
GROUPS = 16


def hard_groups(terms):
    """(GROUPS, terms). Groups 6 to 9 are constant, and those from 12 on are not finite."""
    x = random((GROUPS, terms))
    x[0, 0], x[1, terms // 2], x[2, -1] = 3000, -1e8, 1e15
    x[3] += 1e4
    x[4] -= 3e6
    x[5] = 1e6 + (x[5] > 1) / 16  # neighbouring floats
    x[6], x[7], x[8], x[9] = 0.1, -12345.678, 1e37, 0
    x[10] *= 1e-12
    x[11] += np.arange(terms)
    x[12, 0], x[13, -1], x[14, terms // 2] = np.inf, -np.inf, np.nan
    x[15, 0], x[15, -1] = np.inf, -np.inf
    return x


def compile_moments(shape, axes, target):
    g = rf.Graph()
    x = g.input("x", shape)
    g.output("mean", moments(x, axes).mean.flatten())
    g.output("variance", rf.var(x, axes, correction=0))
    return rf.compile(g, target)


def assert_moments(actual, groups):
    with np.errstate(invalid="ignore"):
        mean, variance = groups.mean(1, np.float64), groups.astype(np.float64).var(1)
    variance[6:10] = 0
    np.testing.assert_allclose(actual["variance"], variance, rtol=3e-6, atol=0)
    np.testing.assert_array_equal(actual["mean"][6:10], groups[6:10, 0])
    np.testing.assert_array_equal(actual["mean"][12:], mean[12:])
    allowed = 1e-7 * abs(mean[:12]) + 3e-7 * np.sqrt(variance[:12])
    assert (abs(actual["mean"][:12] - mean[:12]) <= allowed).all()


@pytest.mark.parametrize("target", WAVE64_AND_WAVE32)
@pytest.mark.parametrize(
    ("axis", "terms", "launches"),
    [(1, 3, 1), (1, 1000, 1), (1, 70001, 2), (0, 7, 1), (0, 1001, 1), (0, 9001, 2)],
)
def test_moments_of_hard_data(target, axis, terms, launches):
    groups = hard_groups(terms)
    x = groups if axis else groups.T.copy()
    program = compile_moments(x.shape, (axis,), target)
    assert len(program.kernels) == launches
    first, second = run(program, {"x": x}), run(program, {"x": x})
    assert_moments(first, groups)
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


@pytest.mark.parametrize("target", WAVE64_AND_WAVE32)
@pytest.mark.parametrize(("limit", "width"), [(9, 5), (600, 123)])
def test_an_open_batch_counts_only_its_samples(target, limit, width):
    program = compile_moments((rf.Dim("batch", max=limit), GROUPS, width), (0, 2), target)
    for batch in (1, 7, limit):
        groups = hard_groups(batch * width)
        x = groups.reshape(GROUPS, batch, width).transpose(1, 0, 2)
        assert_moments(run(program, {"x": x}), groups)


def test_padding_that_the_user_asked_for_counts():
    check(lambda ops, x: ops.var(ops.pad(x, (3, 70000)), 1), random((2, 50)) + 5, target="gfx942")


@pytest.mark.parametrize("target", WAVE64_AND_WAVE32)
@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x: ops.batch_norm(x, None, None, training=True),
        lambda ops, x: ops.group_norm(x, 2),
        lambda ops, x: ops.layer_norm(x, (7, 9)),
        lambda ops, x: ops.std(x, (0, 3)),
    ],
    ids=["batch", "group", "layer", "std"],
)
def test_norms_and_gradients_far_from_zero(target, function):
    x = random((3, 4, 7, 9)) + np.float32(1e5)
    x[0, 0, 0, 0] += 20
    check(with_gradients(function), x, target=target, layout="nhwc")


def test_many_norms_of_one_shape_keep_their_moments_together():
    def function(ops, x, y):
        return [x.sum(1), x.amax(1), ops.layer_norm(x, (300,)), ops.layer_norm(y, (300,))]

    check(function, *(random((5, 300), seed=seed) + 1e5 for seed in (0, 1)), target="gfx942")


@pytest.mark.parametrize(("shape", "launches"), [((8, 16, 7, 7), 4), ((64, 64, 56, 56), 6)])
def test_launches_of_a_batch_norm_with_its_gradients(shape, launches):
    g = rf.Graph()
    x, dy = (g.input(name, shape, "float16", "nhwc") for name in ("x", "dy"))
    mean, variance, weight, bias = (g.parameter(name, random(shape[1])) for name in "mvwb")
    y = rf.batch_norm(x, mean, variance, weight, bias, training=True)
    for number, result in enumerate([y, *rf.grad(y, [x, weight, bias], dy)]):
        g.output(f"y{number}", result, "nhwc" if result.ndim == 4 else None)
    assert len(rf.compile(g, "gfx942").kernels) <= launches


def test_moments_of_one_tensor_along_different_axes():
    check(
        lambda ops, x: [ops.var(x, 1), ops.var(x), ops.var(x, 0)], random((4, 9)), target="gfx942"
    )
