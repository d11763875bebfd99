from dataclasses import replace

import numpy as np
import pytest
import torch

import convolutions
import op_cases
import rockfuse as rf
import support
from support import check, random, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:torch.chain_matmul")


@pytest.mark.parametrize("name", op_cases.CASES)
def test_values_and_gradients_match_pytorch(one_target, name):
    function, arrays = op_cases.CASES[name][0], op_cases.arrays_of(name)
    check(with_gradients(function), *arrays, target=one_target, tolerance=1e-5)


def test_equal(one_target):
    graph, inputs = support.graph_of(
        lambda _, x: [rf.equal(x, x * 1), rf.equal(x, abs(x)), rf.equal(x, x[1:])], random((9,))
    )
    outputs = support.run(rf.compile(graph, one_target), inputs)
    assert [it.item() for it in outputs.values()] == [True, False, False]


@pytest.mark.parametrize("seed", range(40))
def test_gradients_of_any_convolution(seed):
    """Linear in each operand, so the gradient's product with that operand is the result's."""
    case = convolutions.draw(seed)
    case = replace(case, dtype="float32", constant_weights=False, dims=())
    graph, inputs = convolutions.build(case, convolutions.operands(case))
    network, dy = graph.network(), random(case.shapes[case.result])
    xs = [rf.Tensor(graph, it.node) for it in network.inputs]
    gradients = rf.grad(rf.Tensor(graph, network.outputs[0].node), xs, dy)
    for terminal, gradient in zip(network.inputs, gradients, strict=True):
        graph.output(terminal.name, gradient)
    outputs = rf.reference(graph, inputs)
    for name, array in inputs.items():
        assert np.vdot(outputs[name], array) == pytest.approx(np.vdot(outputs["result"], dy))


def test_second_derivatives(one_target):
    def function(ops, x, w):
        y = ops.conv1d(x, w, stride=2).tanh().sum()
        if ops is rf:
            return rf.grad(y, [x])[0]
        return torch.autograd.grad(y, x, create_graph=True)[0]

    arrays = random((2, 3, 9)), random((4, 3, 3), seed=1) / 3
    check(with_gradients(function), *arrays, target=one_target, tolerance=1e-5)


@pytest.mark.quick_one_in(3)
def test_a_symbolic_batch_trains_at_every_size(target):
    g = rf.Graph()
    batch = rf.Dim("batch", max=7)
    tokens, labels = g.input("tokens", (batch, 6), "int64"), g.input("labels", (batch,), "int32")
    shapes = [(11, 8), (8, 8, 3), (8,), (5, 24)]
    table, w, scale, head = (g.parameter(str(it), random(it)) for it in shapes)
    x = rf.conv1d(rf.embedding(tokens, table).transpose(1, 2), w, padding=1)
    x = rf.max_pool1d(rf.batch_norm(x, None, None, scale, training=True), 2).cumsum(0)
    loss = rf.cross_entropy(rf.linear(rf.dropout(x, 0.25).flatten(1), head), labels)
    for number, gradient in enumerate(rf.grad(loss, [table, w, scale, head])):
        g.output(str(number), gradient)
    program = rf.compile(g, target)
    for size in (1, 4, 7):
        inputs = {"tokens": op_cases.labels(11, size, 6), "labels": op_cases.labels(5, size)}
        for name, actual in support.run(program, inputs).items():
            support.assert_close(actual, rf.reference(g, inputs)[name], 1e-5)


def test_backward_elementwise_work_fuses_into_the_backward_products():
    g = rf.Graph()
    x = g.input("x", (2, 64, 16, 16), "float16", "nhwc")
    weights = [g.input(f"w{i}", (64, 64, 3, 3), "float16", "nhwc") for i in range(2)]
    hidden = rf.conv2d(x, weights[0], padding=1).relu()
    y = rf.conv2d(hidden, weights[1], padding=1) + x
    g.output("y", y, "nhwc")
    g.output("dx", rf.grad(y, [x], g.input("dy", y.shape, "float16", "nhwc"))[0], "nhwc")
    program = support.compile_with(g, "gfx942", helper_kernels=False)
    assert [program.kernels[it.kernel].fused for it in program.launches] == [
        ("conv2d", "relu"),
        ("conv2d", "add"),
        ("conv2d_backward", "relu_backward"),
        ("conv2d_backward",),
    ]


def test_an_index_out_of_range_reads_nan_and_writes_nothing(one_target):
    def function(_, rows, table):
        y = rf.embedding(rows, table)
        return y, *rf.grad(y, [table], np.ones(y.shape))

    graph, inputs = support.graph_of(function, np.array([1, 3, -1, 2**32 + 1]), random((3, 2)))
    y, gradient = support.run(rf.compile(graph, one_target), inputs).values()
    assert np.isnan(y).all(1).tolist() == [False, True, True, True]
    assert gradient.tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: rf.grad(x * 2, [x]), "no scalar: pass dy"),
        (lambda x: rf.grad(x * 2, [x], x[1:]), r"dy has \(2,\)"),
        (lambda x: rf.grad(x.sum(), [x > 0]), "only floats have gradients"),
        (lambda x: rf.grad(x.sum(), [rf.Graph().input("z", ())]), "one graph"),
    ],
)
def test_a_bad_request_is_refused(action, message):
    with pytest.raises(rf.Error, match=message):
        action(rf.Graph().input("x", (3,)))


def test_every_op_is_exported():
    assert set(rf.Tensor.ops) - {"index"} <= set(rf.__all__)
