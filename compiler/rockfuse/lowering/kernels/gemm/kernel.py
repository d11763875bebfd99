"""The one GEMM, at the level of the grid: which tile a workgroup has, and its epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.kernels.gemm.main_loops import multiply_block
from rockfuse.lowering.kernels.gemm.product import BlockProduct, Operand
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import Shape, Symbol, bound, ceil_div
from rockfuse_dialects.transforms import size_index


@dataclass(frozen=True)
class GemmPlan:
    """If `swapped`, a and b change places, so that results are always contiguous along n.

    `order` lists the axes (0 for g, 1 for m, 2 for n) as workgroups count them, slowest first.
    """

    swapped: bool
    order: tuple[int, ...]

    def oriented(self, space: Shape) -> Shape:
        return (space[0], space[2], space[1]) if self.swapped else space


def tile_counts(space: Shape, config: GemmConfig) -> list[int]:
    blocks = (1, config.block_m, config.block_n)
    return [ceil_div(bound(size), block) for size, block in zip(space, blocks, strict=True)]


def emit(
    kernel: KernelBuilder,
    body: Body,
    buffers: Mapping[ir.Value, Buffer],
    config: GemmConfig,
    plan: GemmPlan,
) -> None:
    op, space = body.gemm, plan.oriented(body.space)
    assert op is not None
    counts = tile_counts(space, config)
    digits = index.delinearize(kernel.workgroup, [counts[axis] for axis in plan.order])
    batch, tile_m, tile_n = (digits[plan.order.index(axis)] for axis in range(3))
    first_m, first_n = tile_m * config.block_m, tile_n * config.block_n

    k_limits, k = attributes.get(op, "k_limits"), shape_of(op.operands[0])[2]
    depth = index.lookup(k_limits, batch) if k_limits else size_index(k)
    left, right = list(op.operands)[:: -1 if plan.swapped else 1]
    at = access.axes(body.space)
    product = BlockProduct(
        kernel,
        Operand(kernel, buffers, left, batch, first_m, config.block_m, depth),
        Operand(kernel, buffers, right, batch, first_n, config.block_n, depth),
        steps=(depth + (config.block_k - 1)) // config.block_k,
        config=config,
        precision=attributes.get(op, "precision"),
        run_length=max(write.width(at[1 if plan.swapped else 2]) for write in body.writes(at)),
    )

    # All results come before any store, so that nothing holds back the loads of a residual.
    writes = []
    for sums in multiply_block(product):
        m, n = first_m + sums.m, first_n + sums.n
        place = (batch, n, m) if plan.swapped else (batch, m, n)
        tensors = Tensors(kernel, buffers, sums.thread_tile, {op.result: sums.values})
        writes += tensors.results(body.stores, place, access.inside(place, body.space))
    for write in writes:
        write.commit()


def tile_order(space: Shape, batch_inside_rows: bool) -> tuple[int, ...]:
    """Tiles that share rows of a run together. Only the slowest axis can follow a symbol."""
    order = (1, 0, 2) if batch_inside_rows else (0, 1, 2)
    return tuple(sorted(order, key=lambda axis: not isinstance(space[axis], Symbol)))
