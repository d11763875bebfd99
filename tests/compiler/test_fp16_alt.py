"""gfx90a's f16 matrix instructions flush subnormals, and FP16 ALT multiplies as bf16 instead."""

import numpy as np
import pytest

import convolutions
import rockfuse as rf
import support
from convolutions import Case


def subnormal(shape):
    """Small whole multiples of f16's least value, which bf16 holds exactly."""
    return (np.random.default_rng(0).integers(-64, 65, shape) * 2.0**-24).astype(np.float16)


def outcome(direction, target="gfx90a", load=None, **keywords):
    """Whether a convolution of subnormal values gives "zeros" or the "right" values."""
    case = Case(direction)
    arrays = {name: np.round(it * 8) for name, it in convolutions.operands(case).items()}
    tiny = "x" if direction == "forward" else "y"
    arrays[tiny] = subnormal(case.shapes[tiny])
    graph, inputs = convolutions.build(case, arrays, **keywords)
    actual = support.run(rf.compile(graph, target), inputs, **load or {})["result"]
    if convolutions.error(case, arrays, actual) <= 1:
        return "right"
    return "wrong" if actual.any() else "zeros"


@pytest.mark.parametrize("direction", ["backward_data", "backward_weight"])
def test_subnormal_gradients_survive_by_default(direction):
    assert outcome(direction) == outcome(direction, fp16_alt=1) == "right"
    assert outcome(direction, fp16_alt=0) == "zeros"


def test_forward_is_off_by_default():
    assert (outcome("forward"), outcome("forward", fp16_alt=1)) == ("zeros", "right")


def test_other_chips_need_no_alt():
    assert outcome("backward_data", "gfx942", fp16_alt=0) == "right"


def test_an_override_needs_no_new_compile(monkeypatch):
    assert outcome("backward_data", load={"fp16_alt": 0}) == "zeros"
    monkeypatch.setenv("ROCKFUSE_FP16_ALT", "1")
    assert outcome("backward_data", fp16_alt=0) == "right"
    assert outcome("backward_data", load={"fp16_alt": -1}, fp16_alt=0) == "zeros"
    monkeypatch.setenv("ROCKFUSE_FP16_ALT", "on")
    with pytest.raises(rf.Error, match="ROCKFUSE_FP16_ALT must be"):
        outcome("forward")


def test_each_matrix_product_has_its_own_attribute():
    a, b = subnormal((20, 32)), np.round(support.random((32, 24), "float16") * 8)
    graph, inputs = support.graph_of(lambda _, a, b: [a @ b, rf.matmul(a, b, fp16_alt=1)], a, b)
    outputs = support.run(rf.compile(graph, "gfx90a"), inputs)
    assert not outputs["y0"].any()
    support.assert_close(outputs["y1"], a.astype(float) @ b.astype(float))


def test_the_attribute_reads_back():
    x, w = rf.Graph().input("x", (1, 2, 5), "float16"), np.ones((3, 2, 1), np.float16)
    y = rf.conv1d(x, w, w[:, 0, 0], fp16_alt=1)
    assert (y.fp16_alt, rf.conv1d(y[:, :2], w).fp16_alt) == (1, -1)
    assert rf.linear(x, x[0], fp16_alt=0).fp16_alt == 0
    with pytest.raises(rf.Error, match="only a convolution or a matrix product"):
        _ = y.relu().fp16_alt
