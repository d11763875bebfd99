"""Recurrent modules inside a graph: compiled, exported and transformed."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import rockfuse as rf
import rockfuse.torch
from torch_eager import assert_same_values, builds, compiled

pytestmark = [
    pytest.mark.filterwarnings("ignore:no GPU was found", "ignore:LSTM with projections"),
    pytest.mark.filterwarnings("error:rockfuse leaves", "error:rockfuse compiles again"),
]
slow = pytest.mark.slow


def twins(kind, *sizes, **options):
    torch.manual_seed(0)
    theirs = getattr(nn, kind)(*sizes, **options)
    return rockfuse.torch.convert(copy.deepcopy(theirs)), theirs


def observe(module, *arguments):
    results = tree_leaves(module(*arguments))
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(it.shape, generator=generator).to(it) for it in results]
    wanted = [it for it in (*tree_leaves(arguments), *module.parameters()) if it.requires_grad]
    return [*results, *torch.autograd.grad(results, wanted, seeds)]


def compare(ours, theirs, *arguments):
    for pair in zip(observe(ours, *arguments), observe(theirs, *arguments), strict=True):
        assert_same_values(*pair, 2e-5)


def recurrences(program):
    return sum(program.kernels[it.kernel].solver.startswith("rnn") for it in program.launches)


def test_a_plain_module_is_one_program_each_way_for_all_sizes(place):
    module = nn.RNN(4, 8, batch_first=True).to(place)
    ours = compiled(module, fullgraph=True, dynamic=True)
    with builds() as programs:
        for batch, steps in [(3, 5), (2, 9), (6, 2)]:
            compare(ours, module, torch.randn(batch, steps, 4, device=place, requires_grad=True))
    assert list(map(recurrences, programs)) == [1, 1]


@slow
@pytest.mark.parametrize("converts", [True, False])
@pytest.mark.parametrize(
    ("kind", "options", "states"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 4}, [(4, 3, 4), (4, 3, 8)]),
        ("GRU", {"bias": False}, [(1, 3, 8)]),
    ],
)
def test_values_and_gradients_with_a_state(place, converts, kind, options, states):
    ours, theirs = (it.to(place) for it in twins(kind, 5, 8, **options))
    x, *state = (torch.randn(it, device=place, requires_grad=True) for it in [(6, 3, 5), *states])
    ours = compiled(ours if converts else theirs, fullgraph=True)
    with builds() as programs:
        compare(ours, theirs, x, tuple(state) if kind == "LSTM" else state[0])
    assert list(map(recurrences, programs)) == [theirs.num_layers] * 2


@slow
def test_another_backend_runs_our_ops_and_keeps_its_own_rules(place):
    ours, theirs = (it.to(place) for it in twins("LSTM", 4, 8))
    function = compiled(ours, "aot_eager", fullgraph=True, dynamic=True)
    with builds() as programs:
        for shape in [(5, 3, 4), (7, 2, 4)]:
            compare(function, theirs, torch.randn(shape, device=place))
    assert len(programs) == 2
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        compiled(lambda x: theirs(x), "aot_eager", fullgraph=True)(torch.randn(5, 3, 4))


@slow
def test_dropout_between_layers_has_one_mask_for_both_passes(place):
    """Without biases a ReLU network is homogeneous, so x . dy/dx is y for any one mask."""
    ours, _ = twins("RNN", 8, 8, 2, nonlinearity="relu", bias=False, dropout=0.5)
    function = compiled(ours.to(place), fullgraph=True)
    x = torch.randn(4, 3, 8, device=place, requires_grad=True)
    first, second = function(x)[0].sum(), function(x)[0].sum()
    assert first != second
    assert (torch.autograd.grad(first, x)[0] * x).sum().item() == pytest.approx(first.item(), 1e-4)


@slow
def test_a_plain_module_in_inference_mode_without_a_batch(place):
    module, x = nn.GRU(4, 8).to(place), torch.randn(5, 4, device=place)

    def run(x):
        module.flatten_parameters()
        return module(x)[0]

    with torch.inference_mode(), builds() as programs:
        assert_same_values(compiled(run, fullgraph=True)(x), run(x), 2e-5)
    assert list(map(recurrences, programs)) == [1]


@slow
def test_a_plain_module_takes_an_empty_batch(place):
    y, h = compiled(nn.GRU(4, 8).to(place))(torch.randn(2, 0, 4, device=place))
    assert (y.shape, h.shape) == ((2, 0, 8), (1, 0, 8))


@slow
@pytest.mark.filterwarnings("default:rockfuse leaves")
def test_a_packed_sequence_needs_convert():
    def run(module, x):
        return pad_packed_sequence(module(pack_padded_sequence(x, [4, 2]))[0])[0]

    (ours, theirs), x = twins("GRU", 4, 8), torch.randn(4, 2, 4)
    with torch.no_grad():
        with pytest.warns(UserWarning, match=r"rockfuse\.torch\.convert"):
            expected = compiled(run)(theirs, x)
        assert_same_values(compiled(run)(ours, x), expected, 2e-5)
    assert len(ours._passes) == 1


def test_convert_keeps_objects_and_parameters():
    class Own(nn.GRU):
        pass

    model = nn.ModuleDict({"a": nn.Sequential(nn.LSTM(2, 3)), "b": nn.RNN(2, 3), "c": Own(2, 3)})
    before = list(model.parameters())
    with pytest.warns(UserWarning, match="does not convert c, a Own"):
        assert rockfuse.torch.convert(model) is model
    kinds = [type(it) for it in (model["a"][0], model["b"], model["c"])]
    assert kinds == [rockfuse.torch.LSTM, rockfuse.torch.RNN, Own]
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    with pytest.raises(rf.Error, match=r"needs a torch\.nn\.Module"):
        rockfuse.torch.convert(print)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=slow)])
def test_onnx_export_gives_the_node_of_the_twin(tmp_path, dynamo):
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    (ours, theirs), path = twins("LSTM", 4, 6), str(tmp_path / "lstm.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(ours.eval(), (torch.randn(5, 2, 4),), path, dynamo=dynamo, verbose=False)
    assert "LSTM" in {node.op_type for node in onnx.load(path).graph.node}
    session, x = runtime.InferenceSession(path), torch.randn(5, 2, 4)
    y = session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
    np.testing.assert_allclose(y, theirs(x)[0].detach(), atol=1e-5)


@slow
def test_an_export_after_a_compile_still_preserves_the_op():
    module, x = nn.GRU(2, 3), torch.randn(4, 2, 2)
    with torch.no_grad():
        compiled(module, fullgraph=True)(x)
    exported = torch.export.export(module, (x,)).run_decompositions({})
    assert torch.ops.aten.gru.input in {node.target for node in exported.graph.nodes}


def test_jit_trace_and_func_grad():
    modules, x = twins("LSTM", 3, 4), torch.randn(5, 2, 3)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(modules[0], torch.zeros_like(x), check_trace=False)
    assert_same_values(traced(x)[0], modules[1](x)[0])
    with pytest.warns(UserWarning, match="leaves a recurrent module to PyTorch"):
        gradients = [torch.func.grad(lambda x, m=it: m(x)[0].sum())(x) for it in modules]
    assert_same_values(*gradients)
