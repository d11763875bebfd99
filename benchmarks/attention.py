"""Attention beside the fastest of PyTorch's cuDNN, flash and efficient back ends.

The grid is that of the FlashAttention papers: 16,384 tokens of 2,048 channels, in f16. `--models`
times shapes from real networks in its place. The backward pass is timed as both less the forward.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import peer
import rockfuse as rf

TOKENS, CHANNELS, TOLERANCE, REPEATS = 16384, 2048, 2e-3, 3
BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    width: int
    causal: bool = False
    group: int = 1
    trains: bool = True

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        rows = (self.batch, self.heads, self.queries, self.width)
        shared = (self.batch, self.heads // self.group, self.keys, self.width)
        return {"query": rows, "key": shared, "value": shared, "dy": rows}

    @property
    def flops(self) -> float:
        """Of the forward pass. The backward pass counts as 2.5 times that."""
        return 4 * math.prod(self.shapes["query"]) * self.keys / (1 + self.causal)


GRID = [
    Case(
        f"{width} wide, {n}{', causal' * causal}",
        TOKENS // n,
        CHANNELS // width,
        n,
        n,
        width,
        causal,
    )
    for width, causal, n in itertools.product(
        (64, 128), (False, True), (1024, 2048, 4096, 8192, 16384)
    )
]
MODELS = [
    Case("ViT-B/16", 64, 12, 197, 197, 64),
    Case("Stable Diffusion, self", 2, 8, 4096, 4096, 40),
    Case("Stable Diffusion, cross", 2, 8, 4096, 77, 40),
    Case("its VAE", 1, 1, 4096, 4096, 512),
    Case("decoding, 32,768 cached", 1, 32, 1, 32768, 128, group=4, trains=False),
]


def graph_of(case: Case, backward: bool) -> rf.Graph:
    g = rf.Graph()
    *inputs, dy = (g.input(name, shape, "float16") for name, shape in case.shapes.items())
    y = rf.scaled_dot_product_attention(*inputs, is_causal=case.causal, enable_gqa=True)
    for number, result in enumerate([y, *(rf.grad(y, inputs, dy) if backward else [])]):
        g.output(f"result{number}", result)
    return g


def data_of(case: Case) -> dict[str, torch.Tensor]:
    shapes = case.shapes.items()
    return {name: torch.randn(shape, dtype=torch.float16, device="cuda") for name, shape in shapes}


def in_pytorch(case: Case, data: dict[str, torch.Tensor], backward: bool) -> list[torch.Tensor]:
    *inputs, dy = (x.detach().requires_grad_(backward) for x in data.values())
    y = F.scaled_dot_product_attention(*inputs, is_causal=case.causal, enable_gqa=case.group > 1)
    return [y, *(torch.autograd.grad(y, inputs, dy) if backward else [])]


def time_peers(case: Case, data: dict[str, torch.Tensor]) -> dict[str, list[float]]:
    """For each back end that takes the case: the forward pass, and the backward."""
    found = {}
    for name, back_end in BACK_ENDS.items():
        with sdpa_kernel(back_end), contextlib.suppress(RuntimeError):
            times = [
                peer.seconds(lambda both=both: in_pytorch(case, data, both), REPEATS)
                for both in (False, True)[: 1 + case.trains]
            ]
            found[name] = [times[0], times[-1] - times[0]]
    return found


def time_ours(case: Case, data: dict[str, torch.Tensor], program: rf.Program) -> float:
    model, expected = rf.load(program), in_pytorch(case, data, len(program.outputs) > 1)
    outputs = {
        port.name: torch.full_like(x, math.nan, memory_format=torch.contiguous_format)
        for port, x in zip(program.outputs, expected, strict=True)
    }
    model.run(data, out=outputs)
    error = max(map(peer.relative_error, outputs.values(), (x.float() for x in expected)))
    if error > TOLERANCE:
        raise SystemExit(f"{case.name}: off by {error:.2g}")
    return model.time(data, repeats=REPEATS)


def measure(case: Case, programs: list[rf.Program]) -> list[dict[str, Any]]:
    data, rows = data_of(case), []
    ours, theirs = [time_ours(case, data, program) for program in programs], time_peers(case, data)
    passes = [("forward", ours[0], 1.0), ("backward", ours[-1] - ours[0], 2.5)]
    for number, (direction, seconds, work) in enumerate(passes[: len(programs)]):
        best, name = min((times[number], name) for name, times in theirs.items())
        print(
            f"{case.name:26} {direction:8} {seconds * 1e6:9.1f} us "
            f"{case.flops * work / seconds / 1e12:4.0f} TFLOPS  {best / seconds:.2f} of {name}"
        )
        rows.append({**asdict(case), "pass": direction, "rockfuse": seconds, "peer": best})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", action="store_true")
    parser.add_argument("--lengths", type=int, nargs="+", help="only these of the grid")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    peer.prepare()
    warnings.simplefilter("ignore")  # of back ends that refuse a case
    chosen = [case for case in GRID if case.keys in (arguments.lengths or [case.keys])]
    cases = MODELS if arguments.models else chosen
    graphs = [graph_of(case, both) for case in cases for both in (False, True)[: 1 + case.trains]]
    programs = iter(peer.compile_all(graphs))
    rows = [
        row
        for case in cases
        for row in measure(case, list(itertools.islice(programs, 1 + case.trains)))
    ]
    peer.summarize(rows, "pass", "PyTorch", arguments.json)


if __name__ == "__main__":
    main()
