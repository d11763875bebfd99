"""A scatter with one atomic for each term, into memory that an earlier kernel has filled."""

from __future__ import annotations

from functools import partial

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, ThreadTile
from rockfuse.lowering.emit import memory
from rockfuse.lowering.emit.intrinsics.portable import address
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import Size, ceil_div, product
from rockfuse_dialects.transforms import linearize

_THREADS = 256


def launch(op: ir.OpView, destination: ir.Value) -> Launch:
    grid = [ceil_div(product(shape_of(op.operands[0])), _THREADS)]
    return Launch(_THREADS, grid, {}, partial(_emit, op, destination, grid))


def _emit(
    op: ir.OpView, destination: ir.Value, grid: list[Size], kernel: KernelBuilder, buffers: Buffers
) -> None:
    (values, rows), buffer, shape = op.operands, buffers[destination], shape_of(op.result)
    # Backwards, so that of ascending positions the maximum tends to come first.
    number = (index.constant(grid[0] - 1) - kernel.workgroup) * _THREADS + kernel.thread
    with kernel.when(kernel.test(access.inside([number], [product(shape_of(values))]))):
        number = kernel.as_index(kernel.emit(number), product(shape_of(values)), per_lane=True)
        batch, term, column = index.delinearize(number, shape_of(values))
        tensors = Tensors(kernel, buffers, ThreadTile(()))
        row = tensors.read(rows, (batch, term), 0, ()).astype("i64")
        value = tensors.read(values, (batch, term, column), 0, ()).astype(buffer.element)
        with kernel.when(row.less_unsigned(kernel.emit(index.constant(shape[1]), "i64"))):
            at = (batch, kernel.as_index(row, shape[1], per_lane=True), column)
            target = address(kernel, buffer, Access(linearize(at, shape), (), buffer.element))
            _combine(kernel, attributes.get(op, "kind"), target, value)


def _combine(kernel: KernelBuilder, kind: str, target: ir.Value, value: Value) -> None:
    """Atomics on one address take turns, so an extreme is tried only if it would change it."""
    if kind == "sum":
        kernel.intrinsics.atomic("add", target, value)
        return
    seen = memory.load_coherent(target, value.element, kernel.intrinsics.device_scope)
    with kernel.when(value > seen if kind == "max" else value < seen):
        kernel.intrinsics.atomic(kind, target, value)
