"""Each pass has a file beside this one, whose RUN line names the passes for `rockfuse opt`."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

import rockfuse as rf
from command import rockfuse
from rockfuse.build.tuning_database import Database, Result
from rockfuse.build.workers.protocol import SEPARATOR, Choice, Key

HERE = Path(__file__).parent
INVALID = HERE / "invalid.mlir"
FILES = sorted(set(HERE.glob("*.mlir")) - {INVALID})
FILECHECK = Path(find_spec("llvm").submodule_search_locations[0], "bin", "FileCheck")


def arguments_of(file):
    return re.search(r"// RUN: rockfuse opt %s (.*) \| FileCheck %s", file.read_text())[1].split()


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKFUSE_TUNING_DB", str(tmp_path / "tuning.db"))
    problem = "gemm f16 a=[1, 64, 64] b=[1, 64, 64] strides=[[0, 64, 1], [0, 64, 1]]"
    tiles = {"block_m": 32, "block_n": 32, "block_k": 32, "waves_m": 2, "waves_n": 2}
    Database().record("gfx942", Key(problem, "1*exp", ""), Result(Choice("", tiles), 1e-5, 1))


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_pass(file):
    text = rockfuse("opt", file, *arguments_of(file)).out
    done = subprocess.run([FILECHECK, file], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_pass_has_its_file():
    error = rockfuse("opt", FILES[0], "--pass", "?", status=2).err
    in_pipeline = set(error.partition("choose from: ")[2].strip().split(", "))
    modules = (Path(rf.__file__).parent / "lowering" / "passes").glob("[!_]*.py")
    assert in_pipeline == {module.stem for module in modules}
    assert in_pipeline <= {file.stem for file in FILES if arguments_of(file)[-1] == file.stem}


def invalid_parts():
    for part in INVALID.read_text().split(SEPARATOR):
        message = re.search("// expected-error: (.*)", part)[1]
        yield pytest.param(part, message, id=message[:50])


@pytest.mark.parametrize(("text", "message"), list(invalid_parts()))
def test_invalid_ir_is_refused(text, message, tmp_path):
    (file := tmp_path / "part.mlir").write_text(text)
    assert message in rockfuse("opt", file, status=2).err
