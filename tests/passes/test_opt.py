"""`rockfuse opt` on whole dumps, and on bad input."""

import itertools
from pathlib import Path

import pytest

import resnet
import rockfuse as rf
from command import rockfuse
from rockfuse.build import compilation
from rockfuse.build.options import Options
from rockfuse.build.workers.protocol import FINAL_STAGES, KERNEL_STAGES, PROGRAM_STAGES, SEPARATOR

HERE = Path(__file__).parent
STAGES = [stage for stage in PROGRAM_STAGES + KERNEL_STAGES if stage not in FINAL_STAGES]


def small_network():
    """A kernel of each kind, and an open size."""
    g = rf.Graph()
    x = g.input("x", (rf.Dim("batch", max=4), 8, 4, 4), "float16")
    y = rf.relu(rf.conv2d(x, g.input("w", (8, 8, 3, 3), "float16"), padding=1))
    g.output("y", y.sum((2, 3)))
    weights = {"weight_hh_l0": g.input("u", (8, 8), "float16")}
    g.output("h", rf.rnn(g.input("s", (3, 2, 8), "float16"), weights, skip_input=True)[0])
    return g


def resnet18():
    return resnet.build(resnet.seeded(18))


@pytest.mark.parametrize(
    ("build", "target"),
    [
        (small_network, "gfx942"),
        pytest.param(small_network, "sm_90", marks=pytest.mark.slow),
        pytest.param(resnet18, "gfx90a", marks=pytest.mark.slow),
    ],
)
def test_every_stage_parses_back(build, target, tmp_path):
    source = compilation.Source.of(build())
    for stage in STAGES:
        text = compilation.show(source, Options(target), stage)
        assert (SEPARATOR in text) == (stage in KERNEL_STAGES)
        (file := tmp_path / f"{stage}.mlir").write_text(text)
        assert rockfuse("opt", file).out.strip() == text.strip()


def test_passes_one_at_a_time_give_what_a_compile_gives(tmp_path):
    """So no pass depends on anything that the text lacks."""
    source, options, file = (
        compilation.Source.of(small_network()),
        Options("gfx942"),
        tmp_path / "a",
    )
    file.write_text(compilation.show(source, options, "rock"))
    error = rockfuse("opt", file, "--pass", "?", status=2).err
    for name in error.partition("choose from: ")[2].strip().split(", "):
        file.write_text(rockfuse("opt", file, "--pass", name).out)
    expected = compilation.show(source, options, "llvm")
    assert file.read_text() == expected.replace(", rock.spill_retries = 0 : i64", "")


@pytest.mark.parametrize(
    ("encoding", "newline"), list(itertools.product(["utf-8-sig", "utf-16"], ["\r\n", "\r"]))
)
def test_a_file_from_another_system_reads_as_a_clean_one(encoding, newline, tmp_path):
    clean, saved = HERE / "schedule.mlir", tmp_path / "saved.mlir"
    saved.write_text(clean.read_text(), encoding, newline=newline)
    assert rockfuse("opt", saved, "--pass=schedule") == rockfuse("opt", clean, "--pass=schedule")


@pytest.mark.parametrize("name", ["plan_recurrences", "add_alt_kernels"])
def test_a_pass_leaves_what_it_has_done(name):
    file, flag = HERE / f"{name}.mlir", f"--pass={name}"
    assert rockfuse("opt", file, flag, flag) == rockfuse("opt", file, flag)


def test_modules_may_just_follow_one_another(tmp_path):
    text = rockfuse("opt", HERE / "schedule.mlir").out
    (file := tmp_path / "joined.mlir").write_text(text.replace(SEPARATOR, ""))
    assert rockfuse("opt", file).out == text


@pytest.mark.parametrize(
    ("name", "passes", "message"),
    [
        ("absent", [], "cannot read"),
        ("split_k", ["splitk"], "unknown pass 'splitk' (did you mean 'split_k'?)"),
        ("apply_solvers", ["split-k"], "the `solved` stage, but this is `rock` or `arranged`"),
        ("split_k", ["schedule"], "schedule takes IR of the `fused` stage"),
        ("schedule", ["emit_kernels"], "the `scheduled` stage, but this is `fused`"),
        ("schedule", ["plan_memory"], "takes a whole program"),
        ("plan_memory", ["outline_kernels"], "but this is `fused`"),
        ("lower_to_llvm", ["lower_to_llvm"] * 2, "but this is `llvm`"),
    ],
)
def test_a_bad_request_is_named(name, passes, message):
    flags = [f"--pass={each}" for each in passes]
    assert message in rockfuse("opt", HERE / f"{name}.mlir", *flags, status=2).err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"// only a comment", "there is no IR in it"),
        (b"\x7fELF\x02\x01\x01\0" + bytes(range(256)), "is no text"),
        (b"func.func @main() { return }\n// -----\n\ns_endpgm", "does not parse: line 4: "),
        (b'func.func @main() {\n"rock.nothing"() : () -> ()\nreturn }', "line 2: "),
        (b"func.func @main() { return }", "choose_layouts needs a target"),
    ],
)
def test_a_bad_file_is_named(data, message, tmp_path):
    (file := tmp_path / "bad.mlir").write_bytes(data)
    error = rockfuse("opt", file, "--pass", "choose_layouts", status=2).err
    assert message in error and str(file) in error
