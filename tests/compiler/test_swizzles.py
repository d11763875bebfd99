"""A main loop's accesses to LDS are free of bank conflicts, by each chip's own banks."""

import itertools
from collections import Counter

import pytest

from rockfuse.hardware.chips import CHIPS
from rockfuse.hardware.layouts import points
from rockfuse.hardware.memory import WaveAccess, swizzle_for
from rockfuse.hardware.tiled_mma import TiledMma


def cycles(banks, addresses, groups=None):
    """The most different words that one bank serves to one lane group, for 16-byte accesses."""
    words = {
        ((groups or banks.groups)[lane // 4], address // 4 + word)
        for lane, address in enumerate(addresses)
        for word in range(4)
    }
    return max(Counter((group, word % banks.count) for group, word in words).values())


def wave_reads(chip):
    """For each instruction, the row and the byte that each lane of a wave reads."""
    found = set()
    for one in (*chip.matrix_instructions, *chip.instructions.values()):
        lanes = points(TiledMma(one, 64, 64, 1, 1).a.threads, 2)[: chip.wave_size]
        reads = tuple((row, k * one.element_bytes) for row, k in lanes)
        found.add((chip.banks, reads, one.m, one.slab_k * one.element_bytes))
    return found


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("row_bytes", [64, 128, 256])
def test_swizzled_accesses_do_not_conflict(row_bytes, transposed):
    """A transposing copy writes rows that are eight apart together."""
    cases = set().union(*(wave_reads(chip) for chip in CHIPS.values() if chip.vendor == "amd"))
    for banks, reads, rows, slab_bytes in cases:
        lanes = range(len(reads))
        writes = tuple(
            (n % 16 * 8, n // 16 * 16) if transposed else divmod(n * 16, row_bytes) for n in lanes
        )
        swizzle = swizzle_for(banks, row_bytes, WaveAccess(reads), WaveAccess(writes, 16, True))
        for chunk in itertools.product(range(128), range(0, row_bytes, 16)):
            assert (
                divmod(swizzle.address(*divmod(swizzle.address(*chunk), row_bytes)), row_bytes)
                == chunk
            )
        for first, slab in itertools.product(range(0, 64, rows), range(0, row_bytes, slab_bytes)):
            assert (
                cycles(banks, [swizzle.address(first + row, slab + at) for row, at in reads]) == 1
            )
        in_order = [lane * 4 // banks.count for lane in lanes[::4]]
        assert cycles(banks, [swizzle.address(*place) for place in writes], in_order) == 1


@pytest.mark.parametrize("row_bytes", [64, 128, 256])
def test_the_few_rows_of_an_fma_all_lie_in_different_banks(row_bytes):
    """NVIDIA merges the lanes that read the same row, and serves more than eight at once."""
    chip = CHIPS["sm_90"]
    reads = tuple(points(TiledMma(chip.instructions["f32"], 64, 64, 1, 1).b.threads, 2))
    swizzle = swizzle_for(chip.banks, row_bytes, WaveAccess(reads))
    assert cycles(chip.banks, [swizzle.address(*read) for read in reads], [0] * 8) == 1


def test_rows_without_a_swizzle_do_conflict():
    for banks, reads, _, _ in wave_reads(CHIPS["gfx942"]):
        assert cycles(banks, [row * 128 + at for row, at in reads]) > 1
