import json
import os
import subprocess
import sys
import time
import traceback
from dataclasses import replace

import pytest

import rockfuse as rf
from command import rockfuse
from rockfuse.build import compilation, solver_names
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.checkup import cases, outcomes, runner
from rockfuse.checkup.privacy import anonymous
from rockfuse_runtime.device import NoRoomError

CASES = {case.name: case for case in cases.all_cases()}


@pytest.fixture
def check(tmp_path):
    def run(*arguments, status=0):
        path = tmp_path / "report.json"
        printed = rockfuse("check", "-o", path, "--device", "sim", *arguments, status=status).out
        return printed, json.loads(path.read_text())

    return run


def test_the_simulator_says_so_and_gives_no_time(check):
    printed, report = check("--only", "depthwise", "--target", "gfx1100")
    assert "not on a GPU" in printed and "measured" not in printed
    assert (report["simulated"], report["gpu"], report["target"]) == (True, None, "gfx1100")
    assert report["complete"] and report["summary"] == {"passed": 1, "failed": 0, "skipped": 1}
    (case,), (timing,) = report["cases"], report["timings"]
    assert 0 < case["error"] < 1e-3 and case["kernels"][0]["vector_registers"]
    assert timing["seconds"] is None and timing["estimated_seconds"] > 0


def test_a_solver_that_the_chip_lacks_is_skipped(check):
    (case,) = check("--only", "implicit_gemm forward", "--target", "gfx1030")[1]["cases"]
    assert case["status"] == "skipped" and "matrix" in case["message"]


def test_a_grid_that_the_device_has_no_room_for_is_skipped(check, monkeypatch):
    def refuse(self, case, program):
        raise NoRoomError.of(program.kernels[-1], 2, "it has no cooperative launch")

    monkeypatch.setattr(runner.Runner, "run", refuse)
    (case,) = check("--only", "rnn grid backward")[1]["cases"]
    assert case["status"] == "skipped" and "no cooperative launch" in case["message"]


