import shutil
import subprocess
import sys
import wave

import numpy as np
import pytest

import characters
import speak
import speech

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.mark.slow
def test_the_character_model_learns_and_writes(capsys):
    losses = characters.main(["--steps", "30", "--hidden", "32", "--length", "40"])
    assert np.mean(losses[-5:]) < 0.75 * losses[0]
    assert len(capsys.readouterr().out.splitlines()[-1]) == 12 + 40


@pytest.mark.slow
def test_the_speech_model_learns_to_transcribe():
    assert speech.main(["--steps", "50"]) > 0.9


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="the phonemes come from espeak-ng")
def test_a_voice_speaks_from_one_saved_program(tmp_path):
    def spoken(text):
        arguments = [text, "-o", tmp_path / "said.wav", "--program", tmp_path / "voice.rfp"]
        subprocess.run([sys.executable, speak.__file__, *arguments], check=True)
        with wave.open(str(tmp_path / "said.wav")) as file:
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768

    short = spoken("Hi.")
    compiled = (tmp_path / "voice.rfp").stat().st_mtime_ns
    longer = spoken("Yes, that works!")
    assert len(longer) > len(short) > 5000 and 0.01 < longer.std() < 0.5
    assert (tmp_path / "voice.rfp").stat().st_mtime_ns == compiled
