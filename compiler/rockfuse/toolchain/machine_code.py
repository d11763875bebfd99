"""What an AMD kernel's assembly shows: its occupancy, its main loop's schedule, and its faults."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rockfuse.hardware.chips import Chip
from rockfuse.toolchain import waits
from rockfuse.toolchain.assembly import Assembly, Instruction
from rockfuse_dialects.sizes import ceil_div, round_up
from rockfuse_runtime.program import Kernel
from rockfuse_runtime.sizes import Sizes

_MATRIX_SHAPE = re.compile(r"_(\d+)x(\d+)x(\d+)")


@dataclass(frozen=True)
class MainLoop:
    instructions: dict[str, int]
    kinds: dict[str, int]
    # All but matrix instructions and waits, per 16x16x16 product.
    other_per_product: float | None
    # The fewest matrix instructions between a load and its wait, from global memory and from LDS.
    load_cover: int | None
    read_cover: int | None
    # The most LDS instructions with no matrix instruction between them.
    longest_lds_run: int
    lds_reads: int
    # The share of f32 FMAs that issue two at a time.
    dual_issued: float | None


def waves_per_simd(kernel: Kernel, chip: Chip) -> int:
    """As registers and LDS allow."""
    used, waves = kernel.resources, kernel.threads // chip.wave_size
    registers = round_up(max(used.vector_registers or 0, 1), chip.register_granule)
    limit = min(chip.registers_per_simd_lane // registers, chip.max_waves_per_simd)
    by_lds = ceil_div(chip.lds_per_unit // max(used.lds_bytes, 1) * waves, chip.simds_per_unit)
    return min(limit, by_lds)


def filled_units(kernel: Kernel, chip: Chip, sizes: Sizes) -> float:
    """The share of compute units that have a workgroup, on average over the grid's rounds."""
    workgroups = math.prod(kernel.grid(sizes))
    return workgroups / round_up(max(workgroups, 1), chip.compute_units)


def main_loop(kernel: Kernel) -> MainLoop | None:
    """The loop with the most matrix instructions, or else the longest."""
    code = Assembly(kernel.assembly)
    if not (loops := code.loops):
        return None
    body = max(loops, key=lambda loop: (sum(one.kind == "matrix" for one in loop), len(loop)))
    names, kinds = Counter(one.mnemonic for one in body), Counter(one.kind for one in body)
    shapes = filter(None, map(_MATRIX_SHAPE.search, names.elements()))
    products = sum(math.prod(map(int, shape.groups())) for shape in shapes) / 16**3
    other = len(body) - kinds["matrix"] - kinds["wait"]
    covers = (waits.cover(code, body, queue) for queue in ("memory", "lds"))
    load_cover, read_cover = (min(cover, default=None) if products else None for cover in covers)
    return MainLoop(
        dict(names.most_common()),
        dict(kinds),
        other / products if products else None,
        load_cover,
        read_cover,
        _longest_lds_run(body),
        sum(one.reads_lds for one in body),
        _dual_issued(body),
    )


def faults(kernel: Kernel) -> list[str]:
    """What no kernel should have, and the simulator cannot see."""
    code = Assembly(kernel.assembly)
    found = waits.early_uses(code)
    for loop in code.loops:
        spills = (one for one in loop if one.mnemonic.startswith("scratch_"))
        found += [f"{one}: a spill in a loop" for one in itertools.islice(spills, 1)]
        if _is_waterfall(loop):
            found += [f"{one}: in a waterfall loop" for one in loop if one.kind == "memory"]
    return found


def has_waterfall(assembly: str) -> bool:
    return "s_cbranch_execnz" in assembly and any(map(_is_waterfall, Assembly(assembly).loops))


def _is_waterfall(loop: Sequence[Instruction]) -> bool:
    """LLVM's way with a scalar operand that it cannot prove uniform: a turn for each value."""
    names = [one.mnemonic for one in loop]
    return names[0].startswith("v_readfirstlane") and names[-1] == "s_cbranch_execnz"


def _longest_lds_run(loop: Sequence[Instruction]) -> int:
    """A run may go around the loop's end."""
    kinds = [one.kind for one in loop if one.kind in ("lds", "matrix")]
    runs = itertools.groupby(kinds * 2 if "matrix" in kinds else kinds)
    return max((len(list(run)) for kind, run in runs if kind == "lds"), default=0)


def _dual_issued(loop: Sequence[Instruction]) -> float | None:
    fmas = Counter(re.findall(r"\bv_(dual_)?fmac?_f32", "\n".join(map(str, loop))))
    return fmas["dual_"] / fmas.total() if fmas else None
