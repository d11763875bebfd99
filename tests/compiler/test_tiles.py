"""The tile library in the simulator, against NumPy. The kernels are in tile_kernels.py."""

import numpy as np
import pytest

import support
from custom_kernels import with_kernel

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gfx950", "gfx1030", "gfx1201")]
on_each_chip = pytest.mark.parametrize("chip", ["gfx942", "gfx1100", *SLOW])
SHAPE = (32, 32)
TILE_BYTES = 32 * 32 * 4


def run(chip, name, *arguments, dtype="float32"):
    """a and b as float64, the kernel's result, and the LDS that it took."""
    a, b = (support.random(SHAPE, dtype, seed) for seed in (0, 1))
    graph, inputs = support.graph_of(lambda _, a, b: a.to("float32") + b.to("float32"), a, b)
    program = with_kernel(support.compile_with(graph, chip), "build_named", name, *arguments)
    y, lds_bytes = support.run(program, inputs)["y0"], program.kernels[0].resources.lds_bytes
    return a.astype(float), b.astype(float), y, lds_bytes


@on_each_chip
@pytest.mark.parametrize(
    ("layout", "axis", "crosses_waves"),
    [("whole", 1, False), ("whole", 0, False), ("rows", 1, False), ("rows", 0, True)],
)
def test_reduce_and_broadcast(chip, layout, axis, crosses_waves):
    a, b, y, lds_bytes = run(chip, "centred", layout, axis)
    support.assert_close(y, (a - a.sum(axis, keepdims=True)) * b.max(axis, keepdims=True))
    assert bool(lds_bytes) == crosses_waves


@on_each_chip
@pytest.mark.parametrize(
    ("layout", "lds_needed"), [("regrouped", 0), ("swapped", 0), ("columns", TILE_BYTES)]
)
def test_a_change_of_layout_keeps_each_element(chip, layout, lds_needed):
    a, b, y, lds_bytes = run(chip, "converted", "rows", layout)
    np.testing.assert_array_equal(y, (a - b).astype(np.float32))
    assert lds_bytes == lds_needed


@on_each_chip
def test_scopes_share_lds_and_spare_what_outlives_them(chip):
    a, b, y, lds_bytes = run(chip, "scoped")
    np.testing.assert_array_equal(y, (a - b).astype(np.float32))
    assert lds_bytes == 2 * TILE_BYTES


@on_each_chip
@pytest.mark.parametrize(("precision", "dtype"), [("f16", "float16"), ("f32", "float32")])
def test_an_accumulator_is_a_tile(chip, precision, dtype):
    a, b, y, _ = run(chip, "product", precision, dtype=dtype)
    support.assert_close(y, a @ b.T - (a @ b.T).sum(1, keepdims=True))
