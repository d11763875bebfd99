"""Each op, compiled and in the reference, against PyTorch. Ops share programs to save time."""

import numpy as np
import pytest

import support
from support import check, random

ACTIVATIONS = "relu relu6 hardtanh leaky_relu elu sigmoid tanh silu hardsigmoid hardswish gelu"
UNARY = f"{ACTIVATIONS} softplus mish neg abs floor ceil round square exp expm1 erf".split()
POSITIVE = "sqrt rsqrt reciprocal log log1p".split()
BINARY = "add sub mul div maximum minimum eq ne lt le gt ge".split()
FLOATS = ["float32", "float16", "bfloat16"]

SHAPES = {
    "reshape": lambda o, x: [x.reshape(6, -1), x.permute(2, 0, 1).reshape(4, 15), x.flatten(1)],
    "axes": lambda o, x: [x.transpose(0, 2), x.unsqueeze(1), x[:1].squeeze(0), x.flip((0, 2))],
    "slice": lambda o, x: [x[1], x[:, 1:3], x[..., ::2], x[None, -1, 1::2], x.narrow(2, -3, 2)],
    "split": lambda o, x: [*x.split(2, 2), *x.chunk(2, 1), *x.unbind(0)],
    "cat": lambda o, x: [o.cat([x, x[:, :1] * 2, x], 1), o.stack([x, -x], -1)],
    "expand": lambda o, x: [x[:, :1].expand(2, 3, 6, 5)],
    "pad": lambda o, x: [
        o.pad(x, (1, 2, 0, 1), value=3.0),
        o.pad(x, (-1, 2)),
        *(o.pad(x, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate", "circular")),
    ],
}
POOLS = {
    "max": lambda o, x: [
        o.max_pool2d(x, 3, 2, 1),
        o.max_pool2d(x, (2, 3), (1, 2), 0, (2, 1), True),
        o.max_pool1d(x[0], 4),
        o.max_pool3d(x, 2),
    ],
    "average": lambda o, x: [
        o.avg_pool2d(x, 2),
        o.avg_pool2d(x, 3, 2, 1, True),
        o.avg_pool2d(x, 3, 2, 1, True, False),
        o.avg_pool2d(x, 3, divisor_override=2),
    ],
    "adaptive": lambda o, x: [o.adaptive_avg_pool2d(x, it) for it in (1, (3, 4), (None, 2))],
}


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary(one_target, dtype):
    def function(ops, x, positive):
        results = [getattr(ops, name)(x) for name in UNARY]
        results += [ops.gelu(x, approximate="tanh"), ops.clamp(x, -1, 2)]
        return results + [getattr(ops, name)(positive) for name in POSITIVE]

    x = (random((7, 40)) * 3).astype(random((), dtype).dtype)
    check(function, x, np.abs(x), target=one_target)


@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
def test_binary_with_broadcasting(one_target, dtype):
    def function(ops, x, y):
        return [*(getattr(ops, name)(x, y) for name in BINARY), ops.where(x > y, x, y), 2 - x]

    check(function, random((3, 1, 9), dtype), random((5, 9), dtype, 1), target=one_target)


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(one_target, name):
    check(SHAPES[name], random((3, 4, 5)), target=one_target)


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("layout", [None, "nhwc"])
def test_pooling(one_target, name, layout):
    check(POOLS[name], random((2, 8, 8, 11), "float16"), target=one_target, layout=layout)


@pytest.mark.parametrize("dim", [0, -1, (0, 2), None])
def test_reductions(target, dim):
    def function(ops, x):
        axes = () if dim is None else dim
        extremes = [x.amax(axes), x.amin(axes, True)]
        return [x.sum(dim), x.mean(dim, True), x.var(dim), x.std(dim), *extremes]

    check(function, random((9, 3, 130)) + 1, target=target)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_long_sum_adds_in_f32(one_target, dtype):
    x = np.abs(random((2, 70_000), dtype))
    assert len(check(lambda _, x: x.mean(1), x, target=one_target).launches) == 2


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_large_values(one_target, dtype):
    def function(ops, x):
        return ops.softmax(x, 1), ops.softmax(x, 0), ops.log_softmax(x, -1)

    check(function, (random((5, 300)) + 200).astype(random((), dtype).dtype), target=one_target)


@pytest.mark.parametrize(
    "shapes",
    [((33, 70), (70, 17)), ((70,), (70, 5)), ((2, 3, 9), (9,)), ((2, 1, 5, 16), (3, 16, 7))],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_matmul(target, shapes, dtype):
    arrays = [random(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    check(lambda _, a, b: a @ b, *arrays, target=target)


def test_linear_and_batch_norm(one_target):
    def function(ops, x, w, mean, variance):
        return ops.linear(x, w, mean), ops.batch_norm(x, mean, variance.abs(), variance, mean)

    shapes = [(3, 6, 10), (6, 10), (6,), (6,)]
    check(function, *(random(it, seed=i) for i, it in enumerate(shapes)), target=one_target)


def test_nan_and_infinity_pass_through(target):
    x = np.array([[np.nan, -np.inf, np.inf, -0.0, 1]], np.float32)
    graph, inputs = support.graph_of(lambda o, x: [x.relu(), x.amax(1), x.sigmoid()], x)
    outputs = support.run(support.compile_with(graph, target), inputs)
    np.testing.assert_array_equal(outputs["y0"], [[np.nan, 0, np.inf, 0, 1]])
    np.testing.assert_array_equal(outputs["y1"], [np.nan])
    np.testing.assert_array_equal(outputs["y2"][0, :4], [np.nan, 0, 1, 0.5])
