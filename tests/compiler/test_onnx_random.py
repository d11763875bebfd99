"""Seeded models with open sizes and shape arithmetic: each is right at every size, or refused."""

import functools
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import rockfuse as rf
from onnx_checks import assert_same, onnx_runtime
from support import run

INVALID = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException)
END = 2**63 - 1


class Model:
    """`x` is (n, k) or (k, n), with k open or 4. `w` is (m, 2). A size is a list of one int64."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.constants = [], []
        self.axis, self.bound = self.pick(0, 0, 1), self.pick(6, 8, 12, 64)
        self.has_open_k, self.has_default_bounds = self.pick(0, 1, 1), self.pick(False, True)
        self.size_of_x = self.op("Gather", self.op("Shape", "x"), [self.axis])
        uses = [getattr(self, name) for name in dir(self) if name.startswith("use_")]
        self.nodes.append(helper.make_node("Identity", [self.pick(*uses)()], ["y"]))
        if self.pick(False, True):
            self.random.shuffle(self.nodes)

    def pick(self, *options):
        return self.random.choice(options)

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        results = [f"v{len(self.nodes)}_{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return self.pick(*results)

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def join(self, *parts):
        return self.op("Concat", *parts, axis=0)

    def along(self, own, other):
        """A list with an entry for each axis of `x`."""
        return self.join(own, other) if self.axis == 0 else self.join(other, own)

    def number(self):
        return [self.pick(-3, -1, 0, 1, 1, 2, 2, 3, 4, 8, self.bound, self.bound + 1, 512)]

    def size(self, depth=None):
        depth = self.pick(0, 1, 1, 2, 3) if depth is None else depth
        if not depth:
            if self.random.random() < 0.7:
                return self.size_of_x
            other = self.op("Gather", self.op("Shape", "x"), [1 - self.axis])
            return self.pick(other, self.op("Shape", "w", end=1), self.constant(self.number()))
        forms = [getattr(self, name) for name in dir(self) if name.startswith("form_")]
        other = self.size(depth - 1) if self.random.random() < 0.3 else self.number()
        return self.pick(*forms)(self.size(depth - 1), other)

    def form_arithmetic(self, a, b):
        kind = self.pick("Add", "Sub", "Mul", "Min", "Max")
        return self.op(kind, *self.random.sample([a, b], 2))

    def form_division(self, a, _):
        divisor = self.pick([1], [2], [4], [-2], [100], self.size_of_x)
        kind, fmod = self.pick(("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1}))
        return self.op(kind, self.op("Mul", a, [self.pick(1, 2, 4, -4)]), divisor, **fmod)

    def form_there_and_back(self, a, _):
        there, back = self.pick(("Add", "Sub"), ("Mul", "Div"), ("Div", "Mul"), ("Sub", "Add"))
        by = self.pick([2], [3], [4], self.size_of_x)
        return self.op(back, self.op(there, a, by), by)

    def form_choice(self, a, b):
        kind = self.pick("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
        condition = self.op(kind, a, b)
        if self.random.random() < 0.3:
            second = self.op("Not", self.op("Less", a, self.number()))
            condition = self.op(self.pick("And", "Or", "Xor"), condition, second)
        return self.op("Where", condition, *self.random.sample([a, self.number()], 2))

    def form_float(self, a, _):
        scale = [self.pick(0.5, 1.0, 1.5, 2.0, 0.25, 3.0, 0.7, 1 / 3, 1.3, 0.6)]
        real = self.op(self.pick("Mul", "Div"), self.op("Cast", a, to=TensorProto.FLOAT), scale)
        if self.random.random() < 0.3:
            real = self.op(self.pick("Add", "Sub"), real, [self.pick(1.0, 2.0, 0.5)])
        rounded = self.op(self.pick("Floor", "Ceil", "Round", "Identity"), real)
        return self.op("Cast", rounded, to=TensorProto.INT64)

    def form_narrow(self, a, _):
        to = self.pick(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.BOOL)
        return self.op("Cast", self.op("Cast", a, to=to), to=TensorProto.INT64)

    def form_unary(self, a, _):
        if self.pick(False, True):
            return self.op("Clip", a, self.pick("", 0, 2), self.pick("", 5, 512))
        return self.op(self.pick("Abs", "Neg", "Sign"), a)

    def form_list(self, a, b):
        listed = self.op(self.pick("Add", "Mul", "Div"), self.join(a, [6], b), [self.pick(1, 2)])
        if self.pick(False, True):
            return self.op(self.pick("ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"), listed)
        moved = self.op("ScatterND", listed, [[self.pick(0, 1, 2)]], a)
        return self.op("Slice", moved, [self.pick(0, 1, -1)], [END], [0], [3])

    def use_value(self):
        real = self.op("Cast", self.size(), to=TensorProto.FLOAT)
        return self.op(self.pick("Add", "Mul"), "x", real)

    def use_output(self):
        return self.join(self.size(), [7], self.op("Unsqueeze", self.op("Size", "x"), [0]))

    def use_reshape(self):
        return self.op("Reshape", "x", self.along(self.size(), [self.pick(-1, -1, 0, 4, 2)]))

    def use_slice(self):
        start, end = self.pick([0], [0], [-1], self.size()), self.pick([END], [-END], self.size())
        return self.op("Slice", "x", start, end, [self.axis], [self.pick(1, 1, 1, -1, 2)])

    def use_table(self):
        table = np.arange(self.pick(5, self.bound, 2 * self.bound), dtype=np.float32)
        return self.op("Slice", table, self.pick([0], [0], [1], self.size()), self.size())

    def use_gather(self):
        last = self.op("Sub", self.size_of_x, [1])
        index = self.pick([0], [-1], last, self.op("Mod", self.size(), self.size_of_x))
        return self.op("Gather", "x", self.op("Squeeze", index), axis=self.axis)

    def use_pad(self):
        ends = [self.along(self.pick([0], [0], [1], self.size()), [self.pick(0, 1)]) for _ in "ab"]
        mode = self.pick("constant", "edge", "reflect", "wrap")
        return self.op("Pad", "x", self.join(*ends), mode=mode)

    def use_fill(self):
        shape = self.join(self.size(), [2])
        return self.pick(self.op("ConstantOfShape", shape), self.op("Expand", [1.0, 2.0], shape))

    def use_range(self):
        start, limit = (self.op("Squeeze", end) for end in (self.pick([0], [1]), self.size()))
        ends = self.pick((start, limit, 1), (start, limit, 2), (limit, start, -1))
        return self.op("Range", *ends)

    def use_tile(self):
        source = self.pick("x", self.op("ReduceSum", "x", [self.axis]))
        return self.op("Tile", source, self.along(self.pick([1], self.size()), [self.pick(1, 2)]))

    def use_split(self):
        if self.pick(False, True):
            return self.op("Split", "x", outputs=2, num_outputs=2, axis=self.pick(0, 1))
        first = self.size()
        parts = self.join(first, self.op("Sub", self.size_of_x, first))
        return self.op("Split", "x", parts, outputs=2, axis=self.axis)

    def use_resize(self):
        attributes = {
            "mode": self.pick("nearest", "nearest", "linear"),
            "nearest_mode": self.pick("floor", "ceil", "round_prefer_floor"),
            "coordinate_transformation_mode": self.pick(
                "asymmetric", "half_pixel", "align_corners"
            ),
        }
        if self.pick(False, True):
            return self.op(
                "Resize",
                "x",
                "",
                "",
                self.along(self.size(), self.pick([6], self.size())),
                **attributes,
            )
        scales = self.along([self.pick(1.0, 2.0, 3.0, 0.5, 1.5)], [self.pick(1.0, 2.0)])
        return self.op("Resize", "x", "", scales, **attributes)

    def use_whole_axis(self):
        kind = self.pick(
            "ReduceMean", "ArgMax", "CumSum", "Softmax", "Squeeze", "Flatten", "Concat"
        )
        given = {"ReduceMean": [[self.axis]], "CumSum": [self.axis], "Concat": ["x"]}.get(kind, [])
        has_axis = kind not in ("ReduceMean", "CumSum", "Squeeze")
        return self.op(kind, "x", *given, **{"axis": self.axis} if has_axis else {})

    def image(self):
        """`x` as a batch of m images with two channels."""
        return self.op("Mul", self.op("Unsqueeze", "w", [2, 3]), "x")

    def window(self):
        taps = [self.pick(1, 2, 3, 4) for _ in "hw"]
        attributes = {"kernel_shape": taps, "strides": [self.pick(1, 2, 3) for _ in "hw"]}
        if self.pick(False, True):
            return attributes | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        return attributes | {"pads": [self.random.randrange(size) for size in taps * 2]}

    def use_pool(self):
        kind, window = self.pick("MaxPool", "AveragePool"), self.window()
        if window.get("auto_pad", "").startswith("SAME"):
            # Where windows leave gaps, ONNX Runtime shifts them by a negative padding.
            window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
        else:
            window["ceil_mode"] = self.pick(0, 1)
        if kind == "AveragePool":
            return self.op(kind, self.image(), count_include_pad=self.pick(0, 1), **window)
        return self.op(kind, self.image(), outputs=2, **window)

    def use_convolution(self):
        kind, window = self.pick("Conv", "ConvTranspose"), self.window()
        if "auto_pad" in window:
            window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
        return self.op(kind, self.image(), self.weights(2, 2, *window["kernel_shape"]), **window)

    def weights(self, *shape):
        return np.random.default_rng(0).normal(size=shape) / 2

    def use_blocks(self):
        blocks = self.op("SpaceToDepth", self.image(), blocksize=2)
        return self.pick(blocks, self.op("DepthToSpace", blocks, blocksize=2, mode="CRD"))

    def use_recurrence(self):
        kind, gates = self.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        direction = self.pick("forward", "reverse", "bidirectional")
        count = 1 + (direction == "bidirectional")
        steps = self.op(
            "Transpose", self.op("ReduceMean", self.image(), [3], keepdims=0), perm=[2, 0, 1]
        )
        state = self.op("Expand", [0.5], self.join([count], self.op("Shape", "w", end=1), [3]))
        weights = [self.weights(count, 3 * gates, size) for size in (2, 3)]
        given = [steps, *weights, "", "", self.pick("", state)]
        return self.op(kind, *given, outputs=2, hidden_size=3, direction=direction)

    def use_joined(self):
        column = self.op("Flatten", "w", axis=2)
        joined = self.op("Concat", column, self.op("Reshape", "x", [-1, 1]), column, axis=0)
        return self.op("Slice", joined, self.pick([0], self.size()), self.pick([-1], self.size()))

    def use_matrix(self):
        if self.pick(False, True):
            return self.op("Trilu", "x", self.op("Squeeze", self.size()), upper=self.pick(0, 1))
        last = self.op("Unsqueeze", self.op("Sub", self.op("Shape", "x"), [1]), [0])
        return self.op("GatherND", "x", self.op("Concat", last, [[0, -1]], axis=0))

    def shapes(self, n, m, k):
        k = k if self.has_open_k else 4
        return {"x": (n, k) if self.axis == 0 else (k, n), "w": (m, 2)}

    def proto(self):
        """Without the nodes that were drawn and then not used."""
        needed = {"y"}
        for _ in self.nodes:
            live = [node for node in self.nodes if needed.intersection(node.output)]
            needed.update(name for node in live for name in node.input)
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in self.shapes("n", "m", "k").items()
        ]
        outputs = [helper.make_empty_tensor_value_info("y")]
        constants = [tensor for tensor in self.constants if tensor.name in needed]
        graph = helper.make_graph(live, "drawn", inputs, outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])


def outcomes(seed, target):
    """For each call that ONNX Runtime takes: True if it was compared, and else the refusal."""
    model = Model(seed)
    proto, bound = model.proto(), model.bound
    dims = model.shapes(rf.Dim("n", bound), rf.Dim("m", 5), rf.Dim("k", 9))
    try:
        expected = onnx_runtime(proto)
    except INVALID:
        return
    imported = functools.cache(
        lambda: rf.from_onnx(proto, {} if model.has_default_bounds else dims)
    )
    compiled = functools.cache(lambda: rf.compile(imported(), target))
    calls = [
        (1, 1, 1),
        (2, 5, 4),
        (3, 3, 7),
        (4, 1, 2),
        (5, 2, 4),
        (bound - 1, 4, 9),
        (bound, 5, 6),
    ]
    for sizes in calls:
        rng = np.random.default_rng(sizes)
        shapes = model.shapes(*sizes)
        inputs = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
        try:
            wanted = expected(inputs)
        except INVALID:
            continue
        try:
            actual = rf.reference(imported(), inputs)
        except rf.Error as error:
            yield f"seed {seed}, {sizes}: {error}"
            continue
        try:
            assert_same(run(compiled(), inputs) if target else actual, wanted)
        except Exception as error:
            error.add_note(f"seed {seed}, n, m, k = {sizes}\n{onnx.printer.to_text(proto)}")
            raise
        yield True


def check(seeds, target, share):
    found = [outcome for seed in seeds for outcome in outcomes(seed, target)]
    refusals = [outcome for outcome in found if outcome is not True]
    assert len(found) > 4 * len(seeds)
    assert len(refusals) <= (1 - share) * len(found), refusals


def blocks(quick, total, each):
    for number in range(total):
        marks = [] if number < quick else pytest.mark.slow
        yield pytest.param(range(number * each, (number + 1) * each), marks=marks, id=str(number))


@pytest.mark.parametrize("seeds", list(blocks(1, 30, 200)))
def test_drawn_models_are_right_or_refused(seeds):
    check(seeds, None, 0.9)


@pytest.mark.parametrize("seeds", list(blocks(1, 15, 16)))
def test_compiled_drawn_models_are_right_or_refused(seeds, one_target):
    check([10_000 + seed for seed in seeds], one_target, 0.7)
