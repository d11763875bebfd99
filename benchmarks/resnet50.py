"""Times ResNet-50 inference (f16, channels last, seeded weights) beside PyTorch in a graph."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import peer
import rockfuse as rf

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import resnet

LIMIT = 1e-2


class Network(torch.nn.Module):
    """Freezing folds only what a module holds as parameters."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.names, self.weights = list(weights), torch.nn.ParameterList(weights.values())

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return resnet.forward(F, image, dict(zip(self.names, self.weights, strict=True)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--kernels", action="store_true", help="also time each launch")
    args = parser.parse_args()
    peer.prepare()
    weights = resnet.seeded(50)
    exact = {
        key: peer.channels_last(torch.tensor(it, device="cuda")) for key, it in weights.items()
    }
    peers = {"eager": Network({key: it.half() for key, it in exact.items()}).eval()}
    if args.compile:
        peers["torch.compile"] = peer.inductor(peers["eager"])
    for batch in args.batch:
        image = peer.channels_last(torch.randn(batch, 3, 224, 224, device="cuda").half())
        program = peer.assembled(rf.compile(resnet.build(weights, batch)))
        for network in reversed(peers.values()):
            network(image)
        model = rf.load(program)
        logits = torch.from_dlpack(model(image=image)["logits"])
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            error = peer.relative_error(logits, resnet.forward(F, image.float(), exact))
        if error > LIMIT:
            sys.exit(f"error: wrong logits at batch {batch}: relative error {error:.1e}")
        ours, launches = model.time({"image": image}, repeats=3), len(model.program.launches)
        print(f"batch {batch}: {ours * 1e6:.0f} us in {launches} launches, error {error:.1e}")
        if args.kernels:
            peer.print_launches(model, {"image": image})
        for name, network in peers.items():
            theirs = peer.seconds(partial(network, image), repeats=3)
            print(f"  {name}: {theirs * 1e6:.0f} us; rockfuse is {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
