import numpy as np
import pytest
import safetensors.numpy
import torch

import op_cases
import rockfuse as rf
import support
from support import random

START = {"w": random((6, 3, 3)) / 3, "scale": random((6,), seed=1), "head": random((4, 6), seed=2)}
RUNNING = {"mean": np.zeros(6, np.float32), "variance": np.ones(6, np.float32)}


def network(ops, x, labels, p):
    x = ops.batch_norm(ops.conv1d(x, p["w"]), p["mean"], p["variance"], p["scale"], None, True, 0.3)
    return ops.cross_entropy(ops.linear(x.relu().mean(2), p["head"]), labels)


def batch(seed):
    return {"x": random((5, 3, 8), seed=seed), "labels": np.roll(op_cases.labels(4, 5), seed)}


def training_graph(optimizer, low=None, **settings):
    g = rf.Graph()
    p = {name: g.parameter(name, array) for name, array in (START | RUNNING).items()}
    with rf.autocast(low or "float16", enabled=low is not None):
        loss = network(rf, g.input("x", (5, 3, 8)), g.input("labels", (5,), "int64"), p)
    getattr(rf.optim, optimizer)(loss, **settings)
    g.output("loss", loss)
    return g


def model_of(graph, target):
    return support.load(rf.compile(graph, target))


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "max_grad_norm": 0.2}),
        ("AdamW", {"lr": 0.02, "betas": (0.8, 0.99), "weight_decay": 0.1}),
    ],
)
@pytest.mark.quick_one_in(3)
def test_steps_follow_pytorch(one_target, optimizer, settings):
    check_steps(one_target, optimizer, settings)


@pytest.mark.parametrize("target", support.slow_except("gfx1010", support.OLDER_TARGETS))
def test_chips_without_a_matrix_unit_train(target):
    check_steps(target, "SGD", {"lr": 0.1, "momentum": 0.9})


def check_steps(target, optimizer, settings):
    graph = training_graph(optimizer.lower(), **settings)
    model, state, settings = model_of(graph, target), {}, dict(settings)
    p = {name: support.to_torch(array) for name, array in (START | RUNNING).items()}
    trained, max_norm = (
        [p[name].requires_grad_() for name in START],
        settings.pop("max_grad_norm", 1e9),
    )
    theirs = getattr(torch.optim, optimizer)(trained, **settings)
    for step in range(5):
        loss = network(support.TORCH, *map(support.to_torch, batch(step).values()), p)
        theirs.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, max_norm)
        theirs.step()
        support.assert_close(model.run(batch(step))["loss"], loss, 1e-5)
        support.assert_close(rf.reference(graph, batch(step), state)["loss"], loss, 1e-6)
    for name, expected in p.items():
        support.assert_close(model.state_dict()[name], expected, 1e-5)


def test_an_overflow_skips_the_step_and_halves_the_scale(one_target):
    model = model_of(training_graph("adamw", "float16"), one_target)
    model.load_state_dict({"optim.loss_scale": 2.0**40}, strict=False)
    model.run(batch(0))
    state = model.state_dict()
    assert (state["optim.loss_scale"], state["optim.step"]) == (2.0**39, 0)
    assert all(np.array_equal(state[name], START[name]) for name in START)

    model.load_state_dict({"optim.loss_scale": 256.0, "optim.good_steps": 1998}, strict=False)
    scales = [(model.run(batch(0)), model.state_dict()["optim.loss_scale"])[1] for _ in range(3)]
    state = model.state_dict()
    assert (scales, state["optim.step"], state["w"].dtype) == ([256, 512, 512], 3, np.float32)
    assert not np.array_equal(state["w"], START["w"])


def test_scaling_keeps_gradients_that_float16_would_lose(one_target):
    def change(loss_scale):
        g = rf.Graph()
        w = g.parameter("w", np.zeros((4, 4)))
        with rf.autocast("float16"):
            loss = (g.input("x", (4, 4)) @ w).sum() * 1e-8
        rf.optim.sgd(loss, lr=1, loss_scale=loss_scale)
        model = model_of(g, one_target)
        model(x=np.ones((4, 4)))
        return model.state_dict()["w"]

    assert not change(None).any()
    np.testing.assert_allclose(change("auto"), -4e-8, rtol=1e-3)


