"""The order of a recurrent kernel's work, for all cells and strategies.

A phase waits for a product's vector, multiplies, runs the cell up to its next product (which may
belong to the next step), and publishes that one's vector. A persistent kernel loops over the
phases. The "step" strategy has a launch for each, and parks what waits in memory.

A fused input travels beside the first product's vector, and is multiplied in the same phase.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.analysis.body import Body, mark_aliased
from rockfuse.lowering.emit.grid_barrier import GridBarrier
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import advance
from rockfuse.lowering.emit.tensors import Prefetcher, Write
from rockfuse.lowering.emit.tiles import GlobalTile
from rockfuse.lowering.emit.values import Value, concat, where
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.lowering.kernels.rnn.cell import Cell, Known, gates_of, width_of
from rockfuse.lowering.kernels.rnn.products import Stationary, Streamed
from rockfuse.lowering.kernels.rnn.sequences import Sequences, is_steady
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.lowering.kernels.rnn.vectors import InLds, InMemory
from rockfuse.tiling.recurrence import (
    COUNTER_STRIDE,
    RnnConfig,
    Share,
    WeightPlacement,
    loads_a_step_ahead,
    sum_starts,
)
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.rnn import INPUT_ADDED_TO, Rnn
from rockfuse_dialects.transforms import linearize

# Even a whole step is shorter than the way from memory.
_PREFETCHED_STEPS = 4


def launch(body: Body, chip: Chip) -> Launch:
    rnn, config = Rnn.of(body.rnn), RnnConfig(**attributes.get(body.rnn, "config"))
    steps = shape_of(rnn.sequences[0])[0]
    # Other workgroups write the scratch. And LLVM would hold every weight known to be constant.
    bases = (rock.split_view(value)[0] for value in (*rnn.scratch, *rnn.weights))
    arguments = (ir.BlockArgument(base) for base in bases if not rock.producer(base))
    mark_aliased(body.function, (argument.arg_number for argument in arguments))

    def emit(kernel: KernelBuilder, buffers: Buffers) -> None:
        recurrence = _Recurrence(kernel, body, buffers)
        recurrence.one_round() if config.strategy == "step" else recurrence.all_steps()

    return Launch(
        config.threads,
        Cell(rnn).grid(config),
        {"block_b": config.block_b, "slices": config.slices, "waves_k": config.waves_k[0]}
        | ({"input_width": width_of(rnn.sequences[-1])} if rnn.has_input else {}),
        emit,
        cooperative=config.strategy == "grid",
        rounds=steps * len(rnn.weights) if config.strategy == "step" else 0,
    )


class _Recurrence:
    def __init__(self, kernel: KernelBuilder, body: Body, buffers: Buffers) -> None:
        self.kernel, self.buffers, self.rnn = kernel, buffers, Rnn.of(body.rnn)
        rnn, self.cell = self.rnn, Cell(self.rnn)
        self.config = config = RnnConfig(**attributes.get(rnn.op, "config"))
        self.group = group = Workgroup(kernel, self.cell.problem, config)
        self.sequences = Sequences(group, rnn, buffers, body.stores)
        shares = Share.all_of(group.problem, config, kernel.chip)
        starts, sum_bytes = sum_starts(group.problem, shares)
        # A main loop's tiles take turns with the sums.
        with kernel.lds.scope() if config.strategy == "step" else nullcontext():
            block = kernel.lds.allocate(sum_bytes)

        self.vectors: list[InLds | InMemory] = []
        self.products: list[Stationary | Streamed] = []
        for number, share in enumerate(shares):
            tensor, sums = rnn.weights[rnn.weight_order[number]], block + starts[number]
            origin = (group.direction, group.slice * share.rows, index.ZERO)
            weights = GlobalTile(kernel, buffers, tensor, origin)
            vector: InLds | InMemory
            if config.strategy == "batch":
                vector = InLds(group, share, element_of(tensor))
            else:
                vector = InMemory(group, share, rnn.scratch[number], buffers[rnn.scratch[number]])
            self.vectors.append(vector)
            if isinstance(vector, InMemory) and config.strategy == "step":
                self.products.append(Streamed(group, share, sums, weights, vector))
            else:
                fields = attributes.get(body.function, "weight_placements")[number]
                placement = WeightPlacement(**fields)
                self.products.append(Stationary(group, share, sums, weights, vector, placement))

        self.input = self.products.pop() if rnn.has_input else None
        self.steady: Known = {}

        self.barrier = None
        if config.strategy == "grid":
            offset = kernel.emit(kernel.workgroup // config.slices * (8 * COUNTER_STRIDE))
            self.barrier = GridBarrier(
                kernel, advance(buffers[rnn.scratch[-1]].pointer, offset), config.slices
            )

    def all_steps(self) -> None:
        if self.input is not None:  # the gates' bias would take twice the registers a step ahead
            pairs = zip(self.cell.sequences[:-1], self.rnn.sequences, strict=False)
            self.steady = {
                inner: self.sequences.read(outer, index.ZERO)
                for inner, outer in pairs
                if is_steady(outer)
            }
        waiting = self._start()
        early = (
            self._fetch(0, index.ZERO)
            if loads_a_step_ahead(self.group.problem, self.config)
            else {}
        )
        with self.kernel.loop(self.sequences.steps, _flattened(waiting, early)) as loop:
            waiting, early = _unflattened(loop.carried, waiting, early)
            for sequence in self.rnn.sequences if early else ():
                self.sequences.read(sequence, loop.step + _PREFETCHED_STEPS, Prefetcher)
            for number in range(len(self.products)):
                loaded = early or self._fetch(number, loop.step)
                early = early and self._fetch(number, loop.step + 1)
                waiting = self._phase(number, loop.step, waiting | loaded)
            loop.carried = _flattened(waiting, early)

    def one_round(self) -> None:
        kernel, count = self.kernel, len(self.products)
        with kernel.when(kernel.emit(kernel.round).equals(0)):
            self._park(self._start())
        with kernel.when(kernel.emit(kernel.round).differs(0)):
            phase = kernel.as_index(kernel.emit(kernel.round - 1), index.ends(kernel.round)[1])
            for number in range(count):
                with kernel.when(kernel.emit(phase % count).equals(number)):
                    step = phase // count
                    known = self._parked(number) | self._fetch(number, step)
                    self._park(self._phase(number, step, known))

    def _start(self) -> Known:
        pairs = zip(self.cell.states, self.rnn.states, strict=True)
        known = {
            inner: [it.astype("f32") for it in self.sequences.read(outer, None)]
            for inner, outer in pairs
        }
        known |= self.steady | self._read_sequences(0, index.ZERO)
        return self._publish(0, index.ZERO, known, self._run(0, index.ZERO, known))

    def _phase(self, number: int, step: Index, known: Known) -> Known:
        kernel, cell, count = self.kernel, self.cell, len(self.products)
        failed = None if self.barrier is None else self.barrier.wait(step * count + number + 1)
        known |= self.steady
        sums = self._multiply(number, step, known)
        if failed is not None:  # whoever takes the results without asking the runtime sees it too
            sums[0] = where(failed, math.nan, sums[0])
        known[cell.products[number].result] = sums
        writes = self._run(number + 1, step, known)
        if number + 1 < count:
            return self._publish(number + 1, step, known, writes)

        states = [cell.gates(it, known, self.config) for it in cell.next_states]
        with kernel.when(kernel.test([step + 1 - self.sequences.steps])):
            for final, gates in zip(self.rnn.finals, states, strict=True):
                for write in self.sequences.writes(final, None, gates):
                    write.commit()
        known |= dict(zip(cell.states, states, strict=True))
        return self._publish(0, step + 1, known, writes + self._run(0, step + 1, known))

    def _multiply(self, number: int, step: Index, known: Known) -> list[Value]:
        product, fused = self.products[number], self.input
        if fused is not None and self.group.problem.shares_accumulators:
            assert isinstance(product, Stationary) and isinstance(fused, Stationary)
            product.multiply(step, addend=fused)
            self.kernel.barrier()
            return product.gates()
        for each in filter(None, (product, fused)):
            each.multiply(step)
        self.kernel.barrier()
        if fused is not None:
            target = self.cell.sequences[attributes.get(self.rnn.op, INPUT_ADDED_TO)]
            biases = self.cell.gates(target, known, self.config)
            known[target] = [sums + bias for sums, bias in zip(fused.gates(), biases, strict=True)]
        return product.gates()

    def _run(self, segment: int, step: Index, known: Known) -> list[Write]:
        self.cell.run(segment, known, self.config)
        return [
            write
            for inner, outer in zip(self.cell.outputs, self.rnn.outputs, strict=True)
            if self.cell.segment_of(inner) == segment
            for write in self.sequences.writes(
                outer, step, self.cell.gates(inner, known, self.config)
            )
        ]

    def _publish(self, number: int, step: Index, known: Known, writes: list[Write]) -> Known:
        """Others wait for the vector, so it goes ahead of the outputs."""
        vector = self.cell.products[number].operands[0]
        self.vectors[number].publish(step, self.cell.gates(vector, known, self.config))
        if self.input is not None:
            self.vectors[-1].publish(step, known[self.cell.sequences[-1]])
        if self.barrier is not None:
            self.barrier.arrive()
        elif self.config.strategy == "batch":
            self.kernel.barrier()
        for write in writes:
            write.commit()
        return {it: self.cell.gates(it, known, self.config) for it in self.cell.waiting(number)}

    def _fetch(self, number: int, step: Index) -> Known:
        """What the phase of a product reads of the sequences."""
        following = self._read_sequences(0, step + 1) if number + 1 == len(self.products) else {}
        return self._read_sequences(number + 1, step) | following

    def _read_sequences(self, segment: int, step: Index) -> Known:
        pairs = zip(self.cell.sequences, self.rnn.sequences, strict=True)
        return {
            inner: self.sequences.read(outer, step)
            for inner, outer in pairs
            if self.cell.segment_of(inner) == segment and inner not in self.steady
        }

    def _slots(self) -> Iterator[Access]:
        kernel, shape = self.kernel, shape_of(self.rnn.scratch[-1])
        for slot in itertools.count():
            yield Access(
                linearize((kernel.workgroup, index.constant(slot), kernel.thread), shape), (), "f32"
            )

    def _park(self, waiting: Known) -> None:
        buffer, slots = self.buffers[self.rnn.scratch[-1]], self._slots()
        for element in (it for gate in _flattened(waiting) for it in gate.astype("f32").split(1)):
            self.kernel.store(buffer, next(slots), element)

    def _parked(self, number: int) -> Known:
        buffer, slots = self.buffers[self.rnn.scratch[-1]], self._slots()

        def gate(value: ir.Value) -> Value:
            count = self.config.per_thread(width_of(value))
            loaded = concat([self.kernel.load(buffer, next(slots), 1) for _ in range(count)])
            return loaded.differs(0.0) if element_of(value) == "i1" else loaded

        return {it: [gate(it) for _ in range(gates_of(it))] for it in self.cell.waiting(number)}


def _flattened(*groups: Known) -> list[Value]:
    return [gate for known in groups for gates in known.values() for gate in gates]


def _unflattened(values: Sequence[Value], *groups: Known) -> list[Known]:
    remaining = iter(values)
    return [
        {key: [next(remaining) for _ in gates] for key, gates in known.items()} for known in groups
    ]
