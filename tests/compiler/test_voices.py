"""Published speech synthesizers, which predict the length of their own output."""

import time

import pytest

import rockfuse as rf
import voices
from rockfuse_runtime.host_steps import Read
from rockfuse_runtime.loader import read_program
from support import load


@pytest.fixture(scope="module", params=[voices.Piper, voices.Kokoro])
def voice(request):
    try:
        return request.param()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def graph(voice):
    return rf.from_onnx(voice.model)


@pytest.mark.slow
def test_the_import_says_full_sentences(voice, graph):
    inputs = voice.inputs(voices.FULL[0])
    voice.check(inputs, rf.reference(graph, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_one_saved_program_says_any_sentence(voice, graph, chip, request, tmp_path):
    on_gpu = request.config.getoption("--gpu")
    program = rf.compile(graph, None if on_gpu else chip)
    assert sum(isinstance(step, Read) for step in program.steps) == 1
    program.save(tmp_path / "voice.rfp")
    model = load(read_program(tmp_path / "voice.rfp"))
    for phonemes in voices.SHORT + voices.FULL * on_gpu:
        inputs, start = voice.inputs(phonemes), time.perf_counter()
        results = model.run(inputs)
        seconds = time.perf_counter() - start
        print(f"{len(phonemes)} new phonemes on {model.device.name}: {seconds:.4f} s")
        voice.check(inputs, results)
