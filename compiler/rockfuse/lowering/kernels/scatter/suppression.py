"""Greedy non-maximum suppression. A workgroup has a row of boxes, and takes a tile at a time.

A thread first holds its box against all that earlier tiles kept. Then the tile's first box that
still stands is kept and held against the others, until none stands. So the sequential steps are as
many as the boxes kept. No product is fused into a sum: an overlap rounds as it does on a CPU.
"""

from __future__ import annotations

from functools import partial, reduce

from mlir import ir

from rockfuse.lowering.analysis.access import Access, ThreadTile
from rockfuse.lowering.emit import memory
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.values import Value, apply, concat, constant, where
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse_dialects import index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import Size, ceil_div
from rockfuse_dialects.transforms import linearize

_THREADS = 256
_COORDINATES, _BOX_BYTES = 4, 16
# The set of threads whose boxes are out has a bit for each.
_WORD_BITS, _WORD_BYTES = 32, 4
_WORDS = _THREADS // _WORD_BITS


def launch(op: ir.OpView, destination: ir.Value) -> Launch:
    return Launch(_THREADS, [shape_of(op.result)[0]], {}, partial(_emit, op, destination))


def _emit(op: ir.OpView, destination: ir.Value, kernel: KernelBuilder, buffers: Buffers) -> None:
    row, zero = _Row(op, destination, kernel, buffers), constant(0, "i32")
    row.clear_results()

    def has_work(first: Value, count: Value) -> Value:
        return first.less_unsigned(row.candidates) & (count < row.room)

    def take_tile(first: Value, count: Value) -> list[Value]:
        is_candidate = row.thread < row.candidates - first
        box = row.box_at(where(is_candidate, first + row.thread, first))
        stands = row.clears_earlier_tiles(box, is_candidate, count)
        return [first + _THREADS, row.resolve_tile(box, stands, first, count)]

    kernel.repeat([zero, zero], has_work, take_tile)


class _Row:
    """Slot `s` of the result is written, and read again, by thread `s % _THREADS` alone."""

    def __init__(
        self, op: ir.OpView, destination: ir.Value, kernel: KernelBuilder, buffers: Buffers
    ) -> None:
        self._kernel, self._buffers, self._results = kernel, buffers, buffers[destination]
        self._boxes, self._shape = op.operands[0], shape_of(op.result)
        scalars = Tensors(kernel, buffers, ThreadTile(()))
        candidates, self._threshold = (
            scalars.read(operand, (kernel.workgroup,), 0, ()) for operand in op.operands[1:]
        )
        self.candidates = candidates.minimum(self._number(shape_of(self._boxes)[1])).maximum(0)
        self.room, self.thread = self._number(self._shape[1]), kernel.emit(kernel.thread)
        self._staged = kernel.lds.allocate(_THREADS * _BOX_BYTES)
        self._out = kernel.lds.allocate(_WORDS * _WORD_BYTES)

    def clear_results(self) -> None:
        kernel = self._kernel
        with kernel.loop(ceil_div(self._shape[1], _THREADS)) as loop:
            slot = kernel.emit(loop.step * _THREADS + kernel.thread, "i32")
            with kernel.when(slot < self.room):
                kernel.store(self._results, self._slot(slot), constant(-1, "i32"))

    def box_at(self, position: Value) -> Value:
        kernel, tile = self._kernel, ThreadTile((_COORDINATES,))
        number = kernel.as_index(position, shape_of(self._boxes)[1], per_lane=True)
        at = (kernel.workgroup, number, tile.offsets[0])
        return Tensors(kernel, self._buffers, tile).read(self._boxes, at, 0, ())

    def clears_earlier_tiles(self, box: Value, stands: Value, count: Value) -> Value:
        """The `count` boxes that were kept pass through LDS, a tile of them at a time."""
        kernel = self._kernel

        def hold_against(first: Value, stands: Value) -> list[Value]:
            staged = (count - first).minimum(_THREADS)
            with kernel.when(self.thread < staged):
                position = kernel.load(self._results, self._slot(first + self.thread), 1)
                self._stage(self.box_at(position))
            kernel.barrier()
            _, stands = kernel.repeat(
                [constant(0, "i32"), stands],
                lambda other, stands: stands & (other < staged),
                lambda other, _: [other + 1, self._overlaps(box, other) ^ 1],
            )
            kernel.barrier()
            return [first + _THREADS, stands]

        start = [constant(0, "i32"), stands]
        return kernel.repeat(start, lambda first, _: first < count, hold_against)[1]

    def resolve_tile(self, box: Value, stands: Value, first: Value, count: Value) -> Value:
        """Keeps boxes of the tile that starts at `first`, and gives the new `count`."""
        kernel = self._kernel
        self._stage(box)
        with kernel.when(self.thread < _WORDS):
            kernel.lds.store(constant(0, "i32"), kernel.thread * _WORD_BYTES + self._out)
        kernel.barrier()

        def keep(winner: Value, count: Value, stands: Value) -> list[Value]:
            with kernel.when(self.thread.equals(count & _THREADS - 1)):
                kernel.store(self._results, self._slot(count), first + winner)
            leaves = stands & (self.thread.equals(winner) | self._overlaps(box, winner))
            return [self._first_standing(leaves), count + 1, stands ^ leaves]

        def goes_on(winner: Value, count: Value, _: Value) -> Value:
            return (winner < _THREADS) & (count < self.room)

        return kernel.repeat([self._first_standing(stands ^ 1), count, stands], goes_on, keep)[1]

    def _first_standing(self, leaves: Value) -> Value:
        """The lowest thread that is left once these are out too, or else the count of threads."""
        kernel = self._kernel
        with kernel.when(leaves):
            word = kernel.lds.pointer(kernel.thread // _WORD_BITS * _WORD_BYTES + self._out)
            memory.atomic("or", word, constant(1, "i32") << kernel.emit(kernel.thread % _WORD_BITS))
        kernel.barrier()
        offsets = range(self._out, self._out + _WORDS * _WORD_BYTES, 4 * _WORD_BYTES)
        standing = concat([kernel.lds.load(index.constant(at), "i32", 4) for at in offsets]) ^ -1
        kernel.barrier()
        firsts = (
            where(word.equals(0), _THREADS, apply("math.cttz", word) + number * _WORD_BITS)
            for number, word in enumerate(standing.split(1))
        )
        return reduce(Value.minimum, firsts)

    def _stage(self, box: Value) -> None:
        self._kernel.lds.store(box, self._kernel.thread * _BOX_BYTES + self._staged)

    def _overlaps(self, box: Value, staged: Value) -> Value:
        """A NaN reaches an area, and so makes the comparison false."""
        kernel = self._kernel
        offset = kernel.as_index(staged, _THREADS, per_lane=True) * _BOX_BYTES + self._staged
        other = kernel.lds.load(offset, "f32", _COORDINATES)
        low = where(box[:2] > other[:2], box[:2], other[:2])
        high = where(box[2:] < other[2:], box[2:], other[2:])
        height, width = (high - low).split(1)

        def too_much() -> Value:
            shared = height * width
            return shared / (_area(box) + _area(other) - shared) > self._threshold

        return kernel.choose((height > 0) & (width > 0), too_much, constant(0, "i1"))

    def _slot(self, slot: Value) -> Access:
        number = self._kernel.as_index(slot, self._shape[1], per_lane=True)
        return Access(linearize((self._kernel.workgroup, number), self._shape), (), "i32")

    def _number(self, size: Size) -> Value:
        return self._kernel.emit(index.constant(size)).astype("i32")


def _area(box: Value) -> Value:
    return (box[2] - box[0]) * (box[3] - box[1])
