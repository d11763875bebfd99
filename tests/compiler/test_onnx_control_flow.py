"""Sizes that depend on data, and If, Loop and Scan, beside ONNX Runtime."""

import numpy as np
import pytest

import rockfuse as rf
from onnx_checks import check, parse
from rockfuse.graph.partition import partition
from rockfuse_runtime import host_steps
from support import random

BIGGEST = 2**63 - 1


@pytest.fixture(params=["reference", "compiled"])
def chip(request, one_target):
    return one_target if request.param == "compiled" else None


def steps_of(model, kind):
    network = rf.from_onnx(model).network()
    steps = host_steps.nested(partition(network)[1].steps if network.host_nodes else ())
    return sum(isinstance(step, kind) for step in steps)


def scalar(number, dtype=np.int64):
    return np.array(number, dtype)


def test_durations_are_expanded_as_a_synthesizer_does(chip):
    body = """d = Ceil(x) ends = CumSum(d, zero) total = ReduceSum<keepdims = 0>(d)
        n = Cast<to = 7>(total) frames = Range(zero, n, one)
        m = Shape(frames) r = Cast<to = 1>(m)
        f = Range(real_zero, r, real_one)
        column = Unsqueeze(ends, last) before = Less(f, column) path = Cast<to = 1>(before)
        s = MatMul(x, path) shape = Shape(s) wide = Concat<axis = 0>(two, shape)
        y = Expand(s, wide)"""
    constants = {"zero": 0, "one": 1, "real_zero": 0.0, "real_one": 1.0, "last": [1], "two": [2]}
    model = parse("float[n] x", body, **constants)
    check(model, *({"x": abs(random((n,))) * 3} for n in (1, 7, 60)), target=chip)
    assert steps_of(model, host_steps.Read) == 1


@pytest.mark.parametrize("dtype", ["int32", "float"])
def test_ranges(dtype, chip):
    model = parse(f"{dtype} a, {dtype} b, {dtype} c", "y = Range(a, b, c)")
    cases = [(0, 5, 1), (10, -3, -4), (3, 3, 1), (5, 0, 2), (-7, 8, 5), (0.5, 99.7, 1.25)]
    kind = np.float32 if dtype == "float" else np.int32
    calls = ({k: scalar(v, kind) for k, v in zip("abc", case, strict=True)} for case in cases)
    check(model, *calls, target=chip)
    for bad in [(0, 5, 0), (0, 2**30, 1)]:
        with pytest.raises(rf.Error, match="takes length from 0 to"):
            inputs = {k: scalar(v, kind) for k, v in zip("abc", bad, strict=True)}
            rf.reference(rf.from_onnx(model), inputs)


@pytest.mark.parametrize("step", [1, 3, -2])
def test_slices_with_computed_ends(step, chip):
    body = """starts = Concat<axis = 0>(one, a) ends = Concat<axis = 0>(three, b)
        y = Slice(x, starts, ends, axes, steps) z = Slice(x, zero, b, one)"""
    constants = {"zero": [0], "one": [1], "three": [3], "axes": [0, -1], "steps": [1, step]}
    model = parse("float[4, n] x, int64[1] a, int64[1] b", body, outputs="y z", **constants)
    ends = [(0, 4), (2, 100), (-3, -1), (5, 2), (-100, 3), (100, -100), (3, -BIGGEST), (-1, 0)]
    calls = (
        {"x": random((4, n)), "a": scalar([a]), "b": scalar([b])} for n in (1, 9) for a, b in ends
    )
    check(model, *calls, target=chip)
    assert steps_of(model, host_steps.Read) == 2


def test_sizes_from_data_are_read_once_and_leave_fixed_ones_fixed(chip):
    body = """k = ReduceMax(counts) shape = Concat<axis = 0>(k, rest)
        flat = Tile(x, k) a = Reshape(flat, shape) b = ConstantOfShape(shape2) y = Add(a, b)
        shape2 = Shape(a) top, at = TopK(flat, k)"""
    model = parse("float[6] x, int64[m] counts", body, outputs="y top", rest=[-1, 3])
    calls = ({"x": random((6,)), "counts": np.array(own)} for own in ([1], [2, 5, 3]))
    check(model, *calls, target=chip)
    graph = rf.from_onnx(model)
    assert graph.nodes[graph.network().outputs[0].node].shape[-1] == 3
    with pytest.raises(rf.Error, match="size = -2, but the program takes"):
        rf.reference(graph, {"x": random((6,)), "counts": np.array([-2])})


