import re

import numpy as np
import pytest

import rockfuse as rf
import support
from rockfuse.hardware import chips
from support import check, random

INSTRUCTIONS = {
    "mfma": "v_mfma_",
    "wmma": "v_wmma_",
    "wgmma": "wgmma.mma_async",
    "dot": "v_dot2",
    "fma": "v_fma",
}


def residual_block(ops, x, w, bias):
    return ops.relu(ops.conv2d(x, w, bias, padding=1) + x)


def block_graph(batch, channels, side):
    g = rf.Graph()
    x = g.input("x", (batch, channels, side, side), "float16", "nhwc")
    w, bias = random((channels, channels, 3, 3), "float16"), random((channels,), "float16")
    g.output("y", residual_block(rf, x, g.constant(w), g.constant(bias)), "nhwc")
    return g


@pytest.mark.parametrize("target", chips.CHIPS)
def test_conv_bias_residual_relu_is_one_kernel_of_matrix_instructions(target):
    program = rf.compile(block_graph(8, 64, 28), target)
    (kernel,) = (program.kernels[launch.kernel] for launch in program.launches)
    assert not program.workspace_bytes
    assert kernel.fused == ("conv2d", "add", "relu")
    assert INSTRUCTIONS[chips.find(target).instructions["f16"].family] in kernel.assembly
    assert re.search(r"buffer_load_(dwordx4|b128)|cp.async.cg.*, 16", kernel.assembly)
    assert not kernel.resources.spilled_registers


@pytest.mark.parametrize("target", sorted({*support.AMD_TARGETS, *support.OLDER_TARGETS}))
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.quick_one_in(5)
def test_fused_block_is_right(target, dtype):
    arrays = random((2, 16, 7, 9), dtype), random((16, 16, 3, 3), dtype, 1), random((16,), dtype, 2)
    check(residual_block, *arrays, target=target, layout="nhwc")


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x: ops.tanh(x * 2 + 1) * x - ops.sigmoid(x),
        lambda ops, x: ((x - 1) * x).sum(1).exp().neg(),
        lambda ops, x: x.T.reshape(4, -1).relu()[:, 1::2],
    ],
)
def test_elementwise_chains_fuse_with_each_other_and_their_reduction(one_target, function):
    assert len(check(function, random((12, 5)), target=one_target).launches) == 1


def test_a_prologue_keeps_padding_at_zero(target):
    def function(ops, x, w):
        return ops.conv2d(ops.exp(x), w, padding=2), ops.avg_pool2d(x + 1, 3, 1, 1)

    check(function, random((1, 4, 6, 6)), random((8, 4, 3, 3), seed=1), target=target)


def test_small_operands_of_different_shapes_are_prepared_in_one_launch(one_target):
    def function(ops, x, *weights):
        for w in weights:
            x = ops.matmul(x, w.tanh())
        return x

    arrays = map(random, [(3, 8), (8, 5), (5, 12), (12, 12)])
    assert len(check(function, *arrays, target=one_target).launches) == 1 + 3


def test_workspace_is_reused_by_lifetime(one_target):
    g, w = rf.Graph(), random((64, 64)) / 8
    x = g.input("x", (256, 64))
    for _ in range(12):
        x = rf.tanh(x @ w)
    g.output("y", x)
    program, inputs = rf.compile(g, one_target), {"x": random((256, 64))}
    assert (len(program.launches), program.workspace_bytes) == (12, 2 * 256 * 64 * 4)
    support.assert_close(support.run(program, inputs)["y"], rf.reference(g, inputs)["y"])


@pytest.mark.parametrize(("target", "relaxed"), [("gfx942", "xf32"), ("sm_90", "tf32")])
def test_f32_is_true_f32_unless_tf32_is_allowed(target, relaxed):
    graph = support.graph_of(lambda _, a: a @ a.T, random((64, 64)))[0]
    assert relaxed not in rf.compile(graph, target).kernels[0].assembly
    assert relaxed in rf.compile(graph, target, allow_tf32=True).kernels[0].assembly


def test_one_program_serves_every_batch_up_to_its_bound(target):
    g, rng = rf.Graph(), np.random.default_rng(0)
    x = g.input("x", (rf.Dim("batch", max=11), 3, 10, 10))
    x = rf.max_pool2d(rf.conv2d(x, rng.normal(size=(8, 3, 3, 3)), padding=1).relu(), 2)
    logits = rf.linear(x.flatten(1), rng.normal(size=(7, 200)) / 30)
    g.output("odds", logits.softmax(1))
    g.output("mean", logits.mean(0))
    program = rf.compile(g, target)
    for batch in (1, 5, 11):
        inputs = {"x": random((batch, 3, 10, 10), seed=batch)}
        for name, actual in support.run(program, inputs).items():
            support.assert_close(actual, rf.reference(g, inputs)[name])
    with pytest.raises(rf.Error, match=r"batch = 12.* 1 to 11"):
        support.load(program)(x=random((12, 3, 10, 10)))


def test_two_biases_are_added_once_when_they_are_spread_widely():
    def launches(rows):
        g = rf.Graph()
        x, first, second = g.input("x", (rows, 128)), g.input("a", (128,)), g.input("b", (128,))
        g.output("y", x + (first + second))
        return len(rf.compile(g, "gfx942").launches)

    assert (launches(1000), launches(1_000_000)) == (1, 2)


def test_an_open_batch_loads_its_bias_no_more_often():
    def loads(rows):
        g, w = rf.Graph(), random((256, 64), "float16")
        g.output("y", rf.linear(g.input("x", (rows, 64), "float16"), w, w[:, 0]))
        (kernel,) = support.compile_with(g, "gfx942", gemm_config=(128, 128, 64, 2, 2)).kernels
        return kernel.assembly.count("buffer_load")

    assert loads(rf.Dim("rows", max=1 << 16)) == loads(1 << 16)


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x, w: ops.conv2d(x, w, padding=2, groups=16),
        lambda ops, x, w: ops.max_pool2d(x, 3, 1, 1),
    ],
)
def test_a_thread_takes_several_overlapping_windows(function):
    arrays = random((3, 16, 59, 61), "float16"), random((16, 1, 5, 5), "float16", 1)
    kernel = check(function, *arrays, target="gfx1151", layout="nhwc").kernels[-1]
    assert kernel.config["tile"] > 8  # more than one vector of channels


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("batch", [2, rf.Dim("batch", max=3)], ids=["fixed", "open"])
def test_a_depthwise_weight_gradient_is_summed_in_parts(batch, layout):
    g = rf.Graph()
    x, w = g.input("x", (batch, 8, 45, 81), layout=layout), g.input("w", (8, 1, 3, 3))
    y = rf.conv2d(x, w, stride=2, padding=1, groups=8)
    g.output("dw", rf.grad([y], [w], [g.input("dy", y.shape, layout=layout)])[0])
    program = rf.compile(g, "gfx1100")
    inputs = {"x": random((2, 8, 45, 81)), "w": random(w.shape), "dy": random((2, 8, 23, 41))}
    assert len(program.launches) == 2
    support.assert_close(support.run(program, inputs)["dw"], rf.reference(g, inputs)["dw"])
