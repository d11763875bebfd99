"""A workgroup's product of its vector with its weights. The sums reach the cell through LDS."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rockfuse.hardware.layouts import Digit, Layout, packed
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.hardware.tiled_mma import TiledMma
from rockfuse.lowering.emit.tiles import (
    Accumulator,
    GlobalTile,
    SharedTile,
    Tile,
    as_operand,
    mma,
    places,
)
from rockfuse.lowering.emit.values import Value, constant
from rockfuse.lowering.kernels.gemm.main_loops import multiply_block
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.lowering.kernels.rnn.vectors import InLds, InMemory
from rockfuse.tiling.configs import GemmConfig
from rockfuse.tiling.recurrence import LOADS_AHEAD, Share, WeightPlacement
from rockfuse_dialects import index
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.index import Index

T = TypeVar("T")
# What a kernel that is short of registers may load between two scheduling barriers.
_FENCED_FRAGMENTS = 16


class Product:
    """`sums` is (sample, row of the weights, part of K), from the byte `start` of LDS on."""

    def __init__(self, group: Workgroup, share: Share, start: int) -> None:
        self._group, self._share = group, share
        strides = (4 * share.sum_stride, 4, 4 * share.sum_stride * group.config.block_b)
        self._sums = SharedTile(
            group.kernel, "f32", lambda *at: index.weighted_sum(at, strides, start)
        )

    def gates(self) -> list[Value]:
        """Each in the cell's layout, and added up over the waves that shared K."""
        layout, gates = self._group.layout(self._share.product.units), []
        for gate in range(self._share.product.gates):
            first, *others = (
                self._sums.window(0, gate * layout.shape[1], part).load(layout)
                for part in range(self._share.waves_k)
            )
            gates.append(first.map(lambda total, *parts: sum(parts, total), *others).vector)
        return gates


class Streamed(Product):
    """The GEMM's own main loop, which loads the weights anew. The sums then take its LDS."""

    def __init__(
        self, group: Workgroup, share: Share, start: int, weights: GlobalTile, vector: InMemory
    ) -> None:
        super().__init__(group, share, start)
        self._weights, self._vector = weights, vector

    def multiply(self, step: Index) -> None:
        kernel, share = self._group.kernel, self._share
        operands = (self._weights, self._vector.at(step), index.constant(share.product.k))
        config = GemmConfig(*self._group.config.gemm)
        with kernel.lds.scope():
            by_row = multiply_block(BlockProduct(kernel, *operands, config, share.precision, 1))
        kernel.barrier()
        sums = self._sums.address
        SharedTile(kernel, "f32", lambda row, sample, part: sums(sample, row, part)).store(by_row)


