"""The HIP device, on the machines that users have, as the stand-in plays them."""

import ctypes
import gc
import os
import platform
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import rockfuse as rf
import samples
from rockfuse import api
from rockfuse.build import compilation
from rockfuse.checkup import cases
from rockfuse.checkup import report as checkup_report
from rockfuse.graph import control
from rockfuse_dialects.sizes import minimum
from rockfuse_runtime import hip_library, loader
from stand_in_hip import GLOBAL_MODE, Card, StandIn
from stand_in_library import in_a_process

SYSTEM, BUNDLED = Path("rocm/lib/libamdhip64.so"), Path("site/torch/lib/libamdhip64.so")
REAL_RUNTIME = Path(os.environ.get("ROCKFUSE_TEST_HIP") or Path(sys.prefix, "hip"))
pytestmark = pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has ROCm")


def network():
    g, rng = rf.Graph(), np.random.default_rng(0)
    x = g.input("x", (rf.Dim("batch", max=4), 8, 6, 6), "float16", "nhwc")
    w = g.constant(rng.normal(size=(16, 8, 3, 3)), "float16")
    g.output("y", rf.conv2d(x, w, padding=1).relu().mean((2, 3)))
    return g, rng.normal(size=(3, 8, 6, 6)).astype(np.float16)


def wide_lstm(strategy="auto"):
    """Too wide for one workgroup."""
    g, rng = rf.Graph(), np.random.default_rng(0)
    weights = {
        "weight_ih_l0": rng.normal(size=(800, 8)),
        "weight_hh_l0": rng.normal(size=(800, 200)),
    }
    weights = {name: array / 16 for name, array in weights.items()}
    x = g.input("x", (3, 2, 8))
    g.output("y", rf.lstm(x, weights, strategy=strategy)[0])
    return g, rng.normal(size=x.shape).astype(np.float32)


def check(graph, x, y):
    np.testing.assert_allclose(y, rf.reference(graph, {"x": x})["y"], rtol=2e-3, atol=1e-5)


@contextmanager
def machine(*cards, library=SYSTEM, **options):
    hip = StandIn(*cards, **options)
    hip.install(library)

    def build_and_note(*arguments, build=compilation.build):
        hip.programs.append(build(*arguments))
        return hip.programs[-1]

    compilation.build = build_and_note
    yield hip
    assert not hip.complaints
    assert (hip.thread.mode, hip.thread.error) == (GLOBAL_MODE, 0)


def become(hip, *cards, version=(7, 2)):
    """Another machine under the same library."""
    hip.cards, hip.version = cards, version
    loader._open.cache_clear()
    hip_library._load.cache_clear()


def load(graph, target=None, device="auto"):
    return rf.load(rf.compile(graph, target), device)


def check_network():
    graph, x = network()
    model = load(graph)
    assert model.device.kind == "hip"
    check(graph, x, model(x=x)["y"])


def mapped():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split(maxsplit=5)[5]) for line in lines if "libamdhip64" in line}


def install_pytorch(hip, **options):
    """Like the real one, it loads its own HIP when it is imported."""
    hip.install(BUNDLED, **options)
    Path("site/torch/__init__.py").write_text(f"import ctypes; ctypes.CDLL('{BUNDLED.absolute()}')")
    sys.path.insert(0, str(Path("site").absolute()))


def doctor():
    from rockfuse.cli.main import app

    return " ".join(CliRunner().invoke(app, ["doctor"], env={"COLUMNS": "500"}).output.split())


