"""Seeded models with open sizes and shape arithmetic: each is right at every size, or refused."""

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
    """`x` is (n, 4) or (4, n), and `w` is (m, 2). A size is a list of one int64."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.constants = [], []
        self.axis, self.bound = self.pick(0, 0, 1), self.pick(6, 8, 12, 64)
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
            if self.random.random() < 0.8:
                return self.size_of_x
            return self.pick(self.op("Shape", "w", end=1), self.constant(self.number()))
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
        return self.op("Where", self.op(kind, a, b), *self.random.sample([a, self.number()], 2))

    def form_float(self, a, _):
        scale = [self.pick(0.5, 1.0, 1.5, 2.0, 0.25)]
        real = self.op(self.pick("Mul", "Div"), self.op("Cast", a, to=TensorProto.FLOAT), scale)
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
        return self.op("Reshape", "x", self.along(self.size(), [self.pick(-1, -1, 4, 2)]))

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
        return self.op("Pad", "x", self.join(*ends), mode=self.pick("constant", "edge", "reflect"))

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
            return self.op("Resize", "x", "", "", self.along(self.size(), [6]), **attributes)
        scales = self.along([self.pick(1.0, 2.0, 3.0, 0.5, 1.5)], [self.pick(1.0, 2.0)])
        return self.op("Resize", "x", "", scales, **attributes)

    def use_whole_axis(self):
        kind = self.pick(
            "ReduceMean", "ArgMax", "CumSum", "Softmax", "Squeeze", "Flatten", "Concat"
        )
        given = {"ReduceMean": [[self.axis]], "CumSum": [self.axis], "Concat": ["x"]}.get(kind, [])
        has_axis = kind not in ("ReduceMean", "CumSum", "Squeeze")
        return self.op(kind, "x", *given, **{"axis": self.axis} if has_axis else {})

    def shapes(self, n, m):
        return {"x": (n, 4) if self.axis == 0 else (4, n), "w": (m, 2)}

    def proto(self):
        """Without the nodes that were drawn and then not used."""
        needed = {"y"}
        for _ in self.nodes:
            live = [node for node in self.nodes if needed.intersection(node.output)]
            needed.update(name for node in live for name in node.input)
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in self.shapes("n", "m").items()
        ]
        outputs = [helper.make_empty_tensor_value_info("y")]
        constants = [tensor for tensor in self.constants if tensor.name in needed]
        graph = helper.make_graph(live, "drawn", inputs, outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])


def is_compared(seed, target):
    """False if the model is refused, or ONNX Runtime takes it at no size."""
    model = Model(seed)
    proto = model.proto()
    try:
        graph = rf.from_onnx(proto, model.shapes(rf.Dim("n", model.bound), rf.Dim("m", 5)))
        expected = onnx_runtime(proto)
    except (rf.Error, *INVALID):
        return False
    program, compared = target and rf.compile(graph, target), False
    for n, m in [(1, 1), (2, 5), (3, 3), (4, 1), (5, 2), (model.bound - 1, 4), (model.bound, 5)]:
        rng = np.random.default_rng(n)
        inputs = {k: rng.normal(size=it).astype("f") for k, it in model.shapes(n, m).items()}
        try:
            wanted = expected(inputs)
        except INVALID:
            continue
        try:
            assert_same(run(program, inputs) if program else rf.reference(graph, inputs), wanted)
        except AssertionError as error:
            error.add_note(f"seed {seed}, n={n}, m={m}\n{onnx.printer.to_text(proto)}")
            raise
        compared = True
    return compared


def blocks(quick, total, each):
    for number in range(total):
        marks = [] if number < quick else pytest.mark.slow
        yield pytest.param(range(number * each, (number + 1) * each), marks=marks, id=str(number))


@pytest.mark.parametrize("seeds", list(blocks(2, 30, 200)))
def test_drawn_models_are_right_or_refused(seeds):
    assert sum(is_compared(seed, None) for seed in seeds) > 0.45 * len(seeds)


@pytest.mark.parametrize("seeds", list(blocks(1, 15, 16)))
def test_compiled_drawn_models_are_right_or_refused(seeds, one_target):
    assert sum(is_compared(10_000 + seed, one_target) for seed in seeds) >= 0.25 * len(seeds)
