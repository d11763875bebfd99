"""Times ResNet-50 (f16, channels last) through torch.compile by the wall clock, beside Inductor."""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch import nn

import peer

LIMIT = 1e-2
# Short enough that no queue fills up, so that the host's time is its own.
BURST, CALLS = 10, 200


class Bottleneck(nn.Module):
    """torchvision's, module for module: Dynamo's guards cost time for each."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(channels, width, 1)
        self.conv2, self.bn2 = convolution(width, width, 3, stride)
        self.conv3, self.bn3 = convolution(width, 4 * width, 1, gain=0.1)
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        if channels != 4 * width:
            self.downsample = nn.Sequential(*convolution(channels, 4 * width, 1, stride))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return self.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels, layers = 64, [*convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        for stage, count in enumerate((3, 4, 6, 3)):
            for number in range(count):
                layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not number else 1))
                channels = 256 << stage
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))
        self.fc = nn.Linear(channels, 1000)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.fc(self.features(image).flatten(1))


def convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, gain: float = 1.0
) -> tuple[nn.Module, nn.Module]:
    """With its batch norm, and weights that keep activations in a trained network's range."""
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    norm = nn.BatchNorm2d(outputs)
    nn.init.kaiming_normal_(conv.weight)
    for tensor, centre in [(norm.weight, gain), (norm.running_var, 1)]:
        nn.init.uniform_(tensor, 0.9 * centre, 1.1 * centre)
    for tensor in (norm.bias, norm.running_mean):
        nn.init.uniform_(tensor, -0.1, 0.1)
    return conv, norm


def seconds(call: Callable[[], object], calls: int, *, waits: bool) -> float:
    """Of one call, in a run of so many that starts with the GPU idle."""
    times = []
    for _ in range(max(CALLS // calls, 7)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if waits:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    peer.prepare()
    torch.manual_seed(0)
    exact = ResNet50().eval().to("cuda", memory_format=torch.channels_last)
    image = peer.channels_last(torch.randn(args.batch, 3, 224, 224, device="cuda").half())
    expected = exact(image.float())
    unguarded = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    rows: dict[str, dict[str, Any]] = {
        "Inductor, reduce-overhead": {"mode": "reduce-overhead"},
        "rockfuse, freeze": {"backend": "rockfuse", "options": {"freeze": True}},
        "rockfuse, freeze, no module guards": {
            "backend": "rockfuse",
            "options": {"freeze": True, **unguarded},
        },
        "rockfuse": {"backend": "rockfuse"},
    }
    first = None
    for name, keywords in rows.items():
        torch.compiler.reset()  # or a call would first try the guards of the rows before
        # Inductor gets frozen weights too.
        with torch._inductor.config.patch(freezing="backend" not in keywords):
            call = partial(torch.compile(copy.deepcopy(exact).half(), **keywords), image)
            error = max(peer.relative_error(call(), expected) for _ in range(5))
            if error > LIMIT:
                sys.exit(f"error: wrong logits from {name}: relative error {error:.1e}")
            wall, alone = (seconds(call, calls, waits=True) for calls in (CALLS, 1))
            host = seconds(call, BURST, waits=False)
        first = first or wall
        print(
            f"{name}: {wall * 1e6:.0f} us a call back to back ({wall / first:.2f} of Inductor's), "
            f"{alone * 1e6:.0f} us with a wait after each, {host * 1e6:.0f} us on the host; "
            f"error {error:.1e}"
        )


if __name__ == "__main__":
    main()
