import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import parse
from support import run, slow_except

SPECIAL = [0.0, -0.0, 1.0, -3.0, 0.1, np.inf, -np.inf, np.nan, 3.4e38, 2.0**-126, 1e-45]


@pytest.mark.parametrize("target", slow_except("gfx1100", ["gfx1100", "gfx942"]))
def test_remainder_of_any_two_floats_is_exact(target):
    body = "y = Mod<fmod = 1>(a, b) z = Mod(a, b)"
    program = rf.compile(rf.from_onnx(parse("float[n] a, float[n] b", body, 28, "", "y z")), target)
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, (2, 4000), np.uint32).view(np.float32)
    special = np.float32(np.meshgrid(SPECIAL, SPECIAL)).reshape(2, -1)
    a, b = np.hstack([any_bits, special, rng.normal(size=(2, 1000)).astype(np.float32)])
    actual = run(program, {"a": a, "b": b})
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual["y"], np.fmod(a, b))
        np.testing.assert_array_equal(actual["z"], np.mod(a, b))
