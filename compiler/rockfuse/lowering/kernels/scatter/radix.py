"""One pass of a radix sort. A workgroup has a tile of a row, and a thread for each digit.

Their atomics are in LDS, and are sums and unions of integers, so no result depends on their order.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, ThreadTile
from rockfuse.lowering.emit import memory
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.values import Value, apply, concat, constant, where
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.rock import RADIX
from rockfuse_dialects.sizes import Shape, Size, ceil_div
from rockfuse_dialects.transforms import linearize

_INTEGER_BYTES, _PER_ACCESS = 4, 4
# A set of threads is so many integers of 32 bits.
_SET_INTEGERS = RADIX // 32
# The digits are scanned as a square.
_SIDE = 16
_COUNTS_IN_FLIGHT = 8


def launch_histogram(op: ir.OpView, destination: ir.Value) -> Launch:
    return _launch(_histogram, op, destination, shape_of(op.result))


def launch_distribute(op: ir.OpView, destination: ir.Value) -> Launch:
    return _launch(_distribute, op, destination, shape_of(op.operands[1]))


@dataclass(frozen=True)
class _Tile:
    """A workgroup's words. In each step, it takes one for each thread."""

    kernel: KernelBuilder
    buffers: Buffers
    op: ir.OpView
    destination: ir.Value
    batch: Index
    number: Index

    @property
    def steps(self) -> Size:
        return attributes.get(self.op, "tile") // RADIX

    def word(self, step: Index) -> Value:
        at = (self.batch, self._position(step))
        tensors = Tensors(self.kernel, self.buffers, ThreadTile(()))
        return tensors.read(self.op.operands[0], at, 0, self._inside(step))

    def has_word(self, step: Index) -> Value | None:
        return self.kernel.test(self._inside(step))

    def digit_of(self, word: Value) -> Index:
        digit = word.shift_right_unsigned(attributes.get(self.op, "shift")).astype("i32")
        return self.kernel.as_index(digit & RADIX - 1, RADIX, per_lane=True)

    def store(self, value: Value, *at: Index) -> None:
        offset = linearize((self.batch, *at), shape_of(self.destination))
        self.kernel.store(self.buffers[self.destination], Access(offset, (), value.element), value)

    def _position(self, step: Index) -> Index:
        return self.number * attributes.get(self.op, "tile") + step * RADIX + self.kernel.thread

    def _inside(self, step: Index) -> access.Guards:
        return access.inside([self._position(step)], shape_of(self.op.operands[0])[1:])


class _Integers:
    """An array of i32 in LDS."""

    def __init__(self, kernel: KernelBuilder, length: int) -> None:
        self._lds, self._start = kernel.lds, kernel.lds.allocate(length * _INTEGER_BYTES)

    def load(self, first: Index, count: int = 1) -> Value:
        width = min(count, _PER_ACCESS)
        starts = range(0, count, width)
        return concat([self._lds.load(self._byte(first + at), "i32", width) for at in starts])

    def store(self, first: Index, values: Value) -> None:
        for number, part in enumerate(values.split(_PER_ACCESS)):
            self._lds.store(part, self._byte(first + number * _PER_ACCESS))

    def atomic(self, operation: str, at: Index, value: Value) -> None:
        memory.atomic(operation, self._lds.pointer(self._byte(at)), value)

    def _byte(self, at: Index) -> Index:
        return at * _INTEGER_BYTES + self._start


def _launch(
    emit: Callable[[_Tile], None], op: ir.OpView, destination: ir.Value, counts: Shape
) -> Launch:
    def for_tile(kernel: KernelBuilder, buffers: Buffers) -> None:
        emit(_Tile(kernel, buffers, op, destination, *kernel.digits_of_workgroup(counts[:2])))

    return Launch(RADIX, list(counts[:2]), {}, for_tile)


