"""`rf.ctc_loss`, against PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rockfuse as rf
from support import FAMILIES, compile_with, run, slow_except

CLASSES = 6
STEPS, BATCH = rf.Dim("steps", 1 << 16, typical=20), rf.Dim("batch", 1 << 10, typical=4)
LABELS = rf.Dim("labels", 1 << 16, min=0, typical=5)


def graph_of(steps, batch, targets, **options):
    g = rf.Graph()
    x = g.input("x", (steps, batch, CLASSES))
    lengths = [g.input(name, (batch,), "int64") for name in ("frames", "labels")]
    loss = rf.ctc_loss(x, g.input("targets", targets, "int64"), *lengths, **options)
    g.output("loss", loss)
    g.output("dx", rf.grad(loss.sum() * 3, x)[0])
    return g


def problem(steps, room, frames, labels, blank=0, scale=1):
    """Equal labels in a row are common. What lies past a length must not be read."""
    rng, batch = np.random.default_rng(steps), len(frames)
    x = torch.tensor(rng.normal(0, scale, (steps, batch, CLASSES))).log_softmax(2).float().numpy()
    x[np.arange(steps)[:, None] >= frames] = np.nan
    targets = (rng.integers(1, CLASSES, (batch, room)) + blank) % CLASSES
    targets[np.arange(room) >= np.array(labels)[:, None]] = -7
    return {"x": x, "targets": targets, "frames": np.array(frames), "labels": np.array(labels)}


def expected(inputs, **options):
    x, *others = (torch.tensor(inputs[it]) for it in ("x", "targets", "frames", "labels"))
    x = x.double().requires_grad_()
    loss = F.ctc_loss(x, *others, **options)
    return {"loss": loss.detach(), "dx": torch.autograd.grad(loss.sum() * 3, x)[0]}


def compare(graph, program, inputs, tolerance=3e-5, **options):
    actual, reference = run(program, inputs), rf.reference(graph, inputs)
    for name, wanted in expected(inputs, **options).items():
        np.testing.assert_allclose(reference[name], wanted, 1e-9, 1e-9)
        np.testing.assert_allclose(actual[name], wanted, 2e-6, tolerance)
    return actual


@pytest.mark.parametrize("target", slow_except("gfx1100", [*FAMILIES, "gfx900"]))
def test_one_program_serves_all_sizes(target, request):
    if request.config.getoption("--gpu"):
        target = rf.api.resolve_target(None)
    options = {"reduction": "none", "zero_infinity": True}
    graph = graph_of(STEPS, BATCH, (BATCH, LABELS), **options)
    program = compile_with(graph, target)
    # No labels, no steps, too few steps, and a full row.
    compare(graph, program, problem(9, 5, [9, 4, 0, 0, 2, 9], [3, 0, 0, 1, 4, 5]), **options)
    compare(graph, program, problem(1, 1, [1], [1]), **options)
    # Three chunks of states. A float32 logarithm near 200 has an error of 1e-5.
    inputs = problem(101, 70, [101, 90], [70, 33])
    first = compare(graph, program, inputs, 1e-3, **options)
    assert first["loss"].all() and first["dx"].tobytes() == run(program, inputs)["dx"].tobytes()


@pytest.mark.slow
def test_targets_in_one_row_with_another_blank(one_target):
    inputs = problem(7, 9, [7, 5, 7, 7], [3, 2, 0, 9], blank=2, scale=6)
    inputs["targets"] = inputs["targets"][inputs["targets"] >= 0]
    options = {"blank": 2, "zero_infinity": True}
    graph = graph_of(STEPS, BATCH, (LABELS,), **options)
    compare(graph, compile_with(graph, one_target), inputs, **options)


@pytest.mark.slow
def test_what_has_no_path_is_infinite_and_a_label_that_is_no_class_is_nan(one_target):
    graph, inputs = graph_of(4, 3, (3, 3), reduction="none"), problem(4, 3, [4, 2, 4], [2, 3, 1])
    program = compile_with(graph, one_target)
    assert np.isinf(compare(graph, program, inputs, reduction="none")["loss"][1])
    inputs["targets"][0, 0] = CLASSES
    assert np.isnan(run(program, inputs)["loss"]).tolist() == [True, False, False]
    with pytest.raises(rf.Error, match="frames"):
        run(program, inputs | {"frames": np.array([5, 2, 4])})


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_without_a_batch_and_with_plain_lengths(reduction):
    inputs, g = problem(6, 3, [5], [2]), rf.Graph()
    x = g.constant(inputs["x"][:, 0])
    g.output("loss", rf.ctc_loss(x, inputs["targets"][0], 5, (2,), reduction=reduction))
    wanted = expected(inputs, reduction=reduction)["loss"].item()
    assert rf.reference(g, {})["loss"].tolist() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blank": 6}, "blank must be one of the 6 classes"),
        ({"input_lengths": [4]}, "input_lengths must have 2 entries"),
        ({"input_lengths": [5, 4]}, "lengths"),
        ({"target_lengths": [1.0, 2.0]}, "target_lengths must be int32 or int64"),
        ({"targets": np.ones((3, 2), int)}, "targets must have 2 rows"),
        ({"reduction": "max"}, "reduction"),
    ],
)
def test_a_mistake_is_named(change, message):
    right = {"targets": np.ones((2, 2), int), "input_lengths": [4, 4], "target_lengths": [1, 2]}
    with pytest.raises(rf.Error, match=message):
        rf.ctc_loss(rf.Graph().input("x", (4, 2, CLASSES)), **right | change)


def test_there_is_no_second_derivative():
    x = rf.Graph().input("x", (4, 1, CLASSES))
    (dx,) = rf.grad(rf.ctc_loss(x, np.ones((1, 2), int), [4], [1]), x)
    with pytest.raises(rf.Error, match="no second derivative"):
        rf.grad(dx.sum(), x)
