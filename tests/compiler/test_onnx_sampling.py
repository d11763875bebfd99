"""GridSample and RoiAlign at open sizes, beside ONNX Runtime."""

import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import check, parse
from support import random


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, aligned):
    settings = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {aligned}'
    inputs = "float[b, 3, h, w] x, float[b, p, q, 2] grid"
    calls = [
        {"x": random((2, 3, *size)), "grid": random((2, 4, 5, 2), seed=1)}
        for size in [(2, 3), (9, 6)]
    ]
    check(parse(inputs, f"y = GridSample<{settings}>(x, grid)", 20), *calls)


def roi_align(mode, samples, origin="half_pixel"):
    body = f"""y = RoiAlign<mode = "{mode}", sampling_ratio = {samples}, spatial_scale = 0.5,
        coordinate_transformation_mode = "{origin}", output_height = 2, output_width = 3>
        (x, boxes, images)"""
    return parse("float[b, 4, h, w] x, float[n, 4] boxes, int64[n] images", body)


def regions():
    """From smaller than a pixel to larger than the image, and partly outside it."""
    rng = np.random.default_rng(0)
    for batch, height, width, count in [(1, 1, 1, 3), (3, 9, 14, 40), (2, 25, 6, 17)]:
        starts = rng.uniform(-0.3, 1, (count, 2))
        ends = starts + rng.uniform(0, 1.2, (count, 2)) ** 3
        yield {
            "x": random((batch, 4, height, width)),
            "boxes": np.float32(np.hstack([starts, ends]) * [width, height, width, height] * 2),
            "images": rng.integers(batch, size=count),
        }


@pytest.mark.parametrize("origin", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize(("mode", "samples"), [("avg", 0), ("avg", 2), ("max", 1), ("max", 3)])
def test_roi_align(mode, samples, origin):
    check(roi_align(mode, samples, origin), *regions())


@pytest.mark.slow
@pytest.mark.parametrize("samples", [0, 2])
def test_one_program_aligns_any_regions(samples, one_target):
    check(roi_align("avg", samples), *regions(), target=one_target)


def test_a_maximum_of_adaptive_samples_is_refused():
    with pytest.raises(rf.Error, match="sampling_ratio"):
        rf.from_onnx(roi_align("max", 0))
