"""Fusion across reductions: rows that stay on chip, a GEMM's statistics, and its prologue."""

import numpy as np
import pytest

import rockfuse as rf
import support
from support import TORCH, check, random, slow_except, with_gradients


def fused(program):
    return [program.kernels[launch.kernel].fused for launch in program.launches]


def check_at(program, function, arrays, tolerance):
    actual = support.run(program, {f"x{number}": array for number, array in enumerate(arrays)})
    support.assert_close(actual["y"], function(TORCH, *map(support.to_torch, arrays)), tolerance)


def rms_norm(ops, x, weight):
    return x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def residual_norm(ops, x, weight):
    stream = x * 0.5 + weight
    return stream, ops.gelu(ops.layer_norm(stream, weight.shape, weight, weight))


def softmax_gradient(ops, y, weight):
    dy = y * weight
    return y * (dy - (dy * y).sum(-1, keepdim=True))


def norm_gradient(ops, x, weight):
    dy = x.sin() * weight
    return dy - dy.mean(-1, keepdim=True) - x * (dy * x).mean(-1, keepdim=True)


ROWS = {
    "softmax": lambda ops, x, weight: ops.softmax(x * 30 + weight, -1),
    "log_softmax": lambda ops, x, weight: ops.log_softmax(x + weight, -1),
    "rms_norm": rms_norm,
    "residual_norm": residual_norm,
    "softmax_gradient": softmax_gradient,
    "norm_gradient": norm_gradient,
}


@pytest.mark.parametrize("width", [197, 768])
@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_reduced_and_used_in_one_kernel(name, width, one_target):
    arrays = random((3, 5, width)), random((width,), seed=1)
    program = check(ROWS[name], *arrays, target=one_target, tolerance=1e-5)
    assert len(program.launches) == 1 and not program.workspace_bytes


def test_a_row_is_read_once():
    g = rf.Graph()
    g.output("y", rf.softmax(g.input("x", (32768, 1024), "float16"), -1))
    for target in ("gfx942", "gfx1100"):
        (kernel,) = rf.compile(g, target).kernels
        assert kernel.assembly.count("buffer_load") == kernel.assembly.count("buffer_store") <= 4


@pytest.mark.parametrize(
    ("function", "shape", "layout"),
    [
        (lambda ops, x: ops.softmax(x, 1), (2, 21, 6, 8), None),
        (lambda ops, x: ops.silu(ops.group_norm(x, 4)), (2, 32, 5, 7), "nhwc"),
        (lambda ops, x: ops.softmax(x, -1), (2, 9001), None),
    ],
)
def test_rows_that_are_strided_or_too_long_for_registers(function, shape, layout, target):
    assert len(check(function, random(shape), target=target, layout=layout).launches) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x: x - x.sum(1, keepdim=True).T,
        lambda ops, x: x / x.exp().sum(1, keepdim=True).flip(0),
        lambda ops, x: (x - x.amax(1, keepdim=True)).T.sum(1),
        lambda ops, x: ops.softmax(ops.softmax(x, 0), 1),
        lambda ops, x: ops.cat([ops.softmax(x, 1), x.exp()], 1).softmax(1),
        lambda ops, x: (x.exp(), x.exp()[:, 1:].sum(1)),
    ],
)
def test_a_total_that_another_row_needs_is_not_taken_for_its_own(function, one_target):
    check(function, random((24, 24)), target=one_target)


def test_totals_of_bytes_and_of_booleans_are_used_in_their_own_type(one_target):
    def function(ops, x):
        return x == x.amax(1, keepdim=True), (x > 120).any(1, keepdim=True) & (x < 0)

    check(function, random((33, 40), "int8"), target=one_target)


def test_open_rows_are_one_kernel(one_target):
    g, shape = rf.Graph(), (rf.Dim("rows", 1 << 20), rf.Dim("length", 4096, typical=100))
    g.output("y", rf.softmax(g.input("x0", shape), -1))
    program = rf.compile(g, one_target)
    assert len(program.launches) == 1
    for shape in [(1, 1), (7, 333), (2, 4096)]:
        check_at(program, lambda ops, x: ops.softmax(x, -1), [random(shape)], 1e-6)


# Statistics from a GEMM's epilogue


def batch_norm(ops, x, w):
    return ops.batch_norm(ops.conv2d(x, w), None, None, training=True)


def group_norm(ops, x, w):
    return ops.group_norm(ops.conv2d(x, w), 2)


