"""NonMaxSuppression selects exactly the boxes that ONNX Runtime does."""

import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import check, parse
from support import FAMILIES

INPUTS = "float[b, n, 4] boxes, float[b, c, n] scores, float[1] iou"


def suppression(limit, centred=0, least=None):
    operands = "boxes, scores, limit, iou" + ", least" * (least is not None)
    body = f"y = NonMaxSuppression<center_point_box = {centred}>({operands})"
    return parse(INPUTS, body, limit=[limit], **({} if least is None else {"least": [least]}))


def scene(batch, classes, count, iou, centred=0):
    """On a coarse grid, so that scores tie and overlaps meet the threshold. Some boxes are odd."""
    rng = np.random.default_rng(count)
    places = rng.integers(0, 2 + count**0.5, (batch, count, 2))
    sides = rng.integers(-1, 5, (batch, count, 2))
    boxes = np.concatenate([places, sides if centred else places + sides], 2) * 0.3
    boxes[rng.random(boxes.shape) < 0.002] = np.nan
    boxes[rng.random(boxes.shape) < 0.002] = np.inf
    scores = rng.normal(size=(batch, classes, count)).round(1)
    return {"boxes": np.float32(boxes), "scores": np.float32(scores), "iou": np.float32([iou])}


def scenes(centred=0):
    sizes = [(1, 1, 1, 0.5), (2, 3, 40, 0.25), (1, 2, 256, 0), (1, 1, 900, 0.5), (1, 2, 700, 0.1)]
    return [scene(*own, centred) for own in sizes]


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    ("limit", "least"), [(-1, None), (0, 0.0), (3, 0.0), (3, 9.0), (2**63 - 1, None)]
)
def test_the_reference(limit, least, centred):
    check(suppression(limit, centred, least), *scenes(centred))


def test_the_kernel_keeps_more_than_a_tile(one_target):
    call = scene(1, 2, 900, 0.25)
    shapes = {name: array.shape for name, array in call.items()}
    check(suppression(400, least=-1.5), call, shapes=shapes, target=one_target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx1100", "gfx942", "gfx900"])
def test_one_program_takes_any_number_of_boxes(target):
    nothing = scene(1, 2, 9, 0.5) | {"scores": np.full((1, 2, 9), np.nan, np.float32)}
    check(suppression(600, least=-1.5), *scenes(), nothing, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, 256, 2**63 - 1])
def test_limits_without_a_least_score(limit, one_target):
    check(suppression(limit, centred=1), *scenes(1), target=one_target)


@pytest.mark.slow
def test_the_limit_may_be_an_input(one_target):
    model = parse(f"{INPUTS}, int64[1] limit", "y = NonMaxSuppression(boxes, scores, limit, iou)")
    calls = (scene(2, 3, 40, 0.25) | {"limit": np.array([limit])} for limit in (-5, 7, 2**40))
    check(model, *calls, target=one_target)


@pytest.mark.slow
def test_a_detectors_sizes(one_target):
    shapes = {"boxes": (1, 8400, 4), "scores": (1, 80, 8400)}
    check(suppression(300, least=1.5), scene(1, 80, 8400, 0.2), shapes=shapes, target=one_target)


@pytest.mark.slow
@pytest.mark.parametrize("target", [*FAMILIES[2:], "sm_90"])
def test_no_kernel_spills(target):
    program = rf.compile(rf.from_onnx(suppression(300, least=0.25)), target)
    assert not any(kernel.resources.spilled_registers for kernel in program.kernels)


@pytest.mark.parametrize(
    ("inputs", "iou", "message"),
    [
        ("float[1, 5, 4] boxes, float[1, 2, 5] scores", 1.5, "from 0 to 1"),
        ("float[1, 5, 3] boxes, float[1, 2, 5] scores", 0.5, "4 numbers"),
        ("float[1, 5, 4] boxes, float[1, 5, 2] scores", 0.5, "classes, boxes"),
        ("float[5, 4] boxes, float[5] scores", 0.5, "batch, boxes, 4"),
    ],
)
def test_what_does_not_fit_is_refused(inputs, iou, message):
    model = parse(inputs, "y = NonMaxSuppression(boxes, scores, limit, iou)", limit=[3], iou=[iou])
    with pytest.raises(rf.Error, match=message):
        rf.from_onnx(model)
