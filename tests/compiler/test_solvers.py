import re
import sqlite3
from dataclasses import replace

import pytest

import convolutions
import rockfuse as rf
import support
from command import rockfuse
from convolutions import Case
from rockfuse.build import solver_names
from rockfuse.verification.accuracy import relative_error

SHAPE = "-n 2 -c 8 -H 9 -W 11 -k 16 -p 1 -q 1"
FLOATS, DATA, WEIGHTS = ["conv", "convfp16", "convbfp16"], [1, 2], [4]
SUPPORTED = {
    **dict.fromkeys(
        ["implicit_gemm", "implicit_gemm_fma", "direct", "naive", "fft"], DATA + WEIGHTS
    ),
    **{"winograd_f2x3": DATA, "winograd_f3x2": DATA, "winograd_multipass": WEIGHTS},
}
TRANSFORMED = [name for name in SUPPORTED if name.startswith(("winograd", "fft"))]
SMOKE = [
    (solver, command, mask)
    for solver, masks in SUPPORTED.items()
    for command in FLOATS
    for mask in masks
]
SMOKE += [(solver, "convint8", 1) for solver in SUPPORTED if solver not in TRANSFORMED]


@pytest.mark.parametrize(("solver", "command", "mask"), SMOKE)
@pytest.mark.quick_one_in(5)
def test_forced_tuned_and_verified(one_target, tmp_path, solver, command, mask):
    if (one_target, solver, command) == ("sm_90", "implicit_gemm", "conv"):
        pytest.skip("NVIDIA has no matrix instruction for true f32")
    variables = f"MIOPEN_USER_DB_PATH={tmp_path} MIOPEN_DEBUG_TUNING_ITERATIONS_MAX=2"
    line = f"{variables} MIOpenDriver {command} {SHAPE} -F {mask} -S {solver} -s 1"
    (result,) = rockfuse("driver", line, "--json", "--target", one_target).json[0]["results"]
    assert (result["solver"], result["passed"]) == (solver, True)
    assert sqlite3.connect(tmp_path / "rockfuse.db").execute(
        "SELECT solver FROM results"
    ).fetchall() == [(solver,)]


