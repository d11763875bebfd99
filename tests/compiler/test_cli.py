import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import demo
import rockfuse as rf
import support
from command import rockfuse
from rockfuse.build.workers.protocol import KERNEL_STAGES, PROGRAM_STAGES
from rockfuse.cli import waiting
from rockfuse.simulator.device import Simulator
from rockfuse.toolchain import code_objects

DEMO = Path(demo.__file__)
IMAGE = support.random((2, 3, 32, 32), "float16")


def test_compile_inspect_and_run(tmp_path):
    program, image, results = (tmp_path / f"a b.{it}" for it in ("rfp", "npy", "npz"))
    rockfuse("compile", DEMO, "--target", "gfx1100", "-o", program)
    assert "conv2d + batch_norm + add + relu" in rockfuse("inspect", program).out
    report = rockfuse("inspect", program, "--json").json
    assert all(it["resources"]["vector_registers"] > 0 for it in report["kernels"])
    ends = [it["offset"] + it["nbytes"] for it in report["memory_plan"]]
    assert (
        max(ends) <= report["workspace_bytes"] < sum(it["nbytes"] for it in report["memory_plan"])
    )

    np.save(image, IMAGE)
    arguments = ["--input", f"image={image}", "--device", "sim"]
    assert "whole program" in rockfuse("run", program, *arguments, "-o", results, "--time").out
    expected = rf.reference(demo.build(), {"image": IMAGE})["logits"]
    support.assert_close(np.load(results)["logits"], expected)
    assert ": ok" in rockfuse("run", f"{DEMO}:build", *arguments, "--verify").out


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_code_objects_agree_with_their_launch_list(tmp_path, target):
    rockfuse("compile", DEMO, "--target", target, "--emit", "hsaco", "-o", tmp_path)
    listing = json.loads((tmp_path / "launches.json").read_text())
    assert listing["launches"] and listing["target"] == target
    for launch in listing["launches"]:
        kernel = listing["kernels"][launch["kernel"]]
        metadata = code_objects.metadata((tmp_path / kernel["file"]).read_bytes())
        (note,) = metadata["amdhsa.kernels"]
        assert metadata["amdhsa.target"] == f"amdgcn-amd-amdhsa--{target}"
        assert note[".name"] == kernel["name"]
        assert note[".reqd_workgroup_size"] == [kernel["threads"], 1, 1]
        assert note[".group_segment_fixed_size"] == kernel["resources"]["lds_bytes"]
        expected = [("global_buffer", 8)] * len(launch["arguments"])
        expected += [("by_value", 4)] * len(kernel["symbols"])
        assert [(it[".value_kind"], it[".size"]) for it in note[".args"]] == expected


def test_each_stage_shows_its_own_level():
    marks = ["rock.conv", "rock.copy", "rock.gemm", "rock.reduce", "rock.alloc"]
    marks += ["block_m", "amdgpu.mfma", "rocdl.mfma", "@llvm.amdgcn.mfma", "v_mfma"]
    for stage, mark in zip(PROGRAM_STAGES + KERNEL_STAGES, marks, strict=True):
        assert mark in rockfuse("compile", DEMO, "--target", "gfx942", "--emit", stage).out


def test_printed_ir_compiles_to_the_same_program(tmp_path):
    rockfuse("compile", DEMO, "--emit", "rock", "-o", tmp_path / "net.mlir")
    rockfuse("compile", tmp_path / "net.mlir", "-o", tmp_path / "from_ir.rfp")
    rockfuse("compile", DEMO, "-o", tmp_path / "direct.rfp")
    assert (tmp_path / "from_ir.rfp").read_bytes() == (tmp_path / "direct.rfp").read_bytes()


def test_doctor_runs_a_kernel():
    assert "; right on" in rockfuse("doctor").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", DEMO, "--target", "gfx924"], "did you mean 'gfx942'"),
        (["compile", DEMO, "--emit", "ir"], "unknown value of --emit"),
        (["compile", DEMO, "--emit", "hsaco"], "needs a folder"),
        (["compile", "absent.py"], "cannot read absent.py"),
        (["compile", f"{DEMO}:biuld"], "it has: build, main"),
        (["compile", "net.txt"], "no model"),
        (["inspect", DEMO], "no rockfuse program"),
        (["run", DEMO, "--input", "image"], "NAME=FILE.npy"),
        (["run", DEMO, "--input", f"image={DEMO}"], "no .npy file"),
    ],
)
def test_bad_input_exits_2(arguments, message):
    assert message in rockfuse(*arguments, status=2).err


def test_a_fault_in_a_model_file_shows_its_line_and_no_traceback(tmp_path):
    (model := tmp_path / "net.py").write_text(
        "import rockfuse as rf\ndef build():\n    rf.Graph().input('x', (2, 3)).reshape(5)\n"
    )
    command = [sys.executable, "-m", "rockfuse", "compile", str(model)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == f"error: {model}:3: reshape: cannot reshape (2, 3) to (5,)\n"


def test_a_long_simulation_tells_its_progress(monkeypatch):
    launch = Simulator.launch
    monkeypatch.setattr(waiting, "_SECONDS_BETWEEN_NOTES", 0.02)
    monkeypatch.setattr(Simulator, "launch", lambda *given: (launch(*given), time.sleep(0.1)))
    assert "simulating launch 2 of about" in rockfuse("run", demo.__file__, "--device=sim").err
