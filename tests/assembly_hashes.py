"""Hashes the assembly of a broad set of programs, so that a refactor can show what it changed.

python tests/assembly_hashes.py before            # writes each program's assembly to that folder
python tests/assembly_hashes.py after --against before
"""

import argparse
import fnmatch
import hashlib
import sys
from pathlib import Path

import numpy as np

import rockfuse as rf

TARGETS = ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "sm_90"]


def convolution(x, w, dtype="float16", layout="nhwc", train=False, **geometry):
    def build(g):
        image = g.input("x", x, dtype, layout)
        if train:
            filters = g.input("w", w, dtype, layout)
            y = rf.conv2d(image, filters, **geometry)
            return rf.grad(y, [image, filters], g.input("dy", y.shape, dtype, layout))
        y = rf.conv2d(image, g.constant(np.ones(w), dtype), **geometry)
        return [y if dtype == "int8" else rf.relu(y + g.input("skip", y.shape, dtype, layout))]

    return build


def of_inputs(function, *shapes, dtype="float16"):
    def build(g):
        layouts = ["nhwc" if len(shape) == 4 else None for shape in shapes]
        pairs = enumerate(zip(shapes, layouts, strict=True))
        results = function(*(g.input(f"x{i}", s, dtype, layout) for i, (s, layout) in pairs))
        return results if isinstance(results, list) else [results]

    return build


def recurrent(layer, gates, batch, hidden, strategy, dtype="float16", train=False):
    def build(g):
        x = g.input("x", (20, batch, 32), dtype)
        weights = {
            "weight_ih_l0": g.input("wx", (gates * hidden, 32), dtype),
            "weight_hh_l0": g.input("wh", (gates * hidden, hidden), dtype),
        }
        y = layer(x, weights, strategy=strategy)[0]
        return rf.grad(y, x, g.input("dy", y.shape, dtype)) if train else [y]

    return build


def with_gradient(function):
    return lambda x: [y := function(x), *rf.grad(y, x, y)]


BATCH = rf.Dim("batch", max=64)
# Each program's graph, and the solver that it forces.
PROGRAMS = {
    "conv-3x3": (convolution((128, 128, 28, 28), (128, 128, 3, 3), padding=1), None),
    "conv-1x1-bf16": (convolution((128, 1024, 14, 14), (256, 1024, 1, 1), "bfloat16"), None),
    "conv-f32": (convolution((8, 64, 28, 28), (64, 64, 3, 3), "float32", padding=1), None),
    "conv-int8": (convolution((32, 64, 28, 28), (128, 64, 3, 3), "int8", padding=1), None),
    "conv-stem": (convolution((32, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3), None),
    "conv-nchw": (convolution((4, 20, 17, 19), (24, 20, 3, 3), layout="nchw"), None),
    "conv-open": (convolution((BATCH, 64, 14, 14), (64, 64, 3, 3), padding=1), None),
    "conv-train": (convolution((64, 128, 28, 28), (256, 128, 3, 3), train=True, stride=2), None),
    "conv-depthwise": (convolution((32, 96, 28, 28), (96, 1, 3, 3), groups=96), None),
    "conv-depthwise-train": (
        convolution((32, 96, 28, 28), (96, 1, 3, 3), train=True, groups=96),
        None,
    ),
    "conv-fma": (convolution((8, 32, 14, 14), (32, 32, 3, 3)), "implicit_gemm_fma"),
    "conv-winograd": (convolution((4, 32, 14, 14), (32, 32, 3, 3), "float32"), "winograd_f2x3"),
    "gemm-split-k": (of_inputs(rf.matmul, (64, 16384), (16384, 64)), None),
    "gemm-odd": (of_inputs(rf.matmul, (3, 37, 53), (3, 53, 29), dtype="float32"), None),
    "elementwise": (of_inputs(lambda a, b: rf.gelu(a) * b.T, (512, 768), (768, 512)), None),
    "gather": (of_inputs(lambda x: rf.interpolate(x, size=20), (4, 16, 14, 14)), None),
    "pool": (
        of_inputs(with_gradient(lambda x: rf.max_pool2d(x, 3, 2, 1)), (32, 64, 56, 56)),
        None,
    ),
    "reduce-softmax": (of_inputs(lambda x: rf.softmax(x, 1), (BATCH, 1000)), None),
    "reduce-columns": (of_inputs(lambda x: x.sum((0, 2, 3)), (128, 64, 56, 56)), None),
    "reduce-layer-norm": (of_inputs(lambda x: rf.layer_norm(x, 768), (4096, 768)), None),
    "rnn-batch": (recurrent(rf.lstm, 4, 256, 128, "batch"), None),
    "rnn-batch-f32": (recurrent(rf.gru, 3, 64, 48, "batch", "float32"), None),
    "rnn-grid": (recurrent(rf.gru, 3, 8, 256, "grid"), None),
    "rnn-step": (recurrent(rf.lstm, 4, 32, 512, "step"), None),
    "rnn-train": (recurrent(rf.rnn, 1, 32, 64, "batch", "bfloat16", train=True), None),
}


def assembly_of(name, target):
    """Without the kernels' names, which end in a hash of their IR."""
    (build, solver), g = PROGRAMS[name], rf.Graph()
    for number, result in enumerate(build(g)):
        g.output(f"y{number}", result, "nhwc" if result.ndim == 4 else None)
    kernels = rf.compile(g, target, solver=solver).kernels
    return "".join(kernel.assembly.replace(kernel.name, "kernel") for kernel in kernels)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--against", type=Path, help="an earlier folder; differences exit with 1")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--programs", default="*", help="a pattern, such as 'rnn-*'")
    args, changed = parser.parse_args(), 0
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in fnmatch.filter(PROGRAMS, args.programs):
        for target in args.targets:
            file, text = f"{name}.{target}.s", assembly_of(name, target)
            (args.folder / file).write_text(text)
            row = f"{hashlib.sha256(text.encode()).hexdigest()[:16]}  {file}"
            if args.against and (earlier := (args.against / file).read_text()) != text:
                changed += 1
                row += f"  changed: {len(earlier.splitlines())} -> {len(text.splitlines())} lines"
            print(row, flush=True)
    sys.exit(f"{changed} programs changed" if changed else 0)


if __name__ == "__main__":
    main()
