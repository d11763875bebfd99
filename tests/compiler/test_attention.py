"""Fused attention: values and gradients against PyTorch's, and what it costs."""

import math

import numpy as np
import pytest

import attentions
import rockfuse as rf
import support
from attentions import Case
from rockfuse.toolchain import machine_code
from support import AMD_TARGETS, random

slow = pytest.mark.slow
sdpa = rf.scaled_dot_product_attention


def attention_kernels(program):
    return [kernel for kernel in program.kernels if "slices" in kernel.config]


def training_graph(shape, **options):
    g = rf.Graph()
    *inputs, dy = (g.input(name, shape, "float16") for name in ("q", "k", "v", "dy"))
    y = sdpa(*inputs, **options)
    for number, result in enumerate([y, *rf.grad(y, inputs, dy)]):
        g.output(f"y{number}", result)
    return g


def test_all_options_at_once(target):
    case = Case(group=2, value_width=24, causal=True, mask="added", dropout=0.3, order=(0, 2, 1, 3))
    attentions.check(case, target)


@slow
@pytest.mark.parametrize("seed", range(10))
def test_drawn_cases(seed, target):
    attentions.check(attentions.draw(seed + sum(target.encode()) * 100, 70), target)


@slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("target", AMD_TARGETS)
def test_every_chip_and_type(target, dtype):
    attentions.check(Case(dtype, queries=37, keys=70, width=40, causal=True), target)


@slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_widest_head(dtype, target):
    attentions.check(Case(dtype, width=512, value_width=512), target)


@slow
@pytest.mark.parametrize("mask", ["", "boolean", "least"])
@pytest.mark.parametrize("typical", [0, 64])
def test_few_queries_share_a_long_cache_out(mask, typical, one_target):
    case = Case(group=3, queries=2, keys=1100, mask=mask, typical=typical)
    program, _ = attentions.check(case, one_target)
    assert "parts = " in attention_kernels(program)[0].source


@slow
def test_gfx950_transposes_as_it_reads():
    program, _ = attentions.check(Case(key_heads=3, queries=100, keys=70, width=32), "gfx950")
    for kernel in attention_kernels(program):
        assert "ds_read_b64_tr_b16" in kernel.assembly and not machine_code.faults(kernel)


def test_few_keys_share_their_queries_out(one_target):
    program, _ = attentions.check(Case(queries=900, keys=9, causal=True), one_target)
    assert "parts = " in attention_kernels(program)[-1].source


@slow
def test_results_repeat_bit_for_bit(one_target):
    case = Case(group=2, queries=40, keys=800, dropout=0.3)
    program, first = attentions.check(case, one_target)
    for name, again in support.run(program, attentions.data_of(case)).items():
        assert again.tobytes() == first[name].tobytes()


