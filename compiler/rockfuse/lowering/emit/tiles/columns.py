"""Reducing an accumulator down its columns.

Its rows lie across lanes, and a thread holds few rows of many columns, so a butterfly would merge
each column again and again. Sums halve their columns at each shuffle instead. Moments, whose merge
is long, are transposed in LDS, so that a thread takes many rows of one or two columns as terms.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from rockfuse.hardware.layouts import Digit, Digits, Layout, along, bits, count, packed
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.emit.tiles.conversion import to_layout
from rockfuse.lowering.emit.tiles.reduction import Merge, State, reduce_together
from rockfuse.lowering.emit.tiles.shared_tile import SharedTile
from rockfuse.lowering.emit.tiles.tile import Tile, places
from rockfuse.lowering.emit.values import Value, concat, where
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index

# The state of some neighbouring rows of a few columns, given the number of the first.
Fold = Callable[[Sequence[Value], Index], State]

# What it may take of LDS, even if the kernel has used less so far.
_MIN_LDS_BYTES = 16 << 10
_BANK_BYTES, _MAX_PADDING = 4, 64


def reduce_in_waves(tile: Tile, merge: Merge) -> Tile:
    """Leaves a row for each wave, or nearly. Lanes trade halves of their columns on the way."""
    kernel, layout, threads = tile.kernel, tile.layout, bits(tile.layout.threads)
    columns = bits(along(layout.fragments + layout.vector, 1))
    rows = to_layout(tile, layout.with_vector(*columns)).fragments
    total = functools.reduce(lambda one, other: merge([one], [other])[0], rows)
    for place, bit in enumerate(threads):
        weight = count(threads[place + 1 :])
        is_lane_bit = bit.extent == 2 and kernel.chip.wave_size % (2 * weight) == 0
        if bit.axis == 0 and is_lane_bit and columns and columns[0].extent == 2:
            upper = kernel.emit(kernel.thread // weight % 2).differs(0).splat(total.width // 2)
            low, high = total.split(total.width // 2)
            taken = kernel.intrinsics.shuffle_xor(where(upper, low, high), weight)
            (total,), threads[place] = merge([where(upper, high, low)], [taken]), columns.pop(0)
    shape = (count(along(threads, 0)), layout.shape[1])
    return Tile(kernel, Layout(shape, packed(tuple(threads), 0, 1), tuple(columns)), [total])


def reduce_transposed(tile: Tile, fold: Fold, merge: Merge) -> list[Tile]:
    """A row for each part of the state. Columns go through LDS in as many slabs as it takes."""
    kernel, (rows, width), size = tile.kernel, tile.layout.shape, element_bytes(tile.element)
    slabs, in_registers = _in_slabs(tile)
    # A slab's columns as they lie in LDS, the fastest first: a lane's run, then the lanes' runs.
    run = in_registers[: (ACCESS_BYTES // size).bit_length() - 1]
    threads = bits(tile.layout.threads)
    order = [*run, *reversed(along(threads, 1)), *in_registers[len(run) :]]
    strides = {digit: count(order[:place]) for place, digit in enumerate(order)}

    def dense(digits: Iterable[Digit]) -> Digits:
        return tuple(digit._replace(stride=strides.get(digit, digit.stride)) for digit in digits)

    own = tuple(run[: size < _BANK_BYTES])
    groups = kernel.threads * count(own) // count(order)
    across, each = tuple(reversed(order[len(own) :])), rows // groups
    shape = (rows, count(order))
    written = Layout(shape, dense(threads), dense(slabs.layout.vector))
    read = Layout(shape, (Digit(0, groups, each), *dense(across)), (Digit(0, each), *dense(own)))

    # The padding puts the next row's lanes on the banks that this row's leave free.
    side_by_side = itertools.takewhile(lambda digit: digit.axis == 1, reversed(threads))
    pitch = count(order) * size + min(count([*run, *side_by_side]) * size, _MAX_PADDING)
    states = []
    with kernel.lds.scope():
        start = kernel.lds.allocate(rows * pitch)
        shared = SharedTile(kernel, tile.element, lambda row, at: row * pitch + at * size + start)
        for slab in slabs.fragments:
            shared.store(Tile(kernel, written, [slab]))
            kernel.barrier()
            terms = shared.load(read).vector.split(count(own))
            kernel.barrier()
            states.append(fold(terms, places(kernel, read)[0].first[0]))

    layout = Layout((groups, width), (Digit(0, groups), *across), (*slabs.layout.fragments, *own))
    parts = (concat([v.splat(count(own)) for v in part]) for part in zip(*states, strict=True))
    return reduce_together([Tile(kernel, layout, [part]) for part in parts], 0, merge)


def _in_slabs(tile: Tile) -> tuple[Tile, list[Digit]]:
    """With a fragment for each slab; and a slab's columns in a thread, the fastest first."""
    layout, size = tile.layout, element_bytes(tile.element)
    registers, budget = (
        layout.fragments + layout.vector,
        max(tile.kernel.lds.nbytes, _MIN_LDS_BYTES),
    )
    taken = sorted((b for b in bits(along(registers, 1)) if b.extent == 2), key=lambda b: b.stride)

    def fits() -> bool:
        row_bytes = count(along(layout.threads, 1)) * count(taken) * size + _MAX_PADDING
        traded = max(count(taken) * size // _BANK_BYTES, 1)
        return (
            layout.shape[0] * row_bytes <= budget and not count(along(layout.threads, 0)) % traded
        )

    while taken and not fits():
        taken.pop()
    return to_layout(tile, layout.with_vector(*along(registers, 0), *reversed(taken))), taken
