"""ONNX's own node tests, sorted into those that must pass and those that are left out, with why.

Run this file to count them.
"""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from rockfuse.onnx import backend, control_flow
from rockfuse.onnx.importer import CONVERTERS

OPS = {*CONVERTERS, *control_flow.OPS}
TYPES = {
    getattr(onnx.TensorProto, it)
    for it in "FLOAT FLOAT16 BFLOAT16 INT8 UINT8 INT32 INT64 BOOL".split()
    + "FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ".split()
}
# Their reference rounds each step to float16. A test of attention holds them against float64.
ROUNDED_AT_EACH_STEP = ["test_attention_4d_fp16", "test_attention_4d_causal_fp16"]
# The noise is above the cases' own tolerance. Other tests hold the transforms against float64.
NOISY_ZEROS = ["test_dft_inverse", "test_dft_inverse_opset19"]


def exclusion(case):
    graph = case.model.graph
    terminals = [it.type for it in (*graph.input, *graph.output)]
    if not all(it.HasField("tensor_type") for it in terminals):
        return "a sequence or an optional value"
    if not TYPES.issuperset(it.tensor_type.elem_type for it in terminals):
        return "another element type"
    drops = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
    if drops or graph.node[0].op_type == "Bernoulli":
        return "masks from NumPy's random generator"
    if case.name in ROUNDED_AT_EACH_STEP:
        return "attention that was rounded to float16 at each step"
    if case.name in NOISY_ZEROS:
        return "a transform whose expected zeros hold float32 noise"
    return ""


@cache
def cases():
    """Every test of one node whose op is supported."""
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    return [
        it
        for it in found
        if len(it.model.graph.node) == 1
        and it.model.graph.node[0].op_type in OPS
        and "_expanded" not in it.name
    ]


def check(case, device="sim"):
    def arrays(values):
        return [
            numpy_helper.to_array(it) if isinstance(it, onnx.TensorProto) else np.asarray(it)
            for it in values
        ]

    prepared = backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for actual, expected in zip(prepared.run(arrays(inputs)), arrays(outputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
            # The runner that comes with ONNX is as lenient with bfloat16.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            pair = (it.astype(np.float64) for it in (actual, expected))
            np.testing.assert_allclose(*pair, rtol=rtol, atol=case.atol, err_msg=case.name)


if __name__ == "__main__":
    print(len(OPS), "ops;", Counter(exclusion(it) or "run" for it in cases()))
