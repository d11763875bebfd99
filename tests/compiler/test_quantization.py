"""8-bit types, and products on them, beside NumPy in float64."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

import rockfuse as rf
from rockfuse_runtime import dtypes
from support import FAMILIES, assert_close, check, graph_of, random, run, slow_except

BYTES = np.arange(256, dtype=np.uint8)
INT8_INSTRUCTION = r"v_mfma_i32_\w+i8|v_wmma_i32_\w+iu8|v_dot4\w*_i32_i|wgmma\S+s8\.s8"
FLOAT8_INSTRUCTION = r"v_(mfma|wmma)_f32_\w+(fp8|bf8)|wgmma\S+(e4m3|e5m2)"


def results(function, *arrays, target, **options):
    """Of the program and of the reference, and the program."""
    graph, inputs = graph_of(function, *arrays, **options)
    program = rf.compile(graph, target)
    return [
        list(own.values()) for own in (run(program, inputs), rf.reference(graph, inputs))
    ], program


def uses(program, pattern):
    return any(re.search(pattern, kernel.assembly) for kernel in program.kernels)


def assert_identical(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("dtype", dtypes.FLOAT8, ids=str)
def test_each_8_bit_float_and_all_that_lies_between(dtype, one_target):
    every = BYTES.view(dtype)
    finite = np.unique(every.astype(np.float32)[np.isfinite(every.astype(np.float32))])
    beyond = 2 * finite[-1] - finite[-2]
    ties = np.append(finite[:-1] + np.diff(finite) / 2, (finite[-1] + beyond) / 2)
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    special = [-0.0, np.inf, -np.inf, np.nan, 1e30, -1e-30, 1e-45]
    x = np.concatenate([finite, ties, -ties, *near, special]).astype(np.float32)

    def function(ops, small, x):
        return small.float(), x.to(dtype), ops.quantize(x, 1.0, dtype=dtype), ops.pad(small, (1, 0))

    largest = float(ml_dtypes.finfo(dtype).max)
    expected = [every, x.astype(dtype), x.clip(-largest, largest).astype(dtype)]
    (compiled, reference), _ = results(function, every, x, target=one_target)
    assert compiled[1].dtype == dtype
    for own in (compiled, reference):
        for actual, wanted in zip(own[:2], expected, strict=False):
            assert_identical(actual, wanted)
        np.testing.assert_array_equal(own[2].astype(float), expected[2].astype(float))
        assert_identical(own[3][1:], every)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -3), ("uint8", 77), ("uint8", 0)])
def test_quantize_rounds_ties_to_even_and_saturates(dtype, zero, one_target):
    x = np.concatenate([np.arange(-700, 700) * 0.15, [np.inf, -np.inf, 3e38, -0.0]])
    x = x.astype(np.float32).reshape(-1, 4)
    scales, zeros = np.float32([0.3, 0.1, 2, -0.6]), np.array([zero, 1, 2, 127], dtype)

    def function(ops, x):
        each = ops.quantize(x, scales, zeros, dtype, axis=1)
        return ops.quantize(x, 0.3, zero, dtype), each, ops.dequantize(each, scales, zeros, axis=-1)

    limits = np.iinfo(dtype)
    with np.errstate(over="ignore"):
        one, each = (
            (np.rint(x / scale) + offset).clip(limits.min, limits.max).astype(dtype)
            for scale, offset in [(np.float32(0.3), zero), (scales, zeros)]
        )
    for own in results(function, x, target=one_target)[0]:
        np.testing.assert_array_equal(own[0], one, strict=True)
        np.testing.assert_array_equal(own[1], each, strict=True)
        assert_close(own[2], (each - zeros.astype(float)) * scales, 1e-7)


def test_uint8_wraps_and_compares_as_in_pytorch(one_target):
    def function(ops, x):
        u = x.to(torch.uint8)
        return (
            u + 200,
            u * u,
            u > 127,
            u.amax(1),
            u.sum(0),
            ops.cat([u, u.flip(0)]),
            u.to(torch.int8),
        )

    check(function, random((9, 33), "int32") * 3, target=one_target)


def test_what_makes_no_sense_is_refused():
    x = rf.Graph().input("x", (4, 6))
    small = x.to("float8_e4m3fn")
    for call, message in [
        (lambda: small + 1, "takes no float8_e4m3fn"),
        (lambda: small.amax(), "takes no float8_e4m3fn"),
        (lambda: rf.quantize(x, 0.0), "scale cannot be 0"),
        (lambda: rf.quantize(x, 1.0, 200), "200 does not fit in int8"),
        (lambda: rf.quantize(x, 1.0, 0.5), "zero point must be an integer"),
        (lambda: rf.quantize(x, 1.0, dtype="int32"), "must be int8, uint8 or an 8-bit float"),
        (lambda: rf.quantize(x, np.ones(6)), "name its axis"),
        (lambda: rf.quantize(x, np.ones(6), axis=0), r"axis 0 of \(4, 6\)"),
        (lambda: rf.dequantize(x, 1.0), "integers or 8-bit floats"),
    ]:
        with pytest.raises(rf.Error, match=message):
            call()


def draw_bytes(rng, shape, dtype):
    if dtype in ("int8", "uint8"):
        return rng.integers(256, size=shape).astype(np.uint8).view(dtype)
    return (rng.normal(size=shape) * 4).astype(dtype)


@pytest.mark.quick_one_in(7)
@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_convolution_of_dequantized_operands(seed, target):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 3), int(rng.choice([1, 1, 2, 16]))
    channels, filters = (groups * int(rng.choice([1, 3, 16])) for _ in range(2))
    taps = rng.integers(1, 5, rank).tolist()
    settings = {"stride": int(rng.integers(1, 3)), "dilation": int(rng.integers(1, 3))}
    settings |= {"groups": groups, "padding": rng.integers(0, 4, rank).tolist()}
    x_type, w_type = rng.choice(["int8", "uint8"], 2)
    transposed, is_open = seed % 4 == 3, seed % 2 == 0
    shape = (channels, filters // groups) if transposed else (filters, channels // groups)
    w, axis = draw_bytes(rng, (*shape, *taps), w_type), int(transposed)
    scales = rng.uniform(0.001, 0.01, w.shape[axis]).astype(np.float32)
    zeros = (
        draw_bytes(rng, scales.shape, w_type) if seed % 3 == 0 else np.zeros_like(scales, w_type)
    )
    x_zero, bias = int(draw_bytes(rng, (), x_type)), random((filters,))
    name = f"conv{'_transpose' * transposed}{rank}d"

    g = rf.Graph()
    image = [rf.Dim(f"side{n}", 999, min=7, typical=9) if is_open else 9 for n in range(rank)]
    x = rf.dequantize(g.input("x", (2, channels, *image), x_type), 0.02, x_zero)
    weights = rf.dequantize(g.constant(w), scales, zeros, axis)
    g.output("y", getattr(rf, name)(x, weights, bias, **settings))
    program = rf.compile(g, target)

    along = (-1, *[1] * (rank + 1 - axis))
    wide = (w - zeros.astype(float).reshape(along)) * scales.reshape(along)
    for side in (7, 12) if is_open else (9,):
        x = draw_bytes(rng, (2, channels, *[side] * rank), x_type)
        operands = map(torch.tensor, [(x - float(x_zero)) * 0.02, wide, bias.astype(float)])
        expected = getattr(torch.nn.functional, name)(*operands, **settings)
        assert_close(run(program, {"x": x})["y"], expected, 1e-6)


def test_a_stem_takes_each_strides_pixels_as_one_vector(one_target):
    rng, g = np.random.default_rng(0), rf.Graph()
    w = draw_bytes(rng, (64, 3, 7, 7), "int8")
    x = rf.dequantize(g.input("x", (rf.Dim("n", 512), 3, rf.Dim("h", 999), 70), "uint8"), 0.5, 100)
    g.output("y", rf.conv2d(x, rf.dequantize(g.constant(w), 0.25), stride=2, padding=(3, 2)))
    program = rf.compile(g, one_target, solver="implicit_gemm")
    assert (64, 256) in {array.shape[-2:] for array in program.weights.values()}
    for height in (3, 12):
        x = draw_bytes(rng, (2, 3, height, 70), "uint8")
        operands = torch.tensor(x - 100.0), torch.tensor(w / 8)
        expected = torch.nn.functional.conv2d(*operands, stride=2, padding=(3, 2))
        np.testing.assert_array_equal(run(program, {"x": x})["y"], expected)


def block(ops, x, w, dtype, zero=0):
    """A residual block whose shortcut is a convolution too, and then a pooling."""
    scales = np.linspace(0.001, 0.002, len(w), dtype=np.float32)
    w = ops.dequantize(x.graph.constant(w), scales, axis=0)

    def rounded(y, scale):
        return ops.dequantize(ops.quantize(y, scale, zero, dtype), scale, zero)

    x = ops.dequantize(x, 0.02, zero)
    shortcut = rounded(ops.conv2d(x, w[:, :, :1, :1]), 0.02)
    y = rounded(ops.conv2d(x, w, random((len(scales),)), padding=1), 0.05)
    y = rounded((y + shortcut).relu(), 0.05)
    return ops.quantize(ops.max_pool2d(y, 3, 2, 1), 0.05, zero, dtype)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -20), ("uint8", 99)])
@pytest.mark.quick_one_in(3)
def test_a_block_is_one_kernel_a_layer_with_bytes_between(dtype, zero, target):
    rng = np.random.default_rng(0)
    x, w = draw_bytes(rng, (2, 32, 9, 9), "int8"), draw_bytes(rng, (32, 32, 3, 3), "int8")

    def function(ops, x):
        return block(ops, ops.quantize(x.float(), 1.0, zero, dtype), w, dtype, zero)

    ((compiled,), (reference,)), program = results(function, x, target=target, layout="nhwc")
    steps = abs(compiled.astype(int) - reference)
    assert steps.max() <= 1 and steps.mean() < 0.002 and len(np.unique(compiled)) > 50
    assert len(program.launches) == 4 and uses(program, INT8_INSTRUCTION)
    buffers = (buffer for launch in program.launches for buffer in launch.arguments)
    assert {buffer.nbytes for buffer in buffers if buffer.space == "workspace"} == {x.size}


def test_a_product_with_a_scale_and_a_zero_point_for_each_row_and_column(target):
    rng = np.random.default_rng(0)
    a, b = draw_bytes(rng, (3, 37, 96), "int8"), draw_bytes(rng, (96, 50), "uint8")
    scales = [rng.uniform(0.01, 0.02, n).astype(np.float32) for n in (37, 50)]
    zeros = [draw_bytes(rng, 37, "int8"), draw_bytes(rng, 50, "uint8")]

    def function(ops, a, b):
        return ops.dequantize(a, scales[0], zeros[0], 1) @ ops.dequantize(b, scales[1], zeros[1], 1)

    ((compiled,), _), program = results(function, a, b, target=target)
    left = (a - zeros[0][:, None].astype(float)) * scales[0][:, None]
    assert_close(compiled, left @ ((b - zeros[1].astype(float)) * scales[1]), 1e-6)
    assert uses(program, INT8_INSTRUCTION)


def test_an_offset_that_is_no_zero_point_keeps_a_product_in_floats(one_target):
    def function(ops, a, b, offset):
        wide = b.to(torch.int64)
        return [
            (a.to(torch.int32) + offset).float() @ (wide + 2**20).float(),
            a.float() @ (wide + 2**33).float(),
        ]

    arrays = random((9, 64), "int8"), random((64, 7), "int8", 1), np.array(2**22, np.int32)
    check(function, *arrays, target=one_target)


NATIVE = {"gfx942": "fnuz", "gfx950": "ocp", "gfx1201": "ocp", "sm_90": "ocp"}


@pytest.mark.quick_one_in(3)
@pytest.mark.parametrize("dtype", dtypes.FLOAT8, ids=str)
@pytest.mark.parametrize("chip", [*FAMILIES, "gfx950", "gfx90a", "gfx900"])
def test_float8_products_are_right_on_every_chip(chip, dtype, request):
    chip = rf.api.resolve_target(None) if request.config.getoption("--gpu") else chip
    rng = np.random.default_rng(0)
    x, w = draw_bytes(rng, (2, 32, 7, 9), dtype), draw_bytes(rng, (48, 32, 3, 3), dtype)
    finite = BYTES.view(dtype)[np.isfinite(BYTES.view(dtype).astype(np.float32))]
    every, picks = np.resize(finite, (8, 64)), np.eye(64).astype(dtype)

    def function(ops, x, every):
        weights = ops.dequantize(x.graph.constant(w), 0.25)
        return ops.conv2d(ops.dequantize(x, 0.5), weights, padding=1), every @ picks

    ((y, copied), _), program = results(function, x, every, target=chip, layout="nhwc")
    operands = (torch.tensor(operand.astype(np.float64)) for operand in (x, w))
    expected = torch.nn.functional.conv2d(*operands, padding=1) / 8
    assert_close(y, expected, 1e-3 if chip == "sm_90" else 1e-6)  # its sums keep about 14 bits
    np.testing.assert_array_equal(copied, every.astype(np.float32))
    form = "fnuz" if "fnuz" in dtype.name else "ocp"
    assert uses(program, FLOAT8_INSTRUCTION) == (NATIVE.get(chip) == form)


def test_hopper_multiplies_in_8_bits():
    for dtype, pattern in [("int8", INT8_INSTRUCTION), ("float8_e5m2", FLOAT8_INSTRUCTION)]:
        x = np.zeros((256, 256), dtype)
        graph, _ = graph_of(lambda ops, a, b: ops.dequantize(a, 2) @ ops.dequantize(b, 3).T, x, x)
        assert uses(rf.compile(graph, "sm_90"), pattern)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("chip", slow_except("gfx1100", [*FAMILIES, "gfx950"]))
def test_weights_in_8_bits_are_widened_in_the_kernel(dtype, chip):
    rng = np.random.default_rng(0)
    w, table = draw_bytes(rng, (96, 64, 3, 3), dtype), draw_bytes(rng, (200, 96), dtype)
    scales, zero = rng.uniform(0.001, 0.002, 96).astype(np.float16), 5 * ("int" in dtype)
    rows = np.array([3, 199, 200, 0])

    def function(ops, x, rows):
        filters = ops.dequantize(x.graph.constant(w), scales, zero, 0)
        matrix = ops.dequantize(x.graph.constant(table), scales, zero, 1)
        y = ops.conv2d(x, filters, padding=1).permute(0, 2, 3, 1)
        return ops.linear(y, matrix), ops.embedding(rows, matrix)

    x = random((2, 64, 5, 5), "float16")
    (compiled, _), program = results(function, x, rows, target=chip, layout="nhwc")
    filters = (w.astype(float) - zero) * scales[:, None, None, None]
    matrix = (table.astype(float) - zero) * scales
    y = torch.nn.functional.conv2d(torch.tensor(x.astype(float)), torch.tensor(filters), padding=1)
    assert_close(compiled[0], y.permute(0, 2, 3, 1).numpy() @ matrix.T)
    assert_close(compiled[1], np.vstack([matrix, np.full(96, np.nan)])[rows])
    assert all(array.itemsize == 1 for array in program.weights.values() if array.size > 4096)
    assert all({"conv2d", "linear", "embedding"} & {*kernel.fused} for kernel in program.kernels)
