"""Chooses a GEMM's config, and the order in which workgroups take its tiles."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import problem_of
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.statistics import holds_whole_parts
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Shape

_REGISTERS_PER_RETRY = 0.8


@dataclass(frozen=True)
class GemmPlan:
    """If `swapped`, a and b change places, so that results are always contiguous along n.

    `order` lists the axes (0 for g, 1 for m, 2 for n) as workgroups count them, slowest first.
    """

    swapped: bool
    order: tuple[int, ...]

    def oriented(self, space: Shape) -> Shape:
        return (space[0], space[2], space[1]) if self.swapped else space


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    plan = plan_of(body)
    attributes.put(body.function, plan=plan, config=_config(body, plan, options, spill_retries))


def tuned_config(op: ir.OpView, options: Options) -> GemmConfig | None:
    """What tuning found, if this chip and this compiler still have room for it."""
    if options.gemm_config:
        return GemmConfig(*options.gemm_config)
    config = GemmConfig.stored(attributes.get(op, "tiles", {}))
    if config is None or not isinstance(config.split_k, int):
        return None
    space = config_space(options.chip)
    return config if space.has_room_for(config, attributes.get(op, "precision")) else None


def plan_of(body: Body) -> GemmPlan:
    """Tiles that share rows of a run together."""
    at = access.axes(body.space)
    widest = max(body.writes(at), key=lambda write: element_bytes(write.element))
    batch_stride, m_stride, n_stride = map(widest.stride, at)
    swapped = 0 < m_stride < n_stride
    batch_inside_rows = 0 < batch_stride < max(m_stride, n_stride)
    order = (1, 0, 2) if batch_inside_rows or attributes.get(body.gemm, "k_limits") else (0, 1, 2)
    return GemmPlan(swapped, order)


def _config(body: Body, plan: GemmPlan, options: Options, spill_retries: int) -> GemmConfig:
    tuned = tuned_config(body.gemm, options)
    if tuned and (options.gemm_config or not spill_retries):
        return tuned
    problem, space = problem_of(body.gemm, swapped=plan.swapped), config_space(options.chip)

    def registers(config: GemmConfig) -> int:
        return space.usage(config, problem.precision).registers

    configs = [
        one for one in space.ranked(problem) if holds_whole_parts(one.block_m, body.reductions)
    ]
    for _ in range(spill_retries):
        limit = registers(configs[0]) * _REGISTERS_PER_RETRY
        configs = [config for config in configs if registers(config) <= limit] or configs
    return configs[0]
