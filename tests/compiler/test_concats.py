"""`cat` costs nothing: kernels write its parts in place."""

import re

import numpy as np
import pytest
import torch

import networks
import rockfuse as rf
import support
from rockfuse import api
from support import TORCH, assert_close, check, graph_of, random, to_torch, with_gradients


def half(*shapes):
    return [random(shape, "float16", seed) / 4 for seed, shape in enumerate(shapes)]


def dense_block(ops, x, stem, *filters):
    features = [ops.conv2d(x, stem)]
    for w in filters:
        features.append(ops.relu(ops.conv2d(ops.cat(features, 1), w, padding=1)))
    return features[-1] + features[0]


DENSE = (1, 8, 5, 6), (8, 8, 1, 1), (8, 8, 3, 3), (8, 16, 3, 3), (8, 24, 3, 3)


def skip_connection(ops, x, first, down, last):
    skip = ops.relu(ops.conv2d(x, first))
    low = ops.conv2d(skip, down, stride=2)
    return ops.conv2d(ops.cat([ops.interpolate(low, scale_factor=2), skip], 1), last)


def kernels_of(program):
    return [program.kernels[launch.kernel] for launch in program.launches]


def channels_last(function, *arrays):
    g = rf.Graph()
    y = function(rf, *(g.input(f"x{i}", x.shape, x.dtype, "nhwc") for i, x in enumerate(arrays)))
    g.output("y", y, "nhwc")
    return g


@pytest.mark.parametrize("target", support.slow_except("gfx942", support.FAMILIES))
def test_the_prefixes_of_a_dense_block_share_one_buffer(target):
    program = check(dense_block, *half(*DENSE), target=target, layout="nhwc", tolerance=2e-3)
    arguments = (argument for launch in program.launches for argument in launch.arguments)
    assert len({it.name for it in arguments if it.space == "workspace"}) == 1
    assert len(program.launches) == 4


@pytest.mark.parametrize("target", support.slow_except("sm_90", ["sm_90", "gfx942", "gfx1100"]))
def test_convolutions_read_their_parts_with_plain_wide_loads(target):
    shapes = (2, 64, 32, 32), (64, 64, 1, 1), (64, 64, 3, 3), (64, 128, 3, 3)
    kernels = kernels_of(rf.compile(channels_last(dense_block, *half(*shapes)), target))
    assert len(kernels) == 3
    for kernel in kernels:
        assert re.search(r"buffer_load_(dwordx4|b128)|cp.async.cg.*, 16", kernel.assembly)
        narrow = r"buffer_(load|store)_(u?short|u16|b16)|(ld|st)\.global(\.nc)?\.[bu]16"
        assert not re.search(narrow, kernel.assembly)


def test_one_program_places_parts_at_every_size(one_target):
    _, *filters = half(*DENSE[:4])
    g = rf.Graph()
    sides = rf.Dim("h", 2**20, typical=8), rf.Dim("w", 2**20, typical=8)
    x = g.input("x", (1, 8, *sides), "float16", "nhwc")
    g.output("y", dense_block(rf, x, *map(g.constant, filters)))
    program = rf.compile(g, one_target)
    assert len(program.launches) == 3
    for size in [(1, 1), (5, 9)]:
        x = random((1, 8, *size), "float16")
        expected = dense_block(TORCH, *map(to_torch, (x, *filters)))
        assert_close(support.run(program, {"x": x})["y"], expected, 2e-3)


def test_parts_of_open_lengths_may_be_empty(one_target):
    def function(ops, a, b, w):
        return ops.cat([ops.matmul(a, w), ops.matmul(b, w).relu()])

    g, w = rf.Graph(), random((8, 8))
    a, b = (g.input(name, (rf.Dim(name, 16, min=0), 8)) for name in "ab")
    g.output("y", function(rf, a, b, g.constant(w)))
    program = rf.compile(g, one_target)
    assert len(program.launches) == 2
    for rows in [(3, 5), (0, 2), (7, 0)]:
        a, b = (random((count, 8), seed=count) for count in rows)
        expected = function(TORCH, *map(to_torch, (a, b, w)))
        assert_close(support.run(program, {"a": a, "b": b})["y"], expected)


@pytest.mark.slow
def test_gradients_through_a_skip_connection(target):
    arrays = half((2, 8, 4, 6), (8, 8, 1, 1), (16, 8, 2, 2), (8, 24, 1, 1))
    check(with_gradients(skip_connection), *arrays, target=target, layout="nhwc", tolerance=3e-3)


