"""Decides how a kernel's work is shared among workgroups and threads, as attributes."""

from __future__ import annotations

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import chosen_config, problem_of
from rockfuse.lowering.kernels.gemm import kernel as gemm
from rockfuse.lowering.kernels.reduce import schedule as loop_schedule
from rockfuse.lowering.kernels.rnn.cell import Cell
from rockfuse.lowering.rewriting import ops_named, options_of, top_level
from rockfuse.tiling import cost
from rockfuse.tiling.configs import GemmConfig
from rockfuse.tiling.recurrence import RnnConfig, weight_placements
from rockfuse_dialects import attributes
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.rnn import Rnn

# Set on a kernel's module after an attempt has spilled. Each step asks for fewer registers.
SPILL_RETRIES = "rock.spill_retries"
_REGISTERS_PER_RETRY = 0.8


def schedule(module: ir.Operation) -> None:
    options, spill_retries = options_of(module), attributes.get(module, SPILL_RETRIES, 0)
    for function in ops_named(top_level(module), "func.func"):
        body = Body.of(function)
        if body.rnn is not None:
            problem = Cell(Rnn.of(body.rnn)).problem
            config = RnnConfig(**attributes.get(body.rnn, "config"))
            places = (
                []
                if config.gemm
                else weight_placements(problem, config, options.chip, spill_retries)
            )
            attributes.put(function, weight_placements=places)
        elif body.gemm is None:
            attributes.put(
                function, loops=loop_schedule.schedule(body, options.chip, spill_retries)
            )
        else:
            plan = _plan(body)
            attributes.put(function, plan=plan, config=_config(body, plan, options, spill_retries))


def _plan(body: Body) -> gemm.GemmPlan:
    at = access.axes(body.space)
    write = max(body.writes(at), key=lambda it: element_bytes(it.element))
    batch, m, n = (write.stride(axis) for axis in at)
    swapped = 0 < m < n
    space = gemm.GemmPlan(swapped, ()).oriented(body.space)
    return gemm.GemmPlan(
        swapped,
        gemm.tile_order(
            space,
            batch_inside_rows=0 < batch < max(m, n) or bool(attributes.get(body.gemm, "k_limits")),
        ),
    )


def _config(body: Body, plan: gemm.GemmPlan, options: Options, spill_retries: int) -> GemmConfig:
    chosen = chosen_config(body.gemm, options)
    if chosen and (options.gemm_config or not spill_retries):
        return chosen
    problem, chip = problem_of(body.gemm, swapped=plan.swapped), options.chip
    configs = cost.ranked(problem, chip)
    for _ in range(spill_retries):
        limit = configs[0].registers(chip, problem.precision) * _REGISTERS_PER_RETRY
        configs = [
            it for it in configs if it.registers(chip, problem.precision) <= limit
        ] or configs
    return configs[0]
