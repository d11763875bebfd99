"""Times ResNet-50 inference (f16, channels last, seeded weights) beside PyTorch in a graph."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import peer
import rockfuse as rf

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import resnet

LIMIT = 1e-2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--kernels", action="store_true", help="also time each launch")
    args = parser.parse_args()
    peer.prepare()
    weights = resnet.seeded(50)
    exact = {
        key: peer.channels_last(torch.tensor(it, device="cuda")) for key, it in weights.items()
    }
    halves = {key: it.half() for key, it in exact.items()}
    for batch in args.batch:
        image = peer.channels_last(torch.randn(batch, 3, 224, 224, device="cuda").half())
        model = rf.load(rf.compile(resnet.build(weights, batch)))
        logits = torch.from_dlpack(model(image=image)["logits"])
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            error = peer.relative_error(logits, resnet.forward(F, image.float(), exact))
        if error > LIMIT:
            sys.exit(f"error: wrong logits at batch {batch}: relative error {error:.1e}")
        ours = model.time({"image": image}, repeats=3)
        eager = peer.seconds(lambda image=image: resnet.forward(F, image, halves), repeats=3)
        print(
            f"batch {batch}: rockfuse {ours * 1e6:.0f} us, {len(model.program.launches)} launches, "
            f"error {error:.1e}; eager {eager * 1e6:.0f} us; {eager / ours:.2f} times as fast"
        )
        if args.kernels:
            times = model.time_launches({"image": image})
            for launch, seconds in zip(model.program.launches, times, strict=True):
                kernel = model.program.kernels[launch.kernel]
                print(f"  {seconds * 1e6:7.1f} us  {kernel.name}  {list(kernel.config.values())}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
