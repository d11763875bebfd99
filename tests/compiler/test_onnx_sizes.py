"""Shape arithmetic on open sizes, and what PyTorch's exporters write for them."""

import itertools
import operator
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import rockfuse as rf
from onnx_checks import check, parse
from rockfuse.onnx import formulas
from support import random

NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "cap": [512], "rest": [-1]}


def model_of(body):
    return parse("float[n, 6] x", f"n = Shape<end=1>(x) shape = Shape(x) {body}", **NUMBERS)


def test_a_formula_holds_at_every_size_or_is_refused():
    n, m = (formulas.of_size(rf.Dim(name, bound)) for name, bound in (("n", 5), ("m", 3)))
    forms = [
        *(lambda n, m, number=number: number for number in (-4, -1, 0, 1, 2, 5, 6)),
        *(lambda n, m: n, lambda n, m: m, lambda n, m: -n, lambda n, m: n - 1, lambda n, m: n - m),
        *(lambda n, m: 4 * n + 1, lambda n, m: 1 - 4 * n, lambda n, m: 2 * n * m + n),
    ]
    rules = {
        formulas.less: operator.lt,
        formulas.equal: operator.eq,
        formulas.minimum: min,
        formulas.maximum: max,
        formulas.floor_divide: operator.floordiv,
        formulas.remainder: operator.mod,
        formulas.exact_divide: operator.truediv,
        formulas.truncating_divide: lambda a, b: int(a / b),
        (lambda a, b: formulas.range_length(a, b, -2)): lambda a, b: len(range(a, b, -2)),
    }
    proven = 0
    for (rule, plain), a, b in itertools.product(rules.items(), forms, forms):
        try:
            result = rule(a(n, m), b(n, m))
        except formulas.NoFormulaError:
            continue
        proven += 1
        for sizes in itertools.product(range(1, 6), range(1, 4)):
            assert eval(str(result), dict(zip("nm", sizes, strict=True))) == plain(
                a(*sizes), b(*sizes)
            )
    assert proven > 1000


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
}


@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_exact_arithmetic(body, one_target):
    check(model_of(body), *({"x": random((n, 6))} for n in (1, 3, 5, 64)), target=one_target)


INEXACT = {
    "an even length": "h = Div(n, two) e = Mul(h, two) y = Slice(x, zero, e)",
    "a limit within the bound": "e = Min(n, four) y = ConstantOfShape(e)",
    "padding to a multiple": """r = Mod(n, four) q = Sub(four, r) p = Mod(q, four)
        pads = Concat<axis=0>(zero, zero, p, zero) y = Pad(x, pads)""",
    "a choice by size": "c = Equal(n, one) s = Where(c, two, n) y = ConstantOfShape(s)",
    "one more": "s = Add(n, one) y = ConstantOfShape(s)",
    "the first rows": "y = Slice(x, zero, four)",
    "edges": 'pads = Concat<axis=0>(one, zero, one, zero) y = Pad<mode="edge">(x, pads)',
    "halves": "y, z = Split<num_outputs=2>(x)",
    "a squeeze that would drop a batch of one": "y = Squeeze(x)",
}


@pytest.mark.parametrize("body", INEXACT.values(), ids=INEXACT)
def test_inexact_arithmetic_is_refused_with_a_way_out(body):
    with pytest.raises(rf.Error, match=r"\bn\b.*(fixed shape|give it a number)"):
        rf.from_onnx(model_of(body))
    check(model_of(body), {"x": random((5, 6))}, shapes={"x": (5, 6)})


def test_a_larger_bound_proves_less():
    with pytest.raises(rf.Error, match="open size n"):
        rf.from_onnx(model_of(EXACT["a limit past the bound"]), {"x": (rf.Dim("n", 513), 6)})


def test_a_constant_index_past_an_open_size_reads_as_out_of_range():
    graph = rf.from_onnx(parse("float[n] x", "y = Gather(x, i)", i=2))
    assert rf.reference(graph, {"x": [1.0, 2.0, 3.0]})["y"] == 3
    assert np.isnan(rf.reference(graph, {"x": [1.0, 2.0]})["y"])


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
