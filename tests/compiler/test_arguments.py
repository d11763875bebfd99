"""Ops take PyTorch's arguments with PyTorch's meaning, or refuse them with an rf.Error."""

import contextlib
import inspect
import itertools
import time

import numpy as np
import pytest
import torch
from torch.fx.operator_schemas import get_signature_for_torch_op

import rockfuse as rf
import support
from support import TORCH

OPS = [name for name in rf.__all__ if name in rf.Tensor.ops]
# Recurrent layers follow torch.nn's modules, and the rest are not in PyTorch.
OWN = {"lstm", "gru", "rnn", "cast", "conv_backward_data", "conv_backward_weight"}
OWN |= {"quantize", "dequantize"}
# Parameters of PyTorch's that no op has under that name.
ALIASED, REFUSED = {"out", "size", "input"}, {"out_dtype"}
# The names of `out`, where an op has two results.
OUTS = dict.fromkeys(["sort", "topk"], ("values", "indices"))


def pytorch_signatures(name):
    function = getattr(TORCH, name)
    if inspect.isfunction(function) and "args" not in inspect.signature(function).parameters:
        return [inspect.signature(function)]
    schemas = get_signature_for_torch_op(getattr(torch.ops.aten, name, function))
    # The overloads for Python's own numbers and lists have no tensor.
    return [
        schema
        for schema in schemas or get_signature_for_torch_op(torch.ops.aten.log_sigmoid)
        if "Tensor" in str(schema) and {"a", "reverse"}.isdisjoint(schema.parameters)
    ]


@pytest.mark.parametrize("name", sorted(set(OPS) - OWN))
def test_the_signature_is_pytorchs(name):
    own = inspect.signature(getattr(rf, name)).parameters
    for signature in pytorch_signatures(name):
        refused = (*OUTS.get(name, ["out"]), *REFUSED)
        theirs = [p for p in signature.parameters.values() if p.name not in refused]
        assert {p.name for p in theirs} - ALIASED <= set(own)
        for parameter in theirs:
            if parameter.name in own and isinstance(parameter.default, int | float):
                assert own[parameter.name].default in (parameter.default, None), parameter.name
        if inspect.isfunction(getattr(TORCH, name)):
            order = [p.name for p in theirs if p.name != "_stacklevel" and p.name in own]
            assert order == [parameter for parameter in own if parameter in order]


CALLS = {
    "var": lambda o, x: [
        o.var(x, False),
        o.std(x, True),
        o.var(x, 1, False, True),
        o.std(x, unbiased=False),
        o.var(x, 2, correction=None),
        o.var(x, 0, correction=0.5),
        o.var(x, 1, correction=7),
    ],
    "empty dims": lambda o, x: [
        *(getattr(o, name)(x[:1], ()) for name in "flip squeeze sum mean amax".split()),
        o.any(x > 0, ()),
        o.all(x > 0, ()),
    ],
    "aliases": lambda o, x: [
        o.sum(x, axis=1, keepdims=True),
        o.add(x, x, out=None),
        x.flip(0, 2),
        x.tile(2, 1),
        x.reshape(shape=(6, -1)),
        x.permute(dims=(2, 0, 1)),
        x // 0.25,
    ],
    "like": lambda o, x: [
        o.zeros_like(x, device="cpu", requires_grad=False, memory_format=torch.preserve_format),
        o.full_like(x, 2.5, dtype=torch.int32, layout=torch.strided),
    ],
    "linear": lambda o, x: [o.linear(x[1], x[0], bias) for bias in (x[0, :, :1], x[0, 0, :1])],
    "round": lambda o, x: [o.round(x * 50, decimals=digits) for digits in (-1, 0, 1)],
    "losses": lambda o, x: [
        o.mse_loss(x, x * 2, weight=x.abs()),
        o.l1_loss(x, x * 2, reduction="sum", weight=x.abs()),
        o.mse_loss(x, x * 2, size_average=0),
    ],
    "clamp": lambda o, x: [o.clamp(x, x.sqrt()), o.clamp(x, max=x.sqrt())],
}


