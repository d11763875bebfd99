"""What current MIOpen logs hold, and the ways in which people hand it over."""

import json

import pytest

from command import rockfuse
from rockfuse.build import solver_names
from rockfuse.miopen import jobs, lines, replay

LINE = "convfp16 -n 2 -c 8 -H 12 -W 12 -k 16 -p 1 -q 1 -F 1"
WORDS = ["./bin/MIOpenDriver", *LINE.split()]
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"
IMAGE = "-n 2 -c 4 -H 6 -W 6"


def problems(text):
    return [jobs.read(line).problem for line in lines.commands(text)]


def problem(text):
    (found,) = problems(text)
    return found


@pytest.mark.parametrize(
    "text",
    [
        f"MIOpenDriver: {LINE}",
        f"It crashes with MIOpenDriver {LINE}.",
        f"I ran MIOpenDriver {LINE}. Then it hung.",
        f"With MIOpenDriver {LINE}, it hangs",
        f"It hangs (MIOpenDriver {LINE}) every time",
        f"Try `MIOpenDriver {LINE}` and see `this`",
        f"Try \N{LEFT DOUBLE QUOTATION MARK}MIOpenDriver {LINE}\N{RIGHT DOUBLE QUOTATION MARK}",
        f"CalledProcessError: Command '{WORDS}' returned non-zero exit status 1.",
        f"Command 'MIOpenDriver {LINE}' died with <Signals.SIGABRT: 6>.",
        f"CompletedProcess(args={tuple(WORDS)}, returncode=1)",
        json.dumps({"argv": [int(word) if word.isdigit() else word for word in WORDS]}),
        json.dumps({"log": f"{LOGGED} {LINE}\n", "stream": "stderr"}),
        f"trainer-1  | {LOGGED} {LINE}",
        f"2025-01-02T03:04:05Z [rank0]: \x1b[31m{LOGGED} {LINE}\x1b[0m",
        f"Epoch 1:  10%|#   | 5/50\r{LOGGED} {LINE}",
        f"    812 {LOGGED} {LINE}",
        f'7,"MIOpenDriver {LINE}",0.25',
        f"| `MIOpenDriver {LINE}` | 0.25 ms |",
        f"<code>MIOpenDriver {LINE}</code>",
        f"box ~ # cd build && ./bin/MIOpenDriver {LINE} | tee out.txt",
        f'& "C:\\Program Files\\AMD\\MIOpenDriver.exe" {LINE}',
        " ".join(f'"{word}"' for word in WORDS),
        f"- `{LINE}`",
        f"1. {LINE}",
        f"{LINE}  # was MIOpenDriver conv -n 1",
        LINE.replace(" ", "\N{NO-BREAK SPACE}"),
        LINE.replace(" -k", " ^\n  -k"),
        LINE.replace(" -k", " `\n  -k"),
        LINE.replace(" -k", "\n-k"),
        LINE.replace("-k ", "-k\n"),
        LINE.replace("-F ", "-F\n"),
    ],
)
def test_a_pasted_line_gives_the_problem_of_a_clean_one(text):
    assert problems(f"Starting\n{text}\nls -l\n") == problems(LINE)


@pytest.mark.parametrize("between", ["", " ", "; ", " && "])
def test_two_commands_on_one_line(between):
    text = f"{LOGGED} {LINE}{between}{LOGGED} gemm -m 3"
    assert problems(text) == [problem(LINE), problem("gemm -m 3")]


@pytest.mark.parametrize("text", ["conv -H 2\n24 -W 224", "rnn -n 4, 2 -k 3"])
def test_a_broken_value_is_refused_and_not_cut_short(text):
    assert "expected a flag" in rockfuse("driver", text, status=2).err