@pytest.mark.parametrize("solver", [*TRANSFORMED, "implicit_gemm_fma", "naive"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.quick_one_in(7)
def test_other_shapes(target, solver, seed):
    masks = SUPPORTED[solver]
    direction = {1: "forward", 2: "backward_data", 4: "backward_weight"}[masks[seed % len(masks)]]
    number = support.FAMILIES.index(target) if target in support.FAMILIES else 0
    case = Case(
        direction,
        "float32",
        channels=3 + 5 * seed,
        groups=1 + number % 2,
        image=(19, 12 + number),
        taps=[(5, 2), (3, 10), (1, 4), (7, 7)][(seed + number) % 4],
        stride=(2, 3) if direction == "backward_data" else (1, 1),
        padding=((2, 0), (1, 3)),
        layouts=("nhwc", None, None),
        constant_weights=seed == 0,
        dims=(rf.Dim("batch", 3),) if number > 1 else (),
    )
    arrays = convolutions.operands(case)
    graph, inputs = convolutions.build(case, arrays)
    actual = support.run(rf.compile(graph, target, solver=solver), inputs)["result"]
    assert relative_error(actual, convolutions.pytorch(case, arrays)) < 2e-6


def test_each_solver_is_its_own_algorithm():
    case = Case(
        dtype="float32", batch=1, channels=64, filters=64, image=(84, 84), layouts=("nhwc",) * 3
    )

    def compiled(solver, direction="forward"):
        own = replace(case, direction=direction)
        return rf.compile(
            convolutions.build(own, convolutions.operands(own))[0], "gfx942", solver=solver
        )

    def points(program):
        """The GEMM's batch: one product for each point of the transformed domain."""
        (gemm,) = (it for it in program.kernels if "v_mfma" in it.assembly)
        assert len(program.kernels) >= 4
        return gemm.workgroups

    plain = {
        it: compiled(it).kernels[-1]
        for it in ("implicit_gemm", "implicit_gemm_fma", "direct", "naive")
    }
    assert [name for name, it in plain.items() if "v_mfma" in it.assembly] == ["implicit_gemm"]
    assert [name for name, it in plain.items() if "block_m" in it.config] == [
        "implicit_gemm",
        "implicit_gemm_fma",
    ]
    assert plain["naive"].config["tile"] == 1 < plain["direct"].config["tile"]
    assert not re.search(r"load_dwordx[24]\b.*offen", plain["naive"].assembly)

    small, large, fft = (compiled(it) for it in ("winograd_f2x3", "winograd_f3x2", "fft"))
    assert points(small)[0] == points(large)[0] == 16 and points(fft)[0] == 16 * 9
    assert {it.shape for it in small.weights.values()} == {(4, 4, 4, 4), (4, 4, 3, 3), (2, 2, 4, 4)}
    for program in (large, compiled("winograd_multipass", "backward_weight")):
        assert {it.shape for it in program.weights.values()} == {
            (4, 4, 4, 4),
            (4, 4, 2, 2),
            (3, 3, 4, 4),
        }


def test_winograd_is_chosen_where_it_wins_and_meets_the_usual_tolerance():
    def chosen(**changes):
        case = replace(
            Case(dtype="float32", batch=64, channels=512, filters=512, image=(14, 14)), **changes
        )
        (offers,) = rf.solvers(
            convolutions.build(case, convolutions.operands(case))[0], "gfx942"
        ).values()
        return next(it.solver for it in offers if it.chosen)

    assert chosen() == "winograd_f2x3"
    assert (
        chosen(dtype="float16") == chosen(channels=16) == chosen(stride=(2, 2)) == "implicit_gemm"
    )


@pytest.mark.parametrize("solver", TRANSFORMED)
def test_where_the_model_may_choose_a_transform_it_is_inside_the_tolerance(one_target, solver):
    direction = "backward_weight" if SUPPORTED[solver] == WEIGHTS else "forward"
    case = Case(direction, "float32", batch=4, channels=64, filters=64, image=(10, 10))
    convolutions.check(case, one_target, solver=solver)


def test_the_list_gives_reasons_and_forcing_what_does_not_apply_is_an_error():
    line = f"convfp16 {SHAPE} -u 2 -F 1"
    (offers,) = rockfuse("solvers", line, "--target", "gfx1030", "--json").json.values()
    reasons = {it["solver"]: it["reason"] for it in offers if not it["applies"]}
    assert (
        set(reasons) == {"implicit_gemm", "pixel_blocks", "block_diagonal", *TRANSFORMED}
        and reasons["fft"] == "needs a stride of 1"
    )
    assert re.search("naive +on request", rockfuse("solvers", line).out)
    forced = f"MIOPEN_DEBUG_FIND_ONLY_SOLVER=ConvBinWinogradRxSf2x3 MIOpenDriver {line}"
    assert "winograd_f2x3 needs a stride of 1" in rockfuse("driver", forced, status=2).err
    assert "did you mean 'direct'" in rockfuse("driver", f"{line} -S diret", status=2).err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    {
        "ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC": "implicit_gemm",
        "ConvHipImplicitGemmForwardV4R4Xdlops_Padded_Gemm": "implicit_gemm",
        "ConvMlirIgemmBwdXdlops": "implicit_gemm",
        "ConvHipImplicitGemmV4R1Fwd": "implicit_gemm_fma",
        "ConvCkIgemmFwdV6r1DlopsNchw": "implicit_gemm_fma",
        "ConvAsmImplicitGemmGTCDynamicFwdDlopsNCHWC": "implicit_gemm_fma",
        "ConvAsm1x1UV2": "direct",
        "ConvOclBwdWrW53": "direct",
        "ConvBinWinograd3x3U": "winograd_f2x3",
        "ConvBinWinogradRxSf3x2": "winograd_f3x2",
        "ConvWinograd3x3MultipassWrW<3-4>": "winograd_multipass",
        "ConvDirectNaiveConvWrw": "naive",
    }.items(),
)
def test_miopens_names(theirs, ours):
    assert solver_names.parse(theirs) == [ours]