def check_in_reference(function, *arrays):
    graph, inputs = support.graph_of(function, *arrays)
    expected = support.as_list(function(TORCH, *map(support.to_torch, arrays)))
    for actual, wanted in zip(rf.reference(graph, inputs).values(), expected, strict=True):
        support.assert_close(actual, wanted, 1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_an_argument_means_what_it_does_in_pytorch(name):
    check_in_reference(CALLS[name], support.random((2, 3, 4)))


def test_an_embeddings_gradient_scales_by_frequency():
    def function(ops, rows, weight):
        return ops.embedding(rows, weight, -1, scale_grad_by_freq=True)

    rows = np.array([[0, 2, 2], [4, 2, 0]])
    check_in_reference(support.with_gradients(function), rows, support.random((5, 3)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_a_pad_may_crop_one_side_and_extend_the_other(mode):
    for amounts in itertools.product(range(-2, 4), repeat=2):
        function = support.with_gradients(lambda ops, x, pad=amounts: ops.pad(x, pad, mode))
        check_in_reference(function, support.random((1, 2, 5)))


@pytest.mark.parametrize("name", OPS)
def test_no_argument_raises_anything_but_an_error(name):
    function, x = getattr(rf, name), rf.Graph().input("x", (2, 2))
    count = len(inspect.signature(function).parameters)
    for given, odd in itertools.product(range(count + 1), [None, "x", 1.5, (), -7]):
        with contextlib.suppress(rf.Error):
            function(*[x] * given, odd)
    with pytest.raises(rf.Error):
        function(x, no_such_argument=1)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: rf.sum(x, keep_dim=True), "sum: unknown argument .* mean 'keepdim'"),
        (lambda x: rf.softmax(x, 0, 3, None), "too many positional"),
        (lambda x: rf.add(x, x, out=x), "out is not offered"),
        (lambda x: rf.outer(x, 3), "vec2 must be a tensor, not 3"),
        (lambda x: rf.renorm(x, "2", 0, 1), "p must be a number"),
        (lambda x: rf.var(x, unbiased=True, correction=1), "not both"),
        (lambda x: rf.optim.sgd(x.sum(), foreach=True), "sgd: unknown argument 'foreach'"),
        (lambda x: x.size(2), "out of range"),
    ],
)
def test_a_refusal_names_the_argument(action, message):
    with pytest.raises(rf.Error, match=message):
        action(rf.Graph().input("x", (2, 2)))


HUGE = 2**41
PAST_LIMITS = {
    "constant": lambda g, x: g.constant(np.broadcast_to(np.int8(0), (HUGE,))),
    "parameter": lambda g, x: g.parameter("p", np.broadcast_to(np.int8(0), (HUGE,))),
    "input": lambda g, x: g.input("y", (HUGE,)),
    "interpolate": lambda g, x: rf.interpolate(x, scale_factor=1e12, mode="linear"),
    "table": lambda g, x: rf.interpolate(x, 2**31),
    "adaptive pool": lambda g, x: rf.adaptive_avg_pool2d(x, (2**21, 2**21)),
    "pool": lambda g, x: rf.avg_pool1d(x.tile(2**30), 2**20, 1, 1),
    "unbind": lambda g, x: x.tile(2**20).unbind(2),
    "split": lambda g, x: x.tile(2**30).split(2, 2),
    "chunk": lambda g, x: x.tile(2**30).chunk(2**25, 2),
    "tile": lambda g, x: x.tile(HUGE),
    "rank": lambda g, x: x.reshape([1] * 100_000 + [7]),
    "one_hot": lambda g, x: rf.one_hot(x.to("int64"), HUGE),
    "pad": lambda g, x: rf.pad(x, (0, HUGE), "replicate"),
    "pdist": lambda g, x: rf.pdist(x[0].tile(2**21, 1)),
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_past_a_limit_the_refusal_is_immediate(name):
    graph, start = rf.Graph(), time.process_time()
    x = graph.input("x", (1, 1, 7))
    with pytest.raises(rf.Error, match="past the limit"):
        PAST_LIMITS[name](graph, x)
    assert time.process_time() - start < 2
    graph.output("y", x + graph.input("y", ()))  # the graph is still of use
    assert rf.reference(graph, {"x": np.ones(x.shape), "y": 1.0})["y"].sum() == 14


def open_input(graph):
    """(1, 2, n), with n open."""
    return graph.input("x", (rf.Dim("n", max=8), 2)).T[None]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.unbind(2),
        lambda x: x.split(3, 2),
        lambda x: rf.conv1d(x, x),
    ],
)
def test_a_count_of_results_or_of_taps_cannot_be_open(function):
    with pytest.raises(rf.Error, match=r"open|depends on the call"):
        function(open_input(rf.Graph()))


def test_an_open_size_counts_as_the_calls_size(one_target):
    def function(ops, x, rows):
        padded = ops.embedding(rows, x[0].T, padding_idx=-1)
        return [ops.interpolate(x, scale_factor=3)[0].T, x[..., -2], padded]

    graph, rows = rf.Graph(), np.array([4, 0, 4, 1])
    x, data = open_input(graph), support.random((5, 2))
    results = function(rf, x, graph.constant(rows))
    results += [rf.grad(results[2].sum(), x)[0][0].T]
    for number, result in enumerate(results):
        graph.output(f"y{number}", result)
    actual = support.run(rf.compile(graph, one_target), {"x": data}).values()

    source = torch.tensor(data, requires_grad=True)
    expected = function(TORCH, source.T[None], torch.tensor(rows))
    expected += torch.autograd.grad(expected[2].sum(), source)
    for ours, theirs in zip(actual, expected, strict=True):
        support.assert_close(ours, theirs)
