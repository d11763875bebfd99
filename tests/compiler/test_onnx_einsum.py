import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import parse
from support import assert_close, random, run

CASES = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)],
    "iij,jB": [(3, 3, 2), (2, 4)],
    "i,j": [(3,), (4,)],
    "ij,ij->": [(3, 4), (1, 4)],
    "ab,cd->ca": [(2, 3), (4, 5)],
    ",i...->...i": [(), (2, 3)],
}


def einsum(equation, shapes, dtype="float"):
    """Axes of 3 are open."""
    axes = [", ".join("n" if size == 3 else str(size) for size in shape) for shape in shapes]
    inputs = ", ".join(f"{dtype}{f'[{own}]' * bool(own)} x{i}" for i, own in enumerate(axes))
    names = ", ".join(f"x{i}" for i in range(len(shapes)))
    return rf.from_onnx(parse(inputs, f'y = Einsum<equation = "{equation}">({names})'))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float", "int64"])
@pytest.mark.parametrize("equation", CASES)
def test_einsum_is_numpys(equation, dtype, compiled, one_target):
    graph, held = einsum(equation, CASES[equation], dtype), dtype.replace("float", "float32")
    arrays = [random(shape, held, seed) for seed, shape in enumerate(CASES[equation])]
    inputs = {f"x{i}": array for i, array in enumerate(arrays)}
    actual = run(rf.compile(graph, one_target), inputs) if compiled else rf.reference(graph, inputs)
    assert_close(actual["y"], np.einsum(equation, *(x.astype(np.float64) for x in arrays)))


@pytest.mark.parametrize("equation", ["ij", "ij,j->ii", "ij,j->k", "i,j", "i1,j", "ij,i"])
def test_an_equation_must_fit_its_operands(equation):
    with pytest.raises(rf.Error, match="Einsum"):
        einsum(equation, [(2, 4), (4,)])
