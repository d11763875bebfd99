import re

import pytest

import main_loops
import recurrences
import rockfuse as rf
from command import rockfuse
from rockfuse.toolchain import machine_code


def wide_loads_only(loop):
    loads = [name for name in loop.instructions if re.match("(buffer|global|flat)_load", name)]
    return loads and all(name.endswith(("dwordx4", "b128")) for name in loads)


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("layer", main_loops.LAYERS, ids=str)
def test_main_loops_are_tight(layer, target):
    readings = [main_loops.read(layer, it, target) for it in main_loops.DIRECTIONS]
    for it in readings:
        assert not it.kernel.resources.spilled_registers and it.waves_per_simd >= 2
        assert wide_loads_only(it.loop)
    forward = readings[0]
    assert forward.loop.other_per_product < main_loops.LAYERS[layer][target]
    if target == "gfx942":
        assert forward.loop.other_per_product <= 2 and not forward.conflict_share


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize(
    "layer",
    [pytest.param(key, marks=[pytest.mark.slow] * (key[1] != 256)) for key in main_loops.LAYERS],
    ids=str,
)
def test_open_main_loops_are_nearly_as_tight(layer, target):
    for direction in main_loops.DIRECTIONS:
        fixed, opened = (
            main_loops.read(layer, direction, target, is_open=o) for o in (False, True)
        )
        assert not opened.kernel.resources.spilled_registers and wide_loads_only(opened.loop)
        assert opened.loop.other_per_product <= 1.25 * fixed.loop.other_per_product
        assert not re.search("global_(load|store)", opened.kernel.assembly)
        assert not any("rcp" in name for name in opened.loop.instructions), "it divides"


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_the_large_lstms_step_loads_no_weights(target):
    case, g = recurrences.Case(dtype="float16", width=60, hidden=128, directions=2), rf.Graph()
    g.output(
        "y", rf.lstm(g.input("x", (600, 1000, 60), "float16"), recurrences.weights_of(case))[0]
    )
    (kernel,) = (it for it in rf.compile(g, target).kernels if it.solver == "rnn_batch")
    assert not kernel.resources.spilled_registers
    loads = (
        it for it in machine_code.main_loop(kernel).instructions.items() if "buffer_load" in it[0]
    )
    sizes = {"ushort": 2, "u16": 2, "dword": 4, "b32": 4, "dwordx2": 8, "b64": 8}
    loaded = kernel.threads * sum(sizes[name.split("_")[-1]] * count for name, count in loads)
    assert loaded == kernel.config["block_b"] * 4 * case.hidden * 2  # the step's gates, no more


def test_the_report(tmp_path):
    line, path = "convfp16 -n 8 -c 64 -H 16 -W 16 -k 64 -F 1 -I NHWC -f NHWC", tmp_path / "a.rfp"
    rockfuse("driver", line, "--target", "gfx942", "--compile-only", "-o", path)
    kernel = rockfuse("inspect", path, "--report", "--json").json["kernels"][0]
    assert kernel["main_loop"]["kinds"]["matrix"] and kernel["waves_per_simd"] >= 2
    assert kernel["lds_cycles"] > kernel["lds_conflict_cycles"] == 0
    assert "LDS cycles in conflict" in rockfuse("inspect", path, "--report").out


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_matrix_instructions_run_with_every_lane_on(target):
    """With a batch of 2, few lanes store their sums. The simulator runs IR and cannot see it."""
    case, g = recurrences.Case(dtype="float16", width=16, hidden=512), rf.Graph()
    g.output("y", rf.lstm(g.input("x", (5, 2, 16), "float16"), recurrences.weights_of(case))[0])
    (kernel,) = (it for it in rf.compile(g, target).kernels if it.solver == "rnn_grid")
    branches = re.findall(r"s_and_saveexec.*?s_or_b\d+ exec", kernel.assembly, re.DOTALL)
    assert branches and re.search("v_mfma|v_wmma", kernel.assembly)
    assert not [it for it in branches if re.search("v_mfma|v_wmma", it)]
    assert not kernel.resources.spilled_registers
