import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

import main_loops
import recurrences
import rockfuse as rf
import support
from command import rockfuse
from rockfuse.toolchain import machine_code


def wide_loads_only(loop):
    loads = [name for name in loop.instructions if re.match("(buffer|global|flat)_load", name)]
    return loads and all(name.endswith(("dwordx4", "b128")) for name in loads)


def check_schedule(layer, target):
    readings = [main_loops.read(layer, direction, target) for direction in main_loops.DIRECTIONS]
    for one in readings:
        assert not one.kernel.resources.spilled_registers and one.waves_per_simd >= 2
        assert wide_loads_only(one.loop)
        assert not one.conflict_share and not machine_code.faults(one.kernel)
        if target == "gfx950":
            assert not re.search("ds_write|v_perm", " ".join(one.loop.instructions))
    forward = readings[0].loop
    assert forward.longest_lds_run <= (4 if target.startswith("gfx9") else 8)
    assert forward.lds_reads <= forward.kinds["matrix"]
    assert forward.load_cover >= forward.kinds["matrix"] // 2 and forward.read_cover >= 2
    return forward


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("layer", main_loops.LAYERS, ids=str)
@pytest.mark.quick_one_in(3)
def test_main_loops_are_tight(layer, target):
    other = check_schedule(layer, target).other_per_product
    assert other < main_loops.LAYERS[layer][target] and (target != "gfx942" or other <= 2)


@pytest.mark.parametrize("target", ["gfx950", "gfx1201"])
@pytest.mark.parametrize(
    "layer",
    [pytest.param(key, marks=[pytest.mark.slow] * (key[1] != 128)) for key in main_loops.LAYERS],
    ids=str,
)
def test_the_newest_chips_loops_are_interleaved(layer, target):
    check_schedule(layer, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    "layer", [(3, 512, 512, 28), (5, 96, 192, 35), (1, 768, 3072, 16), (3, 320, 640, 32)], ids=str
)
def test_other_large_layers_are_interleaved(layer, target):
    check_schedule(layer, target)


def test_fmas_are_dual_issued():
    """With this tile, all of a k's operands would lie in one register bank."""
    g = rf.Graph()
    g.output("c", g.input("a", (256, 256)) @ g.input("b", (256, 256)).transpose(0, 1))
    (kernel,) = support.compile_with(g, "gfx1100", gemm_config=(128, 64, 32, 4, 2)).kernels
    assert machine_code.main_loop(kernel).dual_issued > 0.9


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_a_deleted_wait_is_caught(target):
    """Every other one of the main loop, in turn."""
    kernel = main_loops.read((3, 128, 128, 28), "forward", target).kernel
    first, last = (find(r"v_(mfma|wmma)", kernel.assembly) for find in (re.search, _last))
    waits = re.compile(r"s_wait(cnt|_loadcnt|_dscnt)\w* .*").finditer(
        kernel.assembly, first.start(), last.end()
    )
    caught = [
        bool(machine_code.faults(replace(kernel, assembly=_without(kernel.assembly, wait))))
        for wait in list(waits)[::2]
    ]
    assert len(caught) >= 3 and all(caught)


def _last(pattern, text):
    return list(re.finditer(pattern, text))[-1]


def _without(text, match):
    return text[: match.start()] + text[match.end() :]


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("scratch_load_dword v1, off, off; s_waitcnt vmcnt(0)", "a spill in a loop"),
        ("v_readfirstlane_b32 s6, v1; buffer_store_dword v2, v3, s[0:3], s6 offen", "waterfall"),
        # The load of one turn is in flight at the next one's start.
        ("v_add_u32 v0, v0, v1; ds_read_b32 v1, v2", "v1 is in flight"),
        (
            "s_load_b32 s4, s0; s_load_b32 s5, s0; s_waitcnt lgkmcnt(1); s_mov_b32 s6, s4",
            "s4",
        ),
        ("buffer_load_dwordx4 v1, s[0:3], 0 offen lds; s_barrier", "LDS is in flight"),
    ],
)
def test_planted_faults_are_found(body, fault):
    lines = [*body.split("; "), "s_cbranch_execnz .LBB0_1", "s_endpgm"]
    kernel = SimpleNamespace(assembly=".LBB0_1:\n" + "".join(f"\t{line}\n" for line in lines))
    assert any(fault in found for found in machine_code.faults(kernel))


@pytest.mark.parametrize("target", support.slow_except("gfx942", ["gfx942", "gfx1100", "gfx1201"]))
def test_a_grid_rnn_that_runs_backwards_has_no_waterfall(target):
    case, g = recurrences.Case(dtype="float16", width=16, hidden=512), rf.Graph()
    x = g.input("x", (50, 2, 16), "float16")
    y = rf.lstm(x, recurrences.weights_of(case), strategy="grid")[0]
    g.output("dx", rf.grad(y.sum(), x)[0])
    assert not [
        fault for one in rf.compile(g, target).kernels for fault in machine_code.faults(one)
    ]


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
        assert not machine_code.faults(opened.kernel) and not opened.conflict_share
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
    # The gates of the loop's two steps, or their input padded to whole vectors, and no more.
    per_sample = 64 if "input_width" in kernel.config else 4 * case.hidden
    assert loaded == 2 * kernel.config["block_b"] * per_sample * 2


def test_the_report(tmp_path):
    line, path = "convfp16 -n 8 -c 64 -H 16 -W 16 -k 64 -F 1 -I NHWC -f NHWC", tmp_path / "a.rfp"
    rockfuse("driver", line, "--target", "gfx942", "--compile-only", "-o", path)
    kernel = rockfuse("inspect", path, "--report", "--json").json["kernels"][0]
    assert kernel["main_loop"]["kinds"]["matrix"] and kernel["waves_per_simd"] >= 2
    assert kernel["lds_cycles"] > kernel["lds_conflict_cycles"] == 0
    assert kernel["faults"] == [] and 0 < kernel["filled_units"] <= 1
    assert kernel["main_loop"]["load_cover"] and kernel["main_loop"]["longest_lds_run"]
    assert "LDS cycles in conflict" in rockfuse("inspect", path, "--report").out


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_matrix_instructions_run_with_every_lane_on(target):
    """With a batch of 2, few lanes store their sums. The simulator runs IR and cannot see it."""
    case, g = recurrences.Case(dtype="float16", width=16, hidden=512), rf.Graph()
    g.output(
        "y",
        rf.lstm(g.input("x", (5, 2, 16), "float16"), recurrences.weights_of(case), strategy="grid")[
            0
        ],
    )
    (kernel,) = (it for it in rf.compile(g, target).kernels if it.solver == "rnn_grid")
    branches = re.findall(r"s_and_saveexec.*?s_or_b\d+ exec", kernel.assembly, re.DOTALL)
    assert branches and re.search("v_mfma|v_wmma", kernel.assembly)
    assert not [it for it in branches if re.search("v_mfma|v_wmma", it)]
    assert not kernel.resources.spilled_registers
