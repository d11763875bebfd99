"""Shape arithmetic on open sizes, and what PyTorch's exporters write for them."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import rockfuse as rf
from onnx_checks import check, onnx_runtime, parse
from rockfuse_dialects.sizes import resolve
from support import random

NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "cap": [512], "rest": [-1]}


def model_of(body):
    return parse("float[n, 6] x", f"n = Shape<end=1>(x) shape = Shape(x) {body}", **NUMBERS)


EXACT = {
    "a limit past the bound": "e = Min(n, cap) y = Slice(x, zero, e)",
    "there and back": """a = Add(n, four) b = Sub(a, four) s = Concat<axis=0>(b, rest)
        y = Reshape(x, s)""",
    "an exact quotient": """t = ReduceProd(shape) h = Div(t, two) s = Concat<axis=0>(h, two)
        y = Reshape(x, s)""",
    "a fixed element beside an inexact one": """h = Div(shape, two) e = Gather(h, one)
        y = Slice(x, zero, e, one)""",
    "through floats": """f = Cast<to=1>(shape) d = Add(f, f) w = Floor(d) s = Cast<to=7>(w)
        y = Resize(x, "", "", s)""",
    "the last row": "i = Sub(n, one) y = Gather(x, i)",
    "backwards": "e = Neg(cap) y = Slice(x, rest, e, zero, rest)",
    "a value with no formula": "e = Min(n, four) f = Cast<to=1>(e) r = Sqrt(f) y = Div(x, r)",
    "a shape as an output": "r = Mod(shape, four) y = Concat<axis=0>(shape, r)",
    "an even length": "h = Div(n, two) e = Mul(h, two) y = Slice(x, zero, e)",
    "a limit within the bound": "e = Min(n, four) y = ConstantOfShape(e)",
    "padding to a multiple": """r = Mod(n, four) q = Sub(four, r) p = Mod(q, four)
        pads = Concat<axis=0>(zero, zero, p, zero) y = Pad(x, pads)""",
    "a choice by size": "c = Equal(n, one) s = Where(c, two, n) y = ConstantOfShape(s)",
    "one more": "s = Add(n, one) y = ConstantOfShape(s)",
    "the first rows": "y = Slice(x, zero, four)",
    "an end on either side of zero": "e = Sub(n, four) y = Slice(x, zero, e)",
    "edges": 'pads = Concat<axis=0>(one, zero, one, zero) y = Pad<mode="edge">(x, pads)',
    "several wraps": 'pads = Concat<axis=0>(four, zero, n, zero) y = Pad<mode="wrap">(x, pads)',
    "an even split": "d = Concat<axis=0>(x, x) y, z = Split<num_outputs=2>(d)",
    "copies": "y = Tile(x, shape)",
}


CALLS = [{"x": random((n, 6))} for n in (1, 3, 5, 64, 601)]


@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_exact_arithmetic(body):
    check(model_of(body), *CALLS)


@pytest.mark.slow
@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_exact_arithmetic_in_kernels(body, one_target):
    check(model_of(body), *CALLS, target=one_target)


def real_arithmetic(steps, **constants):
    """An empty output, whose length is `n` after the steps, as "Mul:a Floor"."""
    body = "n = Shape<end=1>(x) v0 = Cast<to=1>(n)"
    for number, step in enumerate(steps.split()):
        kind, *operands = step.split(":")
        body += f" v{number + 1} = {kind}({', '.join([f'v{number}', *operands])})"
    body += f" s = Cast<to=7>(v{number + 1}) t = Concat<axis=0>(s, zero) y = ConstantOfShape(t)"
    return parse("float[n, 0] x", body, zero=[0], **{k: [v] for k, v in constants.items()})


@pytest.mark.parametrize(
    ("steps", "factors"),
    [
        ("Mul:a Floor", [0.5, 1.5, 0.7, 0.6, 1.3, 1 / 3, 2.3, 2**0.5, 1e-3]),
        ("Mul:a Ceil", [0.25, 0.7, 1 / 3, 0.1]),
        ("Div:a Identity", [2.0, 3.0, 320.0, 0.7]),
        ("Add:one Div:a Add:one Ceil", [2.0, 3.0, 7.0, 160.0]),
        ("Mul:a Round", [0.5, 0.25, 1.5]),
    ],
)
def test_float_arithmetic_gives_onnx_runtimes_length(steps, factors):
    for factor in factors:
        model = real_arithmetic(steps, a=factor, one=1.0)
        graph, expected = rf.from_onnx(model), onnx_runtime(model)
        (output,) = graph.network().outputs
        length = graph.nodes[output.node].shape[0]
        for n in [*range(1, 700), *range(700, 1500 if factor == 2**0.5 else 30_000, 97)]:
            assert resolve(length, {"n": n}) == len(expected({"x": np.zeros((n, 0), "f")})["y"])


@pytest.mark.parametrize("steps", ["Div:a Mul:a", "Sqrt Floor", "Div:a Round"])
def test_float_arithmetic_without_a_formula_is_refused(steps):
    model = real_arithmetic(steps, a=7.0)
    with pytest.raises(rf.Error, match="no exact formula; give the input a fixed shape"):
        rf.from_onnx(model)
    check(model, {"x": np.zeros((5, 0), "f")}, shapes={"x": (5, 0)})


def test_a_call_past_exact_floats_is_refused():
    graph = rf.from_onnx(real_arithmetic("Mul:a", a=1001.0))
    assert rf.reference(graph, {"x": np.zeros((16_760, 0))})["y"].shape == (16_760 * 1001, 0)
    with pytest.raises(rf.Error, match=r"exact only up to 16,777,216.*n = 16761"):
        rf.reference(graph, {"x": np.zeros((16_761, 0))})


def test_arithmetic_on_sizes_as_data_costs_no_launch(one_target):
    body = """s = Shape(x) t = Mul(s, s) n = Slice(t, zero, one) f = Cast<to=1>(n) r = Sqrt(f)
        q = Sqrt(r) i = Reciprocal(q) a = MatMul(x, w) b = Mul(a, i) y = Div(b, r)"""
    model = parse("float[n, 6] x", body, w=random((6, 3)), **NUMBERS)
    assert len(rf.compile(rf.from_onnx(model), one_target).launches) == 1
    check(model, *CALLS, target=one_target)


@pytest.mark.parametrize(
    ("body", "least", "message"),
    [
        ("y = Squeeze(x)", 2, "another rank"),
        ("y = Gather(x, four)", 5, "must be in range"),
        (
            'pads = Concat<axis=0>(two, zero, one, zero) y = Pad<mode="reflect">(x, pads)',
            3,
            "large",
        ),
        ("h = Div(n, two) s = Concat<axis=0>(h, rest) y = Reshape(x, s)", 2, "a size of 0"),
    ],
)
def test_a_call_that_is_too_small_is_refused(body, least, message):
    model, small = model_of(body), {"x": random((least - 1, 6))}
    check(model, {"x": random((least, 6))}, {"x": random((12, 6))})
    with pytest.raises(rf.Error, match=f"n = {least - 1}, but the program takes n from {least} to"):
        rf.reference(rf.from_onnx(model), small)
    with pytest.raises(rf.Error, match=f"{message}.*n = {least - 1}"):
        rf.reference(rf.from_onnx(model, {"x": (rf.Dim("n", 64), 6)}), small)


def test_a_stack_of_filters_keeps_a_short_formula():
    body = " ".join(
        f"a{i} = Sub(v{i}, three) b{i} = Div(a{i}, two) v{i + 1} = Add(b{i}, one)"
        for i in range(12)
    )
    body = f"v0 = Shape<end=1>(x) {body} y = ConstantOfShape(v12)"
    model = parse("float[n, 0] x", body, three=[3], **NUMBERS)
    assert len(repr(rf.from_onnx(model))) < 120
    check(model, *({"x": np.zeros((n, 0), "f")} for n in (8191, 12_286, 12_287, 50_001)))


SQUEEZE_IF_ONE = """y = If(c) <
        then_branch = a () => (float t) { t = Squeeze(r, axis) },
        else_branch = b () => (float t) { k = Constant<value_float=2.0>() t = Mul(r, k) }>
    r = Relu(x) s = Shape(x) d = Gather(s, axis) c = Equal(d, one)"""


@pytest.mark.parametrize("axis", [0, 1])
def test_a_branch_on_sizes_is_taken_at_import(axis):
    model = parse("float[n, 1, 3] x", SQUEEZE_IF_ONE, axis=[axis], one=[1])
    for branch in model.graph.node[0].attribute:
        branch.g.output[0].ClearField("type")
    check(model, {"x": random((2, 1, 3))}, {"x": random((9, 1, 3))})
    if axis == 0:
        with pytest.raises(rf.Error, match=r"branch that typical sizes take.*n = 1"):
            graph = rf.from_onnx(model, {"x": (rf.Dim("n", 9), 1, 3)})
            rf.reference(graph, {"x": random((1, 1, 3))})


def test_a_branch_on_data_needs_results_of_one_rank():
    body = SQUEEZE_IF_ONE.replace("s = Shape(x)", "")
    with pytest.raises(rf.Error, match="differ in rank"):
        rf.from_onnx(parse("float[n, 1, 3] x, int64[3] s", body, axis=[1], one=[1]))


class Images(nn.Module):
    """An open batch, through the idioms of vision models."""

    SHAPE, AXIS = (3, 4, 6, 6), 0

    def __init__(self):
        super().__init__()
        self.token, self.norm = nn.Parameter(torch.randn(1, 1, 2)), nn.GroupNorm(2, 4)

    def forward(self, x):
        batch, channels, height, width = x.shape
        x = functional.interpolate(self.norm(x), scale_factor=2.0)
        x = functional.interpolate(x, size=(height, width), mode="bilinear")
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(x.shape)
        a, b = x.chunk(2, 1)
        windows = (a * b).reshape(batch * 4, -1, 2)
        x = windows.view(windows.size(0) // 4, -1, 2)
        x = torch.cat([self.token.expand(batch, -1, -1), x, self.token.repeat(batch, 1, 1)], 1)
        return x.view(x.size(0), -1)


class Sequences(nn.Module):
    """An open length, with positions, an upsampling and a mean by the length."""

    SHAPE, AXIS = (2, 5, 8), 1

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Parameter(torch.randn(1, 70, 8)), nn.Embedding(64, 8)

    def forward(self, x):
        x = x + self.table[:, : x.size(1)] + self.places(torch.arange(x.size(1)))
        x = torch.where(x > 0, x, torch.ones_like(x))
        longer = functional.interpolate(x.transpose(1, 2), scale_factor=2.0)
        return longer.sum(2) / x.size(1) + x[:, -1]


@pytest.mark.parametrize("opset", [11, 17, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [Images, Sequences])
def test_exported_idioms(kind, opset, tmp_path):
    torch.manual_seed(0)
    options = {"dynamo": True, "dynamic_shapes": [{kind.AXIS: torch.export.Dim("n", max=64)}]}
    if opset:
        options = {"dynamo": False, "opset_version": opset, "dynamic_axes": {"x": {kind.AXIS: "n"}}}
    with warnings.catch_warnings(action="ignore"):
        example, path = (torch.randn(kind.SHAPE),), tmp_path / "m.onnx"
        torch.onnx.export(kind().eval(), example, path, input_names=["x"], verbose=False, **options)
    shapes = ((*kind.SHAPE[: kind.AXIS], n, *kind.SHAPE[kind.AXIS + 1 :]) for n in (1, 7, 64))
    check(onnx.load(path), *({"x": random(shape)} for shape in shapes), tolerance=1e-4)
