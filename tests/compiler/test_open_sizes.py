"""One program for every size: results against PyTorch's, refusals, and memory."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import rockfuse as rf
import support
from rockfuse_dialects.sizes import resolve

N, H, W = rf.Dim("n", 64, typical=2), rf.Dim("h", 4096, typical=40), rf.Dim("w", 4096, typical=56)
POINTS = [{"n": 1, "h": 5, "w": 5}, {"n": 3, "h": 13, "w": 22}, {"n": 2, "h": 32, "w": 17}]


def build(function, shapes, dtype="float32", layout=None):
    g = rf.Graph()
    inputs = [
        g.input(f"x{i}", shape, dtype, layout if len(shape) == 4 else None)
        for i, shape in enumerate(shapes)
    ]
    for i, result in enumerate(support.as_list(function(rf, *inputs))):
        g.output(f"y{i}", result, layout if result.ndim == 4 else None)
    return g


def arrays_at(point, shapes, dtype="float32"):
    return {
        f"x{i}": support.random([resolve(size, point) for size in shape], dtype, i)
        for i, shape in enumerate(shapes)
    }


def check(function, shapes, target, dtype="float32", layout=None, points=POINTS, **options):
    program = rf.compile(build(function, shapes, dtype, layout), target, **options)
    for point in points:
        inputs = arrays_at(point, shapes, dtype)
        expected = function(support.TORCH, *map(support.to_torch, inputs.values()))
        actual = support.run(program, inputs)
        for i, wanted in enumerate(support.as_list(expected)):
            support.assert_close(actual[f"y{i}"], wanted, None if dtype == "float16" else 2e-5)
    return program


def convolution_and_gradients(**settings):
    def function(ops, x, w):
        if ops is rf:
            y = rf.conv2d(x, w, **settings)
            return [y, *rf.grad([y], [x, w], [y])]
        y = ops.conv2d(x.requires_grad_(), w.requires_grad_(), **settings)
        return [y, *ops.autograd.grad(y, [x, w], y.detach())]

    return function


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"padding": 1}, "nhwc"),
        ({"stride": 2, "padding": 1}, "nhwc"),
        ({"stride": (3, 2), "dilation": (1, 2)}, "nchw"),
        ({"padding": 1, "groups": 16}, "nhwc"),
    ],
)
@pytest.mark.quick_one_in(5)
def test_a_convolution_in_all_directions(target, settings, layout):
    weight = (48, 16 // settings.get("groups", 1), 3, 3)
    check(convolution_and_gradients(**settings), [(N, 16, H, W), weight], target, "float16", layout)


@pytest.mark.parametrize(
    "solver", ["winograd_f2x3,winograd_multipass", "fft", "naive", "implicit_gemm_fma"]
)
@pytest.mark.quick_one_in(2)
def test_each_solver(solver):
    function = convolution_and_gradients(padding=1)
    check(function, [(N, 4, H, W), (6, 4, 3, 3)], "gfx942", points=POINTS[:2], solver=solver)


def test_open_channels_and_filters():
    check(convolution_and_gradients(stride=2), [(2, H, 7, 9), (W, H, 3, 2)], "gfx1100")


@pytest.mark.quick_one_in(3)
def test_a_product_with_every_size_open(target):
    check(lambda ops, a, b: ops.matmul(a, b), [(N, H, W), (N, W, H + 3)], target, "float16")


@pytest.mark.quick_one_in(3)
def test_norms_and_softmax(target):
    def function(ops, x):
        return ops.group_norm(x, 2), ops.softmax(x, 3), x.mean((0, 2)), x.flatten(1).amax(1)

    check(function, [(N, 16, H, W)], target, layout="nhwc")


def test_reshapes_merge_and_split_open_axes(target):
    def function(ops, x):
        n, c, h, w = x.shape
        tokens = x.flatten(2).transpose(1, 2) * 2
        return tokens.reshape(n, w, h, c) + 1, tokens.reshape(-1, c * h)[:, 1] - 1

    check(function, [(N, 8, H, W)], target)


def long_layer(ops, x, w, b):
    return ops.relu(ops.linear(x, w, b))


@pytest.mark.parametrize("chip", ["gfx942", "gfx90a"])
def test_each_size_alternative_is_right(chip):
    rows = rf.Dim("rows", 1 << 20, typical=4096)
    graph = build(long_layer, shapes := [(rows, 1 << 15), (24, 1 << 15), (24,)], "float16")
    program = rf.compile(graph, chip)
    (step,) = program.launches
    forms = [[step], *(other.launches for other in step.alternatives)]
    assert any(len(form) == 2 for form in forms), "few rows split K"
    inputs = arrays_at({"rows": 37}, shapes, "float16")
    for form in forms:
        launches = tuple(replace(launch, alternatives=()) for launch in form)
        blocks = tuple(replace(block, nbytes=1 << 24) for block in program.blocks)
        actual = support.run(replace(program, launches=launches, blocks=blocks), inputs)
        support.assert_close(actual["y0"], rf.reference(graph, inputs)["y0"], 8e-3)
    assert program.workspace_at(rows=1 << 20) == 0 < program.workspace_at(rows=37)


def test_split_k_follows_the_call():
    shapes = [(H * 16, 16), (H * 16, 24)]
    points = [{"h": 1}, {"h": 37}, {"h": 300}]
    program = check(lambda ops, a, b: ops.matmul(a.T, b), shapes, "gfx1100", points=points)
    gemm = program.kernels[program.launches[0].kernel]
    counts = [gemm.grid(point)[0] for point in points]
    assert counts == sorted(set(counts))


def two_layers(ops, x, w):
    return ops.conv2d(ops.relu(ops.conv2d(ops.relu(ops.conv2d(x, w)), w)), w)


def test_memory_follows_the_call():
    def program_for(*sizes):
        graph = build(two_layers, [(sizes[0], 16, *sizes[1:]), (16, 16, 3, 3)], "float16", "nhwc")
        return rf.compile(graph, "gfx942")

    model, taken = rf.load(program := program_for(N, H, W), "sim"), []
    assert program.workspace_bytes == program.workspace_at(n=64, h=4096, w=4096) > 1 << 35
    for point in ({"n": 1, "h": 9, "w": 9}, {"n": 2, "h": 40, "w": 33}, {"n": 1, "h": 9, "w": 9}):
        assert program.workspace_at(**point) == program_for(*point.values()).workspace_bytes
        inputs = arrays_at(point, [(N, 16, H, W), (16, 16, 3, 3)], "float16")
        results = [model.run(inputs)["y0"].tobytes() for _ in range(3)]
        taken.append((model.device.allocated_bytes, results[0]))
        assert len(set(results)) == 1
    assert taken[0][0] < taken[1][0] == taken[2][0] < 1 << 20 and taken[0][1] == taken[2][1]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((1, 4, 6, 16), (6,), r"conv2d: the window must fit.*7 <= h, but h = 6 .* 7 and 6"),
        ((1, 4, 9, 12), (3,), "takes w from 8 to 64 in steps of 8"),
        ((1, 4, 9, 72), (3,), "has w = 72, .* from 8 to 64 .* larger bound"),
        ((1, 4, 9, 16), (4,), r"add: .* must agree.*h = 9, t = 4 makes the two (3 and 4|4 and 3)"),
    ],
)
def test_a_call_that_breaks_a_condition_is_refused_with_names_and_numbers(x, y, message):
    def function(ops, x, y):
        return ops.conv2d(x, np.ones((2, 4, 7, 1), np.float32)) + y[:, None]

    graph = build(function, [(1, 4, H, rf.Dim("w", 64, multiple_of=8)), (rf.Dim("t", 99),)])
    inputs = {"x0": support.random(x), "x1": support.random(y)}
    for run in (rf.load(rf.compile(graph, "gfx942"), "sim").run, partial(rf.reference, graph)):
        with pytest.raises(rf.Error, match=message):
            run(inputs)


def test_a_size_is_a_value_at_no_launchs_cost(target):
    def function(ops, x):
        return x * (ops.ones_like(x[0, 0]) * x.shape[0] + x.shape[1]).rsqrt() / x.shape[1]

    assert len(check(function, [(H, W)], target).launches) == 1


def test_an_axis_may_be_empty(target):
    def function(ops, past, new, w):
        return ops.matmul(ops.cat([past, new]), w), ops.matmul(past.T, past), past.sum(0), past * 2

    shapes, points = [(rf.Dim("past", 999, min=0), 8), (1, 8), (8, 8)], [{"past": 0}, {"past": 3}]
    check(function, shapes, target, points=points)


def test_any_name_survives_the_ir_and_the_file(tmp_path):
    name = "a \"b\" 'c' \\ {é} + __import__"
    graph = build(lambda ops, x: x.flatten()[1:].exp(), [(rf.Dim(name, 50), rf.Dim("min", 9))])
    rf.compile(graph, "gfx942").save(tmp_path / "a.rfp")
    model, x = rf.load(tmp_path / "a.rfp", "sim"), support.random((7, 3))
    assert model.program.symbols == {name: 50, "min": 9}
    support.assert_close(model(x0=x)["y0"], np.exp(x.astype(np.float64)).flatten()[1:])
