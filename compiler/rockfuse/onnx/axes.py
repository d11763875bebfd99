"""An input's open axis: how users write one, and its range where nobody gives it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rockfuse.graph.graph import Dim
from rockfuse_runtime import Error

_SYNTAX = re.compile(r"(?:\?|(\d+)?\.\.(\d+)?)(?:/(\d+))?(?:@(\d+))?")
# A bound that is this small, or within twice the usual size, is taken for the typical size.
_SMALL_BOUND = 64


@dataclass(frozen=True)
class Role:
    """What an axis counts. Bounds cost next to nothing, so they are past what users need."""

    name: str
    bound: int
    typical: int
    least: int = 1


BATCH = Role("batch", 2**16, 8)
# Beside other open sizes, one sample is already much work.
SMALL_BATCH = Role("batch", BATCH.bound, 1)
PIXELS = Role("pixels", 2**14, 512)
VOXELS = Role("voxels", 2**14, 64)
SAMPLES = Role("samples", 2**24, 16_000)
STEPS = Role("steps", 2**16, 256)
PAST_STEPS = Role("past", STEPS.bound, STEPS.typical, least=0)
# The tokens that one call adds to a cache.
NEW_STEPS = Role("steps", STEPS.bound, 1)


@dataclass(frozen=True)
class OpenAxis:
    """What is None follows from the axis's role."""

    min: int | None = None
    max: int | None = None
    multiple_of: int | None = None
    typical: int | None = None

    @staticmethod
    def parse(text: str) -> OpenAxis:
        if not (match := _SYNTAX.fullmatch(text.replace(" ", ""))):
            raise Error(
                f"{text!r:.60} is no size: write a number, or an open size as "
                "MIN..MAX/MULTIPLE@TYPICAL, where only the dots are needed"
            )
        return OpenAxis(*(None if part is None else int(part) for part in match.groups()))

    def dim(self, name: str, role: Role) -> Dim:
        least = role.least if self.min is None else self.min
        most, usual = self.max, role.typical
        if most is None:
            most = max(role.bound, least, self.typical or 0)
        elif most <= max(_SMALL_BOUND, 2 * usual):
            usual = most
        typical = max(usual, least) if self.typical is None else self.typical
        step = 1 if self.multiple_of is None else self.multiple_of
        return Dim(name, most, min=least, multiple_of=step, typical=typical)
