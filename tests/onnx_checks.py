"""Small ONNX models from text, and their comparison with ONNX Runtime."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import rockfuse as rf
from support import run

onnxruntime.set_default_logger_severity(4)


def parse(inputs, body, opset=19, functions="", outputs="y", **constants):
    """The outputs' types are left for ONNX Runtime to infer. Lists become int64 or float32."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    listed = ", ".join(f"float {name}" for name in outputs.split())
    model = onnx.parser.parse_model(f"{head} net ({inputs}) => ({listed}) {{{body}}} {functions}")
    for output in model.graph.output:
        output.ClearField("type")
    for name, value in constants.items():
        array = np.asarray(value)
        plain = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if plain else array, name)
        )
    return model


def onnx_runtime(model):
    """A function from inputs to outputs. It runs each node as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in model.graph.output]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def assert_same(actual, expected, tolerance=1e-5):
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        if wanted.dtype.kind == "f":
            assert actual[name].dtype in (wanted.dtype, np.float64), name
            np.testing.assert_allclose(actual[name], wanted, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name, strict=True)


def check(model, *calls, shapes=None, target=None, tolerance=1e-5):
    """One import matches ONNX Runtime in each call: by the reference, or compiled for `target`."""
    graph, expected = rf.from_onnx(model, shapes), onnx_runtime(model)
    program = target and rf.compile(graph, target)
    for inputs in calls:
        actual = run(program, inputs) if program else rf.reference(graph, inputs)
        assert_same(actual, expected(inputs), tolerance)
