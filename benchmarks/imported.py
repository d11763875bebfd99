"""Times torchvision's models through torch.compile and through ONNX, beside Inductor.

f16, channels last, with seeded weights. Results are first checked against eager PyTorch in f32.
"""

from __future__ import annotations

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torchvision

import networks
import peer
import rockfuse as rf

MODELS = ["resnet50", "mobilenet_v3_large", "efficientnet_b0", "convnext_tiny"]
# As a multiple of the error of eager PyTorch in f16.
LIMIT = 2


def seeded(name: str, image: torch.Tensor) -> torch.nn.Module:
    torch.manual_seed(0)
    module = torchvision.models.get_model(name).to(image.device, memory_format=torch.channels_last)
    return networks.calibrated(module, image)


def through_onnx(module: torch.nn.Module, image: torch.Tensor, batch: int | rf.Dim) -> rf.Program:
    exported = torch.onnx.export(
        module,
        (image[:2].contiguous(),),
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=[{0: "batch"}],
        verbose=False,
    )
    graph = rf.from_onnx(exported.model_proto, {"image": (batch, *image.shape[1:])})
    return peer.assembled(rf.compile(graph))


@torch.no_grad()
def measure(name: str, batch: int, open_batch: bool) -> None:
    image = peer.channels_last(torch.randn(batch, 3, 224, 224, device="cuda").half())
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = seeded(name, image)
        expected = exact(image.float())
    module, plain = copy.deepcopy(exact).half(), image.contiguous()
    sizes = {"ONNX": batch} | ({"ONNX, open batch": rf.Dim("batch", batch)} if open_batch else {})
    programs = {route: through_onnx(module, image, size) for route, size in sizes.items()}
    peers: dict[str, Callable[[], torch.Tensor]] = {
        "backend": partial(torch.compile(module, backend="rockfuse", fullgraph=True), image),
        "Inductor": partial(peer.inductor(module), image),
        "eager": partial(module, image),
    }
    results = {route: run() for route, run in peers.items()}
    models = {route: rf.load(program) for route, program in programs.items()}
    results |= {route: torch.from_dlpack(it(image=plain)["logits"]) for route, it in models.items()}
    errors = {route: peer.relative_error(it, expected) for route, it in results.items()}
    if (
        max(error for route, error in errors.items() if route != "Inductor")
        > LIMIT * errors["eager"]
    ):
        sys.exit(f"error: wrong logits from {name}: {errors}")
    times = {route: peer.seconds(run, repeats=3) for route, run in peers.items()}
    times |= {route: it.time({"image": plain}, repeats=3) for route, it in models.items()}
    print(f"{name}, batch {batch}")
    for route, seconds in times.items():
        speed = times["Inductor"] / seconds
        print(f"  {route:17} {seconds * 1e6:7.0f} us  {speed:5.2f}  error {errors[route]:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--open-batch", action="store_true", help="also time with a Dim")
    args = parser.parse_args()
    peer.prepare()
    warnings.filterwarnings("error", "rockfuse leaves")
    for name in args.models:
        torch.compiler.reset()
        measure(name, args.batch, args.open_batch)


if __name__ == "__main__":
    main()
