"""Sizes that depend on data, branches and loops."""

import dataclasses

import numpy as np
import pytest
import torch

import rockfuse as rf
from command import rockfuse
from rockfuse.graph import control
from rockfuse.graph.control import Iteration
from rockfuse_dialects.sizes import minimum
from rockfuse_runtime import host_steps
from rockfuse_runtime.loader import read_program
from support import assert_close, check, load, random

N = rf.Dim("n", max=2**20, typical=40, min=0)


def both(graph, target):
    """What runs the program and the reference, and checks the two against the same values."""
    model = load(rf.compile(graph, target))

    def compare(expected, **inputs):
        for results in (model.run(inputs), rf.reference(graph, inputs)):
            for actual, wanted in zip(results.values(), expected, strict=True):
                assert_close(actual, np.asarray(wanted), 1e-5)

    return model, compare


def test_masks_select_as_in_pytorch(target):
    def function(ops, x, y):
        rows = x[:, y > 0]
        return ops.nonzero(x > 0.5), rows, rows.sum(1), ops.masked_select(x, y[:, None] < 0)

    check(function, random((3, 37, 5)), random((37,), seed=1), target=target)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_nonzero_of_a_scalar_or_of_nothing(one_target, shape):
    def function(ops, x):
        return ops.nonzero(x), *ops.nonzero(x, as_tuple=True), x[x > -9]

    check(function, random(shape), target=one_target)


def test_a_selection_and_its_gradient_at_any_size(one_target):
    g = rf.Graph()
    x = g.input("x", (N, 3))
    chosen = (x * 2).sin()[x[:, 0] != 0].square()
    g.output("chosen", chosen)
    g.output("places", rf.nonzero(x))
    g.output("gradient", rf.grad(chosen.sum(), x)[0])
    _, compare = both(g, one_target)
    for length, share in [(0, 1), (1, 0), (50, 0), (50, 1), (700, 0.3), (5000, 0.01)]:
        x = random((length, 3)) * (np.random.default_rng(1).random((length, 3)) < share)
        wide = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        expected = (wide * 2).sin()[wide[:, 0] != 0].square()
        (gradient,) = torch.autograd.grad(expected.sum(), wide)
        compare([expected.detach(), wide.nonzero(), gradient], x=x)


def test_nan_counts_as_nonzero_and_minus_zero_does_not(one_target):
    x = np.array([0.0, np.nan, -0.0, np.inf, 1e-30], np.float32)
    check(lambda ops, x: ops.nonzero(x), x, target=one_target)


def repeating():
    """A kernel's result is needed on both sides of the read-back."""
    g = rf.Graph()
    x = g.input("x", (N, 8), layout="cn")
    calls = g.parameter("calls", np.zeros((), np.float32))
    y = x @ g.input("kept0", (8, 8)) + calls
    length = control.read_size(g.input("length", (), "int32"), "frames", 100, usual=10)
    g.output("y", rf.max_pool1d(y.sum(0)[None, :, None].expand(1, 8, length), 3) + y.sum())
    g.update(calls, calls + 1)
    return g


