"""A workgroup's block of samples, on its way through the phases of a step.

A phase waits for a product's vector, multiplies, runs the cell up to its next product (which may
belong to the next step), and publishes that one's vector.

A fused input travels beside the first product's vector, and is multiplied in the same phase.
"""

from __future__ import annotations

import math
from contextlib import nullcontext

from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.grid_barrier import GridBarrier
from rockfuse.lowering.emit.memory import advance
from rockfuse.lowering.emit.ring import Ring, Slots, fence_rings
from rockfuse.lowering.emit.tensors import Prefetcher, Write
from rockfuse.lowering.emit.tiles import GlobalTile
from rockfuse.lowering.emit.values import Value, where
from rockfuse.lowering.kernels.launch import Buffers
from rockfuse.lowering.kernels.rnn.cell import Cell, Known
from rockfuse.lowering.kernels.rnn.polling import Polling
from rockfuse.lowering.kernels.rnn.products import Stationary, Streamed
from rockfuse.lowering.kernels.rnn.sequences import Sequences, is_steady
from rockfuse.lowering.kernels.rnn.sums import ThroughLds, ThroughTeam
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.lowering.kernels.rnn.vectors import InLds, InMemory, InRing, InSlabs
from rockfuse.tiling.recurrence import COUNTER_STRIDE, Share, WeightPlacement, sum_starts
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.rnn import INPUT_ADDED_TO

# Even a whole step is shorter than the way from memory.
_PREFETCHED_STEPS = 4


