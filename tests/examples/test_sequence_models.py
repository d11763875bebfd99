import numpy as np
import pytest

import characters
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
