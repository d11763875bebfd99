import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

import rockfuse as rf
import samples
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.build.tuning_database import Database
from rockfuse.tuning import search
from rockfuse_runtime.loader import read_program
from samples import FILTERS, IMAGE, SAMPLES
from support import assert_close, random, to_torch

Y = torch.conv2d(to_torch(IMAGE), to_torch(FILTERS), padding=1).relu().mean((2, 3))


@pytest.fixture
def model():
    return rf.load(SAMPLES / "program.rfp", "sim")


def test_a_program_and_a_checkpoint_of_version_1_run(model):
    model.load_state_dict(SAMPLES / "checkpoint.safetensors")
    assert_close(model(image=IMAGE)["y"], Y, 1e-3)
    assert_close(model.state_dict()["total"], 2 * Y.sum(0), 1e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_a_grid_rnn_with_fp16_alt_twins_runs(version):
    program = read_program(SAMPLES.with_name(f"version {version}") / "grid_rnn.rfp")
    launch = program.launches[-1]
    assert program.kernels[launch.alt_kernel].name == f"{program.kernels[launch.kernel].name}_alt"
    expected = rf.reference(samples.grid_rnn(), samples.RNN_INPUTS)["y"]
    plain, alt = (
        rf.load(program, "sim", fp16_alt=on).run(samples.RNN_INPUTS)["y"] for on in (0, 1)
    )
    assert_close(plain, expected, 2e-3)
    assert_close(alt, expected, 2e-2)
    assert (plain != alt).any()


@pytest.mark.parametrize("size", [(5, 4), (9, 13)])
def test_a_program_of_version_2_with_open_sizes_and_a_read_back_runs(size):
    model = rf.load(SAMPLES.with_name("version 2") / "open_sizes.rfp", "sim")
    image = random((2, 8, *size), "float16")
    y = torch.conv2d(to_torch(image), to_torch(FILTERS))
    assert_close(model(image=image)["y"], y[y > 0.5], 1e-3)


def test_a_program_of_version_1_is_saved_in_todays_format(tmp_path):
    (program := read_program(SAMPLES / "grid_rnn.rfp")).save(tmp_path / "new.rfp")
    assert read_program(tmp_path / "new.rfp") == program


def test_a_tuning_database_of_version_1_still_answers(tmp_path):
    database = Database(shutil.copy(SAMPLES / "tuning.db", tmp_path))
    source, options = Source.of(samples.graph()), Options("gfx942", solver="implicit_gemm")
    (outcome,) = search.tune(source, options, None, database, search.Limits(1))
    assert not outcome.trials and outcome.result.candidates == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it[:-3], "damaged"),
        (lambda it: it[:-1] + b"?", "checksum.*altered"),
        (lambda it: it.replace(b'_checkpoint":"1"', b'_checkpoint":"2"'), "version 2.*upgrade"),
    ],
)
def test_a_checkpoint_that_is_cut_altered_or_newer_is_refused(model, change, message, tmp_path):
    path = tmp_path / "state.safetensors"
    path.write_bytes(change((SAMPLES / "checkpoint.safetensors").read_bytes()))
    with pytest.raises(rf.Error, match=f"state.safetensors.*{message}"):
        model.load_state_dict(path)
    assert not model.state_dict()["total"].any()


def test_the_checkpoint_of_another_tool_is_read(model, tmp_path):
    safetensors.numpy.save_file({"total": np.ones(16, np.float32)}, tmp_path / "theirs")
    model.load_state_dict(tmp_path / "theirs")
    assert model.state_dict()["total"].all()


def test_equal_states_give_equal_checkpoints_that_other_tools_read(model, tmp_path):
    model(image=IMAGE)
    paths = [tmp_path / str(number) for number in range(32)]
    for path in paths:
        model.save_state_dict(path)
    assert len({path.read_bytes() for path in paths}) == 1
    assert_close(safetensors.numpy.load_file(paths[0])["total"], Y.sum(0), 1e-3)