def test_a_size_is_read_back_and_a_bad_one_changes_nothing(one_target, tmp_path):
    rf.compile(repeating(), one_target).save(tmp_path / "saved.rfp")
    model = load(read_program(tmp_path / "saved.rfp"))
    assert "On the host: read-backs 1" in rockfuse("inspect", tmp_path / "saved.rfp").out
    inputs = {"x": random((5, 8)), "kept0": random((8, 8))}
    with pytest.raises(rf.Error, match="frames = 101, but the program takes frames from 0 to 100"):
        model(length=101, **inputs)
    with pytest.raises(rf.Error, match=r"max_pool1d: the window must fit.*frames = 2"):
        model(length=2, **inputs)
    assert model.time({"length": 9, **inputs}, repeats=1) > 0
    for calls, length in enumerate([3, 100, 7, 7, 7]):
        y = inputs["x"].astype(float) @ inputs["kept0"] + calls
        expected = np.broadcast_to(y.sum(0)[None, :, None] + y.sum(), (1, 8, length // 3))
        assert_close(model(length=length, **inputs)["y"], expected)

    out = {"y": model.device.empty((1, 8, 2), np.dtype("float32"))}
    assert model.run({"length": 6, **inputs}, out=out)["y"] is out["y"]
    with pytest.raises(rf.Error, match="output 'y' has"):
        model.run({"length": 9, **inputs}, out=out)


def test_only_the_arm_that_is_taken_runs_and_has_conditions(one_target):
    g = rf.Graph()
    x = g.input("x", (N,))
    y = x.exp()
    flag = control.read_size(g.input("flag", (), "bool"), "flag", 1)
    chosen, other = control.branch(
        g,
        flag,
        lambda: [y[None][:, y > 1], y[4]],
        lambda: [rf.stack([y, x]), g.constant(np.float32(7))],
    )
    g.output("y", chosen + other)
    model, compare = both(g, one_target)
    x = random((9,))
    y = np.exp(x.astype(float))
    compare([y[None, x > 0] + y[4]], x=x, flag=True)
    compare([np.stack([y, x])[:, :3] + 7], x=x[:3], flag=False)
    with pytest.raises(rf.Error, match="index 4 is out of range"):
        model(x=x[:3], flag=True)


def test_a_loop_carries_grows_swaps_and_stacks(one_target):
    g = rf.Graph()
    x, limit = g.input("x", (3,)), g.input("limit", ())
    step = x.abs() + 1

    def body(number, carried):
        a, b, history = carried
        goes_on = control.read_size(b.sum() < limit, "going", 1)
        later = [b, a + b + step * number, rf.cat([history, a[:1]])]
        return Iteration(minimum(goes_on, 11 - number), later, [a, b.sum()])

    starts = control.read_size(limit > 0, "starts", 1)
    carried, rows = control.loop(g, starts, [x, step, x[:0]], body, 12)
    for number, result in enumerate([*carried, *rows]):
        g.output(f"y{number}", result)
    _, compare = both(g, one_target)

    x = random((3,))
    for limit in (-1.0, 1.0, 50.0, 1e9):
        a, b, firsts, sums = x.astype(float), np.abs(x) + 1.0, [], []
        while limit > 0 and len(sums) < 12 and (not sums or sums[-1] < limit):
            firsts, sums = [*firsts, a], [*sums, b.sum()]
            a, b = b, a + b + (np.abs(x) + 1) * (len(sums) - 1)
        firsts = np.reshape(firsts, (-1, 3))
        compare([a, b, firsts[:, 0], firsts, sums], x=x, limit=limit)


def test_each_iteration_draws_other_random_numbers(one_target):
    g = rf.Graph()
    x = g.input("x", (N,))

    def body(number, _):
        (row,) = control.branch(g, 1 - number % 2, lambda: [rf.dropout(x)], lambda: [x * 0])
        return Iteration(minimum(4 - number, 1), [], [row])

    g.output("masks", control.loop(g, 1, [], body)[1][0])
    model, x, state = load(rf.compile(g, one_target)), np.ones(64, np.float32), {}
    masks = [model(x=x)["masks"] for _ in range(2)]
    assert len({row.tobytes() for own in masks for row in own[::2]}) == 6
    for own in masks:
        assert_close(own, rf.reference(g, {"x": x}, state)["masks"])


def test_what_cannot_be_done_is_refused():
    g = rf.Graph()
    x = g.input("x", (4, 4))
    with pytest.raises(rf.Error, match="cannot depend on the graph's data"):
        g.input("y", x[x > 0].shape)
    with pytest.raises(rf.Error, match="only one index may be a mask"):
        x[x[0] > 0, x[1] > 0]
    with pytest.raises(rf.Error, match=r"the mask \(3,\) must match"):
        x[x[0, :3] > 0]
    with pytest.raises(rf.Error, match="differ in rank or type"):
        control.branch(g, 1, lambda: [x], lambda: [x[0]])
    (y,) = control.branch(g, 1, lambda: [x], lambda: [-x])
    with pytest.raises(rf.Error, match="a branch that the data decides has no gradient"):
        rf.grad(y.sum(), x)
    g.output("y", control.loop(g, 1, [], lambda number, _: Iteration(1, [], [x[:number]]))[1][0])
    with pytest.raises(rf.Error, match="need one shape"):
        rf.reference(g, {"x": random((4, 4))})


def test_damaged_steps_are_refused_before_they_reach_outside_an_array():
    program = rf.compile(repeating(), "gfx942")
    first, *others = program.steps
    inputs = {"x": random((5, 8)), "kept0": random((8, 8)), "length": 3}
    resized = host_steps.Assign((host_steps.NewSize("frames", 4),), (host_steps.Move("a", "b"),))
    for steps in (
        (dataclasses.replace(first, stop=99), *others),
        (dataclasses.replace(first, writes=()), *others),
        (first, *others[:-1]),
        (resized, first, *others),
    ):
        with pytest.raises(rf.Error, match="damaged"):
            rf.load(dataclasses.replace(program, steps=steps), "sim").run(inputs)
