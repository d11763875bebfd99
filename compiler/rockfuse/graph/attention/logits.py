"""Folds what is done to scores ahead of their softmax into one scale and one mask.

It serves our tensors and PyTorch's alike, whose ops have the same names.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

# A score at or under this stands for a hidden key: beside a real score, its weight rounds to zero.
HIDDEN = -1e4


class Edit(NamedTuple):
    """Scales by a positive number or a scalar tensor, divides by the latter, adds, or hides keys.

    "keep" and "hide" put `fill` where their boolean `operand` is false, and where it is true.
    """

    kind: Literal["scale", "divide", "add", "keep", "hide"]
    operand: Any
    fill: float = -math.inf

    @property
    def is_mask(self) -> bool:
        return self.kind not in ("scale", "divide")


def can_fold(edits: Iterable[Edit]) -> bool:
    """A tensor must scale ahead of any mask, and no scale may lift a fill."""
    has_mask = has_fill = False
    for edit in edits:
        _, operand, fill = edit
        if not edit.is_mask:
            is_number = isinstance(operand, float)
            if has_fill or not (0 < operand < math.inf if is_number else not has_mask):
                return False
        elif not fill <= HIDDEN:
            return False
        has_mask |= edit.is_mask
        has_fill |= fill > -math.inf
    return True


def fold(query: Any, edits: Sequence[Edit], where: Callable[..., Any]) -> tuple[Any, float, Any]:
    """The query, the scale and the mask. The edits are in their order, and masks have one shape."""
    scale, added, seen = 1.0, None, None
    has_fill = any(edit.fill > -math.inf for edit in edits)
    is_additive = has_fill or any(edit.kind == "add" for edit in edits)
    for kind, operand, fill in edits:
        if kind == "scale" and isinstance(operand, float):
            scale, added = scale * operand, None if added is None else added.float() * operand
        elif kind in ("scale", "divide"):
            wide = query.float()
            query = (wide * operand if kind == "scale" else wide / operand).to(query.dtype)
        elif kind == "add":
            added = operand if added is None else added.float() + operand
        else:
            kept = operand if kind == "keep" else ~operand
            seen = kept if seen is None else seen & kept
            added = where(kept, 0.0 if added is None else added.float(), fill)
    if has_fill and seen is not None:  # a row of nothing but fills ignores its query
        query = where(seen.any(-1, keepdim=True), query, 0)
    return query, scale, added if is_additive else seen
