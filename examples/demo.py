"""A small residual network with random weights: compile it, run it, and check it."""

from __future__ import annotations

import sys

import numpy as np

import rockfuse as rf


def build() -> rf.Graph:
    rng = np.random.default_rng(0)
    g = rf.Graph()

    def weights(*shape: int) -> rf.Tensor:
        return g.constant(rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape), "float16")

    def conv_bn(x: rf.Tensor, filters: int, stride: int = 1) -> rf.Tensor:
        y = rf.conv2d(x, weights(filters, x.shape[1], 3, 3), stride=stride, padding=1)
        mean, variance = rng.normal(0, 0.1, filters), rng.uniform(0.5, 1.5, filters)
        return rf.batch_norm(y, g.constant(mean), g.constant(variance))

    x = g.input("image", (rf.Dim("batch", max=64), 3, 32, 32), "float16")
    x = rf.max_pool2d(rf.relu(conv_bn(x, 32)), 2)
    x = rf.relu(conv_bn(rf.relu(conv_bn(x, 32)), 32) + x)
    x = rf.relu(conv_bn(x, 64, stride=2))
    g.output("logits", rf.linear(x.mean((2, 3)), weights(10, 64)))
    return g


def main() -> int:
    graph = build()
    program = rf.compile(graph)
    model = rf.load(program)
    print(f"Compiled for {program.target}, running on: {model.device.name}\n")
    for launch in program.launches:
        kernel = program.kernels[launch.kernel]
        print(f"  {kernel.name:48} {len(kernel.code_object):7,} bytes  {' + '.join(kernel.fused)}")

    image = np.random.default_rng(1).normal(size=(4, 3, 32, 32)).astype(np.float16)
    logits = model(image=image)["logits"]
    expected = rf.reference(graph, {"image": image})["logits"]
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    print(f"\nRelative error against the float64 reference: {error:.1e}")
    return 0 if error < 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