def with_tile(function, arrays, target, block_m=128):
    """Small problems would get tiles that are too low to be worth it."""
    element_bytes = arrays[0].dtype.itemsize
    grid = (128 // element_bytes, block_m // 64, 1, 2) if target == "sm_90" else (32, 2, 2)
    graph, inputs = support.graph_of(function, *arrays, layout="nhwc")
    return support.compile_with(graph, target, gemm_config=(block_m, 64, *grid)), inputs


@pytest.mark.parametrize(
    ("function", "shape"), [(batch_norm, (3, 8, 31, 33)), (group_norm, (2, 8, 48, 64))]
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.quick_one_in(3)
def test_a_norm_after_a_convolution_needs_no_pass_to_measure(function, shape, dtype, target):
    def channels_last(ops, x, w):
        return function(ops, x, w).permute(0, 2, 3, 1)

    arrays = random(shape, dtype), random((40, 8, 1, 1), dtype, 1)
    program, inputs = with_tile(channels_last, arrays, target)
    assert fused(program)[0] == ("conv2d", function.__name__)
    actual = support.run(program, inputs)["y0"]
    support.assert_close(actual, channels_last(TORCH, *map(support.to_torch, arrays)))


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_the_statistics_hold_under_a_large_mean_and_an_outlier(outlier, one_target):
    x = random((1, 8, 61, 64)) + 1000
    x[0, :, 0, 0] += outlier
    arrays = x, np.tile(np.eye(8, dtype=np.float32), (8, 1))[..., None, None]
    program, inputs = with_tile(batch_norm, arrays, one_target)
    assert "batch_norm" in fused(program)[0]
    actual = support.run(program, inputs)["y0"]
    support.assert_close(actual, batch_norm(TORCH, *map(support.to_torch, arrays)), 1e-5)


def test_the_sums_of_a_gradient_come_from_the_gemm_that_makes_it(target):
    @with_gradients
    def block(ops, x, w, bias, scale, v):
        normal = ops.batch_norm(ops.conv2d(x, w, bias), None, None, scale, bias, training=True)
        return ops.conv2d(normal.tanh(), v).permute(0, 2, 3, 1)

    shapes = (2, 8, 32, 33), (64, 8, 1, 1), (64,), (64,), (16, 64, 1, 1)
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    program, inputs = with_tile(block, arrays, target, block_m=64)
    assert any({"conv2d_backward", "batch_norm_backward"} <= set(ops) for ops in fused(program))
    expected = block(TORCH, *map(support.to_torch, arrays))
    for actual, wanted in zip(support.run(program, inputs).values(), expected, strict=True):
        support.assert_close(actual, wanted, 2e-5)


def test_every_tile_of_an_open_convolution_gives_the_statistics(one_target):
    g, sides = rf.Graph(), [rf.Dim(name, 2048, typical=256) for name in "hw"]
    x, w = g.input("x0", (1, 8, *sides), "float16", "nhwc"), random((128, 8, 3, 3), "float16")
    g.output("y", group_norm(rf, x, g.constant(w)), "nhwc")
    program = rf.compile(g, one_target)
    assert "group_norm" in fused(program)[0]
    for size in [(3, 4), (19, 30), (70, 93)]:
        arrays = [random((1, 8, *size), "float16")]
        check_at(program, lambda ops, x: group_norm(ops, x, support.to_torch(w)), arrays, 1e-3)


@pytest.mark.parametrize("target", slow_except("gfx1100", [*support.AMD_TARGETS, "sm_90"]))
def test_the_statistics_of_a_large_layer_do_not_spill(target):
    g = rf.Graph()
    x = g.input("x", (128, 64, 56, 56), "float16", "nhwc")
    g.output("y", batch_norm(rf, x, g.constant(np.ones((256, 64, 1, 1)), "float16")), "nhwc")
    program = rf.compile(g, target)
    assert fused(program)[0] == ("conv2d", "batch_norm")
    assert not any(kernel.resources.spilled_registers for kernel in program.kernels)


def test_a_group_norm_alone_reads_whole_cache_lines(one_target):
    x = random((1, 32, 96, 64), "float16")
    program = check(lambda ops, x: ops.group_norm(x, 8), x, target=one_target, layout="nhwc")
    assert program.kernels[program.launches[0].kernel].config["tile"] == 8


# A norm as a GEMM's prologue


def dense_layer(ops, x, shift, w):
    return ops.conv2d(ops.relu(x * 0.5 + shift.reshape(-1, 1, 1)), w, padding=w.shape[2] // 2)


@pytest.mark.parametrize("channels", [40, 224])
def test_a_norm_ahead_of_a_narrow_convolution_is_its_prologue(channels, target):
    shapes = (2, channels, 9, 11), (channels,), (32, channels, 1, 1)
    arrays = [random(shape, "float16", seed) for seed, shape in enumerate(shapes)]
    assert len(check(dense_layer, *arrays, target=target, layout="nhwc").launches) == 1


@pytest.mark.parametrize("filters", [(32, 64, 3, 3), (1024, 64, 1, 1)])
def test_a_prologue_is_not_repeated_for_each_tap_or_for_many_tiles(filters):
    arrays = [np.zeros(shape, np.float16) for shape in [(8, 64, 28, 28), (64,), filters]]
    program = rf.compile(support.graph_of(dense_layer, *arrays, layout="nhwc")[0], "gfx942")
    assert fused(program)[0] == ("mul", "add", "relu")
