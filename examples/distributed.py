"""Data-parallel training with PyTorch's DistributedDataParallel, on rockfuse's kernels.

torchrun --standalone --nproc-per-node 2 examples/distributed.py

Each rank takes a GPU of its own. Without enough of them, tensors stay on the CPU.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import rockfuse.torch

BATCH, STEPS, CHANNELS = 16, 12, 4


class Network(nn.Module):
    """Tells which channel of a noisy signal holds a wave."""

    def __init__(self, lstm: type[nn.LSTM] = rockfuse.torch.LSTM) -> None:
        super().__init__()
        self.conv = nn.Conv1d(CHANNELS, 16, 3, padding=1)
        self.lstm = lstm(16, 16)
        self.head = nn.Linear(16, CHANNELS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, _ = self.lstm(self.conv(x).relu().permute(2, 0, 1))
        return self.head(y.mean(0))


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(CHANNELS, (BATCH,), generator=generator)
    signals = 0.2 * torch.randn(BATCH, CHANNELS, STEPS, generator=generator)
    signals[torch.arange(BATCH), labels] += 2 * torch.arange(STEPS).sin()
    return signals, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--gradients", type=Path, help="save the last step's gradients here")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    place = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=place if on_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = Network().to(place)
    model = torch.compile(nn.parallel.DistributedDataParallel(network), backend="rockfuse")
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for step in range(args.steps):
        signals, labels = (it[rank::ranks].contiguous().to(place) for it in batch(step))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(signals), labels)
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % 10 == 0 or step == args.steps - 1):
            print(f"step {step}: loss {loss.item():.3f}")
    if rank == 0 and args.gradients:
        torch.save({name: it.grad for name, it in network.named_parameters()}, args.gradients)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
