"""Text to a WAV file, with a Piper voice. One saved program says any sentence.

The phonemes come from espeak-ng, which has to be installed.

python examples/speak.py "Hello, world. How are you?" -o hello.wav
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import unicodedata
import wave
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import rockfuse as rf

DEFAULT_VOICE = "en_US-ljspeech-medium"
PAUSE_SECONDS = 0.2
Config = Mapping[str, Any]


def voice_file(voice: str, suffix: str) -> Path:
    """`voice` is an .onnx file with its .onnx.json beside it, or the name of a published voice."""
    if voice.endswith(".onnx"):
        return Path(voice.removesuffix(".onnx") + suffix)
    if not (match := re.fullmatch(r"(([a-z]+)_[A-Z]+)-([^-]+)-(\w+)", voice)):
        raise ValueError(f"{voice!r} is no .onnx file, and no name such as {DEFAULT_VOICE}")
    from huggingface_hub import hf_hub_download

    locale, language, speaker, quality = match.groups()
    name = f"{language}/{locale}/{speaker}/{quality}/{voice}{suffix}"
    return Path(hf_hub_download("rhasspy/piper-voices", name))


def sentences(text: str, config: Config) -> Iterator[str]:
    """The phonemes of each. espeak-ng drops the punctuation, which the voice needs for its tune."""
    command = ["espeak-ng", "-q", "--ipa", "--stdin", "-v", config["espeak"]["voice"]]
    for sentence in re.split(r"(?<=[.!?])\s+", text.strip()):
        clauses = []
        for clause in re.split(r"(?<=[,;:])\s+", sentence):
            spoken = subprocess.check_output(command, input=clause, encoding="utf-8").split()
            clauses += [" ".join(spoken) + clause[-1] * (clause[-1] in ",;:.!?")] if spoken else []
        if clauses:
            yield unicodedata.normalize("NFD", " ".join(clauses))


def inputs_for(phonemes: str, config: Config) -> dict[str, np.ndarray]:
    """The voice was trained with a start, an end, and padding after each phoneme."""
    table, inference = config["phoneme_id_map"], config["inference"]
    padded = "".join(f"{phoneme}_" for phoneme in f"^{phonemes}" if phoneme in table) + "$"
    ids = np.array([[number for phoneme in padded for number in table[phoneme]]])
    scales = [inference[name] for name in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32(scales)}
    return inputs | ({"sid": np.array([0])} if config["num_speakers"] > 1 else {})


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    with path.open("wb") as raw, wave.open(raw) as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes())


def speak(args: argparse.Namespace) -> None:
    config = json.loads(voice_file(args.voice, ".onnx.json").read_bytes())
    if not (spoken := list(sentences(args.text, config))):
        raise ValueError("the text has nothing to say")
    program = args.program or Path(Path(args.voice).stem + ".rfp")
    if not program.exists():
        graph = rf.from_onnx(voice_file(args.voice, ".onnx"), {"batch_size": [1]})
        rf.compile(graph, args.target).save(program)
    model, rate = rf.load(program, args.device), config["audio"]["sample_rate"]
    pause, parts = np.zeros(int(rate * PAUSE_SECONDS), np.float32), []
    for phonemes in spoken:
        print(phonemes)
        parts += [model.run(inputs_for(phonemes, config))["output"].ravel(), pause]
    write_wav(args.output, samples := np.concatenate(parts), rate)
    print(f"{args.output}: {len(samples) / rate:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description="Speaks a text into a WAV file.")
    parser.add_argument("text")
    parser.add_argument("--output", "-o", type=Path, default=Path("speech.wav"))
    parser.add_argument("--voice", default=DEFAULT_VOICE, help="a Piper voice's name, or its file")
    parser.add_argument("--program", type=Path, help="compiled if missing; VOICE.rfp by default")
    parser.add_argument("--target", help="a chip, such as gfx1100; the local GPU by default")
    parser.add_argument("--device", default="auto")
    try:
        speak(parser.parse_args())
    except (OSError, ValueError, subprocess.CalledProcessError, rf.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
