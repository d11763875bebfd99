import numpy as np
import pytest
import torch

import rockfuse as rf
from rockfuse_runtime import dtypes
from support import check, graph_of, random, run, to_torch, with_gradients

TYPES = ["float32", "float16", "bfloat16", "int8", "int32", "int64", "bool"]


def hard(shape, dtype):
    """With many ties, both zeros, NaNs of both signs and the type's extremes."""
    rng, dtype = np.random.default_rng(1), dtypes.as_dtype(dtype)
    if dtype.kind == "b":
        return random(shape, dtype)
    if dtype.kind == "i":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        drawn, special = rng.integers(low, high, shape), [low, high, 0, -1, 1, high // 3]
    else:
        drawn = rng.normal(size=shape)
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.5, 2.0**-20, -(2.0**-20)]
    return np.where(rng.random(shape) < 0.3, rng.choice(special, shape), drawn).astype(dtype)


def assert_sorted(outputs, x, descending, count=None):
    expected = torch.sort(to_torch(x), stable=True, descending=descending)
    np.testing.assert_array_equal(outputs["y1"], expected.indices[..., :count])
    np.testing.assert_array_equal(to_torch(outputs["y0"]), expected.values[..., :count])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("length", [1, 37, 2100])
@pytest.mark.parametrize("dtype", TYPES)
def test_order_is_pytorchs_stable_one(dtype, length, descending):
    x = hard((2, length), dtype)
    graph, inputs = graph_of(lambda ops, x: ops.sort(x, descending=descending), x)
    assert_sorted(rf.reference(graph, inputs), x, descending)
    graph, inputs = graph_of(lambda ops, x: ops.topk(x, 1, largest=descending), x)
    assert_sorted(rf.reference(graph, inputs), x, descending, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64"])
def test_one_program_takes_the_top_half_of_any_row(dtype, one_target):
    g, length = rf.Graph(), rf.Dim("length", 2**24, typical=1000)
    top = rf.topk(g.input("x", (rf.Dim("batch", 64), length), dtype), length // 2)
    g.output("y0", top.values)
    g.output("y1", top.indices)
    program = rf.compile(g, one_target)
    for shape in [(1, 1), (3, 5), (2, 700)]:
        x = hard(shape, dtype)
        assert_sorted(run(program, {"x": x}), x, True, shape[1] // 2)


def test_short_rows_need_no_radix_sort(one_target):
    x = random((3, 20, 4))
    program = check(lambda ops, x: ops.topk(x * 3 + 1, 5, dim=1), x, target=one_target)
    assert len(program.launches) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("length", [20, 2100])
def test_gradient_returns_to_where_values_came_from(length):
    function = with_gradients(lambda ops, x: ops.topk(x, 7, dim=0, largest=False))
    check(function, random((length, 2)), target="gfx1100")


def test_k_is_checked_at_each_call():
    g = rf.Graph()
    g.output("y", rf.topk(g.input("x", (rf.Dim("n", 99),)), 5).values)
    with pytest.raises(rf.Error, match="k must be from 0 to"):
        rf.reference(g, {"x": np.ones(4)})
