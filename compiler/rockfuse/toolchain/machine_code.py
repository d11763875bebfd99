"""What an AMD kernel's assembly shows: its occupancy, and what its main loop is made of."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from rockfuse.hardware.chips import Chip
from rockfuse_dialects.sizes import ceil_div, round_up
from rockfuse_runtime.program import Kernel

# An instruction's kind is that of the first pattern that matches.
_KINDS = {
    "matrix": r"v_(mfma|wmma)",
    "wait": r"s_(wait|nop|delay)|v_nop",
    "lds": r"ds_",
    "memory": r"(buffer|global|flat|scratch)_",
    "vector": r"v_",
    "scalar": r"s_",
}
_MATRIX_SHAPE = re.compile(r"_(\d+)x(\d+)x(\d+)")
_BRANCH = re.compile(r"s_c?branch\w* (\S+)")


@dataclass(frozen=True)
class MainLoop:
    """`other_per_product` counts all but matrix instructions and waits, per 16x16x16 product."""

    instructions: dict[str, int]
    kinds: dict[str, int]
    other_per_product: float | None


def waves_per_simd(kernel: Kernel, chip: Chip) -> int:
    """As registers and LDS allow."""
    used, waves = kernel.resources, kernel.threads // chip.wave_size
    registers = round_up(max(used.vector_registers or 0, 1), chip.register_granule)
    limit = min(chip.registers_per_simd_lane // registers, chip.max_waves_per_simd)
    by_lds = ceil_div(chip.lds_per_unit // max(used.lds_bytes, 1) * waves, chip.simds_per_unit)
    return min(limit, by_lds)


def main_loop(kernel: Kernel) -> MainLoop | None:
    """The loop with the most matrix instructions, or else the longest."""
    loops = _loops(kernel.assembly)
    if not loops:
        return None
    body = max(loops, key=lambda it: (sum(_kind(name) == "matrix" for name in it), len(it)))
    kinds = Counter(map(_kind, body))
    shapes = filter(None, map(_MATRIX_SHAPE.search, body))
    products = sum(int(it[1]) * int(it[2]) * int(it[3]) for it in shapes) / 16**3
    other = len(body) - kinds["matrix"] - kinds["wait"]
    return MainLoop(
        dict(Counter(body).most_common()), dict(kinds), other / products if products else None
    )


def _loops(assembly: str) -> list[list[str]]:
    """The mnemonics from each label to a branch back to it."""
    mnemonics: list[str] = []
    starts, loops = {}, []
    for line in map(str.strip, assembly.splitlines()):
        if label := re.match(r"(\.\w+):", line):
            starts[label[1]] = len(mnemonics)
        elif re.match(r"(s|v|ds|buffer|global|flat|scratch)_\w+( |$)", line):
            mnemonics.append(line.split()[0])
            if (branch := _BRANCH.match(line)) and branch[1] in starts:
                loops.append(mnemonics[starts[branch[1]] :])
    return loops


def _kind(mnemonic: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.match(pattern, mnemonic))
