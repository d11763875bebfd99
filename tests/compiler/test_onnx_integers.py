import numpy as np
import pytest
from onnx import helper

import rockfuse as rf
from onnx_checks import assert_same, check, parse
from rockfuse.onnx import backend
from support import run


def extremes(dtype, shape, seed=0):
    """Values from the whole range, with both of its ends."""
    limits = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, True)
    values.flat[2 * seed : 2 * seed + 2] = limits.min, limits.max
    return values


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_bytes_wrap_before_they_are_read_again(dtype, one_target):
    body = """
        sum = Add(a, b) difference = Sub(c, a) product = Mul(a, b)
        less = Less(sum, difference) real = Cast<to=1>(product) quotient = Div(sum, d)
        rest = Mod(difference, d) peak = ReduceMax(sum, axes) place = ArgMin<axis=1>(difference)
        clipped = Clip(product, low, c) larger = Max(sum, product) size = Abs(difference)
        chosen = Where(less, a, product) joined = Concat<axis=1>(sum, b)
        padded = Pad(difference, pads, c) shape = Shape(a)
        filled = Expand(c, shape) twice = Add(filled, filled) folded = Add(c, c)"""
    outputs = """sum less real quotient rest peak place clipped larger size chosen joined padded
        twice folded a"""
    kind = np.dtype(dtype).type
    constants = {"c": kind(np.iinfo(dtype).max - 20), "d": kind(7), "low": kind(9)}
    inputs = f"{dtype}[n, 9] a, {dtype}[n, 9] b"
    model = parse(inputs, body, outputs=outputs, axes=[1], pads=[0, 1, 0, 2], **constants)
    calls = [{"a": extremes(dtype, (n, 9)), "b": extremes(dtype, (n, 9), 1)} for n in (1, 30)]
    check(model, *calls)
    check(model, *calls, target=one_target)


def test_casts_to_bytes_wrap(one_target):
    body = """
        u = Cast<to=2>(wide) s = Cast<to=3>(u) back = CastLike(s, u) real = Cast<to=1>(back)
        cut = Cast<to=2>(x) signed = Cast<to=3>(x) truth = Cast<to=9>(u)"""
    model = parse("int64[8] wide, float[8] x", body, outputs="u s back real cut signed truth")
    wide = np.array([0, -1, 255, 256, 300, -200, 2**40 + 129, 512])
    x = np.float32([0, 0.9, 127.5, 128, 200.7, 255.9, 300, -3.5])
    check(model, {"wide": wide, "x": x}, target=one_target)


def test_an_integer_is_rounded_by_a_cast_to_16_bits(one_target):
    body = "h = Cast<to=10>(x) y = Cast<to=7>(h) b = Cast<to=16>(x) z = Cast<to=1>(b)"
    model = parse("int64[3] x", body, outputs="y z")
    check(model, {"x": np.array([7007, 259, -2049])}, target=one_target)


def test_bytes_are_pooled_and_resized(one_target):
    body = 'y = MaxPool<kernel_shape=[2, 2], pads=[1, 1, 1, 1]>(x) z = Resize(x, "", s)'
    model = parse("uint8[1, 2, 5, 5] x", body, outputs="y z", s=[1, 1, 1.4, 0.7])
    check(model, {"x": extremes("uint8", (1, 2, 5, 5))}, target=one_target)


def test_a_cubic_overshoot_saturates():
    x = np.uint8([[0, 0, 255, 255, 0, 0]])
    body = 'y = Resize<mode="cubic">(x, "", s)'
    graphs = (rf.from_onnx(parse(f"{it}[1, 6] x", body, s=[1, 2.0])) for it in ("uint8", "float"))
    whole, real = (
        rf.reference(g, {"x": it})["y"] for g, it in zip(graphs, (x, x * 1.0), strict=True)
    )
    assert real.min() < -1 and real.max() > 256
    assert_same({"y": whole}, {"y": real.round().clip(0, 255).astype(np.uint8)})


def test_the_backend_gives_bytes():
    model = parse("uint8[2] x", "y = Add(x, x)")
    (y,) = backend.run_model(model, [np.uint8([200, 3])], "sim")
    assert_same({"y": y}, {"y": np.uint8([144, 6])})


@pytest.mark.parametrize("dtype", ["int32", pytest.param("int64", marks=pytest.mark.slow)])
def test_wide_integers_stay_out_of_float32(dtype, one_target):
    body = """
        quotient = Div(a, b) rest = Mod(a, b) signed = Mod<fmod=1>(a, b)
        mean = ReduceMean(a, axes) norm = ReduceL2(a, axes) power = Pow(b, e)
        fifth = Pow(b, five) real = Cast<to=1>(e) mixed = Pow(b, real)"""
    outputs = "quotient rest signed mean norm power fifth mixed"
    inputs = ", ".join(f"{dtype}[n, 4] {name}" for name in "abe")
    model, rng = parse(inputs, body, outputs=outputs, axes=[1], five=5.0), np.random.default_rng(0)
    a = rng.integers(-(2**25), 2**25, (20, 4), dtype)
    b = rng.choice([-35, -7, -1, 1, 2, 3, 33], a.shape).astype(dtype)
    e = rng.integers(-1, 7, a.shape, dtype)
    check(model, {"a": a, "b": b, "e": e}, target=one_target)


def test_int64_keeps_all_its_bits(one_target):
    big = 2**62 + 1
    body = "p = Pad(x, pads, big) q = Div(p, three) y = Clip(q, three, big) z = Pow(x, e)"
    model = parse("int64[2] x", body, outputs="p y z", pads=[1, 0], big=big, three=3, e=39)
    actual = run(rf.compile(rf.from_onnx(model), one_target), {"x": np.array([3, -3])})
    expected = {"p": [big, 3, -3], "y": [big // 3, 3, 3], "z": [3**39, -(3**39)]}
    assert_same(actual, {name: np.array(values) for name, values in expected.items()})


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint32", "uint64"])
def test_other_integers_are_folded_or_refused(dtype):
    code, top = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), np.iinfo(dtype).max
    for inputs, body in [
        (f"{dtype}[2] x", "y = Add(x, x)"),
        ("int64[2] x", f"y = Cast<to={code}>(x)"),
        ("int64[2] x", "y = CastLike(x, c)"),
        ("int64[2] x", "y = Gather(c, x)"),
        ("int64[n] x", f"s = Shape(x) t = Cast<to={code}>(s) u = Add(t, c) y = Cast<to=7>(u)"),
    ]:
        with pytest.raises(rf.Error, match=f"(?i){dtype}"):
            rf.from_onnx(parse(inputs, body, c=np.array([top], dtype)))
    body = "d = Add(c, c) e = Cast<to=7>(d) y = Add(x, e)"
    check(parse("int64[2] x", body, c=np.array([top], dtype)), {"x": np.array([0, 1])})
