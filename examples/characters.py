"""Trains an LSTM to predict the next character of a text, and then lets it write.

python examples/characters.py book.txt --steps 2000
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
from rich.progress import track

import rockfuse as rf

WINDOW, BATCH, EMBEDDING = 32, 16, 24


def starting_weights(alphabet: int, hidden: int) -> dict[str, np.ndarray]:
    shapes = {
        "weight_ih_l0": (4 * hidden, EMBEDDING),
        "weight_hh_l0": (4 * hidden, hidden),
        "bias_ih_l0": (4 * hidden,),
        "head": (alphabet, hidden),
    }
    rng = np.random.default_rng(0)
    weights = {name: rng.uniform(-1, 1, shape) / hidden**0.5 for name, shape in shapes.items()}
    return {**weights, "embedding": rng.normal(size=(alphabet, EMBEDDING))}


def network(g: rf.Graph, weights: dict[str, np.ndarray], text: rf.Tensor, state=None):
    p = {name: g.parameter(name, array) for name, array in weights.items()}
    embedding, head = p.pop("embedding"), p.pop("head")
    with rf.autocast("float16"):
        y, state = rf.lstm(rf.embedding(text, embedding), p, state)
        return rf.linear(y, head).float(), state


def trainer(weights: dict[str, np.ndarray]) -> rf.Graph:
    g = rf.Graph()
    text = g.input("text", (WINDOW + 1, BATCH), "int32")
    logits = network(g, weights, text[:-1])[0]
    loss = rf.cross_entropy(logits.flatten(0, 1), text[1:].flatten())
    rf.optim.adamw(loss, lr=0.01, max_grad_norm=1.0)
    g.output("loss", loss)
    return g


def writer(weights: dict[str, np.ndarray]) -> rf.Graph:
    """Takes a prompt of any length, or one character. Its state stays on the device."""
    g = rf.Graph()
    text = g.input("text", (rf.Dim("steps", max=256), 1), "int32")
    state = [g.parameter(name, np.zeros((1, 1, weights["head"].shape[1]))) for name in "hc"]
    logits, after = network(g, weights, text, state)
    for old, new in zip(state, after, strict=True):
        g.update(old, new.float())
    g.output("odds", (logits / 0.8).softmax(-1))
    return g


def default_text() -> str:
    from pydoc_data.topics import topics  # Python's own language reference

    return " ".join(" ".join(topics.values()).split())


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, nargs="?", help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--length", type=int, default=200, help="how many characters to write")
    parser.add_argument("--target", help="a chip, such as gfx1100; the local GPU by default")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(arguments)
    text = args.text.read_text("utf-8-sig", errors="replace") if args.text else default_text()
    if len(text) <= WINDOW:
        parser.error(f"the text must have more than {WINDOW} characters")
    alphabet, codes = np.unique(list(text), return_inverse=True)
    weights, rng = starting_weights(len(alphabet), args.hidden), np.random.default_rng(1)

    model, losses = rf.load(rf.compile(trainer(weights), args.target), args.device), []
    for step in track(range(args.steps), f"Training on {model.device.name}"):
        starts = rng.integers(len(codes) - WINDOW, size=BATCH)
        losses.append(float(model(text=codes[np.arange(WINDOW + 1)[:, None] + starts])["loss"]))
        if step % 50 == 0 or step == args.steps - 1:
            print(f"step {step + 1}: loss {losses[-1]:.3f}")

    sampler = rf.load(rf.compile(writer(weights), args.target), args.device)
    sampler.load_state_dict(model.state_dict(), strict=False)
    written = unread = list(codes[:12])
    for _ in range(args.length):
        odds = sampler(text=np.array(unread)[:, None])["odds"][-1, 0].astype(np.float64)
        unread = [rng.choice(len(alphabet), p=odds / odds.sum())]
        written = written + unread
    print("".join(alphabet[written]))
    return losses


if __name__ == "__main__":
    try:
        main()
    except (OSError, rf.Error) as error:
        sys.exit(f"error: {error}")
