"""Attention that is written out, or comes from ONNX, becomes the fused op and keeps its meaning."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnx_cases
import onnx_checks
import rockfuse as rf
import support
from rockfuse.build.compilation import Source
from rockfuse.graph.graph import Graph
from written_attentions import FUSED, UNFUSED, arrays, scores

slow = pytest.mark.slow


def kinds_in(graph):
    """Of the products that are compiled."""
    nodes = Source.of(graph).code.nodes
    found = [node for node in nodes if node.kind in ("attention", "gemm")]
    return sorted(node.settings.get("direction", "gemm") for node in found)


def as_compiled(graph, inputs):
    """The reference of the graph that the lowering is sent."""
    source, rewritten = Source.of(graph), Graph()
    rewritten.network, rewritten.weights = lambda: source.code, source.weights
    return rf.reference(rewritten, inputs)


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_values_and_gradients(name):
    function = support.with_gradients((FUSED | UNFUSED)[name])
    graph, inputs = support.graph_of(function, *arrays())
    assert (
        set(kinds_in(graph)) == {"gemm"}
        if name in UNFUSED
        else kinds_in(graph) == ["forward", "key_value", "query"]
    )
    expected = function(support.TORCH, *map(support.to_torch, arrays()))
    for actual, wanted in zip(as_compiled(graph, inputs).values(), expected, strict=True):
        support.assert_close(actual, wanted, 1e-6)


@slow
@pytest.mark.parametrize("name", ["least", "hidden", "merged heads", "scaled first"])
def test_compiled(name, one_target):
    support.check(support.with_gradients(FUSED[name]), *arrays(), target=one_target, tolerance=1e-5)


@slow
def test_a_row_without_keys_stays_nan_unless_it_is_guarded(one_target):
    def function(_, q, k, v, bias, seen):
        weights = rf.where(seen, scores(q, k), -math.inf).float().softmax(-1).to("float16")
        return weights @ v, rf.where(weights.isnan(), 0, weights) @ v

    graph, inputs = support.graph_of(function, *arrays("float16"))
    assert kinds_in(graph) == ["forward"] * 2
    plain, guarded = support.run(rf.compile(graph, one_target), inputs).values()
    assert np.isnan(plain[:, :, 1]).all()
    np.testing.assert_array_equal(np.nan_to_num(plain), guarded)
    support.assert_close(guarded, rf.reference(graph, inputs)["y1"])


def test_the_weights_still_have_a_gradient():
    def function(_, q, k, v, *others):
        weights = scores(q, k).softmax(-1)
        return rf.grad((weights @ v).sum(), weights)

    graph, inputs = support.graph_of(function, *arrays())
    expected = np.broadcast_to(arrays()[2].sum(-1)[:, :, None], (2, 3, 5, 7))
    support.assert_close(as_compiled(graph, inputs)["y0"], expected, 1e-6)


def test_a_gradient_of_its_gradient():
    def function(ops, q, k, v, bias, seen):
        def grad(y, xs):
            return rf.grad(y, xs) if ops is rf else torch.autograd.grad(y, xs, create_graph=True)

        firsts = grad(FUSED["divided"](ops, q, k, v, bias, seen).square().sum(), [q, k, v, bias])
        return grad(sum(first.sin().sum() for first in firsts), [q, k, v, bias])

    tensors = [x.requires_grad_(x.is_floating_point()) for x in map(support.to_torch, arrays())]
    actual = as_compiled(*support.graph_of(function, *arrays())).values()
    for ours, expected in zip(actual, function(support.TORCH, *tensors), strict=True):
        support.assert_close(ours, expected, 1e-6)


class Attending(torch.nn.Module):
    def forward(self, x, seen):
        q, k, v = x.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(q, k, v, seen[:, None, None])
        return y.transpose(1, 2).flatten(2)


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 17), (True, 18), (True, 23)])
def test_what_exporters_write(dynamo, opset, one_target, tmp_path):
    def sample(batch, length):
        return {
            "x": support.random((batch, length, 48)),
            "seen": support.random((batch, length)) > -1,
        }

    axes = {name: {0: "batch", 1: "length"} for name in ("x", "seen")}
    options = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "input_names": list(axes)}
    given, path = tuple(map(torch.tensor, sample(2, 5).values())), tmp_path / "m.onnx"
    torch.onnx.export(Attending(), given, path, dynamo=dynamo, opset_version=opset, **options)
    graph = rf.from_onnx(path)
    assert kinds_in(graph) == ["forward"]
    program = rf.compile(graph, one_target)
    for inputs in (sample(1, 3), sample(3, 70)):
        (y,) = support.run(program, inputs).values()
        support.assert_close(y, Attending()(*map(support.to_torch, inputs.values())))


@slow
@pytest.mark.parametrize("name", onnx_cases.ROUNDED_AT_EACH_STEP)
def test_onnxs_float16_cases_by_float64(name, one_target):
    (case,) = (case for case in onnx_cases.cases() if case.name == name)
    graph, given = rf.from_onnx(case.model), case.data_sets[0][0]
    inputs = {info.name: x for info, x in zip(case.model.graph.input, given, strict=True)}
    (y,) = support.run(rf.compile(graph, one_target), inputs).values()
    exact = F.scaled_dot_product_attention(
        *map(support.to_torch, given), is_causal="causal" in name
    )
    np.testing.assert_allclose(y, exact, rtol=case.rtol)


@slow
def test_onnxs_op_with_an_open_cache(one_target):
    model = onnx_checks.parse(
        "float[1, new, 32] q, float[1, new, 16] k, float[1, 2, past, 8] cache",
        "y, keys, values = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>"
        "(q, k, k, , cache, cache)",
        opset=23,
        outputs="y keys values",
    )
    assert kinds_in(rf.from_onnx(model)) == ["forward"]
    shapes = [[(1, new, 32), (1, new, 16), (1, 2, past, 8)] for new, past in [(1, 900), (5, 3)]]
    calls = [
        dict(zip(["q", "k", "cache"], map(support.random, own), strict=True)) for own in shapes
    ]
    onnx_checks.check(model, *calls, target=one_target)