def reference_check(function, *shapes):
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]
    graph, inputs = support.graph_of(support.with_gradients(function), *arrays)
    expected = support.with_gradients(function)(support.TORCH, *map(support.to_torch, arrays))
    for actual, wanted in zip(rf.reference(graph, inputs).values(), expected, strict=True):
        support.assert_close(actual, wanted, 1e-6)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (6, 8), (6, 3)],
        [(2, 5, 8), (6, 8), (1, 6, 3)],
        [(3, 2, 4, 5, 8), (2, 1, 6, 8), (3, 1, 4, 6, 8), (4, 1, 6)],
        [(2, 1, 5, 8), (1, 4, 6, 8), (1, 4, 6, 8), (5, 6)],
        [(2, 3, 520), (2, 4, 520), (2, 4, 2), (3, 4)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(shapes):
    reference_check(lambda ops, *xs: ops.scaled_dot_product_attention(*xs), *shapes)


def test_keys_and_values_may_be_grouped_apart():
    def function(ops, *xs):
        return ops.scaled_dot_product_attention(*xs, enable_gqa=True)

    reference_check(function, (2, 6, 5, 8), (2, 3, 7, 8), (2, 2, 7, 8))


def test_a_gradient_has_a_gradient():
    arrays = [random((2, 5, 8), seed=seed) for seed in range(3)] + [random((5, 5), seed=3)]

    def second_gradients(attend):
        def function(_, *xs):
            firsts = rf.grad(attend(*xs).square().sum(), xs)
            return rf.grad(sum(first.sin().sum() for first in firsts), xs)

        return rf.reference(*support.graph_of(function, *arrays)).values()

    def by_sums(q, k, v, mask):
        weights = ((q[:, :, None] * k[:, None]).sum(-1) / math.sqrt(8) + mask).softmax(-1)
        return (weights[..., None] * v[:, None]).sum(-2)

    for ours, expected in zip(second_gradients(sdpa), second_gradients(by_sums), strict=True):
        support.assert_close(ours, expected, 1e-6)


@slow
def test_an_open_width_and_no_keys(one_target):
    g, keys = rf.Graph(), rf.Dim("keys", 64, min=0)
    q, k = g.input("q", (2, 3, 8)), g.input("k", (2, keys, 8))
    wide = g.input("wide", (2, 3, rf.Dim("width", 64)))
    g.output("y", sdpa(q, k, k))
    g.output("z", sdpa(wide, wide, wide, is_causal=True))
    program = rf.compile(g, target=one_target)
    for count, width in [(0, 5), (7, 12)]:
        inputs = {"q": random((2, 3, 8)), "k": random((2, count, 8)), "wide": random((2, 3, width))}
        actual, (q, k, wide) = support.run(program, inputs), map(support.to_torch, inputs.values())
        support.assert_close(actual["y"], support.TORCH.scaled_dot_product_attention(q, k, k))
        expected = support.TORCH.scaled_dot_product_attention(wide, wide, wide, is_causal=True)
        support.assert_close(actual["z"], expected)


@slow
def test_large_scores_and_nans_stay_in_their_rows(one_target):
    q, k, v = (random((1, n, 16), "float16", n) for n in (20, 70, 70))
    q, k = q * np.float16(40), k * np.float16(40)
    q[0, 3, 5] = np.nan
    graph, inputs = support.graph_of(lambda _, *xs: sdpa(*xs), q, k, v)
    y = support.run(rf.compile(graph, target=one_target), inputs)["y0"]
    assert np.isnan(y[0, 3]).all()
    expected = support.TORCH.scaled_dot_product_attention(*map(support.to_torch, (q, k, v)))
    support.assert_close(np.delete(y, 3, 1), np.delete(expected.numpy(), 3, 1))


def test_dropout_keeps_its_share_with_no_pattern():
    kept = attentions.kept_by_dropout(Case(queries=256, keys=256, dropout=0.25)).numpy()[0, 0]
    centred = kept - 0.75
    neighbours = [centred[1:] * centred[:-1], centred[:, 1:] * centred[:, :-1]]
    assert max(abs(it.mean()) for it in (centred, *neighbours)) < 0.005


def test_heads_are_read_and_written_where_they_lie(one_target):
    """Only the two products stand beside it, as in ViT-B/16."""
    g = rf.Graph()
    x = g.input("x", (64, 197, 768), "float16")
    packed = rf.linear(x, g.input("qkv", (2304, 768), "float16"))
    y = sdpa(*packed.reshape(64, 197, 3, 12, 64).permute(2, 0, 3, 1, 4).unbind(0))
    g.output("y", rf.linear(y.transpose(1, 2).flatten(2), g.input("out", (768, 768), "float16")))
    assert len(rf.compile(g, target=one_target).launches) == 3


@slow
@pytest.mark.parametrize("width", [40, 64, 80, 128])
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_nothing_spills(target, width):
    for causal in (False, True):
        program = rf.compile(training_graph((4, 8, 4000, width), is_causal=causal), target=target)
        assert [it.resources.spilled_registers for it in attention_kernels(program)] == [0] * 3


@slow
@pytest.mark.parametrize("shape", [(2, 8, 16384, 40), (1, 1, 65536, 512)], ids=str)
def test_memory_is_linear_in_the_length(shape, one_target):
    assert rf.compile(training_graph(shape), target=one_target).workspace_bytes < 64 << 20


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4, 5, 8), (4, 6, 7), (4, 6, 8)], {}, "a key is as wide as a query"),
        ([(4, 5, 8), (3, 6, 8), (3, 6, 8)], {"enable_gqa": True}, "3 heads .* do not divide 4"),
        ([(4, 5, 8), (2, 6, 8), (2, 6, 8)], {}, "do not broadcast"),
        ([(4, 5, 8), (4, 6, 8), (4, 6, 8), (6, 5)], {}, r"mask of \(6, 5\) does not broadcast"),
        ([(8,), (8,), (8,)], {}, "at least 2 axes"),
        ([(5, 8)] * 3, {"dropout_p": 1.5}, "dropout_p must be from 0 to 1"),
    ],
)
def test_what_does_not_fit_is_refused(shapes, options, message):
    g = rf.Graph()
    with pytest.raises(rf.Error, match=f"scaled_dot_product_attention: .*{message}"):
        sdpa(*(g.input(f"x{number}", shape) for number, shape in enumerate(shapes)), **options)
