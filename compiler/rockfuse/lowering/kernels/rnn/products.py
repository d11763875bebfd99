"""A workgroup's product of its vector with its weights. The sums end up in LDS, by sample."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TypeVar

from mlir import ir

from rockfuse.lowering.analysis.access import ThreadTile
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.values import Value, concat, constant
from rockfuse.lowering.kernels.gemm.main_loops import multiply_block
from rockfuse.lowering.kernels.gemm.main_loops.staged import as_operand
from rockfuse.lowering.kernels.gemm.product import BlockProduct, Operand
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.lowering.kernels.rnn.vectors import InLds, InMemory, within_depth
from rockfuse.tiling.configs import ACCESS_BYTES, GemmConfig
from rockfuse.tiling.recurrence import LOADS_AHEAD, Share, WeightPlacement
from rockfuse_dialects import index
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div

Buffers = Mapping[ir.Value, Buffer]
T = TypeVar("T")


def read_sums(group: Workgroup, share: Share) -> list[Value]:
    """Each gate's vector, added up over the waves that shared the depth."""
    width = share.product.units

    def total(sample: Index, row: Index, length: int) -> Value:
        places = (_address(share, index.constant(it), sample, row) for it in range(share.waves_k))
        first, *others = (group.kernel.lds.load(it, "f32", length) for it in places)
        return sum(others, first)

    return [
        concat(
            [
                total(it.sample, it.unit + gate * group.config.units(width), it.thread_tile.size)
                for it in group.runs(width)
            ]
        )
        for gate in range(share.product.gates)
    ]


def _address(share: Share, part: Index, sample: Index, row: Index) -> Index:
    """The sums lie at the start of LDS."""
    return ((part * share.config.block_b + sample) * share.sum_stride + row) * 4


class Streamed:
    """The GEMM's own main loop, which loads the weights anew."""

    def __init__(
        self, group: Workgroup, share: Share, buffers: Buffers, weights: ir.Value, vector: InMemory
    ) -> None:
        self._group, self._share, self._buffers = group, share, buffers
        self._weights, self._vector = weights, vector

    def multiply(self, step: Index) -> None:
        group, share, kernel = self._group, self._share, self._group.kernel
        tiles, depth = GemmConfig(*group.config.gemm), index.constant(share.product.depth)
        rows = (self._weights, group.direction, group.slice * tiles.block_m, tiles.block_m)
        samples = (
            self._vector.tensor,
            self._vector.copy_of(step),
            group.first_sample,
            tiles.block_n,
        )
        a, b = (Operand(kernel, self._buffers, *it, depth) for it in (rows, samples))
        steps = index.constant(ceil_div(share.product.depth, tiles.block_k))
        with kernel.lds.scope():
            results = list(
                multiply_block(BlockProduct(kernel, a, b, steps, tiles, share.precision, 1))
            )
        kernel.barrier()  # the sums take the tiles' place
        for sums in results:
            for point, value in zip(sums.thread_tile.points(), sums.values.split(1), strict=True):
                row, sample = (it.substitute(sums.thread_tile.at(point)) for it in (sums.m, sums.n))
                kernel.lds.store(value, _address(share, index.ZERO, sample, row))


