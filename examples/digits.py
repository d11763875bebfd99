"""Trains a small CNN on scikit-learn's handwritten digits, and plots the loss.

python examples/digits.py --autocast float16 --checkpoint digits.safetensors
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import rockfuse as rf

BATCH, HELD_OUT = 32, 357
Arrays = dict[str, np.ndarray]


def network(ops: Any, x: Any, p: Mapping[str, Any], training: bool, dropout: float) -> Any:
    """`ops` is `rockfuse`, or `torch.nn.functional`, whose arguments are the same."""
    for layer in ("1", "2"):
        x = ops.conv2d(x, p[f"conv{layer}"], padding=1)
        norm = (p[f"{key}{layer}"] for key in ("mean", "variance", "scale", "shift"))
        x = ops.max_pool2d(ops.relu(ops.batch_norm(x, *norm, training=training)), 2)
    return ops.linear(ops.dropout(x.flatten(1), dropout, training), p["head"], p["bias"])


def starting_weights() -> Arrays:
    rng, shapes = (
        np.random.default_rng(0),
        {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "head": (10, 128)},
    )
    weights = {key: rng.normal(0, np.prod(it[1:]) ** -0.5, it) for key, it in shapes.items()}
    for layer, width in (("1", 16), ("2", 32)):
        weights |= {f"{key}{layer}": np.zeros(width) for key in ("mean", "shift")}
        weights |= {f"{key}{layer}": np.ones(width) for key in ("variance", "scale")}
    return {key: it.astype(np.float32) for key, it in {**weights, "bias": np.zeros(10)}.items()}


def build(training: bool = True, low: str | None = None, dropout: float = 0.1) -> rf.Graph:
    """With `training`, one call is one whole step: forward, backward and the update."""
    g = rf.Graph()
    p = {name: g.parameter(name, array) for name, array in starting_weights().items()}
    images = g.input("images", (BATCH if training else rf.Dim("batch", max=512), 1, 8, 8))
    with rf.autocast(low or "float16", enabled=low is not None):
        logits = network(rf, images, p, training, dropout)
    if not training:
        g.output("digits", logits.argmax(1))
        return g
    loss = rf.cross_entropy(logits.float(), g.input("labels", (BATCH,), "int64"))
    rf.optim.sgd(loss, lr=0.03, momentum=0.9, weight_decay=1e-4)
    steps = g.parameter("steps", np.int64(0))
    g.update(steps, steps + 1)
    g.output("loss", loss)
    return g


def read_digits() -> tuple[Arrays, Arrays]:
    """The training set, and the held-out set. The data is UCI's, by E. Alpaydin and C. Kaynak."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = {"images": (digits.images[:, None] / 16).astype(np.float32), "labels": digits.target}
    order = np.random.default_rng(0).permutation(len(digits.target))
    parts = (order[HELD_OUT:], order[:HELD_OUT])
    return tuple({key: it[part] for key, it in data.items()} for part in parts)


def batches(data: Arrays, first: int, stop: int) -> Iterator[Arrays]:
    """A step's batch follows from its number, so a resumed run sees the same ones."""
    for step in range(first, stop):
        epoch, place = divmod(step, len(data["labels"]) // BATCH)
        order = np.random.default_rng(epoch).permutation(len(data["labels"]))
        yield {key: it[order[place * BATCH :][:BATCH]] for key, it in data.items()}


def plot(losses: dict[int, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(title="Training on digits", xlabel="step", ylabel="cross entropy")
    axes.semilogy(list(losses), list(losses.values()), linewidth=1)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> float:
    from rich.progress import track

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=225, help="the step to stop at")
    parser.add_argument("--autocast", choices=["float16", "bfloat16"])
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    parser.add_argument("--plot", type=Path, default=Path("digits_loss.png"))
    parser.add_argument("--target", help="a chip, such as gfx1100; the local GPU by default")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(arguments)
    training_set, held_out = read_digits()

    trainer = rf.load(rf.compile(build(True, args.autocast), args.target), args.device)
    if args.checkpoint and args.checkpoint.exists():
        trainer.load_state_dict(args.checkpoint)
    first = int(trainer.state_dict()["steps"])
    steps = enumerate(batches(training_set, first, args.steps), first + 1)
    progress = track(steps, f"Training on {trainer.device.name}", max(args.steps - first, 0))
    losses = {step: float(trainer.run(batch)["loss"]) for step, batch in progress}
    if args.checkpoint:
        trainer.save_state_dict(args.checkpoint)
    if losses:
        plot(losses, args.plot)
        print(f"Loss after step {args.steps}: {losses[args.steps]:.4f}; plotted in {args.plot}")

    classifier = rf.load(rf.compile(build(False, args.autocast), args.target), args.device)
    classifier.load_state_dict(trainer.state_dict(), strict=False)
    accuracy = np.mean(classifier(images=held_out["images"])["digits"] == held_out["labels"])
    print(f"Held-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    try:
        main()
    except (OSError, rf.Error) as error:
        sys.exit(f"error: {error}")
