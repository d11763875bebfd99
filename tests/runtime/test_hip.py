"""The HIP device. A process can load only one libamdhip64, so each test has its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PRELUDE = """
import gc, sys
import numpy as np
import rockfuse as rf

def network():
    g, rng = rf.Graph(), np.random.default_rng(0)
    x = g.input("x", (rf.Dim("batch", max=4), 8, 6, 6), "float16", "nhwc")
    w = g.constant(rng.normal(size=(16, 8, 3, 3)), "float16")
    g.output("y", rf.conv2d(x, w, padding=1).relu().mean((2, 3)))
    return g, rng.normal(size=(3, 8, 6, 6)).astype(np.float16)

def check(graph, x, y):
    np.testing.assert_allclose(y, rf.reference(graph, {"x": x})["y"], rtol=2e-3)

def refusal(action):
    try:
        action()
    except rf.Error as error:
        return str(error)
"""
REAL_RUNTIME = Path(os.environ.get("ROCKFUSE_TEST_HIP") or Path(sys.prefix, "hip"))


def run(script, **variables):
    environment = {**os.environ, **variables}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def with_stand_in(folder, script, arguments=""):
    pytest.importorskip("hip")
    start = (
        f"import stand_in_hip; hip = stand_in_hip.StandIn({str(folder)!r}, 'gfx1100', {arguments})"
    )
    report = "import atexit; atexit.register(lambda: print(*hip.complaints, file=sys.stderr))"
    run("\n".join([start, report, textwrap.dedent(script), "assert not hip.complaints"]))


def test_runs_replays_and_times_on_the_local_gpu(tmp_path):
    with_stand_in(
        tmp_path,
        """
        graph, x = network()
        hip.programs.append(program := rf.compile(graph))
        model = rf.load(program)
        assert (program.target, model.device.kind) == ("gfx1100", "hip")
        assert model.device.name == "Stand-in (gfx1100)"
        check(graph, x, model(x=x)["y"])
        assert hip.calls["hipModuleLaunchKernel"] >= len(program.launches)

        stream, placed = model.device.create_stream(), model.device.put(x, "nhwc")
        out = model.run({"x": placed}, stream=stream)
        for scale in (2, 3):
            placed.write(x * np.float16(scale))
            model.run({"x": placed}, stream=stream, out=out)
            check(graph, x * np.float16(scale), out["y"].numpy())
        assert hip.calls["hipGraphLaunch"] == 2 and hip.calls["hipStreamWaitEvent"]
        assert model.time({"x": placed}, repeats=1) > 0

        device = model.device
        del model, placed, out
        gc.collect()
        device.trim()
        assert not hip.blocks and {kind for kind, _ in hip.objects} == {"stream", "function"}
        """,
    )


def test_a_grid_barrier_takes_a_cooperative_launch(tmp_path):
    with_stand_in(
        tmp_path,
        """
        g, rng = rf.Graph(), np.random.default_rng(0)
        weights = {f"weight_{it}_l0": rng.normal(size=(16, 16)) / 4 for it in ("ih", "hh")}
        g.output("y", rf.rnn(g.input("x", (4, 2, 16)), weights, strategy="grid")[0])
        hip.programs.append(program := rf.compile(g))
        model, x = rf.load(program), rng.normal(size=(4, 2, 16))
        for _ in range(3):
            check(g, x, model(x=x)["y"])
        assert hip.calls["hipModuleLaunchCooperativeKernel"] == 3
        assert model.time({"x": x}, repeats=1) > 0
        """,
    )


def test_refusals_name_their_cause(tmp_path):
    with_stand_in(
        tmp_path,
        """
        graph, x = network()
        message = refusal(lambda: rf.load(rf.compile(graph, "gfx942")))
        assert "gfx942" in message and "gfx1100" in message
        hip.programs.append(program := rf.compile(graph))
        assert "HIP sees 1" in refusal(lambda: rf.load(program, "hip:1"))
        model = rf.load(program, "hip")
        assert "no room for 2,000,000" in refusal(lambda: model.device.empty([2_000_000], "int8"))
        check(graph, x, model(x=x)["y"])
        """,
        "memory=1 << 20",
    )


def test_a_library_without_a_gpu(tmp_path):
    with_stand_in(
        tmp_path,
        """
        program = rf.compile(network()[0], "gfx942")
        assert "/dev/kfd" in refusal(lambda: rf.load(program, "hip"))
        """,
        "gpus=0",
    )


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="this machine has ROCm")
def test_a_missing_library(tmp_path):
    pytest.importorskip("hip")
    script = """
        program = rf.compile(network()[0], "gfx942")
        assert "ROCM_PATH" in refusal(lambda: rf.load(program, "hip"))
        """
    run(script, ROCM_PATH=str(tmp_path))


@pytest.mark.skipif(not REAL_RUNTIME.is_dir(), reason="conda-forge's HIP runtime is not installed")
def test_compiles_in_a_process_that_holds_the_real_runtime(tmp_path):
    script = """
        from hip import hip
        assert hip.hipInit(0)[0].name in ("hipSuccess", "hipErrorNoDevice", "hipErrorInvalidDevice")
        assert "libamdhip64" in open("/proc/self/maps").read()
        graph, x = network()
        check(graph, x, rf.load(rf.compile(graph, "gfx942"), "sim")(x=x)["y"])
        assert "mlir" not in sys.modules
        """
    run(
        script,
        ROCM_PATH=str(REAL_RUNTIME),
        LD_PRELOAD=str(REAL_RUNTIME / "lib" / "libstdc++.so.6"),
        ROCKFUSE_CACHE_DIR=str(tmp_path),
    )
