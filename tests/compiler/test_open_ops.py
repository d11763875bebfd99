"""Ops and their gradients with open sizes: one graph, against PyTorch at each concrete size."""

import itertools
import warnings

import numpy as np
import pytest
import torch

import rockfuse as rf
import support
from rockfuse_dialects.sizes import resolve, symbols_in

N, H, W = rf.Dim("n", 3, min=0), rf.Dim("h", 2**14), rf.Dim("w", 9)
VALUES = {"n": [0, 1, 3], "h": [1, 2, 3, 4, 7, 12], "w": [1, 2, 5, 9]}
CASES = {}


def case(name, function, *shapes):
    CASES[name] = function, shapes


def sliced(o, x):
    ends = [None, -5, -1, 0, 2, 6]
    return [x[a:b:step] for a in ends for b in ends for step in (1, 3)]


case("slices", sliced, (H,))
case("slice of nothing", sliced, (N,))
case("open ends", lambda o, x: [x[x.shape[1] - 4 : x.shape[0] // 2 - 2], x[: x.shape[1]]], (H, W))
case("open step", lambda o, x: x[1 :: x.shape[1]], (H, W))
case("select", lambda o, x: [x[2], x[:, -2], x[x.shape[1] - 3]], (H, W))
case("narrow", lambda o, x: o.narrow(x, 0, x.shape[1] - 3, x.shape[1] // 2), (H, W))
case("flip", lambda o, x: o.flip(x, (0, 1)), (N, H))
case("split", lambda o, x: o.split(x, [2, x.shape[0] - 3, 1]), (H, W))
case("split in halves", lambda o, x: o.split(x, x.shape[0] // 2), (2 * H, W))
case("chunk", lambda o, x: [*o.chunk(x, 3, 0)[:3], o.chunk(x, 3, 0)[2]], (H, N))
case("chunk of nothing", lambda o, x: o.chunk(x, 2, 0)[1], (N, 2))
case("cat", lambda o, x, y: o.cat([x, y, x], 1), (W, H), (H, N))
case("stack", lambda o, x, y: o.stack([x, y], 1), (W, N), (H, N))
case("tile", lambda o, x: o.tile(x, (x.shape[1], 2, x.shape[0])), (N, W))
case("reshape", lambda o, x: x.reshape(2, -1, x.shape[0]), (H, W))
case("expand", lambda o, x: x[:, None].expand(-1, x.shape[0] + 1, -1), (N, W))
for mode in ("constant", "reflect", "replicate", "circular"):
    case(f"pad {mode}", lambda o, x, m=mode: o.pad(x, (2, 1, 0, 3), m), (2, 1, H, W))
    case(f"pad {mode} to fours", lambda o, x, m=mode: o.pad(x, (0, -x.shape[2] % 4), m), (1, W, H))
    case(
        f"pad {mode} or crop",
        lambda o, x, m=mode: o.pad(x, (x.shape[1] - 2, 1), m),
        (1, W, H + 1),
    )
case("pad by a size", lambda o, x: o.pad(x, (1, 2), value=x.shape[0]), (H,))
case("sizes as numbers", lambda o, x: (x.shape[0] - x / x.shape[1]) * (x < x.shape[0] - 2), (H, W))
case("size as alpha", lambda o, x: o.add(x, x.clamp(max=x.shape[0] - 2), alpha=x.shape[0]), (H,))
case("size as filling", lambda o, x: x * o.full_like(x, x.shape[0]).rsqrt(), (H,))
case("matmul", lambda o, a, b: a @ b, (N, H, W), (W, H))
case("matmul of terms that must agree", lambda o, a, b: a @ b, (2, H), (W, N))
case("matmul of no terms", lambda o, a, b: a @ b, (2, H, N), (2, N, W))
case("bmm", lambda o, a, b: o.bmm(a, b), (H, 2, 3), (W, 3, N))
case("linear", lambda o, x, w, b: o.linear(x, w, b), (N, H, W), (4, 5), (4,))
case("dot", lambda o, a, b: o.dot(a, b), (H,), (W,))
case("tensordot", lambda o, a, b: o.tensordot(a, b, ([0, 2], [1, 0])), (H + 1, N, 2), (2, W + 1, 3))
for ceil_mode, window in itertools.product((False, True), [(3, 2, 1), (2, 3, 1), (2, 2, 0)]):
    case(
        f"max pool {window} {ceil_mode}",
        lambda o, x, w=window, c=ceil_mode: o.max_pool2d(x, *w, ceil_mode=c, return_indices=True),
        (2, H, W),
    )
    case(
        f"average pool {window} {ceil_mode}",
        lambda o, x, w=window, c=ceil_mode: [
            o.avg_pool2d(x, *w, c, pads) for pads in (True, False)
        ],
        (2, H, W),
    )
case("dilated pool", lambda o, x: o.max_pool1d(x, 3, 2, 1, 2, True, True), (N, 2, H + 2))
case(
    "pool of all",
    lambda o, x: [o.avg_pool2d(x, x.shape[1:]), *o.max_pool2d(x, x.shape[1:], return_indices=True)],
    (2, H, W),
)
case(
    "open window",
    lambda o, x: [o.max_pool1d(x, x.shape[0], 2), o.avg_pool1d(x, x.shape[0], 3, 0, True)],
    (W, H),
)
case(
    "adaptive",
    lambda o, x: [o.adaptive_avg_pool2d(x, n) for n in (1, (3, None), (17, 2))],
    (2, H, W),
)
case("adaptive to open", lambda o, x: o.adaptive_avg_pool2d(x, (x.shape[2], x.shape[0])), (W, 5, H))
for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
    case(
        f"{mode} to open",
        lambda o, x, m=mode: o.interpolate(x, (x.shape[3], 5), mode=m),
        (1, 2, H, W),
    )
    case(f"{mode} by scale", lambda o, x, m=mode: o.interpolate(x, None, (2, 0.7), m), (1, 2, H, W))
case(
    "antialias",
    lambda o, x: o.interpolate(x, (x.shape[3], 3), mode="bicubic", antialias=True),
    (1, 2, H, W),
)
case("conv of open channels", lambda o, x, w: o.conv1d(x, w, None, 2, 1), (N, W, H), (W + 1, W, 3))
case("conv in groups", lambda o, x, w, b: o.conv1d(x, w, b, groups=2), (2, H, 5), (W, 2, 3), (W,))
case(
    "conv of open padding",
    lambda o, x, w: o.conv1d(x, w, None, 3, x.shape[0] - 2),
    (W, 2, H),
    (3, 2, 4),
)
case(
    "transposed conv",
    lambda o, x, w: o.conv_transpose1d(x, w, None, 3, 2, x.shape[0] - 1),
    (N + 1, W, H),
    (2, 3, 4),
)
case("batch norm", lambda o, x, w: o.batch_norm(x, None, None, w, training=True), (2, W, H), (5,))
case("layer norm", lambda o, x, w: o.layer_norm(x, x.shape[1:], w, eps=0.1), (N, H), (W,))
case("group norm", lambda o, x, w: o.group_norm(x, 2, w, eps=0.1), (2, H, W + 1), (H,))
case("instance norm", lambda o, x: o.group_norm(x, x.shape[1], eps=0.1), (N + 1, W, H + 1))
case("extremes", lambda o, x: [x.amax(0), x.argmin(0), x.argmax()], (N, H))
case("empty axes", lambda o, x: [x.softmax(0), x.logsumexp(1), x.sum(0), x.prod(0)], (N, H))
case("moments", lambda o, x: [x.mean(), x.var(0), x.std((0, 1))], (H + 1, W))
case("scans", lambda o, x: [x.cumsum(0), (x / 99 + 1).cumprod(0), x.cumsum(1)], (61 * H - 60, N))
case("pdist", lambda o, x: o.pdist(x), (H + 1, W))
case("cdist", lambda o, a, b: o.cdist(a, b), (N + 1, H), (3, W))
case("gather", lambda o, x, y: o.gather(x, 1, (y > 0) * (x.shape[1] - 1)), (H, W), (W, N + 1))
case("embedding", lambda o, x, w: o.embedding((x > 0) * (w.shape[0] - 1), w, -2), (N,), (H, W))
case("one hot", lambda o, x: x * o.one_hot((x > 0) * (x.shape[0] - 1), x.shape[0]), (H,))
case(
    "index put", lambda o, x, v: o.index_put(x, [(v > 0) * -1, (v < 1) * 0], v, True), (H, W), (N,)
)
case("loss", lambda o, x, t: o.binary_cross_entropy_with_logits(x, t), (H, 2), (W, 2))
case(
    "cross entropy",
    lambda o, x, t: o.cross_entropy(x, (t > 0) * (x.shape[1] - 1), label_smoothing=0.1),
    (H, W),
    (W,),
)
case("gru cell", lambda o, x, h, a, b: o.gru_cell(x, h, a, b), (N, W), (N, H), (3 * H, W), (6, 2))


def build(name):
    function, shapes = CASES[name]
    graph = rf.Graph()
    xs = [graph.input(f"x{number}", shape) for number, shape in enumerate(shapes)]
    ys = support.as_list(function(rf, *xs))
    real = [y for y in ys if y.dtype.kind == "f"]
    for number, y in enumerate(ys + (rf.grad(real, xs, [y.cos() for y in real]) if real else [])):
        graph.output(f"y{number}", y)
    return graph


def calls(name):
    """Each set of inputs, with PyTorch's results, or None where it refuses them."""
    function, shapes = CASES[name]
    names = [symbol.name for symbol in symbols_in(itertools.chain(*shapes))]
    rng = np.random.default_rng(0)
    for values in itertools.product(*map(VALUES.get, names)):
        point = dict(zip(names, values, strict=True))
        arrays = [rng.normal(size=[resolve(n, point) for n in shape]) for shape in shapes]
        inputs = {f"x{number}": array.astype(np.float32) for number, array in enumerate(arrays)}
        xs = [torch.tensor(array, requires_grad=True) for array in inputs.values()]
        try:
            with warnings.catch_warnings(action="ignore"):
                ys = support.as_list(function(support.TORCH, *xs))
            if real := [y.sin().sum() for y in ys if y.is_floating_point()]:
                ys += torch.autograd.grad(sum(real), xs, materialize_grads=True)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            yield point, inputs, None
        else:
            yield point, inputs, [y.detach().numpy() for y in ys]


def compare(run, point, inputs, expected):
    if expected is None:
        with pytest.raises(rf.Error):
            run(inputs)
            pytest.fail(f"PyTorch refuses {point}")
        return
    for (name, ours), theirs in zip(run(inputs).items(), expected, strict=True):
        assert ours.shape == theirs.shape, f"{name} at {point}"
        np.testing.assert_allclose(ours, theirs, 2e-4, 1e-4, err_msg=f"{name} at {point}")


@pytest.mark.parametrize("name", CASES)
def test_one_graph_is_pytorch_at_every_size(name):
    graph, found = build(name), list(calls(name))
    assert any(expected for *_, expected in found)
    for call in found:
        compare(lambda inputs: rf.reference(graph, inputs), *call)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_program_is_pytorch_at_every_size(name):
    target = support.FAMILIES[list(CASES).index(name) % len(support.FAMILIES)]
    program = rf.compile(build(name), target)
    for call in calls(name):
        compare(lambda inputs: support.run(program, inputs), *call)


def test_a_backward_slice_clamps_as_python_does():
    graph, ends = rf.Graph(), [None, -5, -1, 0, 2, 6]
    x = graph.input("x", [rf.Dim("t", 100, min=0)])
    spans = [slice(a, b, step) for a in ends for b in ends for step in (-1, -2)]
    for span in spans:
        graph.output(f"y {span}", x[span])
        graph.output(f"dx {span}", rf.grad(x[span], x, x[span])[0])
    for length in range(9):
        data = np.arange(1, length + 1, dtype=np.float32)
        results = rf.reference(graph, {"x": data})
        for span in spans:
            np.testing.assert_array_equal(results[f"y {span}"], data[span], strict=False)
            np.testing.assert_array_equal(results[f"dx {span}"], data * np.isin(data, data[span]))


def test_dropout_draws_what_it_draws_at_fixed_sizes():
    def two_calls(shape):
        graph, state = rf.Graph(seed=1), {}
        graph.output("y", rf.dropout(rf.dropout(graph.input("x", shape))))
        return [rf.reference(graph, {"x": np.ones((7, 5), "f4")}, state)["y"] for _ in range(2)]

    np.testing.assert_array_equal(two_calls((H, W)), two_calls((7, 5)))


def test_equal_compares_the_sizes_of_the_call():
    graph = rf.Graph()
    graph.output("same", rf.equal(graph.input("a", [H]), graph.input("b", [W])))
    for a, b in [([1, 2], [1, 2]), ([1, 2], [1, 3]), ([1, 2], [1, 2, 3]), ([1, 1], [1])]:
        inputs = {"a": np.float32(a), "b": np.float32(b)}
        assert rf.reference(graph, inputs)["same"] == (a == b)


def test_a_mask_takes_one_value_or_one_for_each_place():
    graph, x = rf.Graph(), np.float32([1, -2, 3, 4])
    given = graph.input("x", [H])
    graph.output("y", rf.index_put(given, [given > 0], graph.input("values", [W])))
    for values, expected in [([7], [7, -2, 7, 7]), ([7, 8, 9], [7, -2, 8, 9])]:
        assert rf.reference(graph, {"x": x, "values": np.float32(values)})["y"].tolist() == expected


def test_a_scan_has_few_levels_whatever_the_bound():
    graph, x = rf.Graph(), np.random.default_rng(0).integers(-9, 9, 70_001)
    graph.output("y", graph.input("x", [rf.Dim("t", 2**28)], "int64").cumsum(0))
    assert sum(node.kind == "reduce" for node in graph.nodes) <= 5
    np.testing.assert_array_equal(rf.reference(graph, {"x": x})["y"], x.cumsum())


def test_one_value_a_channel_does_not_reach_the_running_variance():
    graph = rf.Graph()
    running = [graph.parameter(name, np.ones(2, "f4")) for name in ("mean", "variance")]
    graph.output("y", rf.batch_norm(graph.input("x", (H, 2)), *running, training=True))
    with pytest.raises(rf.Error, match=r"batch_norm: .* more than one value a channel.* h = 1"):
        rf.reference(graph, {"x": np.ones((1, 2), "f4")})


def test_a_masked_load_leaves_an_empty_tensor_alone(one_target):
    """Bounds this large rule buffer instructions out."""
    graph, terms = rf.Graph(), rf.Dim("k", 8, min=0)
    x = graph.input("x", (terms, rf.Dim("rows", 2**31 - 1), rf.Dim("columns", 2**20)))
    graph.output("y", rf.linear(x.permute(2, 1, 0), graph.input("w", (8, terms))))
    inputs = {"x": np.ones((0, 3, 5), "f4"), "w": np.ones((8, 0), "f4")}
    actual = support.run(rf.compile(graph, one_target), inputs)["y"]
    np.testing.assert_array_equal(actual, np.zeros((5, 3, 8)))


def test_memory_is_planned_where_the_bounds_multiply_past_64_bits(one_target):
    graph, data = rf.Graph(), support.random((2, 3, 4, 5))
    x = graph.input("x", [rf.Dim(name, 2**31 - 1) for name in "nchw"])
    graph.output("y", x - x.mean(1, keepdim=True))
    actual = support.run(rf.compile(graph, one_target), {"x": data})["y"]
    support.assert_close(actual, data - data.mean(1, keepdims=True))