ARRANGEMENTS = {
    "suffixes": lambda o, a, b, c: [o.cat([b, a], 1) * 2, o.cat([c, b, a], 1)],
    "a run inside": lambda o, a, b, c: [o.cat([a, b, c], 1), o.cat([b, c], 1).sum(1), b],
    "overlapping": lambda o, a, b, c: [o.cat([a, b], 1), o.cat([b, c], 1), o.cat([a, c], 1)],
    "twice": lambda o, a, b, c: [o.cat([a, b, a], 1), o.cat([o.cat([b, c])] * 2)],
    "two axes": lambda o, a, b, c: [o.cat([o.cat([a, b], 1), o.cat([c, a], 1)])],
    "stacked": lambda o, a, b, c: [o.stack([a, b.T, c], 1), a + c],
    "two outputs": lambda o, a, b, c: [o.cat([a, b]), o.cat([a, b]), o.cat([a, b]).T],
    "fed back": lambda o, a, b, c: [o.cat([a, b, o.matmul(o.cat([a, b], 1), o.cat([c, c]))], 1)],
    "of sums": lambda o, a, b, c: [o.cat([a.sum(0), b.amax(1), c[0]]), o.cat([a > 0, b > 0])],
}


@pytest.mark.parametrize("name", support.slow_except("overlapping", ARRANGEMENTS))
def test_parts_in_any_arrangement(one_target, name):
    def function(ops, x, w):
        a = ops.matmul(x, w)
        b = ops.matmul(a, w).relu()
        return ARRANGEMENTS[name](ops, a, b, ops.matmul(b, x))

    check(function, random((4, 4)), random((4, 4), seed=1), target=one_target)


@pytest.mark.slow
def test_recurrences_write_their_results_in_place(one_target):
    g, x = rf.Graph(), random((5, 2, 8))
    tokens = g.input("x", x.shape)
    weights = {f"weight_{role}_l0": g.constant(random((32, 8)) / 4) for role in ("ih", "hh")}
    y, (h, c) = rf.lstm(tokens, weights)
    g.output("y", rf.cat([y, y.tanh()], 2))
    g.output("state", rf.cat([h, c]))
    actual, expected = support.run(rf.compile(g, one_target), {"x": x}), rf.reference(g, {"x": x})
    for name, wanted in expected.items():
        assert_close(actual[name], wanted, 1e-5)


def test_a_cat_of_inputs_fuses_into_its_reader_and_keeps_the_sign_of_zero(one_target):
    x = np.array([[-0.0, 0.0, 1, -np.inf]] * 2, np.float32)
    graph, inputs = graph_of(lambda ops, a, b: ops.cat([a, b], 1) * 2, x, -x)
    program = rf.compile(graph, one_target)
    assert len(program.launches) == 1
    assert support.run(program, inputs)["y0"].tobytes() == (np.hstack([x, -x]) * 2).tobytes()


NETWORKS = {
    "DenseNet": lambda: networks.DenseNet((3,), growth=8),
    "RRDB": lambda: torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 1), networks.ResidualDenseBlock(8, 8)
    ),
}


def assert_no_kernel_only_joins(program):
    joining = [
        set(kernel.fused) for kernel in program.kernels if {"cat", "Concat"} & {*kernel.fused}
    ]
    assert joining
    assert not any(fused <= {"cat", "Concat"} for fused in joining)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("route", ["ONNX", "torch.compile"])
def test_networks_join_nothing_at_open_sizes(name, route, one_target, place, tmp_path, monkeypatch):
    torch.manual_seed(0)
    network = NETWORKS[name]().eval().to(place)
    x = torch.randn(1, 3, 12, 10, device=place)
    programs, build = [], api.build
    monkeypatch.setattr(api, "build", lambda *given: programs.append(build(*given)) or programs[-1])
    with torch.no_grad():
        if route == "ONNX":
            names = {"input_names": ["x"], "output_names": ["y"]}
            axes = {"x": {2: "h", 3: "w"}}
            torch.onnx.export(
                network, (x,), tmp_path / "n", dynamo=False, dynamic_axes=axes, **names
            )
            sides = [rf.Dim(side, 4096, typical=256) for side in "hw"]
            graph = rf.from_onnx(tmp_path / "n", {"x": (*x.shape[:2], *sides)})
            actual = support.run(rf.compile(graph, one_target), {"x": x.cpu().numpy()})["y"]
        else:
            torch.compiler.reset()
            actual = torch.compile(network, backend="rockfuse", dynamic=True)(x).cpu().numpy()
        assert_close(actual, network(x).cpu(), 1e-5)
    assert_no_kernel_only_joins(*programs)
