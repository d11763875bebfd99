"""One program for every size: results against PyTorch's, refusals, and memory."""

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
def test_a_convolution_in_all_directions(target, settings, layout):
    weight = (48, 16 // settings.get("groups", 1), 3, 3)
    check(convolution_and_gradients(**settings), [(N, 16, H, W), weight], target, "float16", layout)


@pytest.mark.parametrize(
    "solver", ["winograd_f2x3,winograd_multipass", "fft", "naive", "implicit_gemm_fma"]
)
def test_each_solver(solver):
    function = convolution_and_gradients(padding=1)
    check(function, [(N, 4, H, W), (6, 4, 3, 3)], "gfx942", points=POINTS[:2], solver=solver)


def test_open_channels_and_filters():
    check(convolution_and_gradients(stride=2), [(2, H, 7, 9), (W, H, 3, 2)], "gfx1100")


def test_a_product_with_every_size_open(target):
    check(lambda ops, a, b: ops.matmul(a, b), [(N, H, W), (N, W, H + 3)], target, "float16")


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
