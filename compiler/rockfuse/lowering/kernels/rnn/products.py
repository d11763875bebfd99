"""A workgroup's product of its vector with its weights."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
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
from rockfuse.lowering.emit.tiles.mma import operand_picks
from rockfuse.lowering.emit.values import Value, constant, where
from rockfuse.lowering.kernels.gemm.main_loops import multiply_block
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.rnn.sums import Accumulators, ThroughLds
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.lowering.kernels.rnn.vectors import InLds, InMemory, InSlabs
from rockfuse.tiling.configs import GemmConfig
from rockfuse.tiling.recurrence import LOADS_AHEAD, Share, WeightPlacement
from rockfuse_dialects import index
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div

T = TypeVar("T")
# Gives the vector's slab from a sample and a K on.
Load = Callable[[int, Index], Tile]
# What a kernel that is short of registers may load between two scheduling barriers.
_FENCED_FRAGMENTS = 16
# Fragments of weights in flight. Unbounded, a kernel that held fewer would only spill more.
_STREAMED_AHEAD = 8


@dataclass(frozen=True)
class _Mirrored(GlobalTile):
    """Where `backwards` holds, a main loop finds its `count` blocks of K in reverse order.

    A block past those is one of them again, which the loop may load but must not multiply.
    """

    backwards: Value = field(kw_only=True)
    block_k: int = field(kw_only=True)
    count: int = field(kw_only=True)

    def window(self, *offsets: Index | int) -> GlobalTile:
        (k,), kernel = offsets, self.kernel
        number = kernel.emit((index.ZERO + k) // self.block_k, "i32").minimum(self.count - 1)
        block = kernel.as_index(where(self.backwards, self.count - 1 - number, number), self.count)
        plain = GlobalTile(kernel, self.buffers, self.tensor, self.origin)
        return plain.window(block * self.block_k)


class Streamed:
    """The GEMM's own main loop, which loads the weights anew. The sums then take its LDS.

    Odd steps go through K backwards, so that each starts with the weights that a cache still has.
    """

    def __init__(
        self,
        group: Workgroup,
        share: Share,
        sums: ThroughLds,
        weights: GlobalTile,
        vector: InMemory,
    ) -> None:
        self._group, self._share, self.sums = group, share, sums
        self._weights, self.vector = weights, vector

    def multiply(self, step: Index) -> None:
        kernel, share = self._group.kernel, self._share
        vector = self.vector.at(step).window(self._group.part_of_k * share.padded_k)
        config, k = GemmConfig(*share.config.gemm), min(share.product.k, share.padded_k)
        is_odd, count = kernel.emit(step % 2).differs(0), ceil_div(k, config.block_k)
        a, b = (
            _Mirrored(**vars(tile), backwards=is_odd, block_k=config.block_k, count=count)
            for tile in (self._weights, vector)
        )
        with kernel.lds.scope():
            product = BlockProduct(kernel, a, b, index.constant(k), config, share.precision, 1)
            by_row = multiply_block(product)
        kernel.barrier()
        sums = self.sums.shared.address
        SharedTile(kernel, "f32", lambda row, sample, part: sums(sample, row, part)).store(by_row)


class Stationary:
    """Loads the weights once, as the fragments that each lane will supply at every step.

    The first fragments stay in registers and the next in LDS. Each step loads the rest.
    """

    def __init__(
        self,
        group: Workgroup,
        share: Share,
        sums: ThroughLds,
        weights: GlobalTile,
        vector: InLds | InSlabs,
        placement: WeightPlacement,
    ) -> None:
        self._group, self._share, self.sums = group, share, sums
        self._weights, self.vector = weights, vector
        kernel, instruction = group.kernel, share.instruction
        samples, part_k = min(group.config.block_b, instruction.m), share.padded_k // share.waves_k
        self._tiled = TiledMma(
            instruction, samples, share.rows, 1, share.waves_n, share.waves_k, part_k
        )
        self._places = places(kernel, self._tiled.b)
        self._by_holder = _by_holder(self._tiled.b, ACCESS_BYTES // share.element_bytes)
        # In LDS a fragment lies operand after operand, so that a load needs no moves behind it.
        order = list(itertools.chain(*operand_picks(instruction, instruction.b)))
        self._from_lds = sorted(range(len(order)), key=order.__getitem__)

        self._held = [self._widened(self._load(number)) for number in range(placement.registers)]
        self._is_fenced = placement.fenced or self._is_short_of_registers
        self._shared = {}
        for number in range(placement.registers, placement.registers + placement.lds):
            shared = SharedTile.allocate(kernel, instruction.element, self._by_holder.shape)
            shared.store(
                Tile(kernel, self._by_holder, [self._load(number)[order]]), where=lambda _: ()
            )
            self._shared[number] = shared
            if placement.fenced and len(self._shared) % _STREAMED_AHEAD == 0:
                kernel.intrinsics.keep_order()

    def for_other_samples(self, sums: ThroughLds, vector: InLds) -> Stationary:
        """With the weights that this one holds."""
        twin = copy.copy(self)
        twin.sums, twin.vector = sums, vector
        return twin

    def multiply(self, step: Index, addend: Stationary | None = None) -> None:
        """The product of `addend`, which has the same rows, goes into the same accumulators."""
        zeros = Accumulator.zeros(self._group.kernel, self._tiled)
        sums = dict.fromkeys(range(0, self._group.config.block_b, self._tiled.m), zeros.fragments)
        for term in filter(None, (self, addend)):
            sums = term._add_product(step, sums)
        self.sums.put(sums, self._tiled)

    def _add_product(self, step: Index, sums: Accumulators) -> Accumulators:
        return self._accumulate(partial(self.vector.load, step, layout=self._tiled.a), sums)

    def _accumulate(self, load: Load, sums: Accumulators) -> Accumulators:
        kernel, tiled, sums = self._group.kernel, self._tiled, dict(sums)
        operands = _ahead(self._operands(load), self._lookahead())
        fenced = max(_FENCED_FRAGMENTS // (1 + self._share.tiles_n), 1)
        for count, (sample, vector, weights) in enumerate(operands, 1):
            so_far = Accumulator(kernel, tiled.c, sums[sample], tiled)
            sums[sample] = mma(self._operand(vector), weights, so_far).fragments
            if self._is_fenced and count % fenced == 0:
                kernel.intrinsics.keep_order()
        return sums

    def _operand(self, loaded: Tile) -> Tile:
        """Called for each part of the vector just ahead of its use."""
        return loaded.map(lambda values: as_operand(values, self._share.instruction))

    @property
    def _is_short_of_registers(self) -> bool:
        """An FP16 ALT twin that spilled until it held no weights. It converts each that it loads,
        and LLVM's scheduler would start on those long before their products.
        """
        converts = element_of(self._weights.tensor) != self._share.instruction.element
        return converts and not self._held

    def _operands(self, load: Load) -> Iterator[tuple[int, Tile, Tile]]:
        """For each slab and each instruction's worth of samples, the vector and the weights."""
        share, tiled = self._share, self._tiled
        for slab in self._slab_order():
            numbers = range(slab * share.tiles_n, (slab + 1) * share.tiles_n)
            k = self._start_of(slab)
            fragments = [self._fragment(number, k) for number in numbers]
            weights = Tile(self._group.kernel, tiled.b, fragments)
            for sample in range(0, self._group.config.block_b, tiled.m):
                yield sample, load(sample, k), weights

    def _slab_order(self) -> list[int]:
        """Spreads those in registers, in LDS and in memory evenly, so that their loads overlap."""
        by_place: defaultdict[tuple[bool, bool], list[int]] = defaultdict(list)
        for slab in range(self._share.slabs):
            last = (slab + 1) * self._share.tiles_n - 1
            by_place[last < len(self._held), last in self._shared].append(slab)
        progress = {
            slab: (number + 0.5) / len(slabs)
            for slabs in by_place.values()
            for number, slab in enumerate(slabs)
        }
        return sorted(progress, key=progress.__getitem__)

    def _lookahead(self) -> int:
        """In parts of the vector. The weights that each step loads are in flight along with it."""
        if isinstance(self.vector, InLds) or self._is_short_of_registers:
            return 0
        share = self._share
        loads = self._tiled.a.width * share.element_bytes // ACCESS_BYTES
        streamed = share.fragments - len(self._held) - len(self._shared)
        parts = _STREAMED_AHEAD * share.slabs * share.tiles_m // max(streamed, 1)
        return min(LOADS_AHEAD // loads - 1, parts)

    def _start_of(self, slab: int) -> Index:
        """Its first K, for the loads of a step.

        LLVM adds a constant to the lane's offset ahead of the loop, which takes a register for each
        load. What seems to change in the loop goes in the instruction's scalar offset instead.
        """
        kernel, slab_k = self._group.kernel, self._share.instruction.slab_k
        if slab and kernel.intrinsics.has_scalar_offsets and isinstance(self.vector, InSlabs):
            return kernel.as_index(constant(slab, "i32"), slab + 1) * slab_k
        return index.constant(slab * slab_k)

    def _fragment(self, number: int, k: Index) -> Value:
        if number < len(self._held):
            return self._held[number]
        if shared := self._shared.get(number):
            return self._widened(shared.load(self._by_holder).vector[self._from_lds])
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
