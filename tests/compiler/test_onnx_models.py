"""Whole models with open axes: one import, and one saved program, for every size."""

import numpy as np
import onnx
import pytest

import rockfuse as rf
from onnx_checks import assert_same, onnx_runtime
from onnx_exports import EXPORTS
from support import run

QUICK = {"unet", "linear"}
CASES = [
    pytest.param(name, dynamo, marks=[] if name in QUICK and not dynamo else pytest.mark.slow)
    for name in EXPORTS
    for dynamo in EXPORTS[name].exporters
]


def saved(graph, target, path):
    rf.compile(graph, target).save(path)
    return rf.load(path, "sim").program


@pytest.mark.parametrize(("name", "dynamo"), CASES)
def test_one_import_serves_every_size(name, dynamo, tmp_path):
    export = EXPORTS[name]
    path = export.write(tmp_path / "m.onnx", dynamo=dynamo)
    graph, expected = rf.from_onnx(path), onnx_runtime(onnx.load(path))
    for inputs in map(export.arrays, export.calls):
        assert_same(rf.reference(graph, inputs), expected(inputs), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dynamo"), CASES)
def test_one_program_serves_every_size(name, dynamo, one_target, tmp_path):
    export = EXPORTS[name]
    path = export.write(tmp_path / "m.onnx", dynamo=dynamo)
    program = saved(rf.from_onnx(path), one_target, tmp_path / "m.rfp")
    expected = onnx_runtime(onnx.load(path))
    for inputs in map(export.arrays, export.calls):
        assert_same(run(program, inputs), expected(inputs), 1e-4)


@pytest.mark.slow
def test_minilm_from_the_hub(one_target, tmp_path):
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    graph, expected = rf.from_onnx(path), onnx_runtime(onnx.load(path))

    def sentences(batch, length):
        rng = np.random.default_rng(length)
        mask = np.arange(length) <= rng.integers(length // 2, length, (batch, 1))
        return {
            "input_ids": rng.integers(30_000, size=mask.shape),
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": rng.integers(2, size=mask.shape),
        }

    assert_same(rf.reference(graph, sentences(1, 512)), expected(sentences(1, 512)), 1e-4)
    program = saved(graph, one_target, tmp_path / "m.rfp")
    for inputs in (sentences(1, 1), sentences(3, 7), sentences(2, 33)):
        assert_same(run(program, inputs), expected(inputs), 1e-4)
    with pytest.raises(rf.Error, match="sequence_length = 513"):
        run(program, sentences(1, 513))
