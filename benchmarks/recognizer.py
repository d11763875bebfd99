"""Times a training step of a speech recognizer beside torch.compile with the vendor's RNN.

python benchmarks/recognizer.py --dtype float16

The model is two convolutions, a bidirectional GRU and the CTC loss. Each batch has another length.
A step is the forward and the backward pass, without an optimizer, by the wall clock. Each side
gets the lengths where it wants them: PyTorch on the host, and rockfuse on the device.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import rockfuse.torch

FEATURES, CLASSES = 80, 29
# The first two are traced, so they are typical.
FRAMES = (600, 640, 420, 800, 510, 730, 560, 690)
# Of the loss and of all gradients together, against eager PyTorch in float32.
LIMITS = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 8e-2}
# Keeps gradients above float16's subnormals.
LOSS_SCALE = 1024


class Recognizer(nn.Module):
    def __init__(self, features: int, hidden: int, layers: int, classes: int) -> None:
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(features, hidden, 5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv1d(hidden, hidden, 3, padding=1),
            nn.GELU(),
        )
        self.gru = nn.GRU(hidden, hidden, layers, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, classes)

    def forward(self, x: Tensor, targets: Tensor, steps: Tensor, labels: Tensor) -> Tensor:
        y, _ = self.gru(self.front(x).transpose(1, 2))
        log_probs = self.head(y).float().log_softmax(2).transpose(0, 1)
        return nn.functional.ctc_loss(log_probs, targets, steps, labels)


def batch_of(
    batch: int, frames: int, labels: int, features: int, classes: int, place: str, seed: int
) -> list[Tensor]:
    """Samples have from four fifths of the frames, and from half of the labels, up to all."""
    generator = torch.Generator().manual_seed(seed)
    tensors = [
        torch.randn(batch, features, frames, generator=generator),
        torch.randint(1, classes, (batch, labels), generator=generator),
        torch.randint(frames * 2 // 5, frames // 2 + 1, (batch,), generator=generator),
        torch.randint(labels // 2, labels + 1, (batch,), generator=generator),
    ]
    return [it.to(place) for it in tensors]


def around_the_gru(model: Recognizer) -> Recognizer:
    """Dynamo skips a whole function that calls a GRU, so this hands it the other layers."""
    model.front.compile()
    model.head.compile()
    return model


def stepper(model: nn.Module, function: Callable[..., Tensor], dtype: str) -> Callable[..., Tensor]:
    def step(*batch: Tensor) -> Tensor:
        model.zero_grad()
        with torch.autocast(batch[0].device.type, getattr(torch, dtype), dtype != "float32"):
            loss = function(*batch)
        (loss * LOSS_SCALE).backward()
        return loss.detach()

    return step


def outcome(model: nn.Module, step: Callable[..., Tensor], batch: list[Tensor]) -> list[Tensor]:
    return [step(*batch), torch.cat([it.grad.flatten() for it in model.parameters()])]


def seconds(step: Callable[..., Tensor], batches: Sequence[list[Tensor]], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        losses = [step(*batch) for batch in batches]
        losses[-1].item()  # waits for the stream, and so for the backward pass too
        times.append((time.perf_counter() - start) / len(batches))
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=LIMITS, default="float16", help="that of autocast")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--frames", type=int, nargs="+", default=FRAMES, help="of each batch")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tune", action="store_true", help="search for rockfuse's configs")
    parser.add_argument("--place", default="cuda", help="cpu tries the script in the simulator")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    original = Recognizer(FEATURES, args.hidden, args.layers, CLASSES)
    batches = [
        batch_of(args.batch, frames, frames // 7, FEATURES, CLASSES, args.place, seed)
        for seed, frames in enumerate(args.frames)
    ]
    with_lengths_on_host = [[*it[:2], *(lengths.cpu() for lengths in it[2:])] for it in batches]
    exact = copy.deepcopy(original).to(args.place)
    expected = outcome(exact, stepper(exact, exact, "float32"), batches[-1])
    contenders: dict[str, Callable[[Recognizer], Callable[..., Tensor]]] = {
        "eager": lambda model: model,
        "torch.compile": torch.compile,
        "torch.compile by parts": around_the_gru,
        "rockfuse": lambda model: torch.compile(
            rockfuse.torch.convert(model),
            backend="rockfuse",
            fullgraph=True,
            options={"tune": args.tune},
        ),
    }
    times = {}
    for name, prepare in contenders.items():
        torch.compiler.reset()
        model = copy.deepcopy(original).to(args.place)
        step = stepper(model, prepare(model), args.dtype)
        own = batches if name == "rockfuse" else with_lengths_on_host
        seconds(step, own, 1)
        pairs = zip(outcome(model, step, own[-1]), expected, strict=True)
        error = max(((found - right).norm() / right.norm()).item() for found, right in pairs)
        if not error <= LIMITS[args.dtype]:
            raise ArithmeticError(f"{name} gives a wrong result: relative error {error:.1e}")
        times[name] = seconds(step, own, args.rounds)
        print(
            f"{name:23} {times[name] * 1e3:9.2f} ms a step, relative error {error:.1e}", flush=True
        )
    for name in list(contenders)[:-1]:
        print(f"rockfuse has {times[name] / times['rockfuse']:.2f} times the speed of {name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
