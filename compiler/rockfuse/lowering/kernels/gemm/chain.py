"""A kernel whose workgroups each take a block of rows through several GEMMs in turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rockfuse.build.options import Options
from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import LEAN_ACCUMULATORS, problem_of
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.kernels.gemm.kernel import lean_occupancy, shown
from rockfuse.lowering.kernels.gemm.main_loops import config_space, multiply_block
from rockfuse.lowering.kernels.gemm.plan import plan_of
from rockfuse.lowering.kernels.gemm.schedule import with_fewer_registers
from rockfuse.lowering.kernels.gemm.work import Work
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.cost import memory_seconds
from rockfuse_dialects import attributes, index
from rockfuse_dialects.sizes import ceil_div

# All measured on an H200. The time of memory over that of the arithmetic, both at their peaks.
_MEMORY_BOUND = 4
# The share of all traffic that it must save, and the blocks of rows on a compute unit.
_MIN_SAVING, _BLOCKS_AT_ONCE, _BLOCK_ROWS = 0.15, 4, 128


def is_possible(bodies: Sequence[Body], options: Options) -> bool:
    return bool(_configs(bodies, options, 0))


def pays(bodies: Sequence[Body], passed_bytes: int, options: Options) -> bool:
    """Where the GEMMs wait for memory, and what they pass on would not stay in the cache."""
    chip, problems = options.chip, _problems(bodies)
    # The rows that are under way at once must fit the cache, and all rows must overflow it.
    under_way = _BLOCKS_AT_ONCE * _BLOCK_ROWS * chip.compute_units / max(problems[0].m, 1)
    if not under_way * passed_bytes <= chip.cache_mb << 20 < passed_bytes:
        return False
    results = ((p.m * p.n, p.epilogue.read_bytes + p.epilogue.written_bytes) for p in problems)
    nbytes = sum(p.operand_bytes for p in problems) + sum(count * each for count, each in results)
    multiplying = sum(p.m * p.n * p.k / chip.instructions[p.precision].rate for p in problems)
    finishing = sum(p.m * p.n * p.epilogue.operations / chip.vector_lanes for p in problems)
    computing = max(multiplying, finishing) / (chip.compute_units * chip.gigahertz * 1e9)
    return (
        memory_seconds(nbytes - passed_bytes, chip) >= _MEMORY_BOUND * computing
        and passed_bytes >= _MIN_SAVING * nbytes
    )


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    bodies = [link.body for link in body.links]
    attributes.put(body.function, configs=_configs(bodies, options, spill_retries))


def _problems(bodies: Sequence[Body]) -> list[GemmProblem]:
    """Several workgroups share a unit, since each waits at the start of every tile."""

    def lean(problem: GemmProblem) -> GemmProblem:
        most = min(problem.max_accumulators, LEAN_ACCUMULATORS)
        return replace(problem, may_persist=False, max_accumulators=most)

    return [lean(problem_of(body.gemm)) for body in bodies]


def _configs(bodies: Sequence[Body], options: Options, spill_retries: int) -> list[GemmConfig]:
    """The fastest that have the same rows and the same waves; none if there are no such."""
    chip, problems, space = options.chip, _problems(bodies), config_space(options.chip)
    if options.gemm_config:
        forced = GemmConfig(*options.gemm_config)
        is_persistent = space.usage(forced, problems[0].precision).is_persistent
        return [] if is_persistent else [forced] * len(bodies)
    offers = [_best_by_shape(problem, chip, spill_retries) for problem in problems]
    shapes = [shape for shape in offers[0] if all(shape in own for own in offers)]
    if not shapes:
        return _configs(bodies, options, spill_retries - 1) if spill_retries else []
    choices = ([own[shape] for own in offers] for shape in shapes)
    best = min(choices, key=lambda configs: sum(map(space.seconds, problems, configs)))
    return [_deepened(*pair, chip) for pair in zip(best, problems, strict=True)]


def _best_by_shape(
    problem: GemmProblem, chip: Chip, spill_retries: int
) -> dict[tuple[int, int], GemmConfig]:
    """For each number of rows and of waves."""
    space = config_space(chip)
    usages = {config: space.usage(config, problem.precision) for config in space.ranked(problem)}
    sharing = [
        config for config, usage in usages.items() if usage.occupancy(chip, config.stages) > 1
    ]
    worst_first = reversed(with_fewer_registers(sharing, space, problem, spill_retries))
    return {(config.block_m, usages[config].waves): config for config in worst_first}


def _deepened(config: GemmConfig, problem: GemmProblem, chip: Chip) -> GemmConfig:
    """The registers limit the workgroups on a unit, so more stages come for free."""
    space, usage = config_space(chip), config_space(chip).usage(config, problem.precision)
    deeper = replace(config, stages=config.stages + 1)
    together = max(lean_occupancy(usage.waves * chip.wave_size), 2)
    fits = (
        space.has_room_for(deeper, problem.precision)
        and usage.occupancy(chip, deeper.stages) >= together
    )
    return deeper if fits else config


def launch(body: Body, chip: Chip) -> Launch:
    configs = [GemmConfig(**fields) for fields in attributes.get(body.function, "configs")]
    first, block_m = body.links[0].body, configs[0].block_m

    def emit(kernel: KernelBuilder, buffers: Buffers) -> None:
        kernel.narrows = True
        for link, config in zip(body.links, configs, strict=True):
            own = {argument: buffers[given] for argument, given in link.given.items()}
            work = Work(link.body, config, plan_of(link.body), kernel, own)
            with kernel.loop(ceil_div(link.body.space[2], config.block_n)) as loop:
                origin = (index.ZERO, kernel.workgroup * block_m, loop.step * config.block_n)
                product, epilogue = work.product(origin), work.epilogue(origin)
                epilogue.prefetch(config)
                with kernel.lds.scope():
                    accumulator = multiply_block(product)
                work.finish(product, epilogue, accumulator)
                # It frees LDS, and lets the next GEMM read what this one has stored.
                kernel.barrier(lds_only=False)

    instruction = configs[0].instruction(chip, attributes.get(first.gemm, "precision"))
    grid = [ceil_div(first.space[1], block_m)]
    settings = shown(configs[0]) | {"gemms": len(configs)}
    threads = configs[0].threads(instruction)
    return Launch(threads, grid, settings, emit, occupancy=lean_occupancy(threads))
