"""The "step" strategy: a launch for each phase, which parks what waits in memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from mlir import ir

from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.emit.values import Value, concat
from rockfuse.lowering.kernels.launch import Buffers
from rockfuse.lowering.kernels.rnn.block import Block
from rockfuse.lowering.kernels.rnn.cell import Known, flattened, gates_of, width_of
from rockfuse.lowering.kernels.rnn.sums import ThroughTeam
from rockfuse_dialects import index
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.transforms import linearize


def one_round(block: Block, buffers: Buffers) -> None:
    kernel, launches = block.group.kernel, block.group.config.launches_per_product
    parking, count = _Parking(block, buffers), len(block.products) * launches
    with kernel.when(kernel.emit(kernel.round).equals(0)):
        parking.store(block.start())
    with kernel.when(kernel.emit(kernel.round).differs(0)):
        phase = kernel.as_index(kernel.emit(kernel.round - 1), index.ends(kernel.round)[1])
        for turn in range(count):
            with kernel.when(kernel.emit(phase % count).equals(turn)):
                step, number = phase // count, turn // launches
                if (turn + 1) % launches:
                    _send_partial_sums(block, step)
                    continue
                known = parking.load(number) | block.fetch(number, step)
                if launches == 1:
                    block.multiply(number, step)
                    kernel.barrier()
                parking.store(block.finish(number, step, block.with_sums(number, step, known)))


def _send_partial_sums(block: Block, step: Index) -> None:
    (product,) = block.products
    assert isinstance(product.sums, ThroughTeam)
    block.multiply(0, step)
    block.group.kernel.barrier()
    product.sums.send(step)


class _Parking:
    def __init__(self, block: Block, buffers: Buffers) -> None:
        self._group, self._cell, scratch = block.group, block.cell, block.cell.rnn.scratch[-1]
        self._buffer, self._shape = buffers[scratch], shape_of(scratch)

    def store(self, waiting: Known) -> None:
        slots = self._slots()
        for element in (it for gate in flattened(waiting) for it in gate.astype("f32").split(1)):
            self._group.kernel.store(self._buffer, next(slots), element)

    def load(self, product: int) -> Known:
        kernel, slots = self._group.kernel, self._slots()

        def gate(value: ir.Value) -> Value:
            count = self._group.config.per_thread(width_of(value))
            loaded = concat([kernel.load(self._buffer, next(slots), 1) for _ in range(count)])
            return loaded.differs(0.0) if element_of(value) == "i1" else loaded

        return {it: [gate(it) for _ in range(gates_of(it))] for it in self._cell.waiting(product)}

    def _slots(self) -> Iterator[Access]:
        kernel = self._group.kernel
        for slot in itertools.count():
            at = (kernel.workgroup, index.constant(slot), kernel.thread)
            yield Access(linearize(at, self._shape), (), "f32")
