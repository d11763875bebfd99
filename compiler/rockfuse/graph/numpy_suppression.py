"""Greedy non-maximum suppression in NumPy."""

from __future__ import annotations

import numpy as np

from rockfuse_runtime.dtypes import Array


def suppress(boxes: Array, candidates: Array, thresholds: Array, room: int) -> Array:
    """As `rock.suppress`. Overlaps are float32, since their rounding decides at the threshold."""
    kept = np.full((len(boxes), room), -1, np.int32)
    for row, corners in enumerate(boxes.astype(np.float32)):
        low, high, standing = corners[:, :2], corners[:, 2:], np.arange(candidates[row])
        areas = (high - low).prod(1)
        for slot in range(room):
            if not standing.size:
                break
            best, others = standing[0], standing[1:]
            sides = np.minimum(high[others], high[best]) - np.maximum(low[others], low[best])
            shared = sides.clip(min=0).prod(1)
            overlaps = shared / (areas[others] + areas[best] - shared)
            kept[row, slot], standing = best, others[~(overlaps > np.float32(thresholds[row]))]
    return kept
