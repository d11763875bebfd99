"""Products whose operands lie in registers, from one FMA to an MFMA.

Streamed rows are prefetched into registers a step ahead, and staged in one LDS buffer. Weights go
from one product's accumulator straight to the next one's operand, except on the vector unit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rockfuse.hardware.instructions import ROW, Instruction, K, N
from rockfuse.hardware.layouts import Layout, points
from rockfuse.hardware.memory import (
    ACCESS_BYTES,
    Pitch,
    Swizzle,
    WaveAccess,
    pitch_for,
    swizzle_for,
)
from rockfuse.hardware.tiled_mma import ColumnOrder, TiledMma
from rockfuse.lowering.emit.tiles import (
    Accumulator,
    GlobalTile,
    SharedTile,
    Tile,
    TransposedTile,
    as_operand,
    mma,
    to_layout,
)
from rockfuse.lowering.emit.values import Value, concat, where
from rockfuse.lowering.kernels.attention.block import Block
from rockfuse.lowering.kernels.attention.products.interface import Products, Stream
from rockfuse.tiling.attention import UNROLLED_SLABS
from rockfuse_dialects import index
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.index import Index

# An operand's fragments for each slab of K.
Slabs = Callable[[Index], Tile]

# On the vector unit, a longer run of columns would put the rows that lanes read in the same banks.
_VECTOR_RUN = 4


@dataclass(frozen=True)
class _Copy:
    """A stream's columns from `first` on, on their way to LDS as they are, transposed, or both."""

    stream: Stream
    first: Index
    layout: Layout
    plain: SharedTile | None
    transposed: SharedTile | None
    # In place of `transposed`, where reads of LDS can transpose: the rows, and a way to read them.
    turned: tuple[SharedTile, TransposedTile] | None = None


