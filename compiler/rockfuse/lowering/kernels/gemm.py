"""The one GEMM, at the level of the grid: which tile a workgroup has, and its epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir

from rockfuse.hardware.chips import Instruction
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Guards, ThreadTile
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.builder import Buffer, KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.values import Value
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Shape, Symbol, bound, ceil_div
from rockfuse_dialects.transforms import Coordinates, size_index


@dataclass(frozen=True)
class GemmPlan:
    """If `swapped`, a and b change places, so that results are always contiguous along n.

    `order` lists the axes (0 for g, 1 for m, 2 for n) as workgroups count them, slowest first.
    """

    swapped: bool
    order: tuple[int, ...]

    def oriented(self, space: Shape) -> Shape:
        return (space[0], space[2], space[1]) if self.swapped else space


@dataclass(frozen=True)
class Operand:
    """The rows of a or b that one workgroup multiplies."""

    kernel: KernelBuilder
    buffers: Mapping[ir.Value, Buffer]
    value: ir.Value
    batch: Index
    first_row: Index
    rows: int
    depth: Index

    def place(self, row: Index, k: Index) -> tuple[Coordinates, Guards, Guards]:
        """Coordinates, the guard past which they are zero, and the one past which none cares."""
        at = (self.batch, self.first_row + row, k)
        ended = [index.simplify_guard(guard) for guard in [self.depth - 1 - k] if guard.low < 0]
        return at, tuple(ended), access.inside(at[:2], shape_of(self.value)[:2])

    def read(self, row: Index, k: Index, thread_tile: ThreadTile) -> Value:
        at, ended, unused = self.place(row, k)
        values = Tensors(self.kernel, self.buffers, thread_tile).read(
            self.value, at, 0.0, ended, unused
        )
        return values.astype(attributes.element_of(self.value))


@dataclass(frozen=True)
class BlockProduct:
    """What a back end's main loop is given. It should deliver runs of `run_length` along n."""

    kernel: KernelBuilder
    a: Operand
    b: Operand
    steps: Index
    config: GemmConfig
    precision: str
    run_length: int

    @property
    def instruction(self) -> Instruction:
        return self.kernel.chip.instructions[self.precision]


@dataclass(frozen=True)
class Sums:
    """Some of a thread's results, with their place in the workgroup's tile."""

    thread_tile: ThreadTile
    m: Index
    n: Index
    values: Value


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
    for sums in kernel.backend.multiply_block(product):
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
