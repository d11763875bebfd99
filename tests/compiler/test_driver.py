from pathlib import Path

import pytest

import rockfuse as rf
from command import rockfuse
from rockfuse.miopen import conv_problem, jobs, lines, rnn_problem

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"
SMALL = "-n 2 -c 8 -H 12 -W 12 -k 16 -p 1 -q 1"
LINE = f"convfp16 {SMALL} -F 1"
FORMS = [
    LINE,
    f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {LINE} -y 3 -x 3 -m conv -t 1",
    f"MIOpenDriver.exe convfp16  {SMALL}  -F 4 -F 1",
    f"$ MIOPEN_LOG_LEVEL=6 /opt/rocm/bin/MIOpenDriver {LINE} -$ 0 -^ 1 2>&1",
    "MIOpenDriver convfp16 --batchsize 2 --in_channels 8 --in_d 1 --in_h 12 --in_w 12 \\\n"
    "    --out_channels 16 --pad_h 1 --pad_w 1 --spatial_dim 2 --pad_mode default --forw 1",
    LINE.replace("-", "\N{EN DASH}"),
]


def problems(text):
    return [jobs.read(line).problem for line in lines.commands(text)]


def results(line, *arguments):
    (entry,) = rockfuse("driver", line, "--json", *arguments).json
    return entry["results"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_every_form_gives_the_same_problem(encoding, newline):
    data = "\n".join([*FORMS, "# conv -n 1", "conv layers done"]).replace("\n", newline)
    assert problems(lines.decode(data.encode(encoding))) == problems(LINE) * len(FORMS)


@pytest.mark.parametrize(
    ("line", "directions"),
    [
        (f"conv {SMALL} -b 1", 3),
        (f"convbfp16 {SMALL} -u 2 -v 3 -g 2 -I NHWC -O NHWC -f NHWC -F 6", 2),
        (f"convfp16 {SMALL} -m trans -u 2 -v 2 -Y 1 -g 2", 3),
        (f"convint8 {SMALL} -Z 1 -L 4", 1),
        (f"convint8 {SMALL} --output_type int8 -b 1", 1),
        (f"convfp16 {SMALL} -z same -y 4 -l 2 -I N01GC -f GN01C -O NGC01 -g 2 -F 1", 1),
        ("convfp16 -_ 3 -n 1 -c 4 -! 5 -H 5 -W 6 -k 8 -@ 2 -# 2 -$ 1 -I NDHWC", 3),
        ("conv -n 0 -c 3 -H 3 -W 3 -k 3", 3),
        ("rnn -m relu -n 3 -k 4 -W 8 -H 8 -p 1 -F 3", 2),
        ("rnnfp16 -m lstm -n 5,4,2 -k 6 -W 8 -H 16 -l 2 -r 1 -b 1 -U 1 -P 0.2 -F 4", 1),
        ("rnnbfp16 -m gru -k 3 -c 1", 1),
    ],
)
def test_lines_verify(line, directions):
    assert [it["passed"] for it in results(line)] == [True] * directions


@pytest.mark.parametrize("fusion", range(7))
def test_a_fused_line_is_one_kernel(fusion):
    (result,) = results(f"CBAInfer {SMALL} -F {fusion} -m 3")
    assert (result["passed"], result["kernels"]) == (True, 1)


def test_a_large_result_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(conv_problem, "_FULL_MULTIPLY_ADDS", 0)
    out = rockfuse("driver", f"convfp16 {SMALL} -u 2 -j 2 -g 2").out
    assert out.count(" ok ") == out.count("corners and a random sample") == 3


@pytest.mark.parametrize("batch", ["9", "9,7,2"])
def test_a_large_rnn_is_checked_on_a_few_samples(monkeypatch, batch):
    monkeypatch.setattr(rnn_problem, "_FULL_MULTIPLY_ADDS", 0)
    checked = results(f"rnn -m gru -n {batch} -k 4 -W 8 -H 8 -b 1")
    assert [it["passed"] for it in checked] == [True] * 3 and checked[0]["sampled_points"]


def test_a_wrong_result_exits_1(monkeypatch):
    right = rf.DeviceArray.numpy
    monkeypatch.setattr(rf.DeviceArray, "numpy", lambda array: right(array)[..., ::-1])
    assert "FAILED" in rockfuse("driver", LINE, status=1).out


def test_the_simulator_reports_no_time():
    assert results(LINE, "--device", "sim", "--target", "gfx90a")[0]["seconds"] is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv --bachsize 2", "unknown flag --bachsize (did you mean --batchsize?)"),
        ("conv -n 2 -c", "-c (--in_channels) has no value"),
        ("conv -n -c 3", "-n (--batchsize) has no value"),
        ("conv -H big", "-H (--in_h) needs an integer"),
        ("conv -u 0", "-u (--conv_stride_h) must be from 1"),
        ("conv -H 2 -y 5", "-y (--fil_h) 5"),
        ("conv -c 9 -g 2", "-g (--group_count) 2 does not divide"),
        ("conv -I NHW", "-I (--in_layout) NHW"),
        ("rnn -n 4,2,3 -k 5", "-n (--batchsize) must never grow, but goes from 2 to 3 at step 2"),
        ("rnn -n 4,x -k 2", "-n (--batchsize) needs an integer"),
        ("rnn -p 1 -W 8", "-W (--in_h) 8, -H (--hid_h) 32"),
        ("convint8 -F 2", "only the forward direction"),
        ("MIOpenDriver lrn -n 2", "unknown command 'lrn'; there are activ, bnorm"),
        ("MIOpenDriver sofmax -n 2", "(did you mean 'softmax'?)"),
        ("convfp8 -n 2", "unknown command 'convfp8'; there are conv, convfp32"),
        ("conv -U fp8", "-U (--in_cast_type) fp8 is for 8-bit floats"),
        ("conv -_ 3 -# 0", "-# (--conv_stride_d) must be from 1"),
        ("rnn_seq -K 3,5", "must never grow, but goes from 3 to 5 at sample 1"),
        ("rnn_seq -K 11", "-K (--seq_len_array) must be from 1 to 10"),
        ("rnn_seq -n 1 -K 3,2", "lists 2 samples"),
        ("bnorm -D 4 -L NHWC", "'NHWC' is no layout for 5 axes"),
        ("pool -W 2x3x4x4,96x32x8x1", "is not densely packed"),
        ("pool -W 2x3x4", "must have 4 or 5 axes"),
        ("pool -p 3", "-p (--pad_h) 3 must be less than -y (--win_h) 3"),
        ("layernorm -X 4x8 -o 2", "is no axis of the shape (4, 8)"),
        ("groupnorm -c 6", "-g (--num_groups) 4 does not divide"),
    ],
)
def test_a_bad_line_exits_2_and_is_named(line, message):
    err = rockfuse("driver", line, status=2).err
    assert message in err and "line 1" in err and line.removeprefix("MIOpenDriver ") in err


def test_a_log_runs_each_problem_once_and_goes_on_after_a_bad_line(tmp_path):
    (log := tmp_path / "miopen.log").write_text("\n".join(["Starting", "conv -J 1", *FORMS]))
    outcome = rockfuse("driver", "--file", log, status=2)
    assert "line 2: unknown flag -J" in outcome.err
    assert f"1 ok, 0 failed, 1 refused, {len(FORMS) - 1} repeats skipped" in outcome.out


def test_a_line_is_saved_as_a_program(tmp_path):
    path = tmp_path / "line.rfp"
    rockfuse("driver", f"conv {SMALL}", "--compile-only", "--target", "gfx1201", "-o", path)
    assert [it.name for it in rf.load(path, "sim").program.outputs] == ["y", "dx", "dw"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1100"])
@pytest.mark.parametrize("workload", sorted(it.name for it in WORKLOADS.iterdir()))
def test_workloads_compile_without_spills(workload, target):
    arguments = ["--file", WORKLOADS / workload, "--target", target, "--compile-only", "--json"]
    entries = rockfuse("driver", *arguments).json
    assert [it for it in entries if any(r["spilled_registers"] for r in it["results"])] == []
