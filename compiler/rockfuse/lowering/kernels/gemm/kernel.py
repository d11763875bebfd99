"""The one GEMM's launch."""

from __future__ import annotations

from typing import Any

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import LEAN_ACCUMULATORS, has_heavy_epilogue
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.plan import GemmPlan
from rockfuse.lowering.kernels.gemm.work import Work
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes

_SHOWN = ("block_m", "block_n", "block_k", "waves_m", "waves_n", "stages")
# So many threads share a unit under a heavy epilogue, which would else take all their registers.
_LEAN_THREADS = 512


def launch(body: Body, chip: Chip) -> Launch:
    config = GemmConfig(**attributes.get(body.function, "config"))
    plan = GemmPlan(**attributes.get(body.function, "plan"))
    precision = attributes.get(body.gemm, "precision")
    instruction = config.instruction(chip, precision)
    loop = config_space(chip).loop_of(config, precision)

    def emit(kernel: KernelBuilder, buffers: Buffers) -> None:
        kernel.narrows = True
        loop.run(Work(body, config, plan, kernel, buffers))

    threads, occupancy = loop.threads(config, instruction), 0
    if is_persistent := loop.usage(config, chip, instruction).is_persistent:
        occupancy = 1
    elif has_heavy_epilogue(body.gemm) and config.accumulators(instruction) <= LEAN_ACCUMULATORS:
        occupancy = lean_occupancy(threads)
    grid = loop.workgroups(body, plan.grid(body.space, config), chip)
    # A persistent workgroup leaves no room, so the sum's would crowd onto the first free units.
    starts_next = bool(attributes.get(body.gemm, "partial")) and not is_persistent
    return Launch(threads, grid, shown(config), emit, occupancy=occupancy, starts_next=starts_next)


def shown(config: GemmConfig) -> dict[str, Any]:
    fields = {name: getattr(config, name) for name in _SHOWN}
    fields |= {"main_loop": config.main_loop} if config.main_loop else {}
    return fields | ({"teams": config.teams} if config.teams > 1 else {})


def lean_occupancy(threads: int) -> int:
    return _LEAN_THREADS // threads if _LEAN_THREADS % threads == 0 else 0
