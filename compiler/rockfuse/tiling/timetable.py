"""When a pipelined main loop reads each fragment, among the matrix instructions of a step.

Time is counted in slots: slot n comes just before the step's nth matrix instruction.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rockfuse.hardware.tiled_mma import TiledMma


class Fragment(NamedTuple):
    """`operand` is 0 for a and 1 for b. `number` counts a wave's fragments along its rows."""

    operand: int
    slab: int
    number: int


class Multiply(NamedTuple):
    """A pair of fragments feeds one instruction for each `part` of their K."""

    a: Fragment
    b: Fragment
    part: int


@dataclass(frozen=True)
class Timetable:
    """A fragment is read `lead` slots before its first use, so a step reads the next one's first.

    For `gap` slots before those reads, it reads nothing: the loop may refill LDS there.
    """

    tiled: TiledMma
    slabs: int
    lead: int
    gap: int = 0

    @cached_property
    def multiplies(self) -> list[Multiply]:
        """The operand with fewer fragments is the inner one, since all of those stay live."""
        one, counts = self.tiled.instruction, (self.tiled.tiles_m, self.tiled.tiles_n)
        outer, parts, found = int(counts[1] > counts[0]), one.fragment_k // one.lane_k, []
        for slab, i, part, j in itertools.product(
            *map(range, (self.slabs, counts[outer], parts, counts[1 - outer]))
        ):
            a, b = sorted([Fragment(outer, slab, i), Fragment(1 - outer, slab, j)])
            found.append(Multiply(a, b, part))
        return found

    @property
    def arrival(self) -> int:
        """The slot by which the next step's tile must be in LDS."""
        return len(self.multiplies) - self.lead

    @property
    def release(self) -> int:
        """The slot by which this step's tile has been read."""
        return self.arrival - self.gap

    @cached_property
    def next_reads(self) -> dict[Fragment, int]:
        """The slots of those that the loop carries into the next step."""
        early = ((one, uses[0]) for one, uses in self._uses.items() if uses[0] < self.lead)
        return {fragment: self.arrival + use for fragment, use in early}

    @cached_property
    def reads(self) -> dict[Fragment, int]:
        """Those of the others: as late as can be, one to a slot if there is room."""
        own = [fragment for fragment in self._uses if fragment not in self.next_reads]
        # A barrier waits for reads, so the last one comes well before it.
        slot: float = max(self.release - max(self.lead // 2, 2), 0)
        spacing, found = min(slot / max(len(own) - 1, 1), 1), []
        for fragment in reversed(own):
            slot = min(slot, self._uses[fragment][0] - self.lead)
            found.append((fragment, max(int(slot), 0)))
            slot -= spacing
        return dict(reversed(found))

    @cached_property
    def live_fragments(self) -> int:
        """The most that are in registers at once."""
        changes = [(self.reads.get(one, 0), 1) for one in self._uses]
        changes += [(uses[-1] + 1, -1) for uses in self._uses.values()]
        changes += [(slot, 1) for slot in self.next_reads.values()]
        return max(itertools.accumulate(change for _, change in sorted(changes)))

    @cached_property
    def _uses(self) -> dict[Fragment, list[int]]:
        """In the order of their first."""
        found: dict[Fragment, list[int]] = {}
        for slot, (a, b, _) in enumerate(self.multiplies):
            for fragment in (a, b):
                found.setdefault(fragment, []).append(slot)
        return found
