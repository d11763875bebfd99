import numpy as np
import pytest

import op_cases
import rockfuse as rf
import support
from command import rockfuse
from rockfuse.graph.autocast import POLICY
from rockfuse_runtime.dtypes import as_dtype

pytestmark = pytest.mark.filterwarnings("ignore:torch.chain_matmul")
MIXED = [*op_cases.WIDEST, *op_cases.PROMOTED]


def under_autocast(name, low):
    def function(ops, *xs):
        with rf.autocast(low):
            return op_cases.CASES[name][0](ops, *xs)

    return function


def result_types(name, low, types):
    """The float inputs take `types` in turn, from the last backwards; the rest take the last."""
    arrays, types = op_cases.arrays_of(name), list(types)
    for i in reversed(range(len(arrays))):
        if arrays[i].dtype.kind == "f":
            arrays[i] = arrays[i].astype(as_dtype(types.pop(0) if types[1:] else types[0]))
    network = support.graph_of(under_autocast(name, low), *arrays)[0].network()
    return {network.nodes[it.node].dtype.name for it in network.outputs}


@pytest.mark.parametrize("low", ["float16", "bfloat16"])
def test_result_types(low):
    for name in op_cases.LOW:
        assert result_types(name, low, ["float32"]) == {low}, name
    for name in op_cases.FLOAT32:
        assert result_types(name, low, [low]) == {"float32"}, name
    for name in MIXED:
        assert result_types(name, low, [low]) == {low}, name
        assert result_types(name, low, ["float32", low]) == {"float32"}, name
    for name in op_cases.BOOLEAN:
        assert result_types(name, low, ["float32", low]) == {"bool"}, name


def test_the_cases_cover_the_policy():
    elsewhere = {"equal", "lstm", "gru", "rnn", "conv_backward_data", "conv_backward_weight"}
    assert set(POLICY) - elsewhere <= set(op_cases.CASES)


@pytest.mark.parametrize(
    ("name", "low"),
    [
        pytest.param(name, low, marks=[pytest.mark.slow] * (name not in ("conv2d", "lstm_cell")))
        for name in op_cases.LOW
        for low in ("float16", "bfloat16")
    ],
)
def test_values_and_gradients_in_low_precision(one_target, name, low):
    arrays = [it.astype(as_dtype(low)).astype(np.float32) for it in op_cases.arrays_of(name)]
    tolerance = {"float16": 3e-3, "bfloat16": 2.4e-2}[low]
    function = support.with_gradients(under_autocast(name, low))
    support.check(function, *arrays, target=one_target, tolerance=tolerance)


def test_integers_are_never_cast_and_regions_nest():
    g = rf.Graph()
    x, n = g.input("x", (2, 2)), g.input("n", (2, 2), "int8")
    with rf.autocast("bfloat16"):
        assert ((n @ n).dtype, n.sum().dtype) == (np.int32, np.int64)
        assert rf.equal(x, x @ x).dtype == bool
        with rf.autocast(enabled=False):
            assert (x @ x).dtype == np.float32
        assert (x @ x).dtype == as_dtype("bfloat16")
    assert (x @ x).dtype == np.float32


def test_refusals():
    x = rf.Graph().input("x", (2,))
    with pytest.raises(rf.Error, match="binary_cross_entropy_with_logits"), rf.autocast("float16"):
        rf.binary_cross_entropy(x, x)
    with pytest.raises(rf.Error, match="float16 or bfloat16"), rf.autocast("float32"):
        pass


def test_the_command_line_builds_a_model_under_autocast(tmp_path):
    (model := tmp_path / "net.py").write_text(
        "import rockfuse as rf\ndef build():\n    g = rf.Graph()\n    x = g.input('x', (8, 8))\n"
        "    g.output('y', x @ x)\n    return g\n"
    )
    rockfuse("compile", model, "--autocast", "bfloat16", "-o", tmp_path / "net.rfp")
    assert (
        rockfuse("inspect", tmp_path / "net.rfp", "--json").json["outputs"][0]["dtype"]
        == "bfloat16"
    )
