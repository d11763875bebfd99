"""Hopper's products: asynchronous copies into a ring of LDS stages, and wgmma out of it.

A tile lies in LDS once, and wgmma reads it either way round. Weights stay in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mlir.dialects import llvm, nvvm

from rockfuse.hardware.instructions import ROW, K, N
from rockfuse.hardware.layouts import Layout
from rockfuse.hardware.memory import ACCESS_BYTES, Swizzle
from rockfuse.hardware.tiled_mma import ColumnOrder, TiledMma
from rockfuse.lowering.analysis import access
from rockfuse.lowering.emit.intrinsics import nvidia
from rockfuse.lowering.emit.intrinsics.portable import address
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles import GlobalTile, Tile, places, to_layout
from rockfuse.lowering.emit.values import Value, type_of
from rockfuse.lowering.kernels.attention.block import Block
from rockfuse.lowering.kernels.attention.products.interface import Products, Stream
from rockfuse.tiling.attention import PANEL
from rockfuse_dialects import index, rock
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div

_ELEMENT_BYTES, _K = 2, 16
_LINE_BYTES, _CHUNK = PANEL * _ELEMENT_BYTES, ACCESS_BYTES // _ELEMENT_BYTES
_SWIZZLE = Swizzle(_LINE_BYTES, key=(0, 1, 2))


@dataclass(frozen=True)
class _Panels:
    """A tile in LDS from `start` on, as one panel after another."""

    kernel: KernelBuilder
    start: Index
    rows: int

    @property
    def panel_bytes(self) -> int:
        return self.rows * _LINE_BYTES

    def fill(self, source: GlobalTile, width: int) -> None:
        kernel, buffer = self.kernel, source.buffers[rock.split_view(source.tensor)[0]]
        for first in range(0, width, PANEL):
            runs = (ROW(self.rows), K(PANEL // _CHUNK, _CHUNK))
            layout = Layout((self.rows, PANEL), runs, (K(_CHUNK),), dealt_to=kernel.threads)
            for place in places(kernel, layout):
                row, column = place.first
                with kernel.when(kernel.test([*place.owned, width - 1 - first - column])):
                    at, inside, _ = source.locate((row, first + column))
                    read = access.stored_access(source.tensor, at)
                    within = _SWIZZLE.address(row, column * _ELEMENT_BYTES)
                    target = kernel.lds.pointer(self.from_column(first).start + within)
                    valid = kernel.test(read.guards + inside)
                    pointer = address(kernel, buffer, read)
                    nvidia.copy_async(target, pointer, _CHUNK * _ELEMENT_BYTES, valid)

    def from_column(self, column: Index | int) -> _Panels:
        return replace(self, start=self.start + column // PANEL * self.panel_bytes)

    def along_rows(self, width: int, first_row: Index = index.ZERO) -> list[Value]:
        """A descriptor for each instruction of a product whose K runs along the rows."""
        ks = range(0, width, _K)
        offsets = [k // PANEL * self.panel_bytes + k % PANEL * _ELEMENT_BYTES for k in ks]
        return self._descriptors(self.start + first_row * _LINE_BYTES, offsets, ACCESS_BYTES)

    def across_rows(self) -> list[Value]:
        offsets = [k * _LINE_BYTES for k in range(0, self.rows, _K)]
        return self._descriptors(self.start, offsets, self.panel_bytes)

    def _descriptors(self, start: Index, offsets: Sequence[int], leading: int) -> list[Value]:
        """Their fields count 16 bytes: the address, the panels' stride, and that of eight lines."""
        address = Value(llvm.ptrtoint(type_of("i32"), self.kernel.lds.pointer(start)), "i32")
        first, swizzled = address.shift_right_unsigned(4), 8 * _LINE_BYTES // 16 << 32 | 1 << 62
        return [
            (first + (offset // 16 + (leading // 16 << 16))).astype("i64", unsigned=True) | swizzled
            for offset in offsets
        ]


class Wgmma(Products):
    def __init__(self, block: Block, streams: Sequence[Stream]) -> None:
        super().__init__(block)
        kernel, config = self._kernel, self._config
        self.scores, self._number = self._accumulator(config.columns), index.ZERO
        self._slots, self._ahead = min(config.stages, max(block.steps.high, 1)), config.stages - 1
        self._rings = {stream: self._ring(stream) for stream in streams}
        self._warpgroup = index.ZERO
        if config.waves > 1:  # descriptors must be known to be uniform
            own = kernel.emit(kernel.thread // self._instruction.c.thread_count)
            self._warpgroup = kernel.as_index(nvidia.from_first_lane(own), config.waves)
        self._held = {stream: self._hold(stream) for stream in streams if stream.held is not None}
        for step in range(self._ahead):
            self._copy(index.constant(step))

    @contextmanager
    def step(self, number: Index) -> Iterator[None]:
        self._number = number
        nvvm.CpAsyncWaitGroupOp(self._ahead - 1)
        nvvm.FenceProxyOp(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
        self._kernel.barrier()
        yield

    def prefetch(self) -> None:
        self._copy(self._number + self._ahead)

    def compare(self, stream: Stream) -> Tile:
        held, width = self._held[stream], self._compared_width(stream)
        first_row = self._warpgroup * self._instruction.m
        a = held.along_rows(width, first_row)
        b = self._slot(stream, self._number).along_rows(width)
        sums = nvidia.wgmma(self._instruction, self._config.columns, a, b, None, transposed=False)
        return Tile.of_vector(self._kernel, self.scores, sums)

    def zeros(self, stream: Stream) -> Tile:
        return Tile.full(self._kernel, self._accumulator(self._slice_width(stream)), 0, "f32")

    def add(self, weights: Tile, stream: Stream, sums: Tile) -> Tile:
        width, panels = self._slice_width(stream), self._slot(stream, self._number)
        if stream.held is not None:  # then LDS has all the columns
            panels = panels.from_column(self._block.slice * width)
        # An instruction's first operand lies as two of its accumulators do.
        narrow = weights.map(lambda values: values.astype(self._instruction.element))
        a, b = narrow.vector.split(2 * narrow.layout.width), panels.across_rows()
        added = nvidia.wgmma(self._instruction, width, a, b, sums.vector, transposed=True)
        return Tile.of_vector(self._kernel, sums.layout, added)

    def wait(self, tiles: Sequence[Tile], pending: int = 0) -> list[Tile]:
        ready = nvidia.wait_for_wgmma([tile.vector for tile in tiles], pending)
        return [
            Tile.of_vector(self._kernel, tile.layout, it)
            for tile, it in zip(tiles, ready, strict=True)
        ]

    def for_epilogue(self, sums: Tile) -> Tile:
        order = ColumnOrder(self._tiled(sums.layout.shape[1]), _CHUNK)
        return to_layout(
            sums, replace(order.c, shape=sums.layout.shape).with_vector(N(order.run_length))
        )

    def _tiled(self, columns: int) -> TiledMma:
        return TiledMma(self._instruction, self._config.rows, columns, self._config.waves, 1)

    def _accumulator(self, columns: int) -> Layout:
        return replace(self._tiled(columns).c, shape=(self._config.rows, columns))

    def _hold(self, stream: Stream) -> _Panels:
        """In LDS. ptxas 13.0 overwrites an operand in registers that a loop does not change."""
        width = self._compared_width(stream)
        panels = self._allocate(self._config.rows, width)
        panels.fill(self._block.held(stream.held), width)
        return panels

    def _ring(self, stream: Stream) -> tuple[_Panels, int]:
        """Its first slot, and the bytes from one to the next."""
        width = self._slice_width(stream) if stream.summed else 0
        if stream.held is not None:
            width = max(width * self._config.slices, self._compared_width(stream))
        slots = [self._allocate(self._config.columns, width) for _ in range(self._slots)]
        return slots[0], ceil_div(width, PANEL) * slots[0].panel_bytes

    def _allocate(self, rows: int, width: int) -> _Panels:
        start = self._kernel.lds.allocate(ceil_div(width, PANEL) * rows * _LINE_BYTES)
        assert start % (8 * _LINE_BYTES) == 0
        return _Panels(self._kernel, index.constant(start), rows)

    def _slot(self, stream: Stream, step: Index) -> _Panels:
        first, stride = self._rings[stream]
        return replace(first, start=first.start + step % self._slots * stride)

    def _copy(self, step: Index) -> None:
        kernel, block = self._kernel, self._block
        if (exists := block.steps - 1 - step).high >= 0:
            with kernel.when(kernel.test([exists])):
                for stream in self._rings:
                    first, width = index.ZERO, self._compared_width(stream)
                    if stream.held is None:
                        width = self._slice_width(stream)
                        first = block.slice * width
                    source = block.streamed(stream.tensor, step).window(0, first)
                    self._slot(stream, step).fill(source, width)
        nvvm.CpAsyncCommitGroupOp()
