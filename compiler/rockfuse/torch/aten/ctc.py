"""The ops of `torch/ctc.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rockfuse.graph.ops.ctc import Alignments
from rockfuse.graph.tensor import Tensor


def forward(*problem: Any) -> list[Tensor]:
    paths = Alignments.of(*problem)
    arrivals = paths.arrivals()
    return [paths.losses(arrivals), arrivals]


def gradient(losses: Tensor, arrivals: Tensor, zero_infinity: bool, *problem: Any) -> list[Tensor]:
    return [Alignments.of(*problem).gradient(arrivals, losses, zero_infinity)]


OPS: dict[str, Callable[..., Any]] = {
    "ctc": lambda *arguments: forward(*arguments[:-1]),
    "ctc_gradient": lambda *arguments: gradient(*arguments)[0],
}