def _histogram(tile: _Tile) -> None:
    kernel = tile.kernel
    counts = _Integers(kernel, RADIX)
    counts.store(kernel.thread, constant(0, "i32"))
    kernel.barrier()
    with kernel.loop(tile.steps, [tile.word(index.ZERO)]) as loop:
        (word,), loop.carried = loop.carried, [tile.word(loop.step + 1)]
        with kernel.when(tile.has_word(loop.step)):
            counts.atomic("add", tile.digit_of(word), constant(1, "i32"))
    kernel.barrier()
    tile.store(counts.load(kernel.thread), tile.number, kernel.thread)


def _distribute(tile: _Tile) -> None:
    """Each digit has the set of the threads that hold it. A word goes behind the lower threads'."""
    kernel, thread = tile.kernel, tile.kernel.thread
    sets, starts = _Integers(kernel, RADIX * _SET_INTEGERS), _Integers(kernel, RADIX)
    own_bit = constant(1, "i32") << kernel.emit(thread % 32)
    numbers, own_integer = _numbers(_SET_INTEGERS), kernel.emit(thread // 32)
    own_lower = where(numbers.equals(own_integer), (own_bit - 1).splat(_SET_INTEGERS), 0)
    lower_threads = where(numbers < own_integer, -1, own_lower)

    with kernel.loop(tile.steps, [tile.word(index.ZERO), _first_place(tile)]) as loop:
        (word, start), upcoming = loop.carried, tile.word(loop.step + 1)
        digit, has_word = tile.digit_of(word), tile.has_word(loop.step)
        sets.store(thread * _SET_INTEGERS, constant(0, "i32", _SET_INTEGERS))
        starts.store(thread, start)
        kernel.barrier()
        with kernel.when(has_word):
            sets.atomic("or", digit * _SET_INTEGERS + thread // 32, own_bit)
        kernel.barrier()
        with kernel.when(has_word):
            rank = _members(sets.load(digit * _SET_INTEGERS, _SET_INTEGERS) & lower_threads)
            length = shape_of(tile.destination)[1]
            tile.store(word, kernel.as_index(starts.load(digit) + rank, length, per_lane=True))
        start += _members(sets.load(thread * _SET_INTEGERS, _SET_INTEGERS))
        loop.carried = [upcoming, start]
        kernel.barrier()


def _first_place(tile: _Tile) -> Value:
    """Of the thread's digit: behind all lower digits, and behind its own in the earlier tiles."""
    kernel, counts = tile.kernel, tile.op.operands[1]
    tiles, several, zero = shape_of(counts)[1], ThreadTile((_COUNTS_IN_FLIGHT,)), constant(0, "i32")
    with kernel.loop(ceil_div(tiles, several.size), [zero, zero]) as loop:
        first = loop.step * several.size
        at = (tile.batch, first + several.offsets[0], kernel.thread)
        outside = access.inside(at[1:2], [tiles])
        read = Tensors(kernel, tile.buffers, several).read(counts, at, 0, outside)
        parts = (_total(read.split(1)), _total_ahead(read, kernel.emit(tile.number - first, "i32")))
        loop.carried = list(map(operator.add, loop.carried, parts))
    total, earlier = loop.carried

    totals, row_totals = _Integers(kernel, RADIX), _Integers(kernel, _SIDE)
    row, column = kernel.thread // _SIDE, kernel.thread % _SIDE
    totals.store(kernel.thread, total)
    kernel.barrier()
    own_row = totals.load(row * _SIDE, _SIDE)
    row_totals.store(row, _total(own_row.split(1)))
    kernel.barrier()
    above = _total_ahead(row_totals.load(index.ZERO, _SIDE), kernel.emit(row))
    return above + _total_ahead(own_row, kernel.emit(column)) + earlier


def _numbers(count: int) -> Value:
    return concat([constant(number, "i32") for number in range(count)])


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _total_ahead(terms: Value, count: Value) -> Value:
    return _total(where(_numbers(terms.width) < count, terms, 0).split(1))


def _members(bits: Value) -> Value:
    return _total(apply("math.ctpop", part) for part in bits.split(1))
