"""Chooses a GEMM's config."""

from __future__ import annotations

from typing import Any

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import problem_of
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.plan import GemmPlan, plan_of
from rockfuse.lowering.kernels.gemm.statistics import holds_whole_parts
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.space import ConfigSpace
from rockfuse_dialects import attributes

_REGISTERS_PER_RETRY = 0.8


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


def _config(body: Body, plan: GemmPlan, options: Options, spill_retries: int) -> GemmConfig:
    tuned = tuned_config(body.gemm, options)
    if tuned and (options.gemm_config or not spill_retries):
        return tuned
    problem, space = problem_of(body.gemm, swapped=plan.swapped), config_space(options.chip)
    configs = [
        one for one in space.ranked(problem) if holds_whole_parts(one.block_m, body.reductions)
    ]
    return with_fewer_registers(configs, space, problem, spill_retries)[0]


def with_fewer_registers(
    configs: list[GemmConfig], space: ConfigSpace[Any], problem: GemmProblem, spill_retries: int
) -> list[GemmConfig]:
    """Each retry drops those that need nearly as many as the first."""

    def registers(config: GemmConfig) -> int:
        return space.usage(config, problem.precision).registers

    for _ in range(spill_retries if configs else 0):
        limit = registers(configs[0]) * _REGISTERS_PER_RETRY
        configs = [config for config in configs if registers(config) <= limit] or configs
    return configs
