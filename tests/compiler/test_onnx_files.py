"""Models as tools write them: their order, functions, unnamed sizes, opsets and attributes."""

import numpy as np
import pytest
from onnx import helper

import rockfuse as rf
from onnx_checks import assert_same, check, parse
from support import random, run


def result(model, **inputs):
    return rf.reference(rf.from_onnx(model), inputs)


def test_nodes_come_in_any_order():
    body = (
        "y = Reshape(b, s) b = Add(a, a) s = Neg(one) a = Relu(x) one = Constant<value_ints=[1]>()"
    )
    model = parse("float[2, 3] x", body)
    before = model.SerializeToString()
    check(model, {"x": random((2, 3))})
    assert model.SerializeToString() == before


def function(opset, text):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {text} '


def test_functions_pass_attributes_and_defaults_down():
    functions = function(
        19, "inner <k: float = 0.7>(a) => (b) {b = LeakyRelu<alpha: float = @k>(a)}"
    )
    functions += function(
        19,
        """outer <j, m: float = 0.3>(a, low) => (b, c) {
            t = local.inner<k: float = @j>(a) u = local.inner<k: float = @m>(t)
            b = Clip(u, low) c = Elu<alpha: float = @j>(t)}""",
    )
    body = "t, y = local.outer<j = 0.5>(x) z, u = local.outer<m = 2.0>(t, low)"
    model = parse("float[8] x", body, functions=functions, outputs="y z u", low=-0.4)
    x = np.linspace(-3, 1, 8, dtype=np.float32)
    t = x * 0.5 * 0.3
    expected = {"y": 0.5 * np.expm1(x * 0.5), "z": (t * 0.7 * 2).clip(-0.4), "u": np.expm1(t * 0.7)}
    assert_same(result(model, x=x), {name: np.where(x < 0, it, x) for name, it in expected.items()})


def test_a_function_keeps_its_own_opset():
    functions = function(11, "old (a) => (b) {c = Unsqueeze<axes=[0]>(a) b = Softmax(c)}")
    functions += function(13, "new (a) => (b) {c = local.old(a) b = Softmax(c)}")
    x = random((2, 3))
    whole = np.exp(np.exp(x) / np.exp(x).sum())[None]
    model = parse("float[2, 3] x", "y = local.new(x)", functions=functions)
    assert_same(result(model, x=x), {"y": whole / whole.sum(-1, keepdims=True)})


def test_overloads_are_told_apart():
    functions = function(19, "f (a) => (b) {b = Neg(a)}") + function(
        19, "f (a) => (a, b) {b = Abs(a)}"
    )
    model = parse("float[4] x", "t = local.f(x) y, z = local.f(t)", 19, functions, "y z")
    model.functions[1].overload = model.graph.node[1].overload = "second"
    x = random((4,))
    assert_same(result(model, x=x), {"y": -x, "z": abs(x)})


def test_unnamed_sizes_are_equal_only_where_a_node_needs_it(one_target):
    body = "m = ReduceMean(b, axes) t = Add(a, m) y = Mul(t, c) z = Concat<axis=1>(d, e, b)"
    inputs = ", ".join(f"float[?, 3] {name}" for name in "abcde")
    model = parse(inputs, body, outputs="y z", axes=[0])
    given = {name: random((5 if name in "ac" else 2, 3), seed=ord(name)) for name in "abcde"}
    check(model, given, target=one_target)
    with pytest.raises(rf.Error, match="batch = 4, but another array has 5"):
        result(model, **given | {"c": random((4, 3))})


@pytest.mark.parametrize(("body", "rows"), [("y = Add(a, b)", 5), ("y = Gemm<transB=1>(a, c)", 2)])
def test_an_unnamed_size_beside_one_called_batch(body, rows):
    model = parse("float[?, 3] a, float[batch, 3] b", body, c=random((2, 3)))
    check(model, {"a": random((5, 3)), "b": random((rows, 3), seed=1)})


def test_unnamed_sizes_that_meet_in_shape_arithmetic():
    body = "s = Shape(a) t = Shape(b) u = Max(s, t) y = ConstantOfShape(u)"
    check(parse("float[?, 3] a, float[?, 2] b", body), {"a": random((4, 3)), "b": random((4, 2))})


X, B = random((2, 3, 3)), random((3,), seed=1)
OLD_FORMS = [
    (6, "y = Sub<broadcast=1, axis=1>(x, b)", X - B[:, None]),
    (6, "y = Div<broadcast=1>(x, b)", X / B),
    (1, "y = Greater<broadcast=1, axis=1>(x, b)", B[:, None] < X),
    (1, "y = Mul<broadcast=1, axis=-2, consumed_inputs=[0, 0]>(x, b)", X * B[:, None]),
    (6, "y = PRelu(x, b)", np.where(X < 0, X * B[:, None], X)),
    (7, "y = PRelu(x, b)", np.where(X < 0, X * B, X)),
    (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
    (1, "y = Reshape<shape=[0, -1]>(x)", X.reshape(2, 9)),
    (6, "y = Dropout<is_test=1>(x)", X),
    (7, "t, y = Dropout(x)", np.ones_like(X)),
    (8, "y = Softmax(x)", np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)),
    (2, "y = Pad<pads=[0, 0, 0, 0, 0, 1]>(x)", np.pad(X, [(0, 0), (0, 0), (0, 1)])),
]


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(("opset", "body", "expected"), OLD_FORMS, ids=[it[1] for it in OLD_FORMS])
def test_old_opsets_keep_their_meaning(opset, body, expected, folded):
    if folded:
        actual = result(parse("", body, opset, x=X, b=B))
    else:
        actual = result(parse("float[n, 3, 3] x, float[3] b", body, opset), x=X, b=B)
    assert_same(actual, {"y": expected})


