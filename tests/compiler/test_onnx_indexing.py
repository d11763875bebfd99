"""Ops that pick and place by indices, and masks that select rows, beside ONNX Runtime."""

import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import check, parse
from support import random

SIZES = [(1, 1), (3, 7), (50, 90)]


def indices(shape, limit):
    return np.random.default_rng(limit).integers(-limit, limit, shape)


@pytest.fixture(
    params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["graph", "kernels"]
)
def chip(request, one_target):
    return one_target if request.param else None


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_nd_and_gather_nd(reduction, chip):
    body = f'y = ScatterND<reduction = "{reduction}">(x, at, u) z = GatherND(y, at)'
    model = parse("float[n, 3, 2] x, int64[m, 2] at, float[m, 2] u", body, outputs="y z")
    calls = [
        {"x": random((n, 3, 2)), "at": indices((m, 2), min(n, 3)), "u": random((m, 2), seed=1)}
        for n, m in [*SIZES, (2, 1)]
    ]
    check(model, *calls, target=chip)


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatter_elements(reduction, chip):
    body = f'y = ScatterElements<axis = -2, reduction = "{reduction}">(x, at, u)'
    model = parse("float[n, 3] x, int64[m, 2] at, float[m, 2] u", body)
    calls = [
        {"x": random((n, 3)), "at": indices((m, 2), n), "u": random((m, 2), seed=1)}
        for n, m in SIZES
    ]
    check(model, *calls, target=chip)


def test_indices_of_no_length_name_the_whole_tensor():
    body, at = 'y = ScatterND<reduction = "add">(x, at, u)', np.zeros((2, 0), np.int64)
    graph = rf.from_onnx(parse("float[3] x, float[2, 3] u", body, at=at))
    x, u = random((3,)), random((2, 3), seed=1)
    np.testing.assert_allclose(rf.reference(graph, {"x": x, "u": u})["y"], x + u.sum(0), 1e-6)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_follows_an_open_size_and_takes_the_first_of_equals(largest, chip):
    body = f"""n = Shape<start = 1>(x) k = Min(n, most)
        y, at = TopK<axis = 1, largest = {largest}>(x, k)"""
    model = parse("float[b, n] x", body, outputs="y at", most=[20])
    check(model, *({"x": random(shape).round()} for shape in SIZES), target=chip)


@pytest.mark.parametrize("axis", [0, -1])
def test_one_hot_of_an_open_depth(axis, chip):
    body = f"depth = Shape(x) y = OneHot<axis = {axis}>(at, depth, values)"
    model = parse("float[n] x, int64[m] at", body, values=[-1.0, 5.0])
    check(model, *({"x": random((n,)), "at": indices(m, n + 2)} for n, m in SIZES), target=chip)


MASKED = """mask = Greater(x, zero) found = NonZero(mask) at = Transpose(found)
    rows = GatherND(w, at) {} y = ScatterND(x, at, new)"""


def masked(middle):
    constants = {"zero": 0.0, "last": [-1], "first": [0]}
    return parse("float[b, n] x, float[b, n, 4] w", MASKED.format(middle), **constants)


@pytest.mark.parametrize(
    "middle",
    [
        "p = Softmax(rows) new = ReduceMax<keepdims = 0>(p, last)",
        "s = ReduceSum(rows, last) count = Shape<end = 1>(s) new = Reshape(s, count)",
    ],
)
def test_rows_that_are_gathered_and_scattered_back_are_a_select(middle, chip):
    calls = [{"x": random(shape), "w": random((*shape, 4), seed=1)} for shape in SIZES]
    calls.append(calls[1] | {"x": abs(calls[1]["x"])})
    check(masked(middle), *calls, target=chip)
    assert not rf.from_onnx(masked(middle)).network().host_nodes


@pytest.mark.parametrize(
    "middle",
    [
        "p = Softmax<axis = 0>(rows) new = ReduceMax<keepdims = 0>(p, last)",
        "s = ReduceSum<keepdims = 0>(rows, last) new = CumSum(s, first)",
        "s = ReduceSum<keepdims = 0>(rows, last) n = Shape(s) f = Cast<to = 1>(n) new = Div(s, f)",
    ],
)
def test_rows_that_meet_are_no_select(middle):
    calls = [{"x": random(shape), "w": random((*shape, 4), seed=1).round()} for shape in SIZES]
    check(masked(middle), *calls)
    assert rf.from_onnx(masked(middle)).network().host_nodes