class Calls:
    """Makes the process that unpickles it call a function."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_a_failure_of_any_kind_leaves_the_other_cases_their_turn(check, monkeypatch):
    good = CASES["gather and scatter"]
    names = ["compile error", "crash", "hang", "exception", "wrong", "right"]
    monkeypatch.setattr(cases, "all_cases", lambda: [replace(good, name=name) for name in names])
    compile_case, run_case = outcomes._compile, runner.Runner.run

    def faulty_compile(case, *arguments):
        if case.name == "compile error":
            raise OSError(f"cannot open {os.path.abspath('secret')}")  # noqa: PTH100
        return compile_case(case, *arguments)

    def faulty_run(self, case, program):
        monkeypatch.setattr(runner, "_SECONDS_PER_CASE", 0.5 if case.name == "hang" else 120)
        faults = {
            "crash": Calls(os._exit, 134),
            "hang": Calls(time.sleep, 60),
            "exception": replace(program, outputs=None),
            "wrong": replace(program, launches=program.launches[:-1]),
        }
        return run_case(self, case, faults.get(case.name, program))

    monkeypatch.setattr(outcomes, "_compile", faulty_compile)
    monkeypatch.setattr(runner.Runner, "run", faulty_run)
    printed, report = check(status=1)
    assert [case["status"] for case in report["cases"]] == ["failed"] * 5 + ["passed"]
    said = ["cannot open <path>", "status 134", "no answer in 0.5 s", "TypeError", "differs"]
    assert all(text in case["message"] for text, case in zip(said, report["cases"], strict=False))
    assert "1 passed, 5 failed" in printed and "/" not in json.dumps(report)


def test_an_interrupted_check_leaves_what_it_has(tmp_path, monkeypatch):
    def interrupted(*_):
        yield outcomes.Outcome("first", status="passed")
        raise KeyboardInterrupt

    monkeypatch.setattr(outcomes, "run_all", interrupted)
    rockfuse("check", "-o", tmp_path / "report.json", "--device", "sim", status=130)
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["complete"] and [case["name"] for case in report["cases"]] == ["first"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "nothing"], "no case has 'nothing'"),
        (["--target", "gfx1"], "unknown target"),
        (["--device", "tpu"], "unknown device"),
        (["--device", "sim", "--target", "sm_90"], "the simulator runs AMD kernels"),
        (["-o", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_input_exits_2_and_keeps_an_earlier_report(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (earlier := tmp_path / "rockfuse-check.json").write_text("{}")
    assert message in rockfuse("check", *arguments, status=2).err
    assert earlier.read_text() == "{}"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("cannot read /data/acme/x.so: denied", "cannot read <path> denied"),
        ("cannot read '/mnt/Acme Corp' now", "cannot read <path> now"),
        ("in /mnt/Acme Corp/lib/x.so here", "in <path> here"),
        ("in /users/Jo Ann Doe", "in <path>"),
        ("(see ~/acme/x) ROCM_PATH=/acme", "(see <path>) <path>"),
        ("at C:\\Users\\acme\\x.dll", "at <path>"),
        ("user Jdoe on lab-7.acme.org, or lab-7", "user <name> on <name>, or <name>"),
        ("pytest-of-jdoe", "pytest-of-<name>"),
        ("mail x.y@acme.org", "mail <address>"),
        ("GPU-8f2a9c1e-3b4d-4e5f-a6b7-c8d9e0f1a2b3 is lost", "<id> is lost"),
        ("agent GPU-4b2c8a6e1d3f5a79", "agent <id>"),
        ("Serial Number: PCB0123-X", "Serial Number: <id>"),
        ("at 0000:c1:00.0 and 10.1.2.3", "at <address> and <address>"),
        ("hipMalloc failed with 2 on gfx1100", "hipMalloc failed with 2 on gfx1100"),
    ],
)
def test_personal_data_is_taken_out(text, left, monkeypatch):
    monkeypatch.setenv("USER", "jdoe")
    monkeypatch.setenv("HOME", "/users/Jo Ann Doe")
    monkeypatch.setattr("socket.gethostname", lambda: "lab-7.acme.org")
    assert anonymous(text) == left


def test_a_traceback_keeps_the_names_of_our_modules():
    with pytest.raises(rf.Error) as caught:
        rf.Graph().network()
    text = anonymous("".join(traceback.format_exception(caught.value)))
    assert 'File "rockfuse.graph.graph"' in text and "/" not in text


def test_every_solver_has_a_case():
    forced = {case.options().get("solver") for case in CASES.values()}
    assert set(solver_names.MIOPEN_NAMES) <= forced


def compiled(name, target):
    case = CASES[name]
    return compilation.build(Source.of(case.graph()), Options(target, **case.options()), {})


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201", "sm_90"])
def test_cases_have_the_kernels_that_they_are_named_for(target):
    def launched(name):
        program = compiled(name, target)
        return [program.kernels[launch.kernel] for launch in program.launches]

    assert [len(launched(name)) for name in ("gemm split-K", "split reduction")] == [2, 2]
    assert [kernel.fused for kernel in launched("prologue")] == [("add", "conv2d")]
    for name in ("epilogue: residual, GELU", "epilogue: bias, batch norm, ReLU"):
        assert len(launched(name)) == 1
    assert any(kernel.cooperative for kernel in launched("rnn grid"))
    # On gfx942 a launch costs less than a grid's barrier.
    assert compiled("rnn wide", target).launches[-1].alternatives or target == "gfx942"
    assert sum(kernel.cooperative for kernel in launched("rnn grid backward")) == 2
    assert len(launched("graph replay")) > 2


@pytest.mark.slow
def test_every_case_compiles_for_an_nvidia_gpu():
    assert all(compiled(name, "sm_90").kernels for name in CASES)


@pytest.mark.slow
def test_the_whole_check_passes_without_pytorch(tmp_path, target):
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "rockfuse", "check", "--target", target]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "rockfuse-check.json").read_text()
    assert json.loads(text)["summary"]["passed"] > 45 and "/" not in text
