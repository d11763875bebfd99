"""A matrix instruction repeated over waves and registers, and the layouts that follow from that."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from rockfuse.hardware.instructions import COPIES, ROW, Instruction, K, M, N
from rockfuse.hardware.layouts import Digit, Digits, Layout, along, bits, count, packed
from rockfuse.hardware.memory import Number
from rockfuse_dialects.sizes import ceil_div


@dataclass(frozen=True)
class TiledMma:
    """An (m, n) product over one slab of K, by a grid of waves that each have a block of it.

    `waves_k` such grids each take a slab of their own, `k_stride` apart, and form partial sums.
    """

    instruction: Instruction
    m: int
    n: int
    waves_m: int
    waves_n: int
    waves_k: int = 1
    k_stride: int = 0

    @property
    def tiles_m(self) -> int:
        """Instructions along m, for each wave."""
        return ceil_div(self.m, self.waves_m * self.instruction.m)

    @property
    def tiles_n(self) -> int:
        return ceil_div(self.n, self.waves_n * self.instruction.n)

    @cached_property
    def a(self) -> Layout:
        waves = (ROW(self.waves_m, self.tiles_m * self.instruction.m), COPIES(self.waves_n))
        return self._operand(self.instruction.a, self.m, self.tiles_m, waves)

    @cached_property
    def b(self) -> Layout:
        waves = (COPIES(self.waves_m), ROW(self.waves_n, self.tiles_n * self.instruction.n))
        return self._operand(self.instruction.b, self.n, self.tiles_n, waves)

    @cached_property
    def c(self) -> Layout:
        """(m, n, the part of K)."""
        one = self.instruction
        waves = (M(self.waves_m, self.tiles_m * one.m), N(self.waves_n, self.tiles_n * one.n))
        return Layout(
            (self.m, self.n, self.waves_k),
            (Digit(2, self.waves_k), *waves, *one.c.threads),
            one.c.vector,
            (M(self.tiles_m, one.m), N(self.tiles_n, one.n)),
        )

    def _operand(self, one: Layout | None, rows: int, tiles: int, waves: Digits) -> Layout:
        """Each lane has one run of K, which a load can take. That reorders K, alike for a and b."""
        assert one is not None
        run = self.instruction.fragment_k
        return Layout(
            (rows, (self.waves_k - 1) * self.k_stride + self.instruction.slab_k),
            (K(self.waves_k, self.k_stride), *waves, *packed(one.threads, 1, run)),
            (*along(one.vector, 0), K(run)),
            (ROW(tiles, one.shape[0]),),
        )


@dataclass(frozen=True)
class ColumnOrder:
    """Reorders the rows of b in LDS so that each lane's accumulators are neighbours along n.

    One instruction leaves a lane only a few columns, and not always adjacent ones. Over several,
    this order gives it one run, of up to `wanted` columns, that a single store can write.
    """

    tiled: TiledMma
    wanted: int

    @cached_property
    def _lane_columns(self) -> int:
        return count(along(self.tiled.instruction.c.vector, 1))

    @cached_property
    def _joined(self) -> int:
        """The instructions that make one run."""
        return math.gcd(max(self.wanted // self._lane_columns, 1), self.tiled.tiles_n)

    @property
    def run_length(self) -> int:
        return self._joined * self._lane_columns

    @property
    def span(self) -> int:
        """The columns that a wave's runs cover together."""
        return self._joined * self.tiled.instruction.n

    @cached_property
    def c(self) -> Layout:
        """The accumulator's layout, in the true columns of b."""
        tiled, one = self.tiled, self.tiled.instruction.c
        waves = tiled.c.threads[: -len(one.threads)]
        runs = N(tiled.tiles_n // self._joined, self.span)
        return replace(
            tiled.c,
            threads=waves + packed(one.threads, 1, self.run_length),
            vector=packed(one.vector, 1, 1),
            fragments=(*along(tiled.c.fragments, 0), runs, N(self._joined, self._lane_columns)),
        )

    @cached_property
    def b(self) -> Layout:
        """Reads b in this order, where it lies in its true one."""
        true = {self.position(1 << bit): 1 << bit for bit in range(self.span.bit_length() - 1)}

        def moved(digits: Digits) -> Digits:
            split = (bit for d in digits for bit in (bits([d]) if d.axis == 0 else [d]))
            return tuple(
                ROW(d.extent, true.get(d.stride, d.stride)) if d.axis == 0 else d for d in split
            )

        b = self.tiled.b
        return replace(b, threads=moved(b.threads), fragments=moved(b.fragments))

    def position(self, column: Number) -> Number:
        """The row in LDS for a column of the result."""
        return self._renumbered(column, packed(self._held, 1, 1), self._held)

    def column(self, position: Number) -> Number:
        return self._renumbered(position, self._held, packed(self._held, 1, 1))

    @cached_property
    def _held(self) -> Digits:
        """The digits of a row in LDS, in the order of those of its column."""
        one = self.tiled.instruction.c
        return along((*one.threads, N(self._joined, one.shape[1]), *one.vector), 1)

    def _renumbered(self, number: Number, old: Digits, new: Digits) -> Number:
        result = number // self.span * self.span
        for source, target in zip(old, new, strict=True):
            result += number // source.stride % source.extent * target.stride
        return result
