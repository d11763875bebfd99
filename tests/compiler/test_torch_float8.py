import re

import pytest
import torch

import rockfuse.torch

TYPES = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
pytestmark = pytest.mark.filterwarnings("error:rockfuse leaves", "ignore:no GPU")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="rockfuse", fullgraph=True)


def test_casts_are_pytorchs(place):
    def casts(x):
        return [own for dtype in TYPES for own in (x.to(dtype), x.to(dtype).half() * 2)]

    x = torch.randn(999, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 6, 999)
    x = torch.cat([x, torch.tensor([float("inf"), float("nan"), -0.0])]).to(place)
    for actual, expected in zip(compiled(casts)(x), casts(x), strict=True):
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rowwise", [False, True])
def test_a_linear_layer_in_float8_is_one_product(rowwise, place):
    def linear(x, w, w_scale, bias):
        scale = (x.abs().amax(1, keepdim=True) if rowwise else x.abs().amax()) / 448
        small = (x / scale).to(torch.float8_e4m3fn)
        return (
            torch._scaled_mm(small, w.T, scale, w_scale, bias, out_dtype=torch.bfloat16),
            small,
            scale,
        )

    torch.manual_seed(0)
    x, w = torch.randn(48, 64), torch.randn(32, 64).to(torch.float8_e4m3fn)
    w_scale, bias = torch.rand((1, 32) if rowwise else ()), torch.randn(32).bfloat16()
    arguments = [tensor.to(place) for tensor in (x, w, w_scale, bias)]
    y, small, scale = (tensor.cpu().double() for tensor in compiled(linear)(*arguments))
    assert ((small * scale - x).abs() <= x.abs() / 16 + scale / 512).all()
    expected = (small * scale) @ w.double().T * w_scale + bias
    assert (y - expected).norm() < 2**-8 * expected.norm()
    target, instruction = ("gfx1201", "_fp8_fp8") if place == "cpu" else (None, "e4m3|fp8")
    (program,) = rockfuse.torch.explain(linear, *arguments, target=target).programs
    assert any(re.search(instruction, kernel.assembly) for kernel in program.kernels)
