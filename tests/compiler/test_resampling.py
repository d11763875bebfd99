"""`rf.interpolate` against PyTorch's eager CPU kernels, in float32, where rounding picks pixels."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import rockfuse as rf
import support

FACTORS = [0.1, 0.3, 0.5, 0.7, 1, 1.01, 1.1, 1.3, 1.7, 2, 2.02, 2.3, 3, 4.1, 41]
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def draw(rng, mode):
    rank = 2 if mode == "bicubic" else int(rng.integers(1, 4))
    image = [int(size) for size in rng.integers(1, [200, 45, 7][rank - 1], rank)]
    options = {"mode": LINEAR[rank] if mode == "linear" else mode}
    if rng.random() < 0.5:
        options["size"] = [int(size) for size in rng.integers(1, [300, 120, 70][rank - 1], rank)]
    else:
        options["scale_factor"] = [
            float(rng.choice([factor for factor in FACTORS if 1 <= size * factor < 300]))
            for size in image
        ]
        options["recompute_scale_factor"] = rng.random() < 0.3
    if mode in ("linear", "bicubic"):
        options["align_corners"] = rng.random() < 0.4
        options["antialias"] = rank == 2 and rng.random() < 0.4
    return rng.normal(size=(1, 2, *image)).astype(np.float32), options


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic", "area"])
def test_pixels_and_lengths_are_pytorchs(mode, count):
    rng = np.random.default_rng(count)
    for _ in range(count):
        x, options = draw(rng, mode)
        expected = functional.interpolate(torch.tensor(x), **options)
        if options.get("antialias") and expected.shape[-1] == 1:
            # PyTorch 2.13 gives every row of a one-column result the first row's weights.
            turned = {key: it[::-1] if type(it) is list else it for key, it in options.items()}
            expected = functional.interpolate(torch.tensor(x).mT.contiguous(), **turned).mT
        graph, inputs = support.graph_of(lambda o, x, kw=options: o.interpolate(x, **kw), x)
        np.testing.assert_allclose(
            rf.reference(graph, inputs)["y0"],
            expected,
            atol=0 if mode.startswith("nearest") else 3e-5,
            err_msg=f"{x.shape} {options}",
        )


def test_compiled_values_and_gradients(one_target):
    def function(ops, x):
        return [
            ops.interpolate(x, (38, 5)),
            ops.interpolate(x, scale_factor=(1.1, 1.7), mode="bilinear"),
            ops.interpolate(x, (6, 4), mode="bicubic", antialias=True),
            ops.interpolate(x, (4, 19), mode="area"),
        ]

    x = support.random((2, 3, 6, 9))
    support.check(support.with_gradients(function), x, target=one_target)