class Staged(Products):
    def __init__(self, block: Block, streams: Sequence[Stream]) -> None:
        super().__init__(block)
        self._order = self._order_of(self._config.columns)
        self.scores = _in_runs(self._order)
        self._number = index.ZERO
        self._copies = [copy for stream in streams for copy in self._copies_of(stream)]
        fetched = self._fetch(index.ZERO)
        self._held = {stream: self._hold(stream) for stream in streams if stream.held is not None}
        self._stage(fetched)

    @contextmanager
    def step(self, number: Index) -> Iterator[None]:
        self._number = number
        if self._block.steps.high <= 1:
            yield
            return
        upcoming = self._fetch(self._block.after(number))
        self._kernel.intrinsics.keep_order()
        with self._kernel.lds.scope():
            yield
        self._kernel.intrinsics.keep_order()  # or the scores would stay live past the barrier
        self._kernel.barrier()
        self._stage(upcoming)

    def prefetch(self) -> None:
        """LLVM would sink the step's loads to their use."""
        self._kernel.intrinsics.keep_order()

    def compare(self, stream: Stream) -> Tile:
        order, config, one = self._order, self._config, self._comparing(stream)
        staged = (copy.plain for copy in self._copies if copy.stream is stream and copy.plain)
        source = next(staged, None) or self._block.streamed(stream.tensor, self._number)
        slabs = self._compared_width(stream) // self._instruction.slab_k
        # Unrolled, the loads of held rows would be hoisted into registers that are not there.
        unrolled = slabs if config.held == "registers" else math.gcd(slabs, UNROLLED_SLABS)
        zeros = Tile.full(self._kernel, _flat(order.c), 0, "f32")
        columns = self._slabs(source, order.b, order.tiled.b, one)
        tiled = replace(order.tiled, instruction=one)
        sums = self._multiply(self._held[stream], columns, zeros, tiled, slabs, unrolled)
        return to_layout(sums, self.scores)

    def zeros(self, stream: Stream) -> Tile:
        return Tile.full(
            self._kernel, _flat(self._sums_order(self._slice_width(stream)).c), 0, "f32"
        )

    def add(self, weights: Tile, stream: Stream, sums: Tile) -> Tile:
        order = self._sums_order(self._slice_width(stream))
        copy = [copy for copy in self._copies if copy.stream is stream][-1]
        shared = copy.turned[1] if copy.turned else copy.transposed
        assert shared is not None
        slabs = self._config.columns // self._instruction.slab_k
        rows, columns = self._weights(weights), self._slabs(shared, order.b, order.tiled.b)
        return self._multiply(rows, columns, sums, order.tiled, slabs, slabs)

    def for_epilogue(self, sums: Tile) -> Tile:
        return to_layout(sums, _in_runs(self._sums_order(sums.layout.shape[1])))

    def _comparing(self, stream: Stream) -> Instruction:
        """FP16 ALT leaves the scores in f16, or they would not fit the forward pass's sums."""
        element = element_of(stream.tensor)
        is_alt = element != self._instruction.element and not stream.of_gradient
        return self._kernel.chip.instructions[element] if is_alt else self._instruction

    def _order_of(self, columns: int) -> ColumnOrder:
        """One that leaves each lane runs of scores which are whole fragments of an operand."""
        config, one = self._config, self._instruction
        run = ACCESS_BYTES // one.element_bytes if one.is_matrix else _VECTOR_RUN
        return ColumnOrder(TiledMma(one, config.rows, columns, config.waves, 1), run)

    def _sums_order(self, width: int) -> ColumnOrder:
        """With longer runs than an MFMA's own, a transposing read would use half of the banks."""
        order = self._order_of(width)
        return replace(order, wanted=1) if self._reads_transpose(width) else order

    def _reads_transpose(self, width: int) -> bool:
        is_16_bit = self._instruction.is_matrix and self._instruction.element_bytes == 2
        return self._kernel.chip.has_direct_loads and is_16_bit and width.bit_count() == 1

    def _multiply(
        self, a: Slabs, b: Slabs, sums: Tile, tiled: TiledMma, slabs: int, unrolled: int
    ) -> Tile:
        if not self._instruction.is_matrix:  # one slab is already hundreds of instructions
            unrolled = 1
        with self._kernel.loop(slabs // unrolled, sums.fragments) as loop:
            accumulator = Accumulator(self._kernel, tiled.c, loop.carried, tiled)
            for number in range(unrolled):
                slab = loop.step * unrolled + number
                accumulator = mma(a(slab), b(slab), accumulator)
            loop.carried = accumulator.fragments
        return sums.holding(loop.carried)

    def _slabs(
        self,
        source: SharedTile | TransposedTile | GlobalTile,
        read_as: Layout,
        used_as: Layout,
        instruction: Instruction | None = None,
    ) -> Slabs:
        def slab(number: Index) -> Tile:
            loaded = source.window(0, number * self._instruction.slab_k).load(read_as)
            return Tile(
                self._kernel,
                used_as,
                _converted(loaded, instruction or self._instruction).fragments,
            )

        return slab

    def _hold(self, stream: Stream) -> Slabs:
        rows, a = self._block.held(stream.held), self._order.tiled.a
        shape, one = (self._config.rows, self._compared_width(stream)), self._comparing(stream)
        if self._config.held == "global":
            return self._slabs(rows, a, a, one)
        if self._config.held == "lds":
            shared = self._allocate(shape, a, one)
            shared.store(_converted(rows.load(self._by_rows(*shape)), one))
            return self._slabs(shared, a, a, one)
        numbers = map(index.constant, range(shape[1] // self._instruction.slab_k))
        return {number: self._slabs(rows, a, a, one)(number) for number in numbers}.__getitem__

    def _weights(self, weights: Tile) -> Slabs:
        kernel, a = self._kernel, self._order.tiled.a
        weights = weights.map(lambda values: values.astype(self._instruction.element))
        if not self._instruction.is_matrix:  # each lane needs those of eight
            shared = self._allocate(weights.layout.shape, a, self._instruction)
            shared.store(weights)
            kernel.barrier()
            return self._slabs(shared, a, a)
        fragments = list(weights.fragments)
        if a.copies > 1:
            fragments = list(map(self._in_both_halves, fragments))
        slabs = len(fragments) // a.fragment_count
        return {
            index.constant(n): Tile(kernel, a, fragments[n::slabs]) for n in range(slabs)
        }.__getitem__

    def _in_both_halves(self, run: Value) -> Value:
        """gfx11's half-waves each have half of a row's results, and each need all of an operand."""
        half, words = self._kernel.chip.wave_size // 2, run.bitcast("i32")
        others = self._kernel.intrinsics.shuffle_xor(words, half)
        upper = self._kernel.emit(self._kernel.thread // half % 2).differs(0)
        return concat([where(upper, others, words), where(upper, words, others)]).bitcast(
            run.element
        )

    def _copies_of(self, stream: Stream) -> Iterator[_Copy]:
        """Rows that are needed both ways are fetched once, if both are of the same columns."""
        rows, plain = self._config.columns, None
        whole, part = self._compared_width(stream), self._slice_width(stream)
        if stream.held is not None and self._config.staged:
            plain = self._allocate((rows, whole), self._order.b, self._comparing(stream))
        if plain and not (stream.summed and part == whole and self._config.slices == 1):
            yield _Copy(stream, index.ZERO, self._by_rows(rows, whole), plain, None)
            plain = None
        if stream.summed and self._reads_transpose(part):
            first, turned = self._block.slice * part, self._allocate_turned(rows, part)
            yield _Copy(stream, first, self._by_rows(rows, part), plain, None, turned)
        elif stream.summed:
            shared = self._allocate(
                (part, rows), self._order_of(part).b, self._instruction, transposed=True
            )
            yield _Copy(
                stream, self._block.slice * part, self._by_blocks(rows, part), plain, shared
            )

    def _fetch(self, step: Index) -> list[Tile]:
        sources = (self._block.streamed(copy.stream.tensor, step) for copy in self._copies)
        pairs = zip(sources, self._copies, strict=True)
        return [source.window(0, copy.first).load(copy.layout) for source, copy in pairs]

    def _stage(self, fetched: Sequence[Tile]) -> None:
        # Spare threads write their copies too, which costs less than a branch.
        for copy, tile in zip(self._copies, fetched, strict=True):
            if copy.plain:
                copy.plain.store(
                    _converted(tile, self._comparing(copy.stream)), where=lambda place: ()
                )
            if copy.turned:
                copy.turned[0].store(_converted(tile, self._instruction), where=lambda place: ())
            if copy.transposed:
                tile = _converted(tile, self._instruction)
                by_columns = to_layout(tile, replace(tile.layout, vector=tile.layout.vector[::-1]))
                copy.transposed.store(by_columns.transposed, where=lambda place: ())
        self._kernel.barrier()

    def _by_rows(self, rows: int, width: int) -> Layout:
        chunk = ACCESS_BYTES // self._instruction.element_bytes
        runs = (ROW(rows), K(width // chunk, chunk))
        return Layout((rows, width), runs, (K(chunk),), dealt_to=self._kernel.threads)

    def _by_blocks(self, rows: int, width: int) -> Layout:
        """A thread takes a load from each of a few rows, and can transpose them."""
        size, threads = self._instruction.element_bytes, self._kernel.threads
        chunk = ACCESS_BYTES // size
        share = max(rows * width // chunk // threads, 4 // size)
        run = min(chunk, 1 << share.bit_length() - 1)
        blocks = (ROW(rows // chunk, chunk), K(width // chunk, chunk), ROW(chunk // run, run))
        return Layout((rows, width), blocks, (ROW(run), K(chunk)), dealt_to=threads)

    def _allocate(
        self,
        shape: Sequence[int],
        read_as: Layout,
        instruction: Instruction,
        transposed: bool = False,
    ) -> SharedTile:
        kernel, size = self._kernel, self._instruction.element_bytes
        first_wave = points(read_as.threads, 2)[: kernel.chip.wave_size]
        reads = tuple((row, k * size) for row, k in first_wave)
        apart = ACCESS_BYTES // size if transposed else 0
        banks, row_bytes = kernel.chip.banks, shape[1] * size
        pitch: Pitch | Swizzle = pitch_for(banks, row_bytes, reads, written_apart=apart)
        nbytes = pitch.address(shape[0], 0)
        conflicts = banks.cycles([pitch.address(*read) for read in reads]) > 1
        if conflicts and not transposed and row_bytes.bit_count() == 1:
            # A swizzle takes a few more registers.
            pitch, nbytes = swizzle_for(banks, row_bytes, WaveAccess(reads)), shape[0] * row_bytes
        start = kernel.lds.allocate(nbytes)
        element = instruction.element
        return SharedTile(kernel, element, lambda row, k: pitch.address(row, k * size) + start)

    def _allocate_turned(self, rows: int, width: int) -> tuple[SharedTile, TransposedTile]:
        kernel, element, size = (
            self._kernel,
            self._instruction.element,
            self._instruction.element_bytes,
        )
        read = TransposedTile.first_read(self._sums_order(width).b, kernel.chip.wave_size)
        swizzle = swizzle_for(kernel.chip.banks, width * size, read)
        start = kernel.lds.allocate(rows * width * size)
        shared = SharedTile(
            kernel, element, lambda row, at: swizzle.address(row, at * size) + start
        )
        return shared, TransposedTile(kernel, element, lambda at, row: shared.address(row, at))


def _converted(tile: Tile, instruction: Instruction) -> Tile:
    return tile.map(lambda values: as_operand(values, instruction))


def _flat(accumulator: Layout) -> Layout:
    """Without the axis for parts of K."""
    return replace(accumulator, shape=accumulator.shape[:2])


def _in_runs(order: ColumnOrder) -> Layout:
    return _flat(order.c).with_vector(N(order.run_length))
