"""Each message of the verifier, reached as a user would: by compiling IR."""

import pytest

import rockfuse as rf
from rockfuse.build import compilation
from rockfuse.build.options import Options

GEOMETRY = (
    "{geometry = {strides = [1], dilations = [1], pads_before = [0], pads_after = [0], groups = 1}}"
)


def compile_op(name, settings, operands, result):
    types = [f"tensor<{it}>" for it in operands]
    lines = [
        f'%{i} = "rock.constant"() {{name = "c{i}", packing = []}} : () -> {it}'
        for i, it in enumerate(types)
    ]
    names = ", ".join(f"%{i}" for i in range(len(types)))
    returns = f"tensor<{result}>" if result else "()"
    call = f'"rock.{name}"({names}) {settings} : ({", ".join(types)}) -> {returns}'
    text = "\n".join(["func.func @main() {", *lines, "%r = " * bool(result) + call, "return }"])
    compilation.show(compilation.Source(text, {}), Options("gfx942"), "rock")


@pytest.mark.parametrize(
    ("name", "settings", "operands", "result", "message"),
    [
        ("gemm", "", ["1x2x3xf16"], "1x2x2xf16", "operands"),
        ("gemm", "", ["1x2x3xf16", "1x4x3xf32"], "1x2x4xf16", "element types"),
        ("gemm", "", ["2x3xf16", "4x3xf16"], "2x4xf16", "3 axes"),
        ("gemm", "", ["1x2x3xf16", "1x4x5xf16"], "1x2x4xf16", r"b is \(1, 4, 5\)"),
        ("gemm", "", ["1x2x3xf16", "1x4x3xf16"], "1x4x2xf16", r"c is \(1, 4, 2\)"),
        ("gemm", "{k_limits = [4]}", ["1x2x3xf16", "1x4x3xf16"], "1x2x4xf16", "k_limits"),
        ("conv", GEOMETRY, ["1x2x8xf16", "4x2x3xf16"], "1x4x8xf16", r"should be \(1, 4, 6\)"),
        ("conv_bwd_data", GEOMETRY, ["1x4x6xf16", "4x2x3xf16"], "1x3x8xf16", "input channels"),
        ("conv_bwd_weight", GEOMETRY, ["1x4x6xf16", "1x2x8xf16"], "4x2x9xf16", "window spans"),
        ("conv", "", ["1x2x8xf16", "4x2x3xf16"], "1x4x6xf16", "geometry"),
        ("reduce", '{kind = "mean", axes = 1}', ["2x3xf32"], "2xf32", "mean"),
        ("reduce", '{kind = "sum", axes = 3}', ["2x3xf32"], "2xf32", "cannot combine 3 axes"),
        ("reduce", '{kind = "sum", axes = 1}', ["2x3xf32"], "3xf32", "the result is"),
        ("transform", "{chain = []}", ["2x3xf32"], "3x2xf32", "the view is"),
        ("gather", "{fill = 0.0}", ["1x4x3xf32", "1x2xf32"], "1x2x3xf32", "i32 or i64"),
        ("gather", "{fill = 0.0}", ["1x4x3xf32", "2x2xi32"], "2x2x3xf32", "batch of the rows"),
        ("concat", "{axis = 0}", ["2x3xf32", "2x4xf32"], "4x3xf32", "the second operand is"),
        ("concat", "{axis = 0}", ["2x3xf32", "1x3xf32"], "4x3xf32", "the result is"),
        ("concat", "{axis = 1}", ["2xf32", "2xf32"], "4xf32", "each have an axis 1"),
        ("iota", "", [], "2xf32", "vector of integers"),
        ("update", "", ["2xf32", "2xf32"], None, "no parameter"),
        ("store", "{space = []}", ["2xf32", "2xf32"], None, "no argument"),
        ("copy", "", ["2xf32"], "2xf32", "with a rock.output"),
    ],
)
def test_invalid_ir_is_refused(name, settings, operands, result, message):
    with pytest.raises(rf.Error, match=message):
        compile_op(name, settings, operands, result)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reverse = [false]", "reverse = [false, true]", "a state or sequence is"),
        ('"rock.product"(%arg0) {weights = 0 : i64}', '"rock.copy"(%arg0)', "one product"),
    ],
)
def test_an_invalid_rnn_is_refused(old, new, message):
    g, options = rf.Graph(), Options("gfx942")
    weights = {"weight_hh_l0": g.input("w", (4, 4))}
    g.output("y", rf.rnn(g.input("x", (3, 2, 4)), weights, skip_input=True)[0])
    text = compilation.show(compilation.Source.of(g), options, "rock")
    assert compilation.show(compilation.Source(text, {}), options, "fused") and old in text
    with pytest.raises(rf.Error, match=message):
        compilation.show(compilation.Source(text.replace(old, new), {}), options, "rock")
