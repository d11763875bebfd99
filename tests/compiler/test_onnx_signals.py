"""Fourier transforms against NumPy's in float64, and the distributions of the random ops."""

import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import check, parse
from support import assert_close, load, random, run


def pairs(numbers):
    return np.stack([numbers.real, numbers.imag], -1)


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


@pytest.mark.parametrize("length", [1, 10, 15, 521, 1200])
@pytest.mark.parametrize(
    ("inverse", "onesided", "parts", "function"),
    [
        (0, 0, 2, np.fft.fft),
        (0, 1, 1, lambda x, *rest: np.fft.rfft(x.real, *rest)),
        (1, 0, 2, np.fft.ifft),
        (1, 1, 2, np.fft.irfft),
    ],
)
def test_dft_cuts_or_pads_to_its_length(inverse, onesided, parts, function, length):
    body = f"y = DFT<inverse = {inverse}, onesided = {onesided}, axis = 1>(x, length)"
    graph = rf.from_onnx(parse(f"float[2, n, 3, {parts}] x", body, length=length))
    for samples in (7, 1300):
        x = random((2, samples, 3, parts))
        expected = pairs(function(as_complex(x), length, 1))[..., : 2 - inverse * onesided]
        assert_close(rf.reference(graph, {"x": x})["y"], expected, 1e-6)


@pytest.mark.slow
def test_one_program_transforms_any_length(one_target):
    program = rf.compile(rf.from_onnx(parse("float[2, n, 2] x", "y = DFT(x)")), one_target)
    for length in (1, 12, 101):
        x = random((2, length, 2))
        assert_close(run(program, {"x": x})["y"], pairs(np.fft.fft(as_complex(x))))


@pytest.mark.parametrize("length", [20, pytest.param(1024, marks=pytest.mark.slow)])
def test_stft_of_any_signal(length, one_target):
    constants = {"step": length // 4, "window": np.hanning(length).astype(np.float32)}
    model = parse("float[b, n, 1] x", "y = STFT(x, step, window)", **constants)
    calls = ({"x": random((2, n, 1)) / length**0.5} for n in (length, 3 * length + 3))
    check(model, *calls, target=one_target)


def test_no_bin_of_a_constant_signal_has_a_phase_of_nan(one_target):
    window = np.hanning(21)[:-1].astype(np.float32)
    model = parse("float[b, 20] x", "y = STFT(x, step, window)", step=5, window=window)
    x = np.repeat(random((64, 1)), 20, 1)
    assert run(rf.compile(rf.from_onnx(model), one_target), {"x": x})["y"].any(-1).mean() > 0.995


def drawn(body, x, opset=19):
    return rf.reference(rf.from_onnx(parse("float[n, m] x", body, opset)), {"x": x})["y"]


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean = 2.0, scale = 3.0>(x)", 2, 3),
        ("y = RandomNormal<shape = [200, 200]>()", 0, 1),
        ("y = RandomUniformLike<low = -1.0, high = 5.0>(x)", 2, 3**0.5),
        ("y = RandomUniform<shape = [200, 200], dtype = 10>()", 0.5, 12**-0.5),
        ("y = Bernoulli(x)", 0.2, 0.4),
    ],
)
def test_draws_have_their_moments(body, mean, deviation):
    y = drawn(body, np.full((200, 200), 0.2, np.float32)).astype(np.float64)
    assert y.shape == (200, 200)
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.02 * deviation)


def test_multinomial_follows_its_logits():
    shares = np.float32([[0.1, 0.6, 0.3]])
    y = drawn("y = Multinomial<sample_size = 20000>(x)", np.log(shares) + 7)
    np.testing.assert_allclose(np.bincount(y[0]) / y.size, shares[0], atol=0.015)


def test_nodes_and_seeds_draw_apart():
    x, body = random((100, 100)), "y = RandomNormalLike<seed = {}>(x)"
    first, again, other = (drawn(body.format(seed), x) for seed in (1.0, 1.0, 2.0))
    np.testing.assert_array_equal(first, again)
    assert abs((first * other).mean()) < 0.04
    twins = drawn("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Mul(a, b)", x)
    assert abs(twins.mean()) < 0.04


def test_each_call_draws_anew_and_each_load_starts_again(one_target):
    graph, x = rf.from_onnx(parse("float[n] x", "y = RandomNormalLike(x)")), random((500,))
    program = rf.compile(graph, one_target)
    model = load(program)
    first, second = model(x=x)["y"], model(x=x)["y"]
    assert_close(first, rf.reference(graph, {"x": x})["y"])
    assert not (first == second).any()
    np.testing.assert_array_equal(load(program)(x=x)["y"], first)
