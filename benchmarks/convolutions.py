"""Times lists of convolutions beside the vendor's library, channels last, on checked results.

python benchmarks/convolutions.py benchmarks/workloads/resnet50.txt
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

import peer
import rockfuse as rf
from rockfuse.miopen import jobs, lines
from rockfuse.miopen.arrangement import Arrangement
from rockfuse.miopen.conv_problem import DIRECTIONS, ConvProblem
from rockfuse_runtime import dtypes

# Against PyTorch's own f32 result on the same operands.
LIMITS = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}

Tensors = dict[str, torch.Tensor]


def read_problems(path: Path, dtype: str) -> list[tuple[str, ConvProblem, str]]:
    """Each line's text, problem and direction, with the type and the layout replaced."""
    found = []
    for line in lines.commands(lines.decode(path.read_bytes())):
        problem, element = jobs.read(line).problem, dtypes.as_dtype(dtype)
        layout = Arrangement(f"n{'dhw'[-problem.geometry.rank :]}c")
        problem = replace(problem, dtype=element, out_dtype=element, arrangements=(layout,) * 3)
        found += [(" ".join(line.arguments), problem, it) for it in problem.directions]
    return found


def random_tensors(problem: ConvProblem) -> Tensors:
    dtype = getattr(torch, problem.dtype.name)
    shapes = {name: problem.shape(name) for name in ("x", "w", "dy")}
    return {
        name: peer.channels_last(torch.randn(it, device="cuda", dtype=dtype))
        for name, it in shapes.items()
    }


def pytorch(problem: ConvProblem, direction: str, t: Tensors) -> Callable[[], torch.Tensor]:
    g = problem.geometry
    extra = [
        before - after if problem.transposed else 0
        for before, after in zip(g.pads_before, g.pads_after, strict=True)
    ]
    geometry = (g.strides, g.pads_before, g.dilations, problem.transposed, extra, g.groups)
    if direction == "forward":
        return lambda: torch.convolution(t["x"], t["w"], None, *geometry)
    which = int(direction == "backward_weight")
    mask = [which == 0, which == 1, False]
    return lambda: torch.ops.aten.convolution_backward(
        t["dy"], t["x"], t["w"], None, *geometry, mask
    )[which]


def exact(problem: ConvProblem, direction: str, tensors: Tensors) -> torch.Tensor:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return pytorch(problem, direction, {name: it.float() for name, it in tensors.items()})()


def checked_seconds(
    program: rf.Program, direction: str, tensors: Tensors, expected: torch.Tensor, repeats: int
) -> float:
    model, (result, operands) = rf.load(program), DIRECTIONS[direction]
    inputs, dtype = {name: tensors[name] for name in operands}, tensors["x"].dtype
    poisoned = peer.channels_last(torch.full_like(expected, torch.nan, dtype=dtype))
    model.run(inputs, out={result: poisoned})
    if (error := peer.relative_error(poisoned, expected)) > LIMITS[program.inputs[0].dtype]:
        raise ArithmeticError(f"wrong result: relative error {error:.1e}")
    return model.time(inputs, repeats=repeats)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", type=Path, help="a file of MIOpenDriver lines")
    parser.add_argument("--dtype", choices=LIMITS, default="float16")
    parser.add_argument("--json", type=Path, help="write every row here too")
    args = parser.parse_args()
    library, cases = peer.prepare(), read_problems(args.workload, args.dtype)
    programs = peer.compile_all(problem.graph(direction) for _, problem, direction in cases)

    rows = []
    print(f"{'direction':15} {'rockfuse us':>11} {library + ' us':>10} {'speed':>6}  problem")
    for (text, problem, direction), program in zip(cases, programs, strict=True):
        tensors = random_tensors(problem)
        repeats = peer.REPEATS if problem.multiply_adds < 1 << 35 else 1
        ours = checked_seconds(
            program, direction, tensors, exact(problem, direction, tensors), repeats
        )
        theirs = peer.seconds(pytorch(problem, direction, tensors), repeats)
        rows.append({"problem": text, "direction": direction, "rockfuse": ours, "peer": theirs})
        print(
            f"{direction:15} {ours * 1e6:11.1f} {theirs * 1e6:10.1f} {theirs / ours:6.2f}  {text}"
        )
    peer.summarize(rows, "direction", library, args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
