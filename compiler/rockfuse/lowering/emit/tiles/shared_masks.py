"""Lets lanes that need the same masks work out one each, and trade them.

In a weight gradient, a thread loads a run of pixels, and its neighbours load other channels of the
same pixels. Whether a pixel is padding takes two divisions by open sizes to tell.
"""

from __future__ import annotations

from rockfuse.lowering.analysis.access import Guards, ThreadTile
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.values import constant, where
from rockfuse_dialects import index
from rockfuse_dialects.index import Index, Remainder, Variable
from rockfuse_dialects.sizes import is_open

# Lanes that differ in these bits, the cheapest first: DPP reaches the first three on every chip.
_LANE_BITS = (1, 2, 8, 4, 16)
_MIN_RUN = 4


def share_masks(kernel: KernelBuilder, guards: Guards, thread_tile: ThreadTile) -> None:
    """Tells `kernel` the outcome of the guards for each element. All lanes must be active."""
    for along in thread_tile.variables:
        run, own = along.high + 1, [guard for guard in guards if along in guard.variables]
        divides = any(
            isinstance(atom, Remainder) and is_open(atom.divisor) and along in atom.variables
            for guard in own
            for atom in guard.terms
        )
        if not divides or run < _MIN_RUN or run.bit_count() != 1:
            continue
        own = [guard for guard in own if _follows_only(kernel, guard, along, thread_tile)]
        bits = [bit for bit in _LANE_BITS if all(_ignores(kernel, guard, bit) for guard in own)]
        if not own or len(bits) < run.bit_length() - 1:
            continue
        bits = bits[: run.bit_length() - 1]
        digits = [kernel.thread // bit % 2 for bit in bits]
        mine = index.weighted_sum(digits, [1 << place for place in range(len(bits))])
        passes = kernel.test([guard.substitute({along: mine}) for guard in own])
        word = where(passes or constant(1, "i1"), constant(1, "i32") << kernel.emit(mine), 0)
        for bit in bits:
            word |= kernel.intrinsics.shuffle_xor(word, bit)
        for element in range(run):
            settled = (guard.substitute({along: index.constant(element)}) for guard in own)
            kernel.settle(index.undecided(settled), (word & 1 << element).differs(0))


def _follows_only(kernel: KernelBuilder, guard: Index, along: Variable, tile: ThreadTile) -> bool:
    """Whether all else that it depends on is the thread's number, or is shared by the wave."""
    others = guard.variables - {along} - kernel.thread.variables
    return not any(one in tile.variables or kernel.variation(one).per_lane for one in others)


def _ignores(kernel: KernelBuilder, guard: Index, bit: int) -> bool:
    """Whether it is the same for two lanes that differ in this bit."""
    (thread,) = kernel.thread.variables
    upper, lower = (
        index.variable("upper", kernel.threads // (2 * bit)),
        index.variable("lower", bit),
    )
    first, second = (guard.substitute({thread: (upper * 2 + n) * bit + lower}) for n in (0, 1))
    return first == second
