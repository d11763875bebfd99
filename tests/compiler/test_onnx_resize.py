import contextlib
import random

import onnx
import pytest

import rockfuse as rf
from onnx_checks import check, parse
from support import random as random_array

MAPPINGS = [
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners", "tf_crop_and_resize"),
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SCALES = [0.3, 1 / 3, 0.5, 0.6, 0.7, 0.9, 1.0, 1.05, 1.1, 1.3, 1.5, 5 / 3, 2.0, 2.3, 3.0, 10 / 3]


def drawn(seed, *, is_open=False):
    """A Resize of two axes, and its input."""
    rng = random.Random(seed)
    x = random_array(
        (2, 2, rng.randint(4, 30), rng.choice([10, 20, rng.randint(4, 60)])), seed=seed
    )
    mode, mapping = rng.choice(["nearest", "nearest", "linear", "cubic"]), rng.choice(MAPPINGS)
    attributes = f'mode="{mode}", coordinate_transformation_mode="{mapping}", axes=[2, 3]'
    if mode == "nearest":
        attributes += f', nearest_mode="{rng.choice(ROUNDINGS)}"'
    elif mode == "cubic":
        attributes += f", exclude_outside={rng.randint(0, 1)}, cubic_coeff_a=-0.5"
    if mode != "nearest" and mapping in ("half_pixel", "pytorch_half_pixel"):
        attributes += f", antialias={rng.randint(0, 1)}"
    constants = {"roi": [rng.choice([0.0, 0.2, -0.1]), 0.1, 0.9, rng.choice([1.0, 0.7, 1.2])]}
    if mapping == "tf_crop_and_resize":
        # ONNX Runtime does not crop an axis that keeps its length.
        constants["s"] = [rng.choice([1, size - 1, size + 3, 2 * size]) for size in x.shape[2:]]
    elif rng.random() < 0.5:
        constants["s"] = rng.choices(SCALES, k=2)
    else:
        constants["s"] = [rng.randint(1, 50), rng.randint(1, 90)]
        policy = rng.choice(["stretch", "stretch", "not_larger", "not_smaller"])
        attributes += f', keep_aspect_ratio_policy="{policy}"'
    given = "x, roi, s" if isinstance(constants["s"][0], float) else 'x, roi, "", s'
    shape = "[batch, 2, height, width]" if is_open else list(x.shape)
    return parse(f"float{shape} x", f"y = Resize<{attributes}>({given})", **constants), x


@pytest.mark.parametrize(
    "block", [0, *(pytest.param(block, marks=pytest.mark.slow) for block in range(1, 15))]
)
def test_drawn_resizes_match_onnx_runtime(block):
    for seed in range(300 * block, 300 * block + 300):
        model, x = drawn(seed)
        check(model, {"x": x}, tolerance=1e-4)


def check_open(seeds, target=None):
    """Only two forms have no exact formula at open sizes."""
    for seed in seeds:
        model, x = drawn(seed, is_open=True)
        text = onnx.printer.to_text(model)
        if '"not_' in text or ('"nearest"' in text and "_symmetric" in text):
            with contextlib.suppress(rf.Error):
                check(model, {"x": x}, target=target, tolerance=1e-4)
            continue
        calls = [{"x": x}]
        if "tf_crop" not in text:
            calls += [{"x": random_array((1, 2, *image))} for image in ((4, 10), (19, 131))]
        check(model, *calls, target=target, tolerance=1e-4)


@pytest.mark.parametrize(
    "block", [0, *(pytest.param(block, marks=pytest.mark.slow) for block in range(1, 25))]
)
def test_drawn_resizes_of_open_axes(block):
    check_open(range(60 * block, 60 * block + 60))


@pytest.mark.slow
def test_kernels_pick_the_same_pixels(one_target):
    check_open(range(60), one_target)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9, 10])
def test_old_forms_match_onnx_runtime(opset, mode):
    x = random_array((1, 2, 10, 23))
    for scale in (scale for scale in SCALES if scale >= 1 or opset == 10):
        scales = [1.0, 1.0, scale, 1.3]
        body = {
            7: f'y = Upsample<mode="{mode}", scales={scales}>(x)',
            9: f'y = Upsample<mode="{mode}">(x, s)',
            10: f'y = Resize<mode="{mode}">(x, s)',
        }[opset]
        check(parse("float[1, 2, 10, 23] x", body, opset, s=scales), {"x": x})


def test_a_constant_is_resized_as_an_input_is():
    body = "r = Resize(c, s) y = Add(x, r)"
    model = parse("float[1] x", body, 10, c=random_array((1, 1, 10, 5)), s=[1, 1, 0.7, 0.7])
    check(model, {"x": random_array((1,))})


def test_an_open_axis_is_repeated(one_target):
    body = 'y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, "", s)'
    calls = [{"x": random_array((2, 3, steps))} for steps in (1, 7, 1024)]
    check(parse("float[2, 3, steps] x", body, s=[1, 1, 3.0]), *calls, target=one_target)


@pytest.mark.parametrize(
    ("attributes", "scale", "message"),
    [
        ('coordinate_transformation_mode="half_pixel_symmetric"', 1.5, "no exact pixel"),
        ('mode="area"', 1.0, "area"),
        ('mode="nearest"', -1.0, "above zero"),
        ('mode="nearest"', 1e15, "limit"),
    ],
)
def test_refusals(attributes, scale, message):
    with pytest.raises(rf.Error, match=message):
        rf.from_onnx(parse("float[n, 2] x", f'y = Resize<{attributes}>(x, "", s)', s=[scale, 1]))
