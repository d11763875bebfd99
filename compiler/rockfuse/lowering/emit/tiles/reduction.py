"""Reducing a tile along an axis: in registers, then across lanes, then across waves.

The order is fixed, so results repeat bit for bit. Every thread that had a part gets the result.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from rockfuse.hardware.layouts import Digit, Digits, Layout, along, bits, count, packed
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles.conversion import through_lds
from rockfuse.lowering.emit.tiles.tile import Tile, gather
from rockfuse.lowering.emit.values import Value
from rockfuse_dialects.elements import element_bytes

# A partial result that takes several vectors, as a count, a mean and a squared distance do.
State = Sequence[Value]
Merge = Callable[[State, State], State]


def reduce(tile: Tile, axis: int, combine: Callable[[Value, Value], Value]) -> Tile:
    """The axis stays, with a size of 1. Elements must have at least 32 bits."""
    return reduce_together([tile], axis, lambda a, b: [combine(a[0], b[0])])[0]


def reduce_in_registers(tile: Tile, axis: int, combine: Callable[[Value, Value], Value]) -> Tile:
    """Leaves each thread one element along the axis, for a later `reduce` to combine."""
    layout = replace(
        tile.layout.without(axis), shape=tile.layout.shape, threads=tile.layout.threads
    )
    return Tile.of_vector(tile.kernel, layout, functools.reduce(combine, _slices(tile, axis)))


def reduce_together(tiles: Sequence[Tile], axis: int, merge: Merge) -> list[Tile]:
    """For tiles that threads share alike."""
    kernel, threads = tiles[0].kernel, bits(tiles[0].layout.threads)
    assert not tiles[0].layout.dealt_to
    slices: Iterable[State] = zip(*(_slices(tile, axis) for tile in tiles), strict=True)
    state = functools.reduce(merge, slices)

    # The bits along the axis that lie within a wave become copies, one after another.
    for position in reversed(range(len(threads))):
        weight, bit = count(threads[position + 1 :]), threads[position]
        if bit.axis == axis and bit.extent == 2 and kernel.chip.wave_size % (2 * weight) == 0:
            others = [kernel.intrinsics.shuffle_xor(value, weight) for value in state]
            state, threads[position] = merge(state, others), Digit(None, 2)

    if along(threads, axis):
        state = _across_waves(kernel, state, threads, axis, merge)
    pairs = zip(tiles, state, strict=True)
    return [Tile.of_vector(kernel, tile.layout.without(axis), value) for tile, value in pairs]


def _slices(tile: Tile, axis: int) -> list[Value]:
    """What the thread holds at each of its places along the axis."""
    by_place = defaultdict(list)
    for point, register in tile.registers.items():
        by_place[point[axis]].append(register)
    return list(map(gather, by_place.values()))


def _across_waves(
    kernel: KernelBuilder, state: State, threads: Sequence[Digit], axis: int, merge: Merge
) -> State:
    """In LDS each vector is (wave, run, holder, element), which puts lanes' runs side by side."""
    roles = {axis: 0, None: None}
    digits = tuple(Digit(roles.get(digit.axis, 2), digit.extent) for digit in threads)
    writers = packed(packed(digits, 0, 1), 2, 1)
    readers = tuple(Digit(None, d.extent) if d.axis == 0 else d for d in writers)
    waves, holders = count(along(writers, 0)), count(along(writers, 2))

    width = max(value.width for value in state)
    if len(state) > 1 and (sharers := math.gcd(width, kernel.threads // holders)) > 1:
        return _shared_out(kernel, state, (writers, readers), sharers, merge)

    parts, layouts = [], []
    for value in state:
        run = math.gcd(value.width, ACCESS_BYTES // element_bytes(value.element))
        shape = (waves, value.width // run, holders, run)
        vector = (Digit(1, shape[1]), Digit(3, run))
        parts.append(Tile(kernel, Layout(shape, writers, vector), [value]))
        layouts.append(Layout(shape, readers, vector, (Digit(0, waves),)))
    return _merged(through_lds(parts, layouts), merge)


def _shared_out(
    kernel: KernelBuilder, state: State, digits: tuple[Digits, Digits], sharers: int, merge: Merge
) -> State:
    """A merge of several vectors is long. So `sharers` threads each take a part of the elements."""
    (writers, readers), width = digits, max(value.width for value in state)
    waves, holders = count(along(writers, 0)), count(along(writers, 2))
    shape, own = (waves, 1, holders, width), width // sharers
    whole, part = (Digit(3, width),), (Digit(3, own),)
    spare = Digit(None, kernel.threads // (holders * sharers))
    spread = (spare, Digit(2, holders), Digit(3, sharers, own))

    given = [Tile(kernel, Layout(shape, writers, whole), [value.splat(width)]) for value in state]
    taken = through_lds(given, [Layout(shape, spread, part, (Digit(0, waves),))] * len(state))
    shape = (1, *shape[1:])
    merged = [Tile(kernel, Layout(shape, spread, part), [one]) for one in _merged(taken, merge)]
    gathered = through_lds(merged, [Layout(shape, readers, whole)] * len(state))
    return [tile.vector[: value.width] for tile, value in zip(gathered, state, strict=True)]


def _merged(tiles: Sequence[Tile], merge: Merge) -> State:
    """Over their fragments."""
    states: Iterable[State] = zip(*(tile.fragments for tile in tiles), strict=True)
    return functools.reduce(merge, states)
