"""Reads the main loops of five ResNet-50 layers off AMD machine code. It needs no GPU."""

from __future__ import annotations

import argparse
from dataclasses import dataclass

import rockfuse as rf
from rockfuse.hardware import chips
from rockfuse.miopen import jobs, lines
from rockfuse.miopen.conv_problem import DIRECTIONS
from rockfuse.simulator.device import Simulator
from rockfuse.toolchain import machine_code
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


@dataclass(frozen=True)
class Reading:
    kernel: Kernel
    loop: machine_code.MainLoop
    waves_per_simd: int
    conflict_share: float


def read(layer: tuple[int, ...], direction: str, target: str) -> Reading:
    taps, channels, filters, side = layer
    line = f"convfp16 -n 128 -c {channels} -k {filters} -H {side} -W {side} -y {taps} -x {taps}"
    line += f" -p {taps // 2} -q {taps // 2} -I NHWC -f NHWC -O NHWC"
    program = rf.compile(jobs.read(next(lines.commands(line))).problem.graph(direction), target)
    launch = next(it for it in program.launches if "block_m" in program.kernels[it.kernel].config)
    kernel, cycles = program.kernels[launch.kernel], Simulator(target).lds_cycles(program, launch)
    waves = machine_code.waves_per_simd(kernel, chips.find(target))
    return Reading(kernel, machine_code.main_loop(kernel), waves, cycles.in_conflict / cycles.total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["gfx942", "gfx1100"])
    parser.add_argument("--mix", action="store_true", help="also list each loop's instructions")
    args = parser.parse_args()
    for target in args.targets:
        for layer, theirs in LAYERS.items():
            print(f"{target} {layer}: IREE forward {theirs.get(target, '-')}")
            for direction in DIRECTIONS:
                it = read(layer, direction, target)
                print(
                    f"  {direction:16} other {it.loop.other_per_product:.2f}  "
                    f"VGPRs {it.kernel.resources.vector_registers:3}  "
                    f"waves/SIMD {it.waves_per_simd}  "
                    f"conflicts {it.conflict_share:4.0%}  {it.kernel.config}"
                )
                if args.mix:
                    print(f"    {it.loop.instructions}")


if __name__ == "__main__":
    main()