@pytest.mark.parametrize(
    ("opset", "call", "shape"),
    [
        (7, "y = BatchNormalization<spatial=0>", (3, 3)),
        (7, "y = BatchNormalization", (3,)),
        (9, "y, m, v, sm, sv = BatchNormalization", (3,)),
    ],
)
def test_old_batch_norms(opset, call, shape):
    constants = {name: abs(random(shape, seed=ord(name))) + 0.5 for name in "abcd"}
    check(parse("float[2, 3, 3] x", f"{call}(x, a, b, c, d)", opset, **constants), {"x": X})


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (19, "y = Relu<alpha=0.1>(x)", "no attribute 'alpha' in opset 19"),
        (7, "y = Add<broadcast=1, axis=1>(x, b)", "no attribute"),
        (18, "y = ReduceMean<axes=[0]>(x)", "no attribute 'axes'"),
        (19, "y = Neg<axis=0>(b)", "no attribute 'axis'"),
        (19, "y = MaxPool(x)", "lacks the attribute 'kernel_shape'"),
        (19, "y = Add(x)", "first 2 inputs"),
        (6, "y = Add<broadcast=1, axis=3>(x, b)", "does not fit"),
        (6, "y = Dropout<is_test=0>(x)", "training mode of opset 6"),
        (1, "y = Tile(x, b, b)", "opset 1"),
        (6, "y = Upsample<height_scale=2.0, width_scale=2.0>(x)", "opset 6"),
        (999, "y = Relu(x)", "opset 999"),
        (19, 'y = MaxPool<kernel_shape=[2], auto_pad="SAME">(x)', "auto_pad"),
        (19, "y = Conv<kernel_shape=[2]>(x, x)", "kernel_shape"),
        (19, 'y = Pad<mode="symmetric">(x, pads)', "mode"),
        (11, "y = ReduceSum<axes=[3]>(x)", "out of range"),
        (11, "y = Squeeze<axes=[1]>(x)", "size of 1"),
        (19, "y = Gather(x, pads)", "out of range"),
        (19, "y, z = Split<num_outputs=3>(x)", "num_outputs"),
        (19, "y = Relu(z) z = Relu(y)", "cycle"),
        (19, "y = Relu(x) y = Neg(x)", "two nodes"),
        (19, "y = Relu(z)", "nothing in the model gives 'z'"),
        (19, "y = local.f(x)", "calls itself"),
        (19, "y = Reshape(b, pads)", "cannot be folded"),
    ],
)
def test_refusals_name_their_cause(opset, body, message):
    functions = function(opset, "f (a) => (b) {b = local.f(a)}")
    model = parse("float[2, 3, 3] x", body, opset, functions, b=B, pads=[0, 0, 2, 0, 0, 1])
    with pytest.raises(rf.Error, match=message):
        rf.from_onnx(model)


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (9, "Unsqueeze<axes=[3, 0]>(x)"),
        (13, "Squeeze(x, none)"),
        (13, "Slice(x, before, far, last, last)"),
        (13, "Celu<alpha=-0.5>(x)"),
        (13, "LRN<size=3>(x)"),
        (13, "Sign(odd)"),
        (10, "Clip<min=0.0>(odd)"),
        (13, "Pow(whole, last)"),
        (18, "ReduceL2(whole)"),
        (19, 'MaxPool<kernel_shape=[2, 2], strides=[2, 2], auto_pad="VALID", ceil_mode=1>(x)'),
    ],
)
def test_corners_of_ops_mean_the_same_on_constants(opset, call, folded):
    x, odd = random((1, 4, 3, 5)), np.float32([np.nan, -np.inf, np.inf, 2])
    data = {"x": x, "odd": odd, "whole": np.int32([-1, 2**25 + 1, 1])}
    constants = {"none": np.zeros(0, np.int64), "before": [-9], "far": [-99], "last": [-1]}
    if folded:
        check(parse("", f"y = {call}", opset, **constants, **data), {})
    else:
        inputs = "float[1, 4, 3, 5] x, float[4] odd, int32[3] whole"
        check(parse(inputs, f"y = {call}", opset, **constants), data)


def test_an_old_hardmax_is_folded_over_all_later_axes():
    check(parse("", "y = Hardmax(x)", 11, x=X), {})


def test_what_onnx_runtime_writes_beyond_the_standard():
    model = parse("float[2, 3, 3] x", "y = LayerNormalization(x, b)", 12, b=B)
    model.graph.node[0].attribute.append(helper.make_attribute("__origin", "fused"))
    check(model, {"x": X})


def test_max_pool_indices_never_choose_the_padding(one_target):
    body = "y, z = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(x)"
    x = np.full((2, 1, 3, 3), -np.inf, np.float32)
    indices = np.array([0, 1, 3, 4]).reshape(2, 2) + np.array([0, 9]).reshape(2, 1, 1, 1)
    program = rf.compile(
        rf.from_onnx(parse("float[n, 1, 3, 3] x", body, outputs="y z")), one_target
    )
    assert_same(run(program, {"x": x}), {"y": x[..., :2, :2], "z": indices})
