"""Chooses among the alternatives of a launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import assert_never

from rockfuse_runtime.program import AtMost, Condition, Fp16Alt, Launch, NoRoom


@dataclass(frozen=True)
class Situation:
    """All that a condition may ask. Calls with the same situation get the same kernels."""

    sizes: Mapping[str, int]
    # What overrides the FP16 ALT attribute of every op.
    fp16_alt: bool | None
    lacks_room: Callable[[Launch], bool]

    def holds(self, condition: Condition, launch: Launch) -> bool:
        match condition:
            case Fp16Alt():
                return condition.default if self.fp16_alt is None else self.fp16_alt
            case NoRoom():
                return self.lacks_room(launch)
            case AtMost():
                return condition.size.resolve(self.sizes) <= condition.limit
        assert_never(condition)

    def choose(self, launch: Launch) -> Iterator[Launch]:
        """The launch itself, or those that take its place."""
        for alternative in launch.alternatives:
            if all(self.holds(condition, launch) for condition in alternative.when):
                for replacement in alternative.launches:
                    yield from self.choose(replacement)
                return
        yield launch

    def at_any_size(self, launch: Launch) -> Iterator[Launch]:
        """All that `choose` may give when only the sizes change."""
        for alternative in launch.alternatives:
            others = [one for one in alternative.when if not isinstance(one, AtMost)]
            if all(self.holds(condition, launch) for condition in others):
                for replacement in alternative.launches:
                    yield from self.at_any_size(replacement)
                if len(others) == len(alternative.when):
                    return
        yield launch