@in_a_process
def test_runs_replays_and_times_on_the_local_gpu(folder):
    with machine(Card()) as hip:
        graph, x = network()
        model = load(graph)
        assert (model.program.target, model.device.name) == ("gfx1100", "Stand-in (gfx1100)")
        check(graph, x, model(x=x)["y"])

        stream, placed = model.device.create_stream(), model.device.put(x, "nhwc")
        out = model.run({"x": placed}, stream=stream)
        for scale in (2, 3):
            placed.write(x * np.float16(scale))
            model.run({"x": placed}, stream=stream, out=out)
            check(graph, x * np.float16(scale), out["y"].numpy())
        assert hip.calls["hipGraphLaunch"] == 2 and hip.calls["hipStreamWaitEvent"]
        assert model.time({"x": placed}, repeats=1) > 0

        device, program = model.device, model.program
        del model, placed, out
        counts = []
        for _ in range(3):
            rf.load(program)(x=x)
            counts.append(hip.calls["hipMalloc"])
        assert counts[0] == counts[-1], "a model takes over the memory of the last"
        device.trim()
        assert not hip.blocks and {kind for kind, _ in hip.objects} == {"stream", "function"}


@in_a_process
def test_the_cases_of_check_run_and_time_on_a_gpu(folder):
    with machine(Card()):
        timed = cases.LineCase("timed", "convfp16 -n 1 -c 8 -H 4 -W 4 -k 8 -F 1", timed=True)
        replayed = next(case for case in cases.all_cases() if case.name == "graph replay")
        for case in (replayed, timed):
            measurement = case.run(rf.compile(case.graph()), loader.open_gpu())
            assert measurement.passed
        assert measurement.seconds > 0


@in_a_process
def test_refusals_name_their_cause(folder):
    with machine(Card(memory=1 << 20)) as hip:
        graph, x = network()
        with pytest.raises(rf.Error, match=r"gfx942.*gfx1100"):
            rf.load(samples.SAMPLES / "program.rfp")
        with pytest.raises(rf.Error, match="HIP sees 1"):
            load(graph, device="hip:1")
        model = load(graph, device="hip")
        with pytest.raises(rf.Error, match="no room for 2,000,000"):
            model.device.empty([2_000_000], "int8")
        check(graph, x, model(x=x)["y"])

        become(hip)
        with pytest.raises(rf.Error, match="/dev/kfd"):
            rf.load(model.program, "hip")
        platform.release = lambda: "6.6.87.2-microsoft-standard-WSL2"
        assert "under WSL" in doctor()


@in_a_process
def test_takes_pytorchs_runtime_before_pytorch_is_imported(folder):
    with machine(Card()) as hip:
        install_pytorch(hip)
        check_network()
        assert "torch" not in sys.modules
        __import__("torch")
        assert mapped() == {BUNDLED.absolute()}


@in_a_process
def test_takes_pytorchs_runtime_after_pytorch_is_imported(folder):
    with machine(Card()) as hip:
        install_pytorch(hip)
        __import__("torch")
        check_network()
        assert mapped() == {BUNDLED.absolute()}


@in_a_process
def test_takes_the_runtime_that_is_loaded(folder):
    with machine(Card()) as hip:
        install_pytorch(hip)
        ctypes.CDLL(other := hip.install(folder / "some where" / "libamdhip64.so.7"))
        check_network()
        assert mapped() == {other}


@in_a_process
def test_finds_a_versioned_name_in_rocm_path(folder):
    with machine(Card(), library=Path(f"{SYSTEM}.6")):
        check_network()


@in_a_process(LD_LIBRARY_PATH="{folder}")
def test_finds_a_versioned_name_where_the_loader_looks(folder):
    with machine(Card(), library=folder / "libamdhip64.so.7"):
        check_network()
        assert hip_library.load().path == folder / "libamdhip64.so.7"


@in_a_process
def test_a_library_that_is_missing_broken_or_old_gives_the_cause_and_the_cure(folder):
    hip, program = StandIn(Card()), samples.SAMPLES / "program.rfp"
    with pytest.raises(rf.Error, match=r"was not found.*ROCM_PATH"):
        rf.load(program, "hip")
    hip.install(SYSTEM, needing=["hsa_absent"])
    with pytest.raises(rf.Error, match=r"cannot be loaded.*hsa_absent.*install"):
        rf.load(program, "hip")
    SYSTEM.unlink()
    hip.install(Path(f"{SYSTEM}.5"), without=["hipGetDevicePropertiesR0600"])
    with pytest.raises(rf.Error, match=r"so\.5 is HIP 5.*install ROCm 6"):
        rf.load(program, "hip")
    with pytest.warns(UserWarning, match="simulator.*HIP 5"):
        assert rf.load(program).device.kind == "sim"
    assert "needs HIP 6" in doctor()


