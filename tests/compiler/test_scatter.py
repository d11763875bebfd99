"""Scatters by each of their algorithms, against PyTorch."""

import re
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rockfuse as rf
import support
from support import TORCH, random

slow = pytest.mark.slow


def indices(shape, count, seed=0, dtype=np.int64):
    return np.random.default_rng(seed).integers(count, size=shape).astype(dtype)


def skewed(length, count, seed=0):
    """Segments of every length, from none to half of all terms."""
    return (np.random.default_rng(seed).zipf(1.7, length) * 7) % count


def sorts(program):
    return any("rock.distribute" in kernel.source for kernel in program.kernels)


def has_atomics(program):
    return any('"rock.scatter"' in kernel.source for kernel in program.kernels)


def accumulate(ops, x, rows, values):
    return ops.index_put(x, (rows,), values, accumulate=True)


def test_small_scatters_and_their_gradients(one_target):
    def function(ops, x, index, unique, source):
        return (
            ops.scatter_add(x, 1, index, source.detach()),
            ops.scatter_add(x, 1, index, source[:2, :5]),
            ops.scatter(x, -1, unique, source[:2, :4, :3]),
            ops.scatter(x, 0, index[:1] // 2, 2.5),
        )

    unique = np.argsort(random((2, 4, 6)))[..., :3]
    arrays = (random((3, 5, 6)), indices((2, 7, 4), 5)[:, :5], unique, random((3, 8, 4), seed=1))
    support.check(support.with_gradients(function), *arrays, target=one_target)


def test_a_sorted_sum_has_segments_of_every_length(one_target):
    arrays = (random((300, 8)), skewed(2500, 300), random((2500, 8), seed=1))
    assert sorts(support.check(accumulate, *arrays, target=one_target))


@slow
@pytest.mark.parametrize(
    ("length", "count", "width", "dtype"),
    [
        (70000, 70000, 1, "float32"),
        (140000, 40, 1, "int64"),
        (40, 3000, 40, "float16"),
        (1025, 256, 17, "bfloat16"),
        (3000, 255, 8, "int8"),
    ],
)
def test_sorted_sums(target, length, count, width, dtype):
    arrays = random((count, width), dtype), skewed(length, count), random((length, width), dtype, 1)
    assert sorts(support.check(accumulate, *arrays, target=target))


@pytest.mark.parametrize("deterministic", [True, False])
def test_indices_out_of_range_write_nothing(one_target, deterministic):
    rows, values = skewed(2500, 300), random((2500, 8), seed=1)
    wrong = rows.copy()
    wrong[::3], wrong[1::30], values[::3] = 2**32 + 5, -301, np.nan
    graph, inputs = support.graph_of(accumulate, np.zeros((300, 8), np.float32), wrong, values)
    program = rf.compile(graph, one_target, deterministic=deterministic)
    expected = np.zeros((300, 8))
    np.add.at(expected, rows[wrong == rows], values[wrong == rows])
    support.assert_close(support.run(program, inputs)["y0"], expected)
    assert (sorts(program), has_atomics(program)) == (deterministic, not deterministic)


def test_the_last_of_equal_indices_wins_and_has_the_gradient(one_target):
    rows, values, seed = skewed(2100, 2100), random((2100,), seed=1), random((2100,), seed=2)

    def function(ops, x, rows, values):
        y = rf.scatter(x, 0, rows, values)
        return [y, *rf.grad(y, [x, values], seed)]

    graph, inputs = support.graph_of(function, x := random((2100,)), rows, values)
    program = rf.compile(graph, one_target)
    y, dx, dvalues = x.copy(), seed.copy(), np.zeros_like(values)
    for row, position in {row: position for position, row in enumerate(rows)}.items():
        y[row], dx[row], dvalues[position] = values[position], 0, seed[row]
    for results in (support.run(program, inputs), rf.reference(graph, inputs)):
        np.testing.assert_array_equal(list(results.values()), [y, dx, dvalues])
    assert has_atomics(program) and not sorts(program)


@slow
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("dim", range(3))
def test_along_each_axis(one_target, dim, deterministic):
    def function(ops, x, index, source):
        repeated = index[:1, :, :1] if dim == 1 else index[:, :1]
        return (
            ops.scatter_add(x, dim, index, source),
            ops.scatter_add(x, dim, repeated.expand(*index.shape), source),
            ops.gather(x, dim, repeated.expand(*index.shape)),
            ops.index_select(x, dim, index[0, :, 0] if dim == 1 else index.flatten()[:900]),
        )

    def shape(along, more=0):
        return tuple(along if axis == dim else 3 + axis + more for axis in range(3))

    arrays = (random(shape(500, 1)), indices(shape(900), 500), random(shape(900), seed=1))
    with_gradients = support.with_gradients(function)
    support.check(with_gradients, *arrays, target=one_target, deterministic=deterministic)


@slow
@pytest.mark.filterwarnings("ignore:The reduce argument")
@pytest.mark.parametrize("dtype", ["float16", "int32", "bool"])
def test_other_types_and_reductions(one_target, dtype):
    def function(ops, x, index, source):
        return (
            ops.scatter(x, 1, index, source),
            ops.scatter(x, 1, index, value=1),
            ops.scatter_add(x, 1, index, source),
            ops.scatter(x, 1, index, source, reduce="multiply"),
        )

    arrays = (random((2, 2000), dtype), indices((2, 1500), 2000), random((2, 1500), dtype, 1))
    support.check(function, *arrays, target=one_target)


@pytest.mark.parametrize("accumulates", [False, True])
def test_index_put_on_any_axes(accumulates):
    def function(ops, x, i, j, values):
        put = rf.index_put if ops is rf else torch.ops.aten.index_put
        return (
            put(x, [None, i], values[:3, :2, None, :1], accumulates),
            put(x, [None, None, i, j[:, None]], values[:3, :4, :2, None], accumulates),
            put(x, [i, None, j], values[:2, :4], accumulates),
            put(x, [None, x[0, :, :, 0] > 0], values[:3, :1], accumulates),
        )

    arrays = random((3, 4, 5, 6)), np.array([2, -1]), np.array([4, 1]), random((3, 4, 6), seed=1)
    graph, inputs = support.graph_of(support.with_gradients(function), *arrays)
    expected = support.with_gradients(function)(TORCH, *map(support.to_torch, arrays))
    for actual, wanted in zip(rf.reference(graph, inputs).values(), expected, strict=True):
        support.assert_close(actual, wanted, 1e-6)


@pytest.mark.parametrize("deterministic", [pytest.param(True, marks=slow), False])
def test_open_sizes(one_target, deterministic):
    batch, length = rf.Dim("batch", 100, min=0, typical=2), rf.Dim("length", 2**30, min=0)
    count, g = rf.Dim("count", 2**20, typical=300), rf.Graph()
    x, source = g.input("x", (batch, count, 4)), g.input("source", (batch, length, 4))
    index = g.input("index", (batch, length, 1), "int32").expand(*source.shape)
    g.output("sums", rf.scatter_add(x, 1, index, source))
    g.output("last", rf.scatter(x, 1, index, source))
    g.output(
        "shared", rf.grad(x.index_select(1, g.input("rows", (length,), "int64")), x, source)[0]
    )
    program = rf.compile(g, one_target, deterministic=deterministic)
    for b, n, v in [(2, 70, 9), (1, 3000, 300), (3, 0, 4), (0, 5, 1), (1, 1, 1)]:
        rows = skewed(b * n, v).reshape(b, n, 1).astype(np.int32)
        inputs = {"x": random((b, v, 4)), "source": random((b, n, 4), seed=1), "index": rows}
        x, source, index = map(support.to_torch, inputs.values())
        actual = support.run(program, inputs | {"rows": (shared := skewed(n, v, 1))})
        index = index.long().expand(b, n, 4)
        support.assert_close(actual["sums"], x.scatter_add(1, index, source))
        support.assert_close(actual["last"], x.scatter(1, index, source))
        support.assert_close(actual["shared"], (x * 0).index_add(1, torch.tensor(shared), source))


def test_a_gather_reads_nothing_from_an_open_axis_that_is_empty(one_target):
    g = rf.Graph()
    x = g.input("x", (2, rf.Dim("rows", 1000, min=0), 4))
    g.output("y", x.index_select(1, g.input("rows", (3,), "int64")))
    inputs = {"x": np.zeros((2, 0, 4), np.float32), "rows": np.zeros(3, np.int64)}
    assert np.isnan(support.run(rf.compile(g, one_target), inputs)["y"]).all()


@slow
def test_through_torch_compile(place):
    def function(x, table, index, source):
        row = index[0]
        return (
            x.scatter(1, index, 2.0),
            x.scatter_add(1, index, source),
            x.index_add(1, row, source, alpha=2),
            torch.ops.aten.index_put(x, [None, row[:1]], source[:, :1]),
            F.embedding(index, table, padding_idx=1, scale_grad_by_freq=True),
            *(
                x.scatter_reduce(1, index, source, kind, include_self=kind == "amax")
                for kind in ("mean", "amax", "amin")
            ),
        )

    def results(function):
        arrays = (random((3, 5)), random((5, 4)), indices((3, 7), 4), random((3, 7), seed=1))
        given = [
            torch.tensor(it, device=place, requires_grad=it.dtype.kind == "f") for it in arrays
        ]
        ys = function(*given)
        total = sum(y.square().sum() for y in ys)
        return [*ys, *torch.autograd.grad(total, [it for it in given if it.requires_grad])]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rockfuse leaves")
        actual = results(torch.compile(function, backend="rockfuse", fullgraph=True))
    torch.testing.assert_close(actual, results(function))


@pytest.mark.parametrize(
    ("chip", "instruction"),
    [
        ("gfx1100", "global_atomic_add_f32"),
        ("gfx1030", None),
        pytest.param("gfx1201", "global_atomic_add_f32", marks=slow),
        pytest.param("gfx908", "global_atomic_add_f32", marks=slow),
        pytest.param("gfx90a", "global_atomic_add_f32", marks=slow),
        pytest.param("gfx942", "global_atomic_add_f32", marks=slow),
        pytest.param("sm_90", r"(atom|red)\S*\.add\.f32", marks=slow),
    ],
)
def test_floats_are_added_by_one_atomic_or_else_sorted(chip, instruction):
    graph, _ = support.graph_of(
        accumulate, random((200, 1024)), skewed(64, 200), random((64, 1024))
    )
    graph.output("y", graph.input("z", (4000,)).scatter_add(0, *terms(graph)))
    program = rf.compile(graph, chip, deterministic=False)
    assembly = "".join(kernel.assembly for kernel in program.kernels)
    assert "cmpswap" not in assembly and ".cas." not in assembly
    assert re.search(instruction, assembly) if instruction else not has_atomics(program)


def terms(graph):
    return graph.input("index", (4000,), "int64"), graph.input("source", (4000,))


@slow
@pytest.mark.parametrize("accumulates", [False, True])
def test_the_time_is_linear(accumulates):
    def seconds(count):
        arrays = random((count,)), indices(count // 4, count), random((count // 4,))
        graph, inputs = support.graph_of(
            lambda ops, x, rows, values: rf.index_put(x, [rows], values, accumulates), *arrays
        )
        model = rf.load(rf.compile(graph, "gfx942"), "sim")
        model(**inputs)
        start = time.process_time()
        model(**inputs)
        return time.process_time() - start

    assert seconds(640_000) < 32 * seconds(40_000)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x, i: x.scatter(0, i), "either src or value"),
        (lambda x, i: x.scatter(0, i, x, reduce="sum"), "reduce must be"),
        (lambda x, i: x.scatter(0, i, x.half()), "but the values are float16"),
        (lambda x, i: x.scatter(0, x, x), "must be int32 or int64"),
        (lambda x, i: x.scatter_add(0, i, x[0]), "as many axes"),
        (lambda x, i: x.scatter_add(0, i, x[:1]), "longer than src"),
        (lambda x, i: x[:, :1].scatter_add(0, i, x), "longer than the input"),
        (lambda x, i: x.index_put([None, None], 0), "not all None"),
        (lambda x, i: x.index_put([None, x > 0], 0), "need 3 axes"),
        (lambda x, i: rf.grad(x.scatter(0, i, x, reduce="multiply"), x, x), "no gradient"),
    ],
)
def test_refusals(call, complaint):
    g = rf.Graph()
    with pytest.raises(rf.Error, match=complaint):
        call(g.input("x", (3, 4)), g.input("i", (2, 4), "int64"))
