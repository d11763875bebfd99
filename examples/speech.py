"""A speech model like Deep Speech 2: convolutions over a spectrogram, then a two-way GRU.

It learns to transcribe strings of synthetic vowels, so it needs no download. The utterances of a
batch differ in length.
"""

from __future__ import annotations

import argparse
import itertools
import sys

import numpy as np
from rich.progress import track

import rockfuse as rf

RATE, HOP, BINS, FRAMES, BATCH, FILTERS, HIDDEN = 8000, 64, 32, 48, 8, 8, 24
# Each vowel's first two formants in hertz. The last class is silence.
FORMANTS = {"a": (730, 1090), "e": (530, 1840), "i": (270, 2290), "o": (570, 840), "u": (300, 870)}
CLASSES = [*FORMANTS, " "]
IGNORED = -100


def utterance(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, int]:
    """A padded log spectrogram, the class of every second frame, and the number of frames."""
    vowels = rng.integers(len(FORMANTS), size=rng.integers(2, 5))
    spans = [[len(FORMANTS)] * 2 + [vowel] * rng.integers(2, 5) for vowel in vowels]
    classes = np.concatenate(spans)
    time = np.arange(len(classes) * 2 * HOP) / RATE
    pitches = np.array([*FORMANTS.values(), (0, 0)])[classes.repeat(2 * HOP)] * rng.uniform(
        0.96, 1.04
    )
    sound = np.sin(2 * np.pi * pitches * time[:, None]).sum(1) + rng.normal(0, 0.2, len(time))
    spectrum = np.log1p(np.abs(np.fft.rfft(sound.reshape(-1, HOP) * np.hanning(HOP))[:, :BINS]))
    padded = np.pad(spectrum, ((0, FRAMES - len(spectrum)), (0, 0)))
    labels = np.pad(classes, (0, FRAMES // 2 - len(classes)), constant_values=IGNORED)
    return padded[None], labels, len(spectrum)


def batch_of(rng: np.random.Generator) -> dict[str, np.ndarray]:
    columns = zip(*(utterance(rng) for _ in range(BATCH)), strict=True)
    return dict(zip(("spectrogram", "labels", "frames"), map(np.array, columns), strict=True))


def build(training: bool = False) -> rf.Graph:
    g, rng = rf.Graph(), np.random.default_rng(0)

    def weights(name: str, *shape: int) -> rf.Tensor:
        return g.parameter(name, rng.normal(0, np.prod(shape[1:]) ** -0.5, shape))

    batch = BATCH if training else rf.Dim("batch", max=BATCH)
    x = g.input("spectrogram", (batch, 1, FRAMES, BINS))
    frames = g.input("frames", (batch,), "int32")
    recurrent = {
        f"weight_{role}_l0{suffix}": weights(f"gru.{role}{suffix}", 3 * HIDDEN, width)
        for role, width in {"ih": FILTERS * BINS // 4, "hh": HIDDEN}.items()
        for suffix in ("", "_reverse")
    }
    with rf.autocast("float16"):
        x = rf.conv2d(x, weights("conv1", FILTERS, 1, 3, 5), stride=2, padding=(1, 2)).relu()
        x = rf.conv2d(x, weights("conv2", FILTERS, FILTERS, 3, 3), stride=(1, 2), padding=1).relu()
        lengths = (frames / 2).ceil().to("int32")
        y, _ = rf.gru(x.transpose(1, 2).flatten(2), recurrent, lengths=lengths, batch_first=True)
        logits = rf.linear(y, weights("head", len(CLASSES), 2 * HIDDEN))
        if training:
            labels = g.input("labels", (batch, FRAMES // 2), "int32")
            g.output("loss", loss := rf.cross_entropy(logits.transpose(1, 2), labels))
            rf.optim.adamw(loss, lr=0.01)
        else:
            g.output("classes", logits.argmax(-1))
    return g


def transcript(classes: np.ndarray) -> str:
    return "".join(CLASSES[number] for number, _ in itertools.groupby(classes)).strip()


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--target", help="a chip, such as gfx1100; the local GPU by default")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(arguments)
    trainer, model = (
        rf.load(rf.compile(build(it), args.target), args.device) for it in (True, False)
    )
    rng = np.random.default_rng(1)
    for _ in track(range(args.steps), f"Training on {trainer.device.name}"):
        trainer.run(batch_of(rng))
    model.load_state_dict(trainer.state_dict(), strict=False)

    unseen = batch_of(rng)
    labels = unseen.pop("labels")
    heard, spoken = model.run(unseen)["classes"], labels != IGNORED
    for said, guess, own in zip(labels, heard, spoken, strict=True):
        print(f"said: {transcript(said[own]):10} heard: {transcript(guess[own])}")
    print(f"Frames right: {(accuracy := np.mean((heard == labels)[spoken])):.1%}")
    return accuracy


if __name__ == "__main__":
    try:
        main()
    except rf.Error as error:
        sys.exit(f"error: {error}")