@in_a_process
def test_passes_over_an_integrated_gpu_and_leaves_the_current_device(folder):
    cards = [Card("gfx1036", 1), Card("gfx803", 64), Card("gfx1100", 48), Card("gfx1030", 40)]
    with machine(*cards) as hip:
        hip.thread.device = 1
        graph, x = network()
        model = load(graph)
        assert (model.program.target, model.device.ordinal) == ("gfx1100", 2)
        for _ in range(3):
            check(graph, x, model(x=x)["y"])
        other = load(graph, "gfx1030")
        check(graph, x, other(x=x)["y"])
        assert api.tuning_device("auto", "gfx1030") is other.device
        assert api.resolve_target(None, "hip:0") == "gfx1036"
        with pytest.raises(rf.Error, match="no room"):
            model.device.empty([1 << 31], "int8")
        device = model.device
        del model
        gc.collect()
        device.trim()
        assert hip.calls["hipModuleUnload"] and hip.thread.device == 1

        described = checkup_report.machine("gfx1100", device, "")["gpu"]
        assert (described["multiprocessors"], described["hip"]) == (48, "7.2")

        report = doctor()
        assert f"HIP 7.2 at {SYSTEM.absolute()}" in report
        assert "hip:1 Stand-in (gfx803): not supported" in report
        assert "hip:2 Stand-in (gfx1100): 96 compute units in 48 WGPs" in report
        assert "right on Stand-in (gfx1100)" in report


def strategies(hip, model, graph, x):
    """Those that a call and its replay run."""
    hip.launched.clear()
    for _ in range(2):
        check(graph, x, model(x=x)["y"])
    return {solver.removeprefix("rnn_") for solver in hip.launched if solver}


@in_a_process
def test_a_grid_rnn_takes_steps_where_it_has_no_room(folder):
    with machine(Card()) as hip:
        graph, x = wide_lstm()
        assert strategies(hip, load(graph), graph, x) == {"grid"}
        assert hip.calls["hipGraphLaunch"], "the other kernels are still replayed"
        assert load(graph).time({"x": x}, repeats=1) > 0
        for card, version, message in [
            (Card(multiprocessors=1), (7, 2), "has room for"),
            (Card(multiprocessors=1), (6, 3), "has room for"),
            (Card(cooperative=False), (6, 4), "has no cooperative launch"),
            (Card(usable=1), (7, 2), "hipErrorCooperativeLaunchTooLarge"),
        ]:
            become(hip, card, version=version)
            assert strategies(hip, load(graph), graph, x) == {"step"}
            with pytest.raises(rf.Error, match=f"resident at once, but .*{message}.*'auto'"):
                load(wide_lstm("grid")[0])(x=x)

        become(hip, Card(multiprocessors=6))
        assert strategies(hip, load(graph), graph, x) == {"grid"}, "several fit on a WGP"
        os.environ["HSA_OVERRIDE_GFX_VERSION"] = "11.0.0"
        assert strategies(hip, load(graph), graph, x) == {"step"}


@in_a_process
def test_a_partitioned_card_and_a_grid_of_format_1(folder):
    with machine(Card("gfx90a", 104)) as hip:
        hip.programs.append(old := loader.read_program(samples.SAMPLES / "grid_rnn.rfp"))
        expected = rf.reference(samples.grid_rnn(), samples.RNN_INPUTS)["y"]
        np.testing.assert_allclose(rf.load(old).run(samples.RNN_INPUTS)["y"], expected, atol=2e-3)
        become(hip, Card("gfx90a", 1))
        with pytest.raises(rf.Error, match=r"has room for \d+: compile it again"):
            rf.load(old)

        become(hip, Card("gfx90a", 4))
        graph, x = wide_lstm()
        assert strategies(hip, load(graph), graph, x) == {"step"}


