"""Upsampling and edge padding are views that a convolution reads."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import networks
import rockfuse as rf
import support
from rockfuse.build.compilation import Source
from support import TORCH, assert_close, check, graph_of, random, to_torch, with_gradients

pytestmark = pytest.mark.filterwarnings("error:rockfuse leaves")


def upsampled(factor, convolution="conv2d", **options):
    def function(ops, x, w):
        return getattr(ops, convolution)(ops.interpolate(x, scale_factor=factor), w, **options)

    return function


def by_expanding(ops, x, w):
    n, c, height, width = x.shape
    repeated = ops.broadcast_to(x[:, :, :, None, :, None], (n, c, height, 2, width, 2))
    return ops.conv2d(repeated.reshape(n, c, 2 * height, 2 * width), w, padding=1)


UPSAMPLINGS = {
    "3x3 after 2x": (upsampled(2, padding=1), (1, 8, 16, 17), (8, 8, 3, 3)),
    "unpadded, in groups": (upsampled(2, groups=2), (2, 4, 13, 14), (6, 2, 3, 3)),
    "uneven": (upsampled((3, 1), padding=(3, 1)), (1, 3, 19, 21), (2, 3, 4, 2)),
    "1D": (upsampled(4, "conv1d", padding=3), (1, 4, 260), (4, 4, 7)),
    "3D": (upsampled(2, "conv3d", padding=1), (1, 2, 5, 5, 6), (3, 2, 3, 3, 3)),
    "expanded": (by_expanding, (1, 4, 16, 16), (4, 4, 3, 3)),
}


def strides_of_convolutions(graph):
    nodes = Source.of(graph).code.nodes
    return [node.settings["geometry"].strides for node in nodes if "geometry" in node.settings]


@pytest.mark.parametrize("name", support.slow_except("unpadded, in groups", UPSAMPLINGS))
def test_all_three_directions_work_on_the_small_image(one_target, name):
    function, *shapes = UPSAMPLINGS[name]
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    strides = strides_of_convolutions(graph_of(with_gradients(function), *arrays)[0])
    assert len(strides) == 3
    assert all(max(own) > 1 for own in strides)
    check(with_gradients(function), *arrays, target=one_target, layout="nhwc")


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [upsampled(2, stride=2), upsampled(2, dilation=2), upsampled(2, padding=3), upsampled(1.5)],
)
def test_other_convolutions_of_upsampled_images_stay_right(one_target, function):
    check(with_gradients(function), random((1, 2, 34, 34)), random((2, 2, 3, 3)), target=one_target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "amounts", "factor", "rewritten"),
    [
        ("reflect", (1, 1, 1, 1), 2, 2),
        ("reflect", (2, 1, 2, 0), (1, 3), 2),
        ("reflect", (2, 2, 2, 2), 2, 0),
        ("replicate", (3, 0, 1, 2), 2, 2),
        ("constant", (1, 0, 2, 1), 2, 2),
    ],
)
def test_padding_between_upsampling_and_convolution(one_target, mode, amounts, factor, rewritten):
    def function(ops, x, w):
        return padded(mode, amounts)(ops, ops.interpolate(x, scale_factor=factor), w)

    arrays = random((1, 4, 19, 20)), random((4, 4, 3, 3), seed=1)
    strides = strides_of_convolutions(graph_of(with_gradients(function), *arrays)[0])
    assert sum(max(own) > 1 for own in strides) == rewritten
    check(with_gradients(function), *arrays, target=one_target, layout="nhwc")


@pytest.mark.slow
def test_autocast_converts_the_small_image(one_target):
    g, x, w = rf.Graph(), random((1, 8, 16, 16)), random((8, 8, 3, 3), seed=1)
    function = UPSAMPLINGS["3x3 after 2x"][0]
    with rf.autocast("float16"):
        g.output("y", function(rf, g.input("x", x.shape), g.constant(w)))
    assert strides_of_convolutions(g) == [(2, 2)]
    actual = support.run(rf.compile(g, one_target), {"x": x})["y"]
    assert_close(actual, function(TORCH, to_torch(x), to_torch(w)), 2e-3)


@pytest.mark.slow
def test_a_forced_solver_gets_the_convolutions_as_written(one_target):
    function, *shapes = UPSAMPLINGS["3x3 after 2x"]
    graph, _ = graph_of(with_gradients(function), *map(random, shapes))
    assert "fft" in {
        kernel.solver for kernel in rf.compile(graph, one_target, solver="fft").kernels
    }


@pytest.mark.parametrize("target", support.slow_except("gfx942", support.FAMILIES))
def test_constant_filters_are_summed_once_for_every_size(target):
    g, w = rf.Graph(), random((8, 8, 3, 3), "float16")
    sides = rf.Dim("h", 4096, typical=64), rf.Dim("w", 4096, typical=64)
    function = UPSAMPLINGS["3x3 after 2x"][0]
    g.output("y", function(rf, g.input("x", (1, 8, *sides), "float16", "nhwc"), g.constant(w)))
    program = rf.compile(g, target)
    assert len(program.launches) == 1
    for size in [(1, 1), (3, 7)]:
        x = random((1, 8, *size), "float16")
        assert_close(support.run(program, {"x": x})["y"], function(TORCH, to_torch(x), to_torch(w)))


def padded(mode, amounts=(1, 2, 2, 0)):
    return lambda ops, x, w: ops.conv2d(ops.pad(x, amounts, mode), w)


@pytest.mark.parametrize("mode", support.slow_except("reflect", ["reflect", "replicate"]))
@pytest.mark.parametrize("target", support.slow_except("gfx942", support.FAMILIES))
def test_edge_padding_and_its_gradient(target, mode):
    arrays = random((1, 8, 3, 5), "float16"), random((8, 8, 3, 3), "float16", 1)
    check(with_gradients(padded(mode)), *arrays, target=target, layout="nhwc")


@pytest.mark.parametrize("target", support.slow_except("sm_90", ["sm_90", "gfx942", "gfx1100"]))
def test_a_convolution_reads_reflected_edges_with_wide_loads(target):
    g = rf.Graph()
    x, w = g.input("x", (2, 64, 32, 32), "float16", "nhwc"), random((64, 64, 3, 3), "float16")
    g.output("y", padded("reflect", [1] * 4)(rf, x, g.constant(w)).relu(), "nhwc")
    (kernel,) = rf.compile(g, target).kernels
    assert re.search(r"buffer_load_(dwordx4|b128)|cp.async.cg.*, 16", kernel.assembly)
    assert not re.search(r"buffer_load_(u?short|u16)|ld\.global", kernel.assembly)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("most", [64, 2**24])
def test_edge_padding_by_open_amounts_at_open_sizes(target, mode, most):
    def function(ops, x, w):
        return padded(mode, (1, -x.shape[3] % 4, 2, 1))(ops, x, w)

    g, w = rf.Graph(), random((8, 8, 3, 3))
    sides = rf.Dim("h", most, typical=16), rf.Dim("w", most, typical=16)
    x = g.input("x", (1, 8, *sides), "float32", "nhwc")
    y = function(rf, x, g.constant(w))
    g.output("y", y)
    g.output("dx", rf.grad(y, [x], y)[0])
    program = rf.compile(g, target)
    for size in [(3, 4), (4, 9), (7, 3)]:
        x = to_torch(array := random((1, 8, *size))).requires_grad_()
        y, actual = function(TORCH, x, to_torch(w)), support.run(program, {"x": array})
        assert_close(actual["y"], y)
        assert_close(actual["dx"], torch.autograd.grad(y, x, y)[0])


def assert_trains_alike(function, x, parameters=(), **options):
    """Gives the shapes of the tensors that the compiled forward pass saves."""
    torch.compiler.reset()
    saved, wanted = [], [x.requires_grad_(), *parameters]
    compiled = torch.compile(function, backend="rockfuse", fullgraph=True, **options)
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        actual = compiled(x)
    expected = function(x)
    dy = torch.randn_like(expected)
    results = ([y, *torch.autograd.grad(y, wanted, dy)] for y in (actual, expected))
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    return [tuple(tensor.shape) for tensor in saved]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_training_saves_small_images_channels_last(place, dynamic):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.Tanh(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(4, 4, 3, padding=1),
    ).to(place)
    x = torch.randn(2, 3, 11, 13, device=place)
    saved = assert_trains_alike(network, x, network.parameters(), dynamic=dynamic)
    assert {shape for shape in saved if shape[0] == 2} == {(2, 3, 11, 13), (2, 11, 13, 4)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dynamic", "layout"), [(False, "contiguous_format"), (True, "channels_last")]
)
def test_training_saves_a_dense_block_once(place, dynamic, layout):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 1), networks.ResidualDenseBlock(4, 4)).to(place)
    x = torch.randn(2, 3, 5, 6, device=place).contiguous(memory_format=getattr(torch, layout))
    saved = assert_trains_alike(network, x, network.parameters(), dynamic=dynamic)
    assert sorted(math.prod(shape) // 60 for shape in saved if shape[0] == 2)[-2:] == [4, 20]


def in_place_on_a_slice(x):
    y = x * 2
    y[:, 1:3, ::2].tanh_()
    return y


def in_place_on_a_transpose(x):
    y = (x * 2).flatten(1).T
    return y.relu_() + 1


STRIDED = {
    "slice": in_place_on_a_slice,
    "transpose": in_place_on_a_transpose,
    "circular": lambda x: F.pad(x.exp(), (1, 2), "circular"),
    "window": lambda x: x.exp().as_strided((2, 2, 3), (6, 24, 1), 7) * 2,
    "scatter": lambda x: torch.as_strided_scatter(x.exp(), x[0, :2, :2].T, (2, 2), (2, 24), 7) * 3,
    "whole": lambda x: torch.as_strided_scatter(x.exp(), x.view(8, 6).T.sin(), (6, 8), (1, 6)),
}


@pytest.mark.parametrize("name", support.slow_except("scatter", STRIDED))
def test_strided_views_and_scatters_cut_no_training_graph(place, name):
    assert_trains_alike(STRIDED[name], torch.randn(2, 4, 6, device=place))


@pytest.mark.slow
def test_a_strided_scatter_at_open_sizes(place):
    def function(x):
        y = x.exp()
        window = (x.shape[0], 2, x.shape[2]), y.stride(), x.shape[2]
        return torch.as_strided_scatter(y, y.as_strided(*window).tanh(), *window) * 3

    assert_trains_alike(function, torch.randn(3, 4, 6, device=place), dynamic=True)
