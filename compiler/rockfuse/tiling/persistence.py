"""How persistent workgroups share a GEMM's tiles, and what each keeps in LDS."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.memory import LINE_BYTES
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects.sizes import Size, ceil_div, typical

# What it may cost, in turns, that each workgroup stays in one column of tiles.
_MAX_SLOWDOWN = 1.04
# Beside a resident b. More stages hide no more latency.
_MIN_STAGES, _MAX_STAGES = 4, 16
_BARRIER_BYTES = 1 << 10


def room_for_rings(chip: Chip, scratch_bytes: int = 0) -> int:
    """In rows of one step."""
    return (chip.lds_per_workgroup - _BARRIER_BYTES - scratch_bytes) // LINE_BYTES


def stride_of(tiles: Size, columns: Size, units: int, phases: int = 1) -> int:
    """Workgroup w takes the tiles w, w + stride, and so on. Tiles are numbered row by row.

    Where `phases` rows in a run have tiles of different lengths, it gets those of each in turn.
    """
    if not isinstance(columns, int) or not 0 < columns <= units:
        return units
    if phases > 1:
        return next(n for n in range(units // columns, 0, -1) if math.gcd(n, phases) == 1) * columns
    aligned, count = units // columns * columns, typical(tiles)
    is_cheap = ceil_div(count, aligned) <= ceil_div(count, units) * _MAX_SLOWDOWN
    return aligned if is_cheap else units


@dataclass(frozen=True)
class Rings:
    """The stages of a and of b. A `resident` b has one for each step, and is loaded once."""

    a: int
    b: int
    resident: bool = False

    @staticmethod
    def of(config: GemmConfig, steps: Size, rows: int, *, same_b: bool) -> Rings:
        """LDS has room for so many `rows` of one step."""
        if same_b and isinstance(steps, int) and steps:
            stages = (rows - steps * config.block_n) // config.block_m
            if stages >= _MIN_STAGES:
                return Rings(min(stages, _MAX_STAGES), steps, resident=True)
        stages = rows // (config.block_m + config.block_n)
        return Rings(stages, stages)
