import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import onnx_cases
import rockfuse as rf
from command import rockfuse
from small_networks import Cnn, Speller, UNet, seeded
from support import assert_close, random, run

RUNNABLE = [it for it in onnx_cases.cases() if not onnx_cases.exclusion(it)]
ALWAYS = {"Conv", "ConvTranspose", "ConvInteger", "LSTM", "GRU", "RNN"}
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def op_of(case):
    return case.model.graph.node[0].op_type


def node_cases():
    """Every case of the central ops and one of each other op are quick."""
    last = {op_of(it): it.name for it in RUNNABLE}
    for case in RUNNABLE:
        quick = op_of(case) in ALWAYS or last[op_of(case)] == case.name
        yield pytest.param(case, id=case.name, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize("case", list(node_cases()))
def test_onnx_node_case(case):
    onnx_cases.check(case)


def test_no_case_of_a_central_op_is_left_out():
    assert not [it for it in onnx_cases.cases() if op_of(it) in ALWAYS and it not in RUNNABLE]


@pytest.mark.slow
@pytest.mark.parametrize("path", LIGHT, ids=lambda it: it.stem)
def test_light_model_gives_its_stored_output(path, one_target):
    """With the input and the tolerance of ONNX's own runner."""
    program = rf.compile(rf.from_onnx(path), one_target)
    assert not any(it.resources.spilled_registers for it in program.kernels)
    (port,) = program.inputs
    count = np.prod(port.shape)
    (actual,) = run(program, {port.name: np.arange(count).reshape(port.shape) / count}).values()
    stored = onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))
    rtol = 2e-3 if "densenet" in path.stem else 1e-3
    np.testing.assert_allclose(actual, onnx.numpy_helper.to_array(stored), rtol, 1e-7, strict=True)


def export(module, x, path, dynamo, open_axis=None, **options):
    if open_axis is not None:
        name = ["batch", "steps"][isinstance(module, Speller)]
        options |= (
            {"dynamic_shapes": [{open_axis: torch.export.Dim(name)}]}
            if dynamo
            else {"dynamic_axes": {"x": {open_axis: name}}}
        )
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(module, (x,), path, dynamo=dynamo, verbose=False, **names, **options)
    return path


def check(program, module, x):
    with torch.no_grad():
        assert_close(run(program, {"x": x.numpy()})["y"], module(x), 1e-5)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", [Cnn, UNet, Speller])
def test_exported_model_matches_pytorch(kind, dynamo, one_target, tmp_path):
    module, x = seeded(kind).eval(), torch.tensor(random(kind.SHAPE))
    graph = rf.from_onnx(export(module, x, tmp_path / "a model.onnx", dynamo))
    check(rf.compile(graph, one_target), module, x)


@pytest.mark.parametrize("opset", [9, 11])
def test_old_opsets(opset, one_target, tmp_path):
    module, x = seeded(Cnn).eval(), torch.tensor(random(Cnn.SHAPE))
    graph = rf.from_onnx(export(module, x, tmp_path / "m.onnx", False, opset_version=opset))
    check(rf.compile(graph, one_target), module, x)


@pytest.mark.parametrize("dynamo", [False, True])
def test_one_program_serves_every_batch(dynamo, one_target, tmp_path):
    module = seeded(Cnn).eval().to(memory_format=torch.channels_last)
    x = torch.tensor(random((64, *Cnn.SHAPE[1:])))
    graph = rf.from_onnx(export(module, x[:2], tmp_path / "m.onnx", dynamo, open_axis=0))
    program = rf.compile(graph, one_target)
    for batch in (1, 7, 64):
        check(program, module, x[:batch])


def test_one_program_serves_every_length(one_target, tmp_path):
    module, x = seeded(Speller).eval(), torch.tensor(random((40, *Speller.SHAPE[1:])))
    graph = rf.from_onnx(export(module, x[:5], tmp_path / "m.onnx", False, open_axis=0))
    program = rf.compile(graph, one_target)
    for steps in (1, 40):
        check(program, module, x[:steps])


