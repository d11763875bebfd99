"""Renumbers workgroups so that those which share an L2 cache also share operands.

A chip with several chiplets (XCDs) deals workgroups out to them in turn, so that neighbouring tiles
would load the same rows into different caches.
"""

from __future__ import annotations

from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.values import Value, where
from rockfuse_dialects.sizes import Size, bound, maximum, typical

# The rows of tiles that are walked together, column by column. On MI355, L2 misses rose without it.
_GROUP_ROWS = 4
# In rows up to this long, the tiles that a chiplet runs at once make a compact block anyway.
_SHORT_ROW = 8


def order_for_chiplets(kernel: KernelBuilder, count: Size, row_length: Size = 1) -> None:
    """Gives each chiplet one run of the `count` workgroups, which make rows of `row_length`.

    Both steps transpose the numbers as a matrix. Those past its last whole row stay as they are.
    """
    chiplets = kernel.chip.chiplets
    if chiplets == 1 or bound(count) < 2 * chiplets:
        return
    number, total = kernel.emit(kernel.workgroup, "i32"), kernel.scalars.size(count, "i32")
    each = total.divide_unsigned(chiplets)
    dealt = number.divide_unsigned(chiplets)
    number = where(dealt < each, (number - dealt * chiplets) * each + dealt, number)
    if typical(row_length) > _SHORT_ROW:
        number = _in_groups(kernel, number, total, maximum(row_length, 1))
    kernel.workgroup = kernel.as_index(number, count)


def _in_groups(kernel: KernelBuilder, number: Value, total: Value, row_length: Size) -> Value:
    length = kernel.scalars.size(row_length, "i32")
    quarter = number.divide_unsigned(_GROUP_ROWS)
    if isinstance(row_length, int):
        group = quarter.divide_unsigned(row_length)
    else:
        group = kernel.scalars.divide(quarter, row_length)
    row, column = number - quarter * _GROUP_ROWS + group * _GROUP_ROWS, quarter - group * length
    is_whole = length.at_most_unsigned(total.divide_unsigned(_GROUP_ROWS) - group * length)
    return where(is_whole, row * length + column, number)