@in_a_process
def test_a_callers_capture_gets_every_kernel_and_nothing_else(folder):
    with machine(Card()) as hip:
        graph, x = wide_lstm()
        for version, strategy in [((6, 3), "rnn_step"), ((6, 4), "rnn_grid")]:
            become(hip, Card(), version=version)
            model = load(graph)
            stream, placed = model.device.create_stream(), model.device.put(x)
            model(x=placed), model(x=placed)
            before = hip.calls.copy()
            with hip.capture(stream, blocking=True) as capture:
                y = model.run({"x": placed}, stream=stream)["y"]
                made = set(hip.calls - before)
                with pytest.raises(rf.Error, match="would break the stream capture"):
                    model.run({"x": x}, stream=stream)
            assert not made & {"hipModuleLoadData", "hipEventRecord", "hipStreamSynchronize"}
            assert capture.dispatches[-1].kernel.solver == strategy
            placed.write(-x)
            hip.replay(capture.dispatches)
            check(graph, -x, y.numpy())

        become(hip, Card(), version=(6, 3))
        model = load(wide_lstm("grid")[0])
        placed = model.device.put(x)
        with hip.capture(stream) as capture, pytest.raises(rf.Error, match="cannot capture"):
            model.run({"x": placed}, stream=stream)
        assert not capture.dispatches


@in_a_process
def test_a_loop_stacks_on_the_device_and_refuses_a_capture(folder):
    with machine(Card()) as hip:
        g, x = rf.Graph(), np.float32([1, 2, 3])
        given = g.input("x", (3,))
        _, (rows,) = control.loop(
            g, 1, [], lambda n, _: control.Iteration(minimum(3 - n, 1), [], [given * n])
        )
        g.output("y", rows)
        model = load(g)
        stream, placed = model.device.create_stream(), model.device.put(x)
        np.testing.assert_array_equal(model(x=placed)["y"].numpy(), np.outer(range(4), x))
        assert hip.calls["hipMemcpyDtoDAsync"] == 4
        with hip.capture(stream) as capture, pytest.raises(rf.Error, match="capture cannot hold"):
            model.run({"x": placed}, stream=stream)
        assert not capture.dispatches


@in_a_process
def test_another_threads_capture_is_left_alone(folder):
    with machine(Card()) as hip, ThreadPoolExecutor(1) as other_thread:
        graph, x = network()
        device = load(graph).device
        theirs, ours = device.create_stream(), device.create_stream()

        def whole_life(stream):
            model = load(graph)
            for _ in range(3):
                check(graph, x, model.run({"x": x}, stream=stream)["y"])
            if not stream:
                model.time({"x": x}, repeats=1)
            del model
            gc.collect()
            device.trim()

        with hip.capture(theirs) as capture:
            other_thread.submit(whole_life, 0).result()
        with hip.capture(theirs, blocking=True):
            other_thread.submit(whole_life, ours).result()
        assert hip.calls["hipGraphLaunch"] and hip.calls["hipFree"] and not capture.dispatches

        model = load(graph)
        model.run({"x": x}, stream=theirs)
        with hip.capture(theirs), pytest.raises(rf.Error, match="now being captured"):
            other_thread.submit(model.run, {"x": x}, stream=ours).result()


@pytest.mark.skipif(not REAL_RUNTIME.is_dir(), reason="conda-forge's HIP runtime is not installed")
@in_a_process(ROCM_PATH=str(REAL_RUNTIME), LD_PRELOAD=str(REAL_RUNTIME / "lib" / "libstdc++.so.6"))
def test_compiles_in_a_process_that_holds_the_real_runtime(folder):
    os.environ["ROCKFUSE_CACHE_DIR"] = str(folder)
    library = hip_library.load()
    assert library.version >= (6, 0) and mapped() == {library.path.resolve()}
    assert all(hasattr(library.symbols, name) for name in dir(StandIn) if name.startswith("hip"))
    graph, x = network()
    with warnings.catch_warnings(action="ignore"):
        check(graph, x, rf.load(rf.compile(graph, "gfx942"))(x=x)["y"])
    assert "mlir" not in sys.modules
