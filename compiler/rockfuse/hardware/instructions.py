"""The instructions that multiply: c[m, n] += sum over k of a[m, k] * b[n, k].

AMD's take b as their first operand here, which makes a lane's accumulators run along n. Their
layouts are those of the ISA manuals, and were confirmed on AMD's emulator.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Literal

from rockfuse.hardware.layouts import Digit, Digits, Layout, along, count
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse_dialects.elements import ELEMENTS, accumulator_of, element_bytes

Family = Literal["mfma", "wmma", "wgmma", "mma", "dot", "fma"]

# Digits along an accumulator's axes, along an operand's, and along none.
M, N = partial(Digit, 0), partial(Digit, 1)
ROW, K = partial(Digit, 0), partial(Digit, 1)
COPIES = partial(Digit, None)


@dataclass(frozen=True, eq=False)
class Instruction:
    """`rate`: multiply-adds per clock and compute unit. Operands without a layout lie in LDS."""

    family: Family
    operand: str
    k: int
    rate: int
    a: Layout | None
    b: Layout | None
    c: Layout

    @property
    def m(self) -> int:
        return self.c.shape[0]

    @property
    def n(self) -> int:
        return self.c.shape[1]

    @property
    def is_matrix(self) -> bool:
        return self.family not in ("fma", "dot")

    @property
    def reads_lds(self) -> bool:
        return self.b is None

    @property
    def accumulator(self) -> str:
        return accumulator_of(self.operand)

    @property
    def element(self) -> str:
        """The operands' type in memory."""
        return ELEMENTS[self.operand].storage

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.operand)

    @property
    def register_type(self) -> str:
        """The operands' type as they are multiplied."""
        return self.accumulator if self.family == "fma" else self.element

    @cached_property
    def lane_k(self) -> int:
        """How many values of K a lane supplies."""
        return count(along(self.b.vector, 1)) if self.b else self.k

    @cached_property
    def fragment_k(self) -> int:
        """How many it loads at once, for one instruction or several."""
        return max(ACCESS_BYTES // self.element_bytes, self.lane_k)

    @property
    def slab_k(self) -> int:
        """How many the fragments of a whole wave cover."""
        return self.fragment_k * self.k // self.lane_k

    @cached_property
    def operand_rows(self) -> tuple[int, int]:
        """How many rows of a, and of b, a lane supplies."""
        assert self.a and self.b
        return count(along(self.a.vector, 0)), count(along(self.b.vector, 0))

    @property
    def lane_rows(self) -> int:
        """How many rows of c a lane has."""
        return count(along(self.c.vector, 0))


# By the instruction's size, the digits of its accumulator's lanes and of its registers.
_MFMA = {
    16: ((N(4, 4), M(16)), (N(4),)),
    32: ((N(2, 4), M(32)), (N(4, 8), N(4))),
}


def mfma(operand: str, size: int, k: int, rate: int) -> Instruction:
    groups = 64 // size
    operands = Layout((size, k), (K(groups, k // groups), ROW(size)), (K(k // groups),))
    accumulator = Layout((size, size), *_MFMA[size])
    return Instruction("mfma", operand, k, rate, operands, operands, accumulator)


def wmma_gfx11(operand: str, rate: int) -> Instruction:
    operands = Layout((16, 16), (COPIES(2), ROW(16)), (K(16),))
    accumulator = Layout((16, 16), (N(2), M(16)), (N(8, 2),))
    return Instruction("wmma", operand, 16, rate, operands, operands, accumulator)


def wmma_gfx12(operand: str, rate: int) -> Instruction:
    operands = Layout((16, 16), (K(2, 8), ROW(16)), (K(8),))
    accumulator = Layout((16, 16), (N(2, 8), M(16)), (N(8),))
    return Instruction("wmma", operand, 16, rate, operands, operands, accumulator)


def mma_sync(operand: str, rate: int, *, transposed: bool = False) -> Instruction:
    """m16n8k16, for 16-bit operands. If `transposed`, b goes in first, and so m is 8."""
    a = Layout((16, 16), (ROW(8), K(4, 2)), (K(2, 8), ROW(2, 8), K(2)))
    b = Layout((8, 16), (ROW(8), K(4, 2)), (K(2, 8), K(2)))
    c = Layout((16, 8), (M(8), N(4, 2)), (M(2, 8), N(2)))
    layouts = (b, a, c.transposed) if transposed else (a, b, c)
    return Instruction("mma", operand, 16, rate, *layouts)


def wgmma(operand: str, k: int, rate: int) -> Instruction:
    """Four waves issue it together, for any multiple of these 8 columns."""
    accumulator = Layout((64, 8), (M(4, 16), M(8), N(4, 2)), (M(2, 8), N(2)))
    return Instruction("wgmma", operand, k, rate, None, None, accumulator)


@cache
def on_vector_unit(operand: str, k: int, rate: int, rows: int, columns: int) -> Instruction:
    """An FMA, or a dot product of `k` terms, with a wave's lanes in a grid."""
    lanes: Digits = (N(columns), M(rows))
    if rows == 4:  # LDS merges two lanes' reads only if they differ in bit 0 or bit 1 alone
        lanes = (N(columns // 2, 2), M(2, 2), N(2), M(2))

    def operand_along(axis: int, size: int) -> Layout:
        digits = (ROW(n, step) if own == axis else COPIES(n) for own, n, step in lanes)
        return Layout((size, k), tuple(digits), (K(k),))

    a, b, c = operand_along(0, rows), operand_along(1, columns), Layout((rows, columns), lanes)
    return Instruction("dot" if k > 1 else "fma", operand, k, rate, a, b, c)
