"""Changing a tile's layout: within registers, else across lanes, else through LDS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rockfuse.hardware.layouts import Digit, Layout, Point, bits, count
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles.shared_tile import SharedTile
from rockfuse.lowering.emit.tiles.tile import Registers, Tile, from_registers
from rockfuse.lowering.emit.values import where
from rockfuse_dialects.elements import element_bytes

# A bit of the lane's number, by its weight; what it counts now; and the register bit to count.
_Swap = tuple[int, Digit, Digit]


def to_layout(tile: Tile, layout: Layout) -> Tile:
    kernel, source = tile.kernel, tile.layout
    assert source.shape == layout.shape
    if source == layout:
        return tile
    if len(source.vector) == 2 and layout == replace(source, vector=source.vector[::-1]):
        columns = source.vector[1].extent
        transposed = [kernel.intrinsics.transpose(matrix, columns) for matrix in tile.fragments]
        return Tile(kernel, layout, transposed)
    swaps = _lane_swaps(source, layout, kernel.chip.wave_size)
    if swaps is None or (swaps and element_bytes(tile.element) < 4):
        return through_lds([tile], [layout])[0]
    registers = tile.registers
    for swap in swaps:
        registers = _swapped(kernel, registers, *swap)
    return from_registers(kernel, layout, registers, layout.registers)


def through_lds(tiles: Sequence[Tile], layouts: Sequence[Layout]) -> list[Tile]:
    """Several tiles share the two barriers."""
    kernel = tiles[0].kernel
    with kernel.lds.scope():
        shared = [SharedTile.allocate(kernel, tile.element, tile.layout.shape) for tile in tiles]
        for memory, tile in zip(shared, tiles, strict=True):
            memory.store(tile)
        kernel.barrier()
        loaded = list(map(SharedTile.load, shared, layouts))
        kernel.barrier()
    return loaded


def _lane_swaps(source: Layout, target: Layout, wave_size: int) -> list[_Swap] | None:
    """None unless each lane bit that changes can trade places with a register bit."""
    old, new = bits(source.threads), bits(target.threads)
    if source.dealt_to or target.dealt_to or len(old) != len(new):
        return None
    in_registers, swaps = set(bits(source.fragments + source.vector)), []
    for position, (has, wants) in enumerate(zip(old, new, strict=True)):
        if has == wants:
            continue
        weight = count(old[position + 1 :])
        is_lane_bit = has.extent == wants.extent == 2 and wave_size % (2 * weight) == 0
        if not is_lane_bit or has.axis is None or wants not in in_registers:
            return None
        in_registers ^= {has, wants}
        swaps.append((weight, has, wants))
    return swaps if in_registers == set(bits(target.fragments + target.vector)) else None


def _swapped(
    kernel: KernelBuilder, registers: Registers, weight: int, has: Digit, wants: Digit
) -> Registers:
    """Of each two lanes, the lower keeps the lower of two registers and trades the other."""
    upper = kernel.emit(kernel.thread // weight % 2).differs(0)
    values = {point: vector[at] for point, (vector, at) in registers.items()}
    result = {}
    for low in sorted(registers):
        if low in values:
            kept, traded = values.pop(low), values.pop(_stepped(low, wants))
            taken = kernel.intrinsics.shuffle_xor(where(upper, kept, traded), weight)
            result[low] = where(upper, taken, kept), 0
            result[_stepped(low, has)] = where(upper, traded, taken), 0
    return result


def _stepped(point: Point, digit: Digit) -> Point:
    return tuple(at + digit.stride * (axis == digit.axis) for axis, at in enumerate(point))