class Stationary:
    """Loads the weights once, as the fragments that each lane will supply at every step."""

    def __init__(
        self,
        group: Workgroup,
        share: Share,
        buffers: Buffers,
        weights: ir.Value,
        vector: InLds | InMemory,
        placement: WeightPlacement,
    ) -> None:
        self._group, self._share, self._buffers = group, share, buffers
        self._weights, self._vector, self._placement = weights, vector, placement
        kernel, self._lanes = group.kernel, share.instruction.lanes
        lanes, lane = self._lanes, kernel.thread % kernel.chip.wave_size
        self._wave = kernel.thread // kernel.chip.wave_size
        self._part = self._wave // share.waves_n
        self._first_column = self._wave % share.waves_n * (share.tiles_n * lanes.columns)
        if lanes.paired:
            self._row, self._lane_group = lane // lanes.groups, lane % lanes.groups
        else:
            self._row, self._lane_group = lane % lanes.rows, lane // lanes.rows
        self._column = self._row % lanes.columns if lanes.exchanges else self._lane_group
        self._rows = (0, lanes.rows // 2) if lanes.paired else (0,)
        # On gfx11 the upper half-wave repeats the lower one's fragments.
        self._distinct = lanes.columns * share.slab_depth // share.lane_depth
        self._slot = self._wave * self._distinct + lane % self._distinct

        self._start = kernel.lds.allocate(placement.lds * share.fragment_bytes)
        self._held = [self._as_factor(self._load(it)) for it in range(placement.registers)]
        for number in range(placement.registers, placement.registers + placement.lds):
            chunks = self._load(number).split(ACCESS_BYTES // share.element_bytes)
            for chunk, address in zip(chunks, self._addresses(number), strict=True):
                kernel.lds.store(chunk, address)

    def multiply(self, step: Index) -> None:
        share, kernel = self._share, self._group.kernel
        zero = constant(0, "f32", self._lanes.elements * len(self._rows))
        sums = [[zero] * share.tiles_n for _ in range(share.tiles_m)]
        for tile, vector, weights in _ahead(self._operands(step), self._lookahead()):
            pieces = [self._as_factor(it).split(share.instruction.lane_depth) for it in vector]
            for k, j in itertools.product(range(len(pieces[0])), range(share.tiles_n)):
                a = concat([it[k] for it in pieces])
                sums[tile][j] = kernel.intrinsics.multiply(
                    share.precision, a, weights[j][k], sums[tile][j]
                )
        for tile, own in enumerate(sums):
            for number, offset in enumerate(self._rows):
                sample = self._row + tile * self._lanes.rows + offset
                with kernel.when(kernel.test([share.config.block_b - 1 - sample])):
                    for j, values in enumerate(own):
                        self._store(sample, j, values.split(self._lanes.elements)[number])

    def _operands(self, step: Index) -> Iterator[tuple[int, list[Value], list[list[Value]]]]:
        """For each slab and tile of samples, the lane's fragments of the vector and weights."""
        share = self._share
        for slab in range(share.slabs):
            numbers = range(slab * share.tiles_n, (slab + 1) * share.tiles_n)
            weights = [self._fragment(it).split(share.instruction.lane_depth) for it in numbers]
            for tile in range(share.tiles_m):
                samples = (
                    (self._row + tile * self._lanes.rows + it) % share.config.block_b
                    for it in self._rows
                )
                yield (
                    tile,
                    [self._vector.fragment(step, it, self._k(slab)) for it in samples],
                    weights,
                )

    def _lookahead(self) -> int:
        loads = len(self._rows) * self._share.lane_depth * self._share.element_bytes // ACCESS_BYTES
        return 0 if isinstance(self._vector, InLds) else LOADS_AHEAD // loads - 1

    def _store(self, sample: Index, tile: int, values: Value) -> None:
        lanes, share = self._lanes, self._share
        first = self._first_column + tile * lanes.columns + self._lane_group * lanes.group_step
        length = min(lanes.elements, 4) if lanes.element_step == 1 else 1
        for number, part in enumerate(values.split(length)):
            row = first + number * length * lanes.element_step
            self._group.kernel.lds.store(part, _address(share, self._part, sample, row))

    def _k(self, slab: int) -> Index:
        share = self._share
        own = self._lane_group * share.lane_depth if self._lanes.splits_k else 0
        return (self._part * share.slabs + slab) * share.slab_depth + own

    def _fragment(self, number: int) -> Value:
        if number < len(self._held):
            return self._held[number]
        if number >= len(self._held) + self._placement.lds:
            return self._as_factor(self._load(number))
        share, kernel = self._share, self._group.kernel
        width = ACCESS_BYTES // share.element_bytes
        return self._as_factor(
            concat([kernel.lds.load(it, share.precision, width) for it in self._addresses(number)])
        )

    def _load(self, number: int) -> Value:
        group, share, thread_tile = self._group, self._share, ThreadTile((self._share.lane_depth,))
        slab, tile = divmod(number, share.tiles_n)
        row = (
            group.slice * share.rows
            + self._first_column
            + tile * self._lanes.columns
            + self._column
        )
        at = (group.direction, row, self._k(slab) + thread_tile.offsets[0])
        loaded = Tensors(group.kernel, self._buffers, thread_tile).read(
            self._weights, at, 0.0, within_depth(share, at[2])
        )
        return as_operand(loaded.astype(element_of(self._weights)), share.precision)

    def _addresses(self, number: int) -> list[Index]:
        share = self._share
        chunks = share.lane_depth * share.element_bytes // ACCESS_BYTES
        first = (
            self._slot * ACCESS_BYTES
            + self._start
            + (number - self._placement.registers) * share.fragment_bytes
        )
        return [first + chunk * (share.fragment_bytes // chunks) for chunk in range(chunks)]

    def _as_factor(self, values: Value) -> Value:
        return values.astype("f32") if self._share.instruction.family == "fma" else values


def _ahead(items: Iterator[T], distance: int) -> Iterator[T]:
    """Draws items early. Drawing one emits its loads, so those are in flight before their use."""
    queue = deque(itertools.islice(items, distance))
    for item in items:
        queue.append(item)
        yield queue.popleft()
    yield from queue
