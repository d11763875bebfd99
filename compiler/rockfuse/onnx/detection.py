"""ONNX's NonMaxSuppression. The host reads back how many boxes it has selected."""

from __future__ import annotations

import rockfuse as rf
from rockfuse.graph import control
from rockfuse.graph.ops.suppression import non_max_suppression
from rockfuse.graph.primitives import agree_along, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Known, Node
from rockfuse_dialects.sizes import Size, bound, typical
from rockfuse_runtime import Error, dtypes

# For the choice of tiles in what follows: an image has few objects.
_TYPICAL_COUNT = 256


def _non_max_suppression(n: Node) -> Tensor:
    if isinstance(given := n.value(3), Known) and not 0 <= given.array.item() <= 1:
        raise Error(f"iou_threshold must be from 0 to 1, not {given.array.item():g}")
    overlap = n.full((), 0, dtypes.FLOAT32) if given is None else n[3].reshape(())
    least_score = None if n.value(4) is None else n[4].reshape(())
    rows, count = non_max_suppression(_corners(n), n[1], _limit(n), overlap, least_score)
    if not (most := bound(rows.shape[0])):
        return rows
    usual = min(typical(rows.shape[0]), _TYPICAL_COUNT)
    return rows.narrow(0, 0, control.read_size(count, "selected", most, usual=usual))


def _limit(n: Node) -> Size:
    """Exporters say "no limit" with the largest int64."""
    (limit,) = [0] if n.value(2) is None else n.elements(2)
    if isinstance(limit, Tensor):
        limit = limit.clamp(0, control.LARGEST)
        return control.read_size(limit, "limit", control.LARGEST, usual=_TYPICAL_COUNT)
    return min(limit, control.LARGEST) if isinstance(limit, int) else limit


def _corners(n: Node) -> Tensor:
    """The low corner, and the high one."""
    if n[0].ndim != 3:
        raise Error(f"the boxes must be (batch, boxes, 4), not {n[0].shape}")
    boxes = widen(agree_along(n[0], {2: 4}, f"a box has 4 numbers, unlike in {n[0].shape}"))
    first, second = boxes[..., :2], boxes[..., 2:]
    if n.get("center_point_box"):
        return rf.cat([first - second / 2, first + second / 2], 2)
    return rf.cat([rf.minimum(first, second), rf.maximum(first, second)], 2)


OPS: dict[str, Converter] = {"NonMaxSuppression": _non_max_suppression}
