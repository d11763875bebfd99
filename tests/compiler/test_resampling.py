"""`rf.interpolate` against PyTorch's eager CPU kernels, in float32, where rounding picks pixels."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import rockfuse as rf
import support
from rockfuse.graph.scaling import scaled_size
from rockfuse_dialects.sizes import resolve

FACTORS = [0.1, 0.3, 0.5, 0.7, 1, 1.01, 1.1, 1.3, 1.7, 2, 2.02, 2.3, 3, 4.1, 41]
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def draw(rng, mode):
    rank = 2 if mode == "bicubic" else int(rng.integers(1, 4))
    image = [int(size) for size in rng.integers(1, [200, 45, 7][rank - 1], rank)]
    options = {"mode": LINEAR[rank] if mode == "linear" else mode}
    if rng.random() < 0.5:
        options["size"] = [int(size) for size in rng.integers(1, [300, 120, 70][rank - 1], rank)]
    else:
        options["scale_factor"] = [
            float(rng.choice([factor for factor in FACTORS if 1 <= size * factor < 300]))
            for size in image
        ]
        options["recompute_scale_factor"] = rng.random() < 0.3
    if mode in ("linear", "bicubic"):
        options["align_corners"] = rng.random() < 0.4
        options["antialias"] = rank == 2 and rng.random() < 0.4
    return rng.normal(size=(1, 2, *image)).astype(np.float32), options


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic", "area"])
def test_pixels_and_lengths_are_pytorchs(mode, count):
    rng = np.random.default_rng(count)
    for _ in range(count):
        x, options = draw(rng, mode)
        expected = functional.interpolate(torch.tensor(x), **options)
        if options.get("antialias") and expected.shape[-1] == 1:
            # PyTorch 2.13 gives every row of a one-column result the first row's weights.
            turned = {key: it[::-1] if type(it) is list else it for key, it in options.items()}
            expected = functional.interpolate(torch.tensor(x).mT.contiguous(), **turned).mT
        graph, inputs = support.graph_of(lambda o, x, kw=options: o.interpolate(x, **kw), x)
        np.testing.assert_allclose(
            rf.reference(graph, inputs)["y0"],
            expected,
            atol=0 if mode.startswith("nearest") else 3e-5,
            err_msg=f"{x.shape} {options}",
        )


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic", "area"])
def test_open_sizes_take_the_pixels_of_fixed_ones(mode, count):
    rng = np.random.default_rng(count)
    for _ in range(count):
        x, options = draw(rng, mode)
        graph, inputs = support.graph_of(lambda o, x, kw=options: o.interpolate(x, **kw), x)
        expected, graph = rf.reference(graph, inputs)["y0"], rf.Graph()

        def maybe_open(name, sizes):
            dims = [rf.Dim(f"{name}{axis}", 1000) for axis in range(len(sizes))]
            return [pair[int(rng.random() < 0.7)] for pair in zip(sizes, dims, strict=True)]

        source = graph.input("x0", (1, 2, *maybe_open("from", x.shape[2:])))
        if "size" in options:
            inputs["like"] = np.zeros((0, *options["size"]), np.float32)
            options["size"] = graph.input("like", (0, *maybe_open("to", options["size"]))).shape[1:]
        graph.output("y", rf.interpolate(source, **options))
        actual, slack = rf.reference(graph, inputs)["y"], 0 if "nearest" in mode else 1e-5
        np.testing.assert_allclose(actual, expected, atol=slack, err_msg=f"{x.shape} {options}")


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_a_kernel_rounds_positions_as_pytorch_does(one_target, mode):
    graph = rf.Graph()
    x = graph.input("x", (1, 1, rf.Dim("h", 2**20), 1))
    like = graph.input("like", (rf.Dim("to", 2**20), 0))
    graph.output("y", rf.interpolate(x, (like.shape[0], 1), mode=mode))
    model = support.load(rf.compile(graph, one_target))
    for length, count in [(2, 82), (14, 46), (26, 22), (2, 41), (6, 141), (3, 123), (1001, 777)]:
        data = np.arange(length, dtype=np.float32).reshape(1, 1, -1, 1)
        actual = model.run({"x": data, "like": np.zeros((count, 0), np.float32)})["y"]
        expected = functional.interpolate(torch.tensor(data), (count, 1), mode=mode)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("times", [2, 3, 8])
def test_whole_upsampling_of_open_axes_is_a_view_and_its_gradient_a_sum(times):
    graph = rf.Graph()
    x = graph.input("x", (1, 2, rf.Dim("h", 2**14), rf.Dim("w", 2**14)))
    y = rf.interpolate(x, scale_factor=float(times))
    graph.output("dx", rf.grad(y, x, y)[0])
    assert not {"gather", "scatter"} & {node.kind for node in graph.nodes}
    assert not graph.network().conditions


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [*FACTORS, 1 / 3, 2**0.5, 0.99, 1e-3])
def test_a_scaled_size_rounds_as_floats_do(real, scale):
    graph, size = rf.Graph(), rf.Dim("n", 2**20, min=0)
    graph.output("x", graph.input("x", [size]))
    scaled = scaled_size(graph, size, scale, real)
    top = min([size.max, *(condition.right for condition in graph.network().conditions)])
    assert top >= (size.max if real is np.float64 else 1000)
    far = np.random.default_rng(0).integers(0, top // 100, 100) * 100
    for n in [*range(300), *far.tolist(), top]:
        assert resolve(scaled, {"n": n}) == int(real(n) * real(scale)), n


def test_compiled_values_and_gradients(one_target):
    def function(ops, x):
        return [
            ops.interpolate(x, (38, 5)),
            ops.interpolate(x, scale_factor=(1.1, 1.7), mode="bilinear"),
            ops.interpolate(x, (6, 4), mode="bicubic", antialias=True),
            ops.interpolate(x, (4, 19), mode="area"),
        ]

    x = support.random((2, 3, 6, 9))
    support.check(support.with_gradients(function), x, target=one_target)
