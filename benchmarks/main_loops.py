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
    filled_units: float


def read(
    layer: tuple[int, ...],
    direction: str,
    target: str,
    *,
    is_open: bool = False,
    command: str = "convfp16",
) -> Reading:
    taps, channels, filters, side = layer
    line = f"{command} -n 128 -c {channels} -k {filters} -H {side} -W {side} -y {taps} -x {taps}"
    line += f" -p {taps // 2} -q {taps // 2} -I NHWC -f NHWC -O NHWC"
    problem = jobs.read(next(lines.commands(line))).problem
    if is_open:
        batch = rf.Dim("batch", MAX_BATCH, typical=128)
        image = [rf.Dim(name, MAX_SIDE, typical=side) for name in ("height", "width")]
        shapes = ((batch, channels, *image), problem.shape("w"), (batch, filters, *image))
        problem = replace(problem, shapes=shapes)
    program = rf.compile(problem.graph(direction), target, solver="implicit_gemm,implicit_gemm_fma")
    typical = Situation(program.typical_sizes, None, lambda _: False)
    launches = (launch for step in program.launches for launch in typical.choose(step))
    launch = next(it for it in launches if "block_m" in program.kernels[it.kernel].config)
    kernel, cycles = program.kernels[launch.kernel], Simulator(target).lds_cycles(program, launch)
    chip = chips.find(target)
    return Reading(
        kernel,
        machine_code.main_loop(kernel),
        machine_code.waves_per_simd(kernel, chip),
        cycles.in_conflict / cycles.total,
        machine_code.filled_units(kernel, chip, program.typical_sizes),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["gfx942", "gfx1100"])
    parser.add_argument("--mix", action="store_true", help="also list each loop's instructions")
    parser.add_argument(
        "--open", action="store_true", help="also with open batch, height and width"
    )
    parser.add_argument("--f32", action="store_true", help="in place of f16")
    parser.add_argument(
        "--layer",
        type=int,
        nargs=4,
        action="append",
        metavar=("FILTER", "C", "K", "SIDE"),
        help="in place of the five",
    )
    args = parser.parse_args()
    command = "conv" if args.f32 else "convfp16"
    for target in args.targets:
        for layer in map(tuple, args.layer or LAYERS):
            theirs = None if args.f32 else LAYERS.get(layer, {}).get(target)
            print(f"{target} {layer}" + (f": IREE forward {theirs}" if theirs else ""))
            for direction in DIRECTIONS:
                fixed = read(layer, direction, target, command=command)
                show(direction, fixed, args.mix)
                if args.open:
                    opened = read(layer, direction, target, is_open=True, command=command)
                    ratio = (opened.loop.other_per_product or 1) / (
                        fixed.loop.other_per_product or 1
                    )
                    show(f"  open: {ratio:.2f}", opened, args.mix)


def show(title: str, reading: Reading, mix: bool) -> None:
    used, config = reading.kernel.resources, reading.kernel.config
    loop = config.get("main_loop", "staged")
    tile = "x".join(str(config[key]) for key in ("block_m", "block_n", "block_k"))
    print(
        f"  {title:16} {loop:15} {tile:>11}  {schedule(reading.loop)}  "
        f"VGPRs {used.vector_registers:3}  spills {used.spilled_registers}  "
        f"waves/SIMD {reading.waves_per_simd}  CUs {reading.filled_units:4.0%}  "
        f"conflicts {reading.conflict_share:.0%}"
    )
    for fault in machine_code.faults(reading.kernel):
        print(f"    FAULT: {fault}")
    if mix:
        print(f"    {reading.loop.instructions}")


def schedule(loop: machine_code.MainLoop) -> str:
    if loop.other_per_product is None:
        return f"dual-issued {loop.dual_issued or 0:.0%}"
    return (
        f"other {loop.other_per_product:.2f}  matrix {loop.kinds['matrix']:3}  "
        f"LDS reads {loop.lds_reads:2}  run {loop.longest_lds_run:2}  "
        f"cover {loop.load_cover:3}/{loop.read_cover}"
    )


if __name__ == "__main__":
    main()