class Block:
    """A phase is `multiply`, a barrier of the workgroup, `with_sums` and `finish`."""

    def __init__(
        self, group: Workgroup, cell: Cell, body: Body, buffers: Buffers, first: Block | None = None
    ) -> None:
        """A workgroup's second block shares the weights of its `first`."""
        self.group, self.cell, self._buffers = group, cell, buffers
        kernel, config, rnn = group.kernel, group.config, cell.rnn
        self._kernel, self._config, self._rnn = kernel, config, rnn
        self.sequences = Sequences(group, rnn, buffers, body.stores)
        shares = Share.all_of(group.problem, config, kernel.chip)
        starts, sum_bytes = sum_starts(group.problem, shares)
        # A main loop's tiles take turns with the sums.
        with kernel.lds.scope() if config.strategy == "step" else nullcontext():
            first_sum = kernel.lds.allocate(sum_bytes)

        self._barrier = None
        if config.strategy == "grid":
            offset = kernel.emit(group.block * (8 * COUNTER_STRIDE))
            counter = advance(buffers[rnn.scratch[-1]].pointer, offset)
            self._barrier = GridBarrier(kernel, counter, config.slices)
        # Whether the grid had given up at the last barrier.
        self._failed: Value | None = None

        self.products: list[Stationary | Streamed] = []
        for number, share in enumerate(shares):
            sums = self._sums_at(first_sum + starts[number], share)
            if first is None:
                self.products.append(self._product(body, number, share, sums))
                continue
            holder = [*first.products, first._input][number]
            assert isinstance(holder, Stationary)
            vector = InLds(group, share, element_of(rnn.weights[0]))
            self.products.append(holder.for_other_samples(sums, vector))
        self._input: Stationary | Streamed | None = self.products.pop() if rnn.has_input else None
        self._steady: Known = {}

    def _product(
        self, body: Body, number: int, share: Share, sums: ThroughLds
    ) -> Stationary | Streamed:
        group, rnn = self.group, self._rnn
        tensor = rnn.weights[rnn.weight_order[number]]
        origin = (group.direction, group.team * share.rows, group.part_of_k * share.padded_k)
        weights = GlobalTile(self._kernel, self._buffers, tensor, origin)
        if self._config.strategy == "step":
            scratch = rnn.scratch[number]
            stored = InMemory(group, share, scratch, self._buffers[scratch])
            return Streamed(group, share, sums, weights, stored)

        placement = WeightPlacement(**attributes.get(body.function, "weight_placements")[number])
        vector: InLds | InSlabs
        if self._config.strategy == "batch":
            vector = InLds(group, share, element_of(tensor))
        elif self._config.polls:
            vector = InRing(group, share, self._ring(number, share.vector_slot))
        else:
            vector = InSlabs(group, share, self._slots(number, share.vector_slot))
        kind = Polling if self._config.polls else Stationary
        return kind(group, share, sums, weights, vector, placement)

    def _sums_at(self, start: int, share: Share) -> ThroughLds:
        if self._config.split_k == 1:
            return ThroughLds(self.group, share, start)
        exchange = self._slots if self._barrier is None else self._ring
        return ThroughTeam(self.group, share, start, exchange(1, share.mail_slot))

    def _slots(self, scratch: int, size: int) -> Slots:
        return Slots(
            self._kernel, self._buffers[self._rnn.scratch[scratch]], self.group.block, size
        )

    def _ring(self, scratch: int, size: int) -> Ring:
        assert self._barrier is not None
        buffer = self._buffers[self._rnn.scratch[scratch]]
        return Ring(self._kernel, buffer, self.group.block, size, self._barrier)

    def start(self) -> Known:
        """Publishes the first vector. Like `finish`, it gives what waits for that product."""
        if self._input is not None:  # the gates' bias would take twice the registers a step ahead
            pairs = zip(self.cell.sequences[:-1], self._rnn.sequences, strict=False)
            self._steady = {
                inner: self.sequences.read(outer, index.ZERO)
                for inner, outer in pairs
                if is_steady(outer)
            }
        known = {
            inner: [it.astype("f32") for it in self.sequences.read(outer, None)]
            for inner, outer in zip(self.cell.states, self._rnn.states, strict=True)
        }
        known |= self._steady | self._read_sequences(0, index.ZERO)
        waiting = self._publish(0, index.ZERO, known, self._run(0, index.ZERO, known))
        if self._barrier is not None and self._config.polls:  # then all rings have been cleared
            self._barrier.arrive()
            self._failed = self._barrier.wait(index.constant(1))
        return waiting

    def fetch(self, number: int, step: Index) -> Known:
        """What the phase of a product reads of the sequences."""
        following = self._read_sequences(0, step + 1) if number + 1 == len(self.products) else {}
        return self._read_sequences(number + 1, step) | following

    def prefetch(self, step: Index) -> None:
        """Asks the cache for a later step's sequences, on a chip that can."""
        for sequence in self._rnn.sequences:
            self.sequences.read(sequence, step + _PREFETCHED_STEPS, Prefetcher)

    def multiply(self, number: int, step: Index) -> None:
        if self._barrier is not None and not self._config.polls:
            self._failed = self._barrier.wait(step * len(self.products) + number + 1)
        product, fused = self.products[number], self._input
        if fused is not None and self.group.problem.shares_accumulators:
            assert isinstance(product, Stationary) and isinstance(fused, Stationary)
            product.multiply(step, addend=fused)
            return
        for each in filter(None, (product, fused)):
            each.multiply(step)

    def with_sums(self, number: int, step: Index, known: Known) -> Known:
        """All that the cell needs to go on from a product."""
        known = known | self._steady
        if self._input is not None and not self.group.problem.shares_accumulators:
            target = self.cell.sequences[attributes.get(self._rnn.op, INPUT_ADDED_TO)]
            biases = self.cell.gates(target, known, self._config)
            pairs = zip(self._input.sums.gates(step), biases, strict=True)
            known[target] = [sums + bias for sums, bias in pairs]
        sums = self.products[number].sums.gates(step)
        if self._failed is not None:  # whoever takes the results without asking the runtime sees it
            sums[0] = where(self._failed, math.nan, sums[0])
        return known | {self.cell.products[number].result: sums}

    def finish(self, number: int, step: Index, known: Known) -> Known:
        """Runs the cell and publishes. A persistent kernel's workgroup then meets at a barrier."""
        kernel, cell = self._kernel, self.cell
        writes = self._run(number + 1, step, known)
        if number + 1 < len(self.products):
            return self._publish(number + 1, step, known, writes)

        states = [cell.gates(it, known, self._config) for it in cell.next_states]
        known |= dict(zip(cell.states, states, strict=True))
        waiting = self._publish(0, step + 1, known, writes + self._run(0, step + 1, known))
        with kernel.when(kernel.emit(self.sequences.steps - 1 - step).equals(0)):
            for final, gates in zip(self._rnn.finals, states, strict=True):
                for write in self.sequences.writes(final, None, gates):
                    write.commit()
        return waiting

    def _run(self, segment: int, step: Index, known: Known) -> list[Write]:
        self.cell.run(segment, known, self._config)
        return [
            write
            for inner, outer in zip(self.cell.outputs, self._rnn.outputs, strict=True)
            if self.cell.segment_of(inner) == segment
            for write in self.sequences.writes(
                outer, step, self.cell.gates(inner, known, self._config)
            )
        ]

    def _publish(self, number: int, step: Index, known: Known, writes: list[Write]) -> Known:
        """Others wait for the vector, so it goes ahead of the outputs."""
        cell, config = self.cell, self._config
        vector = cell.gates(cell.products[number].operands[0], known, config)
        self.products[number].vector.publish(step, vector)
        if self._input is not None:
            self._input.vector.publish(step, known[cell.sequences[-1]])
        if config.polls and number == 0:
            fence_rings(self._kernel, step)
        if self._barrier is not None and not config.polls:
            self._barrier.arrive()
        elif config.strategy != "step":
            self._kernel.barrier()
        for write in writes:
            write.commit()
        return {it: cell.gates(it, known, config) for it in cell.waiting(number)}

    def _read_sequences(self, segment: int, step: Index) -> Known:
        pairs = zip(self.cell.sequences, self._rnn.sequences, strict=True)
        return {
            inner: self.sequences.read(outer, step)
            for inner, outer in pairs
            if self.cell.segment_of(inner) == segment and inner not in self._steady
        }
