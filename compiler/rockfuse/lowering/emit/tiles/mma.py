"""Multiplying tiles, with whichever instruction their layouts were made for."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache

from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.layouts import Layout
from rockfuse.hardware.tiled_mma import TiledMma
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles.tile import Tile
from rockfuse.lowering.emit.values import Value


@dataclass(frozen=True)
class Accumulator(Tile):
    tiled: TiledMma

    @staticmethod
    def zeros(kernel: KernelBuilder, tiled: TiledMma) -> Accumulator:
        zeros = Tile.full(kernel, tiled.c, 0, tiled.instruction.accumulator)
        return Accumulator(kernel, tiled.c, zeros.fragments, tiled)


def mma(a: Tile, b: Tile, accumulator: Accumulator) -> Accumulator:
    """accumulator[m, n] + sum over k of a[m, k] * b[n, k], for one slab of K."""
    tiled, instruction = accumulator.tiled, accumulator.tiled.instruction
    assert (a.layout, b.layout) == (tiled.a, tiled.b)
    left, right = _operands(a, instruction, instruction.a), _operands(b, instruction, instruction.b)
    sums = list(accumulator.fragments)
    # Two FMAs issue together only if their operands lie in different register banks. Those of one
    # k tend to share a bank, since fragments are equally long. So odd columns swap each pair of k.
    staggers = a.kernel.chip.has_dual_issue and not instruction.is_matrix
    for turn, i, j in itertools.product(range(len(left[0])), range(len(left)), range(len(right))):
        at, k = i * len(right) + j, turn ^ j % 2 if staggers else turn
        sums[at] = a.kernel.intrinsics.multiply(instruction, left[i][k], right[j][k], sums[at])
    return accumulator.holding(sums)


def as_operand(values: Value, instruction: Instruction) -> Value:
    """FP16 ALT multiplies f16 tensors as bf16: the upper half of each value's f32 form."""
    if values.element == instruction.element:
        return values
    upper = values.astype("f32").bitcast("i32").shift_right_unsigned(16)
    return upper.astype("i16").bitcast(instruction.element)


def _operands(tile: Tile, instruction: Instruction, one: Layout | None) -> list[list[Value]]:
    """Each fragment, cut into the operands of the instructions that it feeds."""
    assert one is not None
    fragments = (fragment.astype(instruction.register_type) for fragment in tile.fragments)
    return [
        [fragment[picks] for picks in operand_picks(instruction, one)] for fragment in fragments
    ]


@cache
def operand_picks(instruction: Instruction, one: Layout) -> list[list[int]]:
    """A fragment has one run of K for each of the lane's rows."""
    rows, ks = (sorted(set(axis)) for axis in zip(*one.registers, strict=True))
    first = [rows.index(row) * instruction.fragment_k + ks.index(k) for row, k in one.registers]
    starts = range(0, instruction.fragment_k, instruction.lane_k)
    return [[start + position for position in first] for start in starts]