class Stationary(Product):
    """Loads the weights once, as the fragments that each lane will supply at every step.

    The first fragments stay in registers and the next in LDS. Each step loads the rest.
    """

    def __init__(
        self,
        group: Workgroup,
        share: Share,
        start: int,
        weights: GlobalTile,
        vector: InLds | InMemory,
        placement: WeightPlacement,
    ) -> None:
        super().__init__(group, share, start)
        self._weights, self._vector = weights, vector
        kernel, instruction = group.kernel, share.instruction
        samples, part_k = min(group.config.block_b, instruction.m), share.padded_k // share.waves_k
        self._tiled = TiledMma(
            instruction, samples, share.rows, 1, share.waves_n, share.waves_k, part_k
        )
        self._places = places(kernel, self._tiled.b)
        self._by_holder = _by_holder(self._tiled.b, ACCESS_BYTES // share.element_bytes)

        self._held = [self._widened(self._load(number)) for number in range(placement.registers)]
        self._shared = {}
        for number in range(placement.registers, placement.registers + placement.lds):
            shared = SharedTile.allocate(kernel, instruction.element, self._by_holder.shape)
            shared.store(Tile(kernel, self._by_holder, [self._load(number)]), where=lambda _: ())
            self._shared[number] = shared

    def multiply(self, step: Index, addend: Stationary | None = None) -> None:
        """The product of `addend`, which has the same rows, goes into the same accumulators."""
        zeros = Accumulator.zeros(self._group.kernel, self._tiled)
        sums = dict.fromkeys(range(0, self._group.config.block_b, self._tiled.m), zeros.fragments)
        for term in filter(None, (self, addend)):
            term._accumulate(step, sums)
        for sample, fragments in sums.items():
            self._sums.window(sample, 0, 0).store(zeros.holding(fragments))

    def _accumulate(self, step: Index, sums: dict[int, Sequence[Value]]) -> None:
        kernel, tiled = self._group.kernel, self._tiled
        operands = _ahead(self._operands(step), self._lookahead())
        fenced = max(_FENCED_FRAGMENTS // (1 + self._share.tiles_n), 1)
        for count, (sample, vector, weights) in enumerate(operands, 1):
            so_far = Accumulator(kernel, tiled.c, sums[sample], tiled)
            sums[sample] = mma(vector, weights, so_far).fragments
            if self._is_short_of_registers and count % fenced == 0:
                kernel.intrinsics.keep_order()

    @property
    def _is_short_of_registers(self) -> bool:
        """An FP16 ALT twin that spilled until it held no weights. It converts each that it loads,
        and LLVM's scheduler would start on those long before their products.
        """
        converts = element_of(self._weights.tensor) != self._share.instruction.element
        return converts and not self._held

    def _operands(self, step: Index) -> Iterator[tuple[int, Tile, Tile]]:
        """For each slab and each instruction's worth of samples, the vector and the weights."""
        share, tiled = self._share, self._tiled
        for slab in range(share.slabs):
            numbers = range(slab * share.tiles_n, (slab + 1) * share.tiles_n)
            k = self._start_of(slab)
            fragments = [self._fragment(number, k) for number in numbers]
            weights = Tile(self._group.kernel, tiled.b, fragments)
            for sample in range(0, self._group.config.block_b, tiled.m):
                yield sample, self._vector.load(step, sample, k, tiled.a), weights

    def _lookahead(self) -> int:
        loads = self._tiled.a.width * self._share.element_bytes // ACCESS_BYTES
        in_turn = isinstance(self._vector, InLds) or self._is_short_of_registers
        return 0 if in_turn else LOADS_AHEAD // loads - 1

    def _start_of(self, slab: int) -> Index:
        """Its first K, for the loads of a step.

        LLVM adds a constant to the lane's offset ahead of the loop, which takes a register for each
        load. What seems to change in the loop goes in the instruction's scalar offset instead.
        """
        kernel, slab_k = self._group.kernel, self._share.instruction.slab_k
        if slab and kernel.intrinsics.has_scalar_offsets and isinstance(self._vector, InMemory):
            return kernel.as_index(constant(slab, "i32"), slab + 1) * slab_k
        return index.constant(slab * slab_k)

    def _fragment(self, number: int, k: Index) -> Value:
        if number < len(self._held):
            return self._held[number]
        if shared := self._shared.get(number):
            return self._widened(shared.load(self._by_holder).vector)
        return self._widened(self._load(number, k))

    def _load(self, number: int, k: Index | None = None) -> Value:
        instruction, (slab, tile) = self._share.instruction, divmod(number, self._share.tiles_n)
        window = self._weights.window(slab * instruction.slab_k if k is None else k)
        return as_operand(window.fragment(self._places[tile]), instruction)

    def _widened(self, fragment: Value) -> Value:
        """Once, where `mma` would do it for each use."""
        return fragment.astype(self._share.instruction.register_type)


def _by_holder(layout: Layout, run: int) -> Layout:
    """One fragment as (run, holder, element), in which lanes' reads never conflict."""
    holders = tuple(d if d.axis is None else d._replace(axis=1) for d in layout.threads)
    shape = (layout.width // run, layout.thread_count // layout.copies, run)
    return Layout(shape, packed(holders, 1, 1), (Digit(0, shape[0]), Digit(2, run)))


def _ahead(items: Iterator[T], distance: int) -> Iterator[T]:
    """Draws items early. Drawing one emits its loads, so those are in flight before their use."""
    queue = deque(itertools.islice(items, distance))
    for item in items:
        queue.append(item)
        yield queue.popleft()
    yield from queue