def test_nonzero_and_compress(chip):
    body = """mask = Greater(x, zero) y = NonZero(mask) first = Gather(mask, start)
        z = Compress<axis = 1>(x, first) flat = Compress(x, first)"""
    model = parse("float[b, n] x", body, outputs="y z flat", zero=0.0, start=0)
    calls = [{"x": random(shape)} for shape in [(1, 1), (3, 40)]]
    check(model, *calls, {"x": -np.ones((2, 3), "f")}, target=chip)


def branching(condition):
    body = f"""r = Relu(x) {condition} y, z = If(c) <
        then_branch = a () => (float[] t, float[] u) {{ t = Concat<axis = 0>(r, x) u = Exp(r) }},
        else_branch = b () => (float[] t, float[] u) {{ t = Neg(r) u = Identity(x) }}>"""
    return parse("float[n] x", body, outputs="y z", zero=0.0, three=[3])


@pytest.mark.parametrize(
    ("condition", "reads"),
    [
        ("s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)", 1),
        ("s = Shape(x) c = Greater(s, three)", 0),
    ],
)
def test_both_branches_serve_in_one_program(condition, reads, chip):
    model, x = branching(condition), abs(random((9,)))
    check(model, {"x": x}, {"x": -x[:2]}, {"x": x[:3]}, {"x": -x}, target=chip)
    assert (steps_of(model, host_steps.Branch), steps_of(model, host_steps.Read)) == (1, reads)


DECODER = """y, tokens, sums = Loop({}, {}, x, none) <body = step (
        int64 i, bool going, float[] h, int64[] past
    ) => (bool more, float[] next, int64[] longer, float[] total) {{
        product = MatMul(h, w) number = Cast<to = 1>(i) shifted = Add(product, number)
        next = Sin(shifted) token = ArgMax<keepdims = 1>(next)
        longer = Concat<axis = 0>(past, token) total = ReduceSum<keepdims = 0>(next) {}
    }}>"""
ALWAYS, UNTIL = "more = Identity(going)", "more = Less(total, limit)"


@pytest.mark.parametrize(
    ("trips", "starts", "ending", "loops"),
    [
        ("four", "yes", ALWAYS, 0),
        ("forty", "yes", ALWAYS, 1),
        ("count", "yes", ALWAYS, 1),
        ("forty", "begins", UNTIL, 1),
        ('""', "yes", UNTIL, 1),
    ],
)
def test_loops(trips, starts, ending, loops, chip):
    body = "begins = Greater(count, nothing) " + DECODER.format(trips, starts, ending)
    constants = {"four": 4, "forty": 40, "nothing": 0, "yes": True, "w": random((5, 5)) / 4}
    constants["none"] = np.zeros(0, np.int64)
    inputs = "float[5] x, int64 count, float limit"
    model = parse(inputs, body, outputs="y tokens sums", **constants)
    calls = (
        {"x": random((5,)), "count": scalar(count), "limit": scalar(limit, np.float32)}
        for count, limit in [(1, -9.0), (6, 3.0), (0, 3.5), (-2, 0.0)]
    )
    check(model, *calls, target=chip)
    assert steps_of(model, host_steps.Loop) == loops


def test_loops_and_branches_nest(chip):
    body = """n = Shape(x) trips = Squeeze(n) y = Loop(trips, yes, zero) <body = outer (
            int64 i, bool going, float[] total) => (bool more, float[] next) {
        more = Identity(going) item = Gather(x, i) c = Greater(item, zero)
        next = If(c) <
            then_branch = a () => (float[] t) {
                t = Loop(i, yes, total) <body = inner (int64 j, bool on, float[] sum)
                    => (bool again, float[] added) { again = Identity(on) added = Add(sum, item) }>
            },
            else_branch = b () => (float[] u) { u = Mul(total, item) }>
    }>"""
    model = parse("float[n] x", body, zero=0.0, yes=True)
    check(model, {"x": random((1,))}, {"x": random((9,))}, target=chip)


@pytest.mark.parametrize("steps", ["4", "n"])
def test_scan(steps, chip):
    body = """y, z = Scan<num_scan_inputs = 2, scan_input_axes = [1, 0],
        scan_input_directions = [0, 1], scan_output_axes = [-1], scan_output_directions = [1],
        body = step (float[] h, float[] a, float[] b) => (float[] next, float[] row) {
            sum = Add(h, a) next = Tanh(sum) row = Mul(next, b)
        }>(start, x, w)"""
    inputs = f"float[3, {steps}] x, float[{steps}, 3] w"
    model = parse(inputs, body, outputs="y z", start=random((3,)))
    lengths = [4] if steps == "4" else [1, 7]
    check(model, *({"x": random((3, n)), "w": random((n, 3))} for n in lengths), target=chip)
    assert steps_of(model, host_steps.Loop) == (steps == "n")
