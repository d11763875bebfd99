"""The one GEMM, at the level of the grid: which tile a workgroup has, and its epilogue."""

from __future__ import annotations

from functools import partial

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.tiles import GlobalTile
from rockfuse.lowering.kernels.gemm.blocks import keep_blocks_apart
from rockfuse.lowering.kernels.gemm.main_loops import multiply_block
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.gemm.schedule import GemmPlan
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import Size, ceil_div

_SHOWN = ("block_m", "block_n", "block_k", "waves_m", "waves_n", "stages")


def launch(body: Body, chip: Chip) -> Launch:
    config = GemmConfig(**attributes.get(body.function, "config"))
    plan = GemmPlan(**attributes.get(body.function, "plan"))
    instruction = config.instruction(chip, attributes.get(body.gemm, "precision"))
    shown = {name: getattr(config, name) for name in _SHOWN}
    emit = partial(_emit, body, config, plan)
    return Launch(config.threads(instruction), _grid(body, config, plan), shown, emit)


def _grid(body: Body, config: GemmConfig, plan: GemmPlan) -> list[Size]:
    space, blocks = plan.oriented(body.space), (1, config.block_m, config.block_n)
    return [ceil_div(space[axis], blocks[axis]) for axis in plan.order]


def _emit(
    body: Body, config: GemmConfig, plan: GemmPlan, kernel: KernelBuilder, buffers: Buffers
) -> None:
    op = body.gemm
    assert op is not None
    kernel.narrows = True
    digits = kernel.digits_of_workgroup(_grid(body, config, plan))
    batch, tile_m, tile_n = (digits[plan.order.index(axis)] for axis in range(3))
    first_m, first_n = tile_m * config.block_m, tile_n * config.block_n

    k_limits = attributes.get(op, "k_limits")
    k = index.lookup(k_limits, batch) if k_limits else index.constant(shape_of(op.operands[0])[2])
    a, b = list(op.operands)[:: -1 if plan.swapped else 1]
    at = access.axes(body.space)
    product = BlockProduct(
        kernel,
        GlobalTile(kernel, buffers, a, (batch, first_m, index.ZERO), k),
        GlobalTile(kernel, buffers, b, (batch, first_n, index.ZERO), k),
        k,
        config,
        precision=attributes.get(op, "precision"),
        run_length=max(write.width(at[1 if plan.swapped else 2]) for write in body.writes(at)),
    )

    accumulator = multiply_block(product)
    if blocks := attributes.get(op, "blocks"):
        accumulator = keep_blocks_apart(product, accumulator, blocks, swapped=plan.swapped)

    # All results come before any store, so that nothing holds back the loads of a residual.
    writes = []
    for place, sums in accumulator.pieces():
        m, n = first_m + place.at[0], first_n + place.at[1]
        result = (batch, n, m) if plan.swapped else (batch, m, n)
        tensors = Tensors(kernel, buffers, place.thread_tile, {op.result: sums})
        writes += tensors.results(body.stores, result, access.inside(result, body.space))
    for write in writes:
        write.commit()
