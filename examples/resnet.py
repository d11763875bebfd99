"""ResNet-18 and ResNet-50 with timm's ImageNet weights, classifying an image file.

python examples/resnet.py photo.jpg --depth 50
rockfuse compile examples/resnet.py:resnet50 --target gfx1100 -o resnet50.rfp
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import rockfuse as rf

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
Weights = Mapping[str, Any]


def forward(ops: Any, x: Any, weights: Weights, **norm_options: Any) -> Any:
    """The network. `ops` is `rockfuse`, or `torch.nn.functional`, whose arguments are the same."""

    def conv_bn(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        w = weights[f"{conv}.weight"]
        y = ops.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        keys = ("running_mean", "running_var", "weight", "bias")
        return ops.batch_norm(y, *(weights[f"{norm}.{key}"] for key in keys), **norm_options)

    def block(x: Any, name: str, stride: int) -> Any:
        strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
        y = x
        if f"{name}.downsample.0.weight" in weights:
            x = conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        for i, step in enumerate(strides, 1):
            y = conv_bn(y, f"{name}.conv{i}", f"{name}.bn{i}", step)
            y = ops.relu(y + x if i == len(strides) else y, inplace=True)
        return y

    x = ops.max_pool2d(ops.relu(conv_bn(x, "conv1", "bn1", 2), inplace=True), 3, 2, 1)
    for name in sorted({key.rsplit(".", 2)[0] for key in weights if ".conv1." in key}):
        x = block(x, name, 2 if name.endswith(".0") and name != "layer1.0" else 1)
    return ops.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def build(weights: Weights, batch: int | rf.Dim = 1, dtype: str = "float16") -> rf.Graph:
    g = rf.Graph()
    x = g.input("image", (batch, 3, 224, 224), dtype, layout="nhwc")
    # Batch norms stay in float32: they fold at compile time.
    constants = {key: g.constant(it, dtype if it.ndim > 1 else None) for key, it in weights.items()}
    g.output("logits", forward(rf, x, constants))
    return g


def pretrained(depth: int) -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    return {key: it for key, it in weights.items() if not key.endswith("num_batches_tracked")}


def seeded(depth: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Random weights that keep activations in a trained network's range, with no download."""
    rng, weights = np.random.default_rng(seed), {}

    def conv_bn(conv: str, norm: str, shape: tuple[int, ...], gain: float = 1.0) -> None:
        spread = np.float32(np.sqrt(2 / np.prod(shape[1:])))
        weights[f"{conv}.weight"] = rng.standard_normal(shape, np.float32) * spread
        for key, centre in {"weight": gain, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            values = centre + rng.uniform(-0.1, 0.1, shape[0]) * (centre or 1)
            weights[f"{norm}.{key}"] = values.astype(np.float32)

    conv_bn("conv1", "bn1", (64, 3, 7, 7))
    channels = 64
    for stage, count in enumerate(BLOCKS[depth]):
        width = 64 << stage
        layers = (
            [(width, 3), (width, 3)] if depth == 18 else [(width, 1), (width, 3), (4 * width, 1)]
        )
        for name in (f"layer{stage + 1}.{number}" for number in range(count)):
            if channels != layers[-1][0]:
                shape = (layers[-1][0], channels, 1, 1)
                conv_bn(f"{name}.downsample.0", f"{name}.downsample.1", shape)
            for i, (filters, size) in enumerate(layers, 1):
                gain = 0.1 if i == len(layers) else 1.0
                conv_bn(f"{name}.conv{i}", f"{name}.bn{i}", (filters, channels, size, size), gain)
                channels = filters
    weights["fc.weight"] = rng.normal(0, channels**-0.5, (1000, channels)).astype(np.float32)
    weights["fc.bias"] = rng.normal(0, 0.01, 1000).astype(np.float32)
    return weights


def resnet18() -> rf.Graph:
    return build(pretrained(18))


def resnet50() -> rf.Graph:
    return build(pretrained(50))


def read_image(path: Path) -> np.ndarray:
    """The middle of the picture as a normalised batch of one, as these weights were validated."""
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file).convert("RGB")
    side = min(picture.size) * 0.95
    left, top = ((size - side) / 2 for size in picture.size)
    picture = picture.resize(
        (224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    pixels = (np.asarray(picture) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return pixels.transpose(2, 0, 1)[None]


def class_names() -> dict[int, str]:
    """timm's repositories carry no names; Microsoft's ResNet-50 has the same classes."""
    import json

    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())
    return {int(number): name for number, name in config["id2label"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Classifies an image.")
    parser.add_argument("image", type=Path)
    parser.add_argument("--depth", type=int, choices=BLOCKS, default=18)
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--target", help="a chip, such as gfx1100; the local GPU by default")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    try:
        image = read_image(args.image)
        program = rf.compile(build(pretrained(args.depth), dtype=args.dtype), args.target)
        logits = rf.load(program, args.device)(image=image)["logits"][0].astype(np.float64)
        names = class_names()
    except (OSError, rf.Error) as error:
        sys.exit(f"error: {error}")
    odds = np.exp(logits - logits.max())
    for number in np.argsort(-odds)[:5]:
        print(f"{odds[number] / odds.sum():6.1%}  {names[number]}")


if __name__ == "__main__":
    main()
