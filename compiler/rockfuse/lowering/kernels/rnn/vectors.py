"""How a product's vector gets from the threads that compute it to the waves that multiply it."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from rockfuse.lowering.analysis.access import Access, Guards, ThreadTile
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors, Write
from rockfuse.lowering.emit.values import Value, concat, constant, where
from rockfuse.lowering.kernels.gemm.main_loops.staged import as_operand
from rockfuse.lowering.kernels.rnn.units import Run, Workgroup
from rockfuse.tiling.configs import ACCESS_BYTES
from rockfuse.tiling.recurrence import Share
from rockfuse_dialects import index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div
from rockfuse_dialects.transforms import linearize


def _pieces(
    group: Workgroup, share: Share, gates: list[Value]
) -> Iterator[tuple[Run, Index, Guards, Value]]:
    """Each run with its place along k, and what guards it. Units past the width become zeros."""
    width, padded = share.product.vector_units, share.product.depth // share.product.vector_gates
    for number, gate in enumerate(gates):
        for run, values in zip(group.runs(width), gate.split(group.config.run(width)), strict=True):
            unit = group.first_unit(width) + run.unit
            if width < padded:
                tests = (group.kernel.test([width - 1 - unit - i]) for i in range(values.width))
                values = where(concat([it or constant(1, "i1") for it in tests]), values, 0.0)
            yield run, unit + number * padded, (*run.owned, padded - 1 - unit), values


class InLds:
    """For a workgroup that has all units."""

    def __init__(self, group: Workgroup, share: Share, element: str) -> None:
        self._group, self._share, self._element = group, share, element
        kernel, nbytes = group.kernel, group.config.block_b * share.vector_stride
        self._start = kernel.lds.allocate(nbytes)
        if share.slabs * share.slab_depth * share.waves_k > share.product.depth:
            for turn in range(ceil_div(nbytes, ACCESS_BYTES * kernel.threads)):
                chunk = (kernel.thread + turn * kernel.threads) % (nbytes // ACCESS_BYTES)
                kernel.lds.store(constant(0, "i32", 4), chunk * ACCESS_BYTES + self._start)
            kernel.barrier()

    def publish(self, step: Index, gates: list[Value]) -> None:
        kernel = self._group.kernel
        for run, k, guards, values in _pieces(self._group, self._share, gates):
            with kernel.when(kernel.test(guards)):
                operand = as_operand(values.astype(self._element), self._share.precision)
                kernel.lds.store(operand, self._address(run.sample, k))

    def fragment(self, step: Index, sample: Index, k: Index) -> Value:
        share, kernel = self._share, self._group.kernel
        width = ACCESS_BYTES // share.element_bytes
        starts = range(0, share.lane_depth, width)
        return concat(
            [
                kernel.lds.load(self._address(sample, k + it), share.precision, width)
                for it in starts
            ]
        )

    def _address(self, sample: Index, k: Index) -> Index:
        return sample * self._share.vector_stride + k * self._share.element_bytes + self._start


class InMemory:
    """Steps take turns at two copies, so that nobody writes what another still reads."""

    def __init__(self, group: Workgroup, share: Share, tensor: ir.Value, buffer: Buffer) -> None:
        self._group, self._share, self.tensor, self._buffer = group, share, tensor, buffer

    def copy_of(self, step: Index) -> Index:
        return step % 2 * self._group.problem.directions + self._group.direction

    def publish(self, step: Index, gates: list[Value]) -> None:
        group, element = self._group, self._buffer.element
        for run, k, guards, values in _pieces(group, self._share, gates):
            at = (
                self.copy_of(step),
                group.first_sample + run.sample,
                k + run.thread_tile.offsets[0],
            )
            target = Access(linearize(at, shape_of(self.tensor)), guards, element)
            Write(
                group.kernel, self._buffer, target, run.thread_tile, values.astype(element)
            ).commit()

    def fragment(self, step: Index, sample: Index, k: Index) -> Value:
        group, thread_tile = self._group, ThreadTile((self._share.lane_depth,))
        at = (self.copy_of(step), group.first_sample + sample, k + thread_tile.offsets[0])
        tensors = Tensors(group.kernel, {self.tensor: self._buffer}, thread_tile)
        return as_operand(
            tensors.read(self.tensor, at, 0.0, within_depth(self._share, at[2])),
            self._share.precision,
        )


def within_depth(share: Share, k: Index) -> Guards:
    return tuple(index.simplify_guard(it) for it in [share.product.depth - 1 - k] if it.low < 0)