@pytest.mark.parametrize(
    ("update", "copies"),
    [
        (lambda a, b: (a * 2 + b, b - 1), 0),
        (lambda a, b: (b, a), 0),
        (lambda a, b: (a.T, b), 1),
        (lambda a, b: (a @ a, b + a.sum(0)), 1),
        (lambda a, b: (a - b @ b, b - b.mean()), 1),  # one kernel reads all of b, and writes it
        (lambda a, b: (a - a[0], a), 1),
    ],
)
def test_every_op_reads_the_value_from_before_the_call(one_target, update, copies):
    g, arrays = rf.Graph(), [random((48, 48), seed=seed) / 7 for seed in range(2)]
    parameters = [g.parameter(name, array) for name, array in zip("ab", arrays, strict=True)]
    for parameter, value in zip(parameters, update(*parameters), strict=True):
        g.update(parameter, value)
    g.output("old", parameters[0])
    model = model_of(g, one_target)
    assert sum(kernel.fused == ("update",) for kernel in model.program.kernels) == copies
    for _ in range(3):
        support.assert_close(model()["old"], arrays[0], 1e-5)
        arrays = update(*(array.astype(np.float64) for array in arrays))
    for actual, expected in zip(model.state_dict().values(), arrays, strict=True):
        support.assert_close(actual, expected, 1e-5)


def test_checkpoints(one_target, tmp_path):
    model, path = model_of(training_graph("sgd", momentum=0.9), one_target), tmp_path / "a b"
    model.run(batch(0))
    model.save_state_dict(path)
    saved = safetensors.numpy.load_file(path)
    assert saved["optim.momentum.w"].shape == saved["w"].shape == START["w"].shape

    def unchanged():
        return all(np.array_equal(it, saved[name]) for name, it in model.state_dict().items())

    model.time(batch(1), repeats=1)
    assert unchanged()
    for bad, message in [
        (START, "missing parameter 'mean'"),
        ({**saved, "w": START["w"], "haed": 0}, "did you mean 'head'"),
        ({**saved, "w": START["w"], "head": START["w"]}, r"'head' has shape \(6, 3, 3\)"),
        (__file__, "no checkpoint"),
    ]:
        with pytest.raises(rf.Error, match=message):
            model.load_state_dict(bad)
    assert unchanged()
    model.run(batch(1))
    assert not unchanged()
    model.load_state_dict(path)
    assert unchanged()


def test_dropout(one_target):
    def masks(seed):
        g = rf.Graph(seed=seed)
        x = g.input("x", (200, 250))
        y = rf.dropout(x, 0.3)
        outputs = {"y": y, "dx": rf.grad(y.sum(), [x])[0], "other": rf.dropout(x, 0.3)}
        for name, tensor in outputs.items():
            g.output(name, tensor)
        model, ones = model_of(g, one_target), {"x": np.ones((200, 250))}
        first, second = model.run(ones), model.run(ones)
        assert not model.program.workspace_bytes > 4096
        np.testing.assert_array_equal(first["y"], first["dx"])
        np.testing.assert_array_equal(first["y"], rf.reference(g, ones)["y"].astype("f4"))
        assert set(np.unique(first["y"])) == {0, np.float32(1 / 0.7)}
        return [it.ravel() > 0 for it in (first["y"], first["other"], second["y"])]

    drawn = masks(0)
    np.testing.assert_array_equal(drawn, masks(0))
    drawn += [masks(1)[0], np.roll(drawn[0], 1), np.roll(drawn[0], 250)]
    np.testing.assert_allclose(np.mean(drawn, axis=1), 0.7, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(drawn), np.eye(6), atol=0.02)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda g, w: g.update(w * 2, w), "no parameter of this graph"),
        (lambda g, w: g.update(w, w[0]), r"'w' is float32\[2, 3\], but its update is float32\[3\]"),
        (lambda g, w: g.parameter("w", 1.0), "already has a parameter named 'w'"),
        (lambda g, w: rf.optim.sgd(w), "the loss must be one float"),
        (lambda g, w: rf.optim.sgd(w.detach().sum()), "depends on no parameter"),
        (lambda g, w: rf.optim.sgd(w.sum(), lr=-1), "lr must be"),
        (lambda g, w: rf.optim.adamw(w.sum(), betas=(0.9, 1)), "betas must be"),
        (lambda g, w: rf.optim.adamw(w.sum(), loss_scale="on"), "loss_scale must be"),
        (
            lambda g, w: rf.batch_norm(w, w[0], w[1], training=True),
            "must come from graph.parameter",
        ),
        (lambda g, w: rf.dropout(w, 1.5), "p must be from 0 to 1"),
    ],
)
def test_mistakes_are_named(action, message):
    g = rf.Graph()
    with pytest.raises(rf.Error, match=message):
        action(g, g.parameter("w", np.zeros((2, 3))))
