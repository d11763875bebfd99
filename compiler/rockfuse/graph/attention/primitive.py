"""Builds `attention` nodes. `rockfuse_dialects.attention` describes their operands and results."""

from __future__ import annotations

from rockfuse.graph.attention import unfused
from rockfuse.graph.primitives import emit, is_real
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.attention import Attention, Direction, Operands, result_shapes
from rockfuse_dialects.sizes import bounds, is_open, volume
from rockfuse_runtime import dtypes

# A wider head's tiles fit in no chip's LDS.
MAX_WIDTH = 512


def attend(direction: Direction, attention: Attention, operands: Operands[Tensor]) -> list[Tensor]:
    query, value = operands.query, operands.value
    if not can_fuse(query, value):
        return unfused.attend(direction, attention, operands)
    shapes = result_shapes(direction, query.shape, value.shape, is_real(operands.mask))
    types = {
        "forward": [query.dtype, dtypes.FLOAT32, dtypes.FLOAT32],
        "query": [query.dtype, *[it.dtype for it in [operands.mask] if is_real(it)]],
        "key_value": [query.dtype] * 2,
    }
    results = tuple(zip(shapes, types[direction], strict=True))
    settings = {"direction": direction, "attention": attention, "slots": operands.slots}
    node = emit("attention", operands.given, (), dtypes.FLOAT32, **settings, results=results)
    return [emit("result", [node], *typed, number=number) for number, typed in enumerate(results)]


def can_fuse(query: Tensor, value: Tensor) -> bool:
    widths = query.shape[-1], value.shape[-1]
    if is_open(*widths) or max(bounds(widths)) > MAX_WIDTH:
        return False
    return volume(query.shape) > 0 and volume(value.shape) > 0
