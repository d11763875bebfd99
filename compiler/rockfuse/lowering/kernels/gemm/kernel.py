"""The one GEMM, at the level of the grid: which tile a workgroup has."""

from __future__ import annotations

from functools import partial

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import LEAN_ACCUMULATORS, has_heavy_epilogue
from rockfuse.lowering.emit.chiplets import order_for_chiplets
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles import GlobalTile
from rockfuse.lowering.kernels.gemm.blocks import keep_blocks_apart
from rockfuse.lowering.kernels.gemm.epilogue import Epilogue
from rockfuse.lowering.kernels.gemm.main_loops import multiply_block
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.gemm.schedule import GemmPlan
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, index, sizes
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import Size, ceil_div

_SHOWN = ("block_m", "block_n", "block_k", "waves_m", "waves_n", "stages")
# So many threads share a unit under a heavy epilogue, which would else take all their registers.
_LEAN_THREADS = 512


def launch(body: Body, chip: Chip) -> Launch:
    config = GemmConfig(**attributes.get(body.function, "config"))
    plan = GemmPlan(**attributes.get(body.function, "plan"))
    instruction = config.instruction(chip, attributes.get(body.gemm, "precision"))
    shown = {name: getattr(config, name) for name in _SHOWN}
    shown |= {"main_loop": config.main_loop} if config.main_loop else {}
    emit = partial(_emit, body, config, plan)
    threads, occupancy = config.threads(instruction), 0
    if has_heavy_epilogue(body.gemm) and config.accumulators(instruction) <= LEAN_ACCUMULATORS:
        occupancy = _LEAN_THREADS // threads if _LEAN_THREADS % threads == 0 else 0
    return Launch(threads, _grid(body, config, plan), shown, emit, occupancy=occupancy)


def _grid(body: Body, config: GemmConfig, plan: GemmPlan) -> list[Size]:
    space, blocks = plan.oriented(body.space), (1, config.block_m, config.block_n)
    return [ceil_div(space[axis], blocks[axis]) for axis in plan.order]


def _emit(
    body: Body, config: GemmConfig, plan: GemmPlan, kernel: KernelBuilder, buffers: Buffers
) -> None:
    op = body.gemm
    assert op is not None
    kernel.narrows = True
    grid = _grid(body, config, plan)
    order_for_chiplets(kernel, sizes.product(grid), grid[-1])
    digits = kernel.digits_of_workgroup(grid)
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

    epilogue = Epilogue(body, kernel, buffers, (batch, first_m, first_n), swapped=plan.swapped)
    epilogue.prefetch(config)
    with kernel.lds.scope():
        accumulator = multiply_block(product)
        if blocks := attributes.get(op, "blocks"):
            accumulator = keep_blocks_apart(product, accumulator, blocks, swapped=plan.swapped)
    epilogue.run(accumulator)