@pytest.mark.parametrize(
    ("current", "plain"),
    [
        (f"{LINE} -M 0", LINE),
        ("conv -M 1", "conv"),
        ("conv --math_type -1", "conv"),
        ("conv -S 137", "conv"),
        ("conv --conv_stride_d 0 --dilation_d 0 --in_d 0 --pad_d -1", "conv"),
        ("conv -G 1 -C /tmp/x -N 1 -o 1 --tuning_policy 3 --gpubuffer_check 2 -& 1 -Q 1", "conv"),
        ("convfp32", "conv"),
        ("activ -m 10 -A -inf", "activ -m 10 --alpha=-inf"),
        ("CBAInferfp16 -J 4 -g 1", "CBAInferfp16 -F 4"),
        ("CAInferbfp16 -J 5", "CBAInferbfp16 -F 5"),
        ("CAInfer", "CBAInfer -F 5"),
        (f"{LOGGED} fp16 -J 6", "CBAInferfp16 -F 6"),
        (f"{LOGGED}  -J 1", "CBAInfer -F 1"),
        ("CBAInfer -J 2 -H 1 -W 1 -m 1 -I 0", "CBAInfer -F 2 -H 1 -W 1 -M 1"),
        ("CBAInfer -J 2 -D 2 -m 0 -I 0", "CBAInfer -F 2 -_ 3 -! 2"),
        ("conv -z same -l 2 -j 2 -p 1", "conv -l 2 -j 2 -p 1"),
        ("conv -z valid -m trans -p 1", "conv -m trans -p 1"),
        ("conv -z same", "conv -p 1 -q 1"),
        ("rnn_seq -n 3 -k 6 -K 5,3", "rnn -n 3,3,3,1,1 -k 5"),
        ("rnn_seqfp16 -K 7", "rnnfp16 -n 4 -k 7"),
        ("rnn_seq -I 2", "rnn -k 10"),
        ("pool -M 1 --input 2x4x6x6,144x36x6x1 -F 1 -t 1", f"pool {IMAGE} -F 1"),
        ("pool --input 2x4x6x6,144x1x24x4", "pool -W 2x4x6x6,NHWC"),
        ("pool -W 2x4x5x6x6", f"pool -d 3 -D 5 {IMAGE}"),
        ("bnorm -m 1 -I 0 --forw 1 -b 0 --layout NCHW", "bnorm -m 1"),
        ("layernormfp32 -n 2 -c 4 -W 6", "layernorm -X 2x4x6 -o 2"),
        ("layernorm -N 2 -C 4 -H 6 -W 6 -L NHWC", "layernorm --input 2x4x6x6,NHWC"),
        ("groupnormfp32 -n 2 -c 4 -W 6", "groupnorm -n 2 -c 4 -D 0 -H 0 -W 6"),
    ],
)
def test_spellings_of_one_problem(current, plain):
    assert problem(current) == problem(plain)


def test_math_type_0_allows_tf32():
    assert problem("conv -M 0").options()["allow_tf32"] and problem("conv -M 0") != problem("conv")
    line = f"conv {IMAGE} -F 1 -M 0 -S implicit_gemm"
    job = jobs.read(next(lines.commands(line)))
    assert "xf32" in replay.build(job, job.problem.graph(), "gfx942").kernels[-1].assembly
    assert " ok" in rockfuse("driver", line, "--target", "gfx942", "--device", "sim").out


def test_the_log_gives_a_transposed_line_its_filters_per_group():
    def output_channels(text):
        return problem(f"{text} -c 16 -m trans").shape("y")[1]

    with pytest.warns(UserWarning, match="is read as 16 output channels"):
        assert output_channels("conv -k 1 -g 16") == 16
        assert output_channels(f"{LOGGED} conv -k 8 -g 2") == 16
    assert output_channels("MIOpenDriver conv -k 8 -g 2") == 8


def test_seeds_are_unsigned():
    line = "rnn -n 2 -k 2 -W 8 -H 8 -l 2 -F 1 -U 1 -P 0.5 -L 3000000000 -M 4000000000"
    assert problem(line).seed == 4000000000 * 2**32 + 3000000000
    assert " ok" in rockfuse("driver", line).out


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("GemmFwdRest", ["implicit_gemm", "implicit_gemm_fma"]),
        ("GemmBwd1x1_stride2", ["implicit_gemm", "implicit_gemm_fma"]),
        ("ConvWinoFuryRxS<2-3>", ["winograd_f2x3"]),
        ("ConvBinWinoRxS<3-2>", ["winograd_f3x2"]),
        ("ConvOclBwdWrW2<16>", ["direct"]),
    ],
)
def test_current_solver_names(theirs, ours):
    assert solver_names.parse(problem(f"MIOpenDriver conv -S {theirs}").solver) == ours


def test_every_line_that_names_the_driver_is_counted(tmp_path):
    log = [
        "I built MIOpenDriver yesterday",
        f"{LOGGED} {LINE} -M 1",
        f"{LOGGED} lrn -n 2",
        f"{LOGGED} ??? -M 0",
        f"{LOGGED} conv -n x",
        f"# MIOpenDriver {LINE}",
        f"{LOGGED} {LINE} -M 1",
        f"{LOGGED} lrn -n 2",
    ]
    (path := tmp_path / "miopen.log").write_text("\n".join(log))
    summary = "1 ok, 0 failed, 1 refused, 1 repeats skipped, 3 unknown, 2 without a command"
    outcome = rockfuse("driver", "--file", path, status=2)
    assert summary in outcome.out and outcome.err.count("unknown command 'lrn'") == 1
    assert all(f"line {number}" in outcome.err for number in (1, 3, 4, 5, 6))
    outcome = rockfuse("driver", "--file", path, "--json", status=2)
    assert summary in outcome.err and [entry["line"] for entry in outcome.json] == [2, 3, 4, 5, 8]


def test_prose_about_the_driver_is_no_error():
    assert "line 1 names" in rockfuse("driver", f"MIOpenDriver --version\n{LINE}").err
