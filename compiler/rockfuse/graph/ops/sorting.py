"""Sorting along an axis. It is always stable, and NaN is the largest value.

Elements become integer keys. In a short row each finds its rank by looking at all others, and a
long row takes a radix sort.
"""

from __future__ import annotations

from typing import NamedTuple

from rockfuse.graph.operation import as_size, axis_of, operation, require_at_most, tensor
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.shapes import flatten_front, unflatten_front
from rockfuse.graph.primitives import (
    MAX_SORTED_TERMS,
    convert,
    elementwise,
    emit,
    first_maximum,
    gather_rows,
    iota,
    is_real,
    last_writers,
    move_rows,
    reduce,
    sort_words,
    splat,
    stored,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size, bound, volume
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import DType

# A radix sort has 256 counters for each row, and up to eight launches. Comparing takes two.
_SHORT_ROW, _FEW_COMPARISONS = 128, 1 << 22
# A word of the radix sort holds 32 bits of a key above the element's position.
_POSITION_BITS = 31
# The bits of a 32-bit key that can decide between two values of a narrower type.
_KEY_BITS = {
    dtypes.FLOAT16: range(13, 32),
    dtypes.BFLOAT16: range(16, 32),
    dtypes.INT8: range(24, 32),
    dtypes.BOOL: range(24, 32),
}


class Sorted(NamedTuple):
    values: Tensor
    indices: Tensor


@operation
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Sorted:
    axis = axis_of(dim, tensor("the input", input).ndim)
    return _first(input, axis, input.shape[axis] if input.ndim else 1, bool(descending))


@operation
def topk(
    input: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sorted:
    """Of equal elements, the earlier ones are taken. The result is always sorted."""
    axis, k = axis_of(dim, tensor("the input", input).ndim), as_size("k", k)
    length = input.shape[axis] if input.ndim else 1
    complaint = f"k must be from 0 to the {length} elements along dim {dim}, not {k}"
    require_at_most(input, 0, k, complaint)
    require_at_most(input, k, length, complaint)
    return _first(input, axis, k, bool(largest))


def _first(x: Tensor, axis: int, count: Size, descending: bool) -> Sorted:
    """The first `count` elements of the sorted axis."""
    if not x.ndim:
        return Sorted(x, splat(x, 0, (), dtypes.INT64))
    moved = x.transpose(axis, -1)
    rows = flatten_front(moved, x.ndim - 1)
    require_at_most(x, rows.shape[1], MAX_SORTED_TERMS, "a sort takes under 2**31 elements a row")
    order = _order(rows, count, descending)
    values = move_rows(rows[..., None], order, last_writers(order, rows.shape[1]))[..., 0]

    def placed(flat: Tensor) -> Tensor:
        return unflatten_front(flat, moved.shape[:-1]).transpose(axis, -1)

    return Sorted(placed(values), placed(convert(order, dtypes.INT64)))


def _order(rows: Tensor, count: Size, descending: bool) -> Tensor:
    """(B, count): where each of the first elements of the sorted (B, N) comes from."""
    batch, length = rows.shape
    if bound(length) <= 1 or not volume((batch, count)):
        return splat(rows, 0, (batch, count), dtypes.INT32)
    keys = stored(~_keys(rows) if descending else _keys(rows))
    if count == 1:
        return convert(first_maximum(~keys, 1), dtypes.INT32)[:, None]
    if bound(length) <= _SHORT_ROW or volume((batch, length, length)) <= _FEW_COMPARISONS:
        return _by_comparing(keys, count)
    if keys.dtype != dtypes.INT64:
        return _by_radix(keys, rows.dtype).narrow(1, 0, count)
    # The low half is unsigned. A stable sort by the high half keeps its order among equals.
    by_low = _by_radix(convert(keys, dtypes.INT32) ^ -(2**31), dtypes.INT32)
    high = convert(elementwise("shift_right", keys, 32), dtypes.INT32)
    by_high = _by_radix(_taken(high, by_low), dtypes.INT32)
    return _taken(by_low, by_high.narrow(1, 0, count))


def _keys(x: Tensor) -> Tensor:
    """Integers that sort as `x` does. Those of a narrow type differ in their `_KEY_BITS`."""
    if not is_real(x):
        is_byte = x.dtype.itemsize == 1
        return elementwise("shift_left", convert(x, dtypes.INT32), 24) if is_byte else x
    if x.dtype != dtypes.FLOAT32:  # a kernel may hold more digits than the type has
        x = convert(widen(x), x.dtype, rounds=True)
    return emit("elementwise", [widen(x)], x.shape, dtypes.INT32, function="ordinal")


def _by_comparing(keys: Tensor, count: Size) -> Tensor:
    places, own, other = iota(keys, keys.shape[1]), keys[:, :, None], keys[:, None, :]
    precedes = where(places < places[:, None], other <= own, other < own)
    ranks = reduce(convert(precedes, dtypes.INT32), "sum", [2])
    return reduce(where(ranks[:, None, :] == iota(keys, count)[:, None], places, 0), "sum", [2])


def _by_radix(keys: Tensor, dtype: DType) -> Tensor:
    unsigned, bits = convert(keys, dtypes.INT64) + 2**31, _KEY_BITS.get(dtype, range(32))
    places = iota(keys, keys.shape[1], dtypes.INT64)
    words = elementwise("shift_left", unsigned, _POSITION_BITS) | places
    words = sort_words(words, range(_POSITION_BITS + bits.start, _POSITION_BITS + bits.stop))
    return convert(words & (1 << _POSITION_BITS) - 1, dtypes.INT32)


def _taken(rows: Tensor, order: Tensor) -> Tensor:
    return gather_rows(rows[..., None], order)[..., 0]
