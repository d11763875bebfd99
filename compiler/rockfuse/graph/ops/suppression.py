"""Non-maximum suppression, with results whose sizes do not depend on data."""

from __future__ import annotations

import math
from typing import NamedTuple

from rockfuse.graph.operation import guarded, require_at_most
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.scans import cumsum
from rockfuse.graph.ops.shapes import stack
from rockfuse.graph.ops.sorting import sort
from rockfuse.graph.primitives import (
    MAX_SORTED_TERMS,
    agree,
    convert,
    emit,
    expand,
    gather_rows,
    iota,
    last_writers,
    positions,
    reduce,
    splat,
    stored,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size, maximum, minimum, product, volume
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import Error, dtypes


class Selection(NamedTuple):
    """The first `total` of the int64 `rows` are each a [batch, class, box]. The rest are zeros."""

    rows: Tensor
    total: Tensor


@guarded
def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: Size, overlap: Tensor, least_score: Tensor | None
) -> Selection:
    """Keeps up to `limit` boxes for each batch and class, by falling score and then by position.

    `boxes` are (batch, boxes, 4): the low corner, and the high one. `scores` are (batch, classes,
    boxes), and count only above `least_score`. A box is dropped if its intersection over union with
    one that was kept is above `overlap`.
    """
    complaint = f"boxes {boxes.shape} must be (batch, boxes, 4), and scores (batch, classes, boxes)"
    if scores.ndim != 3:
        raise Error(f"{complaint}, not {scores.shape}")
    batch, classes, length = scores.shape
    boxes = agree(widen(boxes), (batch, length, 4), f"{complaint}, not {scores.shape}")
    room = minimum(maximum(limit, 0), length)
    shape = (batch, classes, room)
    if not volume(shape):
        return Selection(splat(boxes, 0, (0, 3), dtypes.INT64), splat(boxes, 0, (), dtypes.INT32))
    require_at_most(boxes, product(shape), MAX_SORTED_TERMS, "it selects under 2**31 boxes")

    order, candidates = _ranked(view(scores, Merge(0, 2)), least_score)
    by_image = view(order, Unmerge(0, (batch, classes)), Merge(1, 2))
    ordered = view(gather_rows(boxes, by_image), Unmerge(1, (classes, length)), Merge(0, 2))
    operands = [ordered, candidates, expand(widen(overlap), candidates.shape)]
    kept = emit("suppress", operands, (batch * classes, room), dtypes.INT32)

    chosen = view(gather_rows(order[..., None], kept)[..., 0], Unmerge(0, (batch, classes)))
    columns = (positions(chosen, 0), positions(chosen, 1), chosen)
    rows = stack([expand(convert(column, dtypes.INT64), shape) for column in columns], -1)
    return _compacted(view(rows, Merge(0, 3)), kept >= 0)


def _ranked(scores: Tensor, least_score: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's boxes by falling score, and how many of those are candidates."""
    if least_score is None:
        candidates = splat(scores, scores.shape[1], scores.shape[:1], dtypes.INT32)
    else:
        scores = stored(where(scores > least_score, scores, -math.inf))
        candidates = reduce(convert(scores > -math.inf, dtypes.INT32), "sum", [1])
    return convert(sort(scores, descending=True).indices, dtypes.INT32), candidates


def _compacted(rows: Tensor, is_kept: Tensor) -> Selection:
    """In each row of `is_kept`, the true elements come first."""
    counts = reduce(convert(is_kept, dtypes.INT32), "sum", [1])
    starts = cumsum(counts, 0, dtype=dtypes.INT32) - counts
    places = where(is_kept, starts[:, None] + iota(rows, is_kept.shape[1]), -1)
    sources = last_writers(view(places, Merge(0, 2))[None], rows.shape[0])
    return Selection(gather_rows(rows[None], sources)[0], reduce(counts, "sum", [0]))
