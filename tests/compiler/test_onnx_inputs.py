"""The ranges and typical values that a file's open sizes get."""

import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import check, parse
from rockfuse import api
from rockfuse.graph.ports import input_sizes, open_sizes_in, requirement_of
from rockfuse.onnx import backend
from support import random

STEPS, PIXELS = 2**16, 2**14


def sizes_of(model, shapes=None):
    """Each open size as (min, max, multiple_of, typical). The typical ones must be a valid call."""
    graph = rf.from_onnx(model, shapes)
    found = open_sizes_in(input_sizes(graph.network()))
    for condition in graph.conditions:
        requirement_of(condition).check({size.name: size.typical for size in found})
    return {size.name: (size.min, size.max, size.multiple_of, size.typical) for size in found}


def renamed(model, **names):
    """The parser takes only identifiers for names."""
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    return model


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("float[N, 10]", {"N": (1, 2**16, 1, 8)}),
        ("float[1, 3, ?, ?]", dict.fromkeys(["pixels", "pixels_2"], (1, PIXELS, 1, 512))),
        ("float[1, 1, s0, s0, s0]", {"s0": (1, PIXELS, 1, 64)}),
        ("float[1, length]", {"length": (1, 2**24, 1, 16_000)}),
        ("int64[1, length]", {"length": (1, STEPS, 1, 256)}),
        ("float[time, batch, 8]", {"time": (1, STEPS, 1, 256), "batch": (1, 2**16, 1, 1)}),
        ("float[1, 8, past_len, 64]", {"past_len": (0, STEPS, 1, 256)}),
    ],
)
def test_defaults_follow_name_and_place(declared, expected):
    assert sizes_of(parse(f"{declared} x", "y = Neg(x)")) == expected


def test_a_cache_may_be_empty_and_a_formula_in_a_name_may_be_untrue():
    inputs = "float[1, past_len, 2] cache, float[1, seq, 2] new, float[1, total, 1] mask"
    body = "all = Concat<axis=1>(cache, new) y = Mul(all, mask)"
    model = renamed(parse(inputs, body), total="past_len + 1")
    assert list(sizes_of(model)) == ["past_len", "seq", "past_len + 1"]
    for past, count in [(0, 5), (5, 1), (3, 3)]:
        shapes = {"cache": (1, past, 2), "new": (1, count, 2), "mask": (1, past + count, 1)}
        check(model, {name: random(shape) for name, shape in shapes.items()})


def test_a_multiple_in_a_name_is_one_symbol():
    body = "d = Concat<axis=1>(a, a) y = Add(d, b)"
    model = renamed(parse("float[3, s0] a, float[3, twice] b", body), twice="2*s0")
    assert list(sizes_of(model)) == ["s0"]
    check(model, {"a": random((3, 5)), "b": random((3, 10))})


def test_the_model_tells_multiples_and_channels():
    window = "kernel_shape=[2, 2], strides=[2, 2]"
    body = f"""a = Conv(x, k) b = MaxPool<{window}>(a) c = MaxPool<{window}>(b)
        d = Resize(c, "", up) e = Add(d, b) f = Resize(e, "", up) y = Concat<axis=1>(f, a)"""
    model = parse("float[1, c, h, w] x", body, k=random((2, 3, 1, 1)), up=[1, 1, 2.0, 2.0])
    assert sizes_of(model) == dict.fromkeys("hw", (4, PIXELS, 4, 512))
    check(model, {"x": random((1, 3, 12, 20))})


@pytest.mark.parametrize(
    ("inputs", "body", "typical"),
    [
        (
            "float[2, seq, 1] x",
            "n = Shape<start=1, end=2>(x) p = Slice(t, zero, n) y = Add(x, p)",
            [77],
        ),
        (
            "float[1, 1, h, w] x",
            "p = SpaceToDepth<blocksize=16>(x) y = Reshape(p, flat)",
            [224, 224],
        ),
        ("float[a] x, float[1, seq, 1] v", "u = Squeeze(v, ends) y = Add(x, u)", None),
        ("float[n, 3] x", "y = Reshape(x, fives)", [10]),
    ],
)
def test_typical_sizes_are_a_valid_call(inputs, body, typical):
    constants = {"zero": [0], "flat": [256, 196], "ends": [0, 2], "fives": [-1, 5]}
    found = sizes_of(parse(inputs, body, t=random((77, 1)), **constants))
    assert typical in (None, [size[3] for size in found.values()])


def test_a_range_holds_for_each_axis_with_that_name():
    model = parse("float[batch, seq, 2] x, float[batch, seq, 1] mask", "y = Mul(x, mask)")
    expected = {"batch": (1, 4, 1, 4), "seq": (1, 4096, 1, 256)}
    assert sizes_of(model, {"x": ("..4", "..4096", 2)}) == expected
    assert sizes_of(model, {"batch": ["..4"], "seq": ["..4096"]}) == expected
    assert sizes_of(model, {"x": (rf.Dim("batch", 4), "..4096", 2)}) == expected


def test_the_backend_compiles_again_only_for_a_call_that_needs_it(monkeypatch):
    graphs, build = [], api.compile
    monkeypatch.setattr(api, "compile", lambda g, target: graphs.append(g) or build(g, target))
    prepared = backend.prepare(parse("float[n, m] x", "s = Neg(x) y = Squeeze(s)"), "sim")
    for x in (random((2, 3)), random((7, 5))):
        assert np.array_equal(prepared.run([x])[0], -x)
    assert len(graphs) == 1
    with pytest.warns(UserWarning, match="program of their own.*n = 1") as caught:
        for x in (random((1, 3)), random((1, 4))):
            assert np.array_equal(prepared.run([x])[0], -x[0])
    assert len(caught) == 1


def test_a_shape_may_be_an_array():
    assert sizes_of(parse("float[n, m] x", "y = Neg(x)"), {"x": np.array([2, 3])}) == {}