def test_rounded_up_average_keeps_pytorchs_divisor(one_target, tmp_path):
    module, x = nn.AvgPool2d(3, 2, 1, ceil_mode=True), torch.tensor(random((1, 2, 6, 6)))
    graph = rf.from_onnx(export(module, x, tmp_path / "m.onnx", False))
    check(rf.compile(graph, one_target), module, x)


def model_of(nodes, shape, initializers=()):
    x, y = (helper.make_tensor_value_info(it, onnx.TensorProto.FLOAT, shape) for it in "xy")
    return helper.make_model(helper.make_graph(nodes, "test", [x], [y], initializers))


def test_external_data_is_read_from_beside_the_model(tmp_path):
    w, x, path = random((64, 64)), random((64, 64), seed=1), tmp_path / "m.onnx"
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = model_of(nodes, (64, 64), [onnx.numpy_helper.from_array(w, "w")])
    onnx.save(model, path, save_as_external_data=True, location="the weights")
    assert_close(rf.reference(rf.from_onnx(path), {"x": x})["y"], x.astype(np.float64) @ w)
    (tmp_path / "the weights").unlink()
    with pytest.raises(rf.Error, match="the weights"):
        rf.from_onnx(path)


def test_a_constant_folds_by_the_rules_of_its_own_opset():
    w, x = random((3,)), random((3, 2), seed=1)
    nodes = [helper.make_node("Unsqueeze", ["w"], ["column"], axes=[1])]
    nodes.append(helper.make_node("Mul", ["x", "column"], ["y"]))
    model = model_of(nodes, (3, 2), [onnx.numpy_helper.from_array(w, "w")])
    model.opset_import[0].version = 9
    assert_close(rf.reference(rf.from_onnx(model), {"x": x})["y"], x * w[:, None], 1e-7)


def test_one_error_lists_all_unsupported_ops():
    steps = [("Det", "x", "a"), ("Relu", "a", "b"), ("Unique", "b", "c"), ("Det", "c", "y")]
    nodes = [helper.make_node(op, [source], [result]) for op, source, result in steps]
    with pytest.raises(rf.Error, match=r"supported: Det \(2\), Unique \(1\)\n.*mask.*\n.*cut"):
        rf.from_onnx(model_of(nodes, (2, 2)))


def test_the_command_line_takes_open_sizes(tmp_path):
    path, out = tmp_path / "m.onnx", tmp_path / "m.rfp"
    onnx.save(model_of([helper.make_node("Relu", ["x"], ["y"])], ("n", 3, "w")), path)

    def compiled(*shapes):
        rockfuse("compile", path, "-o", out, *(f"--input-shape={shape}" for shape in shapes))
        return [
            tuple(size.values()) for size in rockfuse("inspect", out, "--json").json["open_sizes"]
        ]

    assert compiled() == [("n", 1, 2**16, 1, 1), ("w", 1, 2**14, 1, 512)]
    assert compiled("x=..8x3x5") == [("up to 8", 1, 8, 1, 8)]
    assert compiled("x=..8x3x..8") == [("n", 1, 8, 1, 8), ("w", 1, 8, 1, 8)]
    assert compiled("x=?,3,32..4096/8@64") == [("n", 1, 2**16, 1, 1), ("w", 32, 4096, 8, 64)]
    assert compiled("n=2", "w=0..") == [("w", 0, 2**14, 1, 512)]
    for shape, message in [
        ("x=1x4x5", "does not fit"),
        ("x=1x3x9..4", "min must be"),
        ("x=1x3x..9@4/2", "MIN..MAX/MULTIPLE@TYPICAL"),
        ("x=1x3xw", "NAME=1x3x224x224"),
        ("width=8", "unknown input"),
        ("w=8x8", "one size"),
    ]:
        assert message in rockfuse("compile", path, "--input-shape", shape, status=2).err
    path.write_bytes(path.read_bytes()[:-9])
    assert "no whole ONNX model" in rockfuse("compile", path, status=2).err
