"""Times an int8 ResNet-50 beside our own in f16, and an fp8 product beside `torch._scaled_mm`."""

from __future__ import annotations

import argparse
import sys
from functools import partial

import numpy as np
import onnxruntime
import torch

import peer
import quantizing
import rockfuse as rf
from resnet50 import resnet

LIMIT = 5e-2
CHECKED_IMAGES = 4


def time_resnet(batch: int, kernels: bool) -> None:
    weights, rng = resnet.seeded(50), np.random.default_rng(0)
    image = peer.channels_last(torch.randn(batch, 3, 224, 224, device="cuda"))
    samples = [{"x": rng.standard_normal((2, 3, 224, 224), np.float32)}]
    model = quantizing.quantized(quantizing.resnet(weights), "qdq", samples, per_channel=True)
    graphs = [rf.from_onnx(model, {"batch": [batch]}), resnet.build(weights, batch)]
    small, plain = map(rf.load, peer.compile_all(graphs))
    inputs = {"x": image.contiguous()}

    session = onnxruntime.InferenceSession(model.SerializeToString())
    (expected,) = session.run(None, {"x": inputs["x"][:CHECKED_IMAGES].cpu().numpy()})
    logits = torch.from_dlpack(small.run(inputs)["y"])[:CHECKED_IMAGES].cpu()
    if (error := peer.relative_error(logits, torch.tensor(expected))) > LIMIT:
        sys.exit(f"error: wrong logits: relative error {error:.1e}")
    ours, wide = small.time(inputs, repeats=3), plain.time({"image": image.half()}, repeats=3)
    print(f"int8 at batch {batch}: {ours * 1e6:.0f} us, error {error:.1e}")
    print(f"  f16: {wide * 1e6:.0f} us; int8 is {wide / ours:.2f} times as fast")
    if kernels:
        peer.print_launches(small, inputs)


def time_product(size: int) -> None:
    dtype = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    a, b = (torch.randn(size, size, device="cuda").to(dtype) for _ in range(2))
    scale, g = torch.tensor(0.125, device="cuda"), rf.Graph()
    left, right = (rf.dequantize(g.input(name, (size, size), dtype), 0.125) for name in "ab")
    g.output("y", (left @ right.T).bfloat16())
    model, inputs = rf.load(rf.compile(g)), {"a": a, "b": b}
    exact = a.float() @ b.float().T / 64
    if (error := peer.relative_error(torch.from_dlpack(model.run(inputs)["y"]), exact)) > 1e-2:
        sys.exit(f"error: a wrong product: relative error {error:.1e}")
    ours = model.time(inputs)
    print(f"fp8, {size} cubed: {2 * size**3 / ours / 1e12:.0f} TFLOP/s, error {error:.1e}")
    for is_fast in (False, True):
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": is_fast}
        product = partial(torch._scaled_mm, a, b.T, scale, scale, **options)
        error, speed = peer.relative_error(product(), exact), peer.seconds(product) / ours
        print(f"  beside use_fast_accum={is_fast}, with error {error:.1e}: {speed:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=8192)
    parser.add_argument("--kernels", action="store_true", help="also time each launch")
    args = parser.parse_args()
    peer.prepare()
    time_product(args.size)
    time_resnet(args.batch, args.kernels)


if __name__ == "__main__":
    main()
