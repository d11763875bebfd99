"""Reads the main loops of five ResNet-50 layers off AMD machine code. It needs no GPU."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace

import rockfuse as rf
from rockfuse.hardware import chips
from rockfuse.miopen import jobs, lines
from rockfuse.miopen.conv_problem import DIRECTIONS
from rockfuse.simulator.device import Simulator
from rockfuse.toolchain import machine_code
from rockfuse_runtime.alternatives import Situation
from rockfuse_runtime.program import Kernel

# Filter, channels, filters and side; at batch 128, f16, NHWC. Then IREE 3.14's other instructions
# per product in the forward direction (-O3, untuned).
LAYERS = {
    (3, 64, 64, 56): {"gfx942": 3.94, "gfx1100": 7.06},
    (3, 128, 128, 28): {"gfx942": 3.03, "gfx1100": 5.88},
    (3, 256, 256, 14): {"gfx942": 2.81, "gfx1100": 5.19},
    (1, 1024, 256, 14): {"gfx942": 1.06, "gfx1100": 3.78},
    (1, 512, 2048, 7): {"gfx942": 1.06, "gfx1100": 3.78},
}
# The bounds of the open programs. Their tensors would take terabytes.
MAX_BATCH, MAX_SIDE = 1024, 16384


@dataclass(frozen=True)
class Reading:
    kernel: Kernel
    loop: machine_code.MainLoop
    waves_per_simd: int
    conflict_share: float


def read(layer: tuple[int, ...], direction: str, target: str, *, is_open: bool = False) -> Reading:
    taps, channels, filters, side = layer
    line = f"convfp16 -n 128 -c {channels} -k {filters} -H {side} -W {side} -y {taps} -x {taps}"
    line += f" -p {taps // 2} -q {taps // 2} -I NHWC -f NHWC -O NHWC"
    problem = jobs.read(next(lines.commands(line))).problem
    if is_open:
        batch = rf.Dim("batch", MAX_BATCH, typical=128)
        image = [rf.Dim(name, MAX_SIDE, typical=side) for name in ("height", "width")]
        shapes = ((batch, channels, *image), problem.shape("w"), (batch, filters, *image))
        problem = replace(problem, shapes=shapes)
    program = rf.compile(problem.graph(direction), target)
    typical = Situation(program.typical_sizes, None, lambda _: False)
    launches = (launch for step in program.launches for launch in typical.choose(step))
    launch = next(it for it in launches if "block_m" in program.kernels[it.kernel].config)
    kernel, cycles = program.kernels[launch.kernel], Simulator(target).lds_cycles(program, launch)
    waves = machine_code.waves_per_simd(kernel, chips.find(target))
    return Reading(kernel, machine_code.main_loop(kernel), waves, cycles.in_conflict / cycles.total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["gfx942", "gfx1100"])
    parser.add_argument("--mix", action="store_true", help="also list each loop's instructions")
    parser.add_argument(
        "--open", action="store_true", help="also with open batch, height and width"
    )
    args = parser.parse_args()
    for target in args.targets:
        for layer, theirs in LAYERS.items():
            print(f"{target} {layer}: IREE forward {theirs.get(target, '-')}")
            for direction in DIRECTIONS:
                fixed = read(layer, direction, target)
                show(direction, fixed, args.mix)
                if args.open:
                    opened = read(layer, direction, target, is_open=True)
                    ratio = opened.loop.other_per_product / fixed.loop.other_per_product
                    show(f"  open: {ratio:.2f}", opened, args.mix)


def show(title: str, reading: Reading, mix: bool) -> None:
    used = reading.kernel.resources
    print(
        f"  {title:16} other {reading.loop.other_per_product:.2f}  "
        f"VGPRs {used.vector_registers:3}  spills {used.spilled_registers}  "
        f"waves/SIMD {reading.waves_per_simd}  "
        f"conflicts {reading.conflict_share:4.0%}  {reading.kernel.config}"
    )
    if mix:
        print(f"    {reading.loop.instructions}")


if __name__ == "__main__":
    main()
