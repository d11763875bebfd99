"""The cost model: the time of a GEMM with a config, without running anything."""

from __future__ import annotations

from rockfuse.hardware.chips import Chip
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import Usage, tile_count
from rockfuse.tiling.persistence import Rings, room_for_rings, stride_of
from rockfuse.tiling.weights import WEIGHTS, Weights
from rockfuse_dialects.sizes import ceil_div

# With one tile, all teams but one idle. On an H200 that took up to this many times as long.
_LONE_TEAM = 1.25


def weights_for(chip: Chip, precision: str) -> Weights:
    return WEIGHTS[family_of(chip, precision)]


def family_of(chip: Chip, precision: str) -> str:
    return chip.generation if chip.instructions[precision].is_matrix else chip.vendor


def seconds(
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    usage: Usage,
    competing_instructions: float,
    speedup: float,
    w: Weights,
) -> float:
    """The time of the GEMM's kernel, and of the one that adds up its splits; no first launch."""
    split, epilogue = config.split_k > 1, problem.epilogue
    result_bytes = 4 if split else epilogue.written_bytes or problem.result_bytes
    written = problem.batches * problem.m * problem.n * config.split_k * result_bytes
    read = problem.operand_bytes + problem.batches * problem.m * problem.n * epilogue.read_bytes
    memory = w.memory_traffic * memory_seconds(read + written, chip)
    if usage.is_persistent:
        cycles = _persistent_cycles(problem, config, chip, usage, result_bytes, w)
        total = _joined(w.persistent_overlap, cycles / (chip.gigahertz * 1e9), memory)
    else:
        others = w.issue_cycles * competing_instructions * usage.waves / chip.simds_per_unit
        cycles = _cycles(problem, config, chip, usage, (others, speedup), result_bytes, w)
        total = _joined(w.memory_overlap, cycles / (chip.gigahertz * 1e9), memory)
    adding = w.split_microseconds * 1e-6 + w.split_traffic * memory_seconds(written, chip)
    return total + (adding if split else 0)


def _cycles(
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    usage: Usage,
    loop: tuple[float, float],
    result_bytes: int,
    w: Weights,
) -> float:
    """With a workgroup for each tile. The `loop` has other instructions' cycles, and a speedup."""
    steps = ceil_div(problem.k, config.block_k * config.split_k)
    per_unit = ceil_div(tile_count(problem, config) * config.split_k, chip.compute_units)
    stages = config.stages if config.is_deep else min(config.stages, steps)
    occupancy = min(usage.occupancy(chip, stages), per_unit)

    busy_simds = min(1.0, usage.waves * occupancy / chip.simds_per_unit)
    multiply = (
        config.block_m * config.block_n * config.block_k / (usage.instruction.rate * busy_simds)
    )
    in_f32 = usage.instruction.is_matrix and usage.instruction.operand == "f32"
    multiply *= w.f32_slowdown if in_f32 else w.slowdown
    load = usage.stage_bytes / w.cache_bandwidth
    load *= 1 if problem.a_k_contiguous or problem.b_k_contiguous else w.transposed_loads
    lds = (usage.stage_bytes + usage.lds_read_bytes) / w.lds_bandwidth
    others, speedup = loop
    step = (_joined(w.overlap, multiply, load, lds) + others) / speedup
    results = config.block_m * config.block_n
    store = results * (result_bytes + problem.epilogue.read_bytes) / w.store_bandwidth
    store += results * problem.epilogue.operations / chip.vector_lanes

    # A unit is bound by its throughput, or by the latency of the tiles that it holds at once.
    in_flight = max(config.stages - 1 - (config.stages > 3), 1)
    lone_step = _joined(w.overlap, step + w.step_overhead, w.load_latency / in_flight)
    lone_tile = steps * lone_step + store + w.tile_overhead
    throughput = per_unit * (steps * step + store)
    return max(throughput + w.tile_overhead, ceil_div(per_unit, occupancy) * lone_tile)


def _persistent_cycles(
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    usage: Usage,
    result_bytes: int,
    w: Weights,
) -> float:
    """Tiles follow one another as fast as the matrix unit, the cache and the teams allow."""
    steps = ceil_div(problem.k, config.block_k * config.split_k)
    tiles, columns = tile_count(problem, config), ceil_div(problem.n, config.block_n)
    stride = stride_of(tiles * config.split_k, columns, chip.compute_units)
    turns, results = ceil_div(tiles * config.split_k, stride), config.block_m * config.block_n
    same_b = stride % columns == 0 and problem.batches * config.split_k == 1
    resident = Rings.of(config, steps, room_for_rings(chip), same_b=same_b).resident
    rows = config.block_m + config.block_n / (max(turns, 1) if resident else 1)
    loaded = rows * config.block_k * usage.instruction.element_bytes

    multiply = results * config.block_k / usage.instruction.rate * w.slowdown
    lds = (loaded + usage.lds_read_bytes) / w.lds_bandwidth
    main = steps * (_joined(w.overlap, multiply, lds) + w.persistent_step_overhead)
    loading = steps * loaded / w.persistent_cache_bandwidth
    if not problem.a_k_contiguous and not problem.b_k_contiguous:
        loading *= w.persistent_transposed_loads
    epilogue = problem.epilogue
    storing = results * (result_bytes + epilogue.read_bytes) / w.persistent_store_bandwidth

    # Each warpgroup loads and prepares what its columns share, such as a bias.
    shared = w.column_rows * config.waves_m * config.block_n
    operations = epilogue.operations + 1 + w.reduction_operations * epilogue.reductions
    issue = (results + shared) * operations * w.persistent_operations / chip.vector_lanes
    # The more results a thread has, the fewer registers are left for its loads in flight.
    waits = w.read_latency * epilogue.read_bytes * config.accumulators(usage.instruction)
    alone = _joined(w.overlap, main, loading) + issue + waits + w.persistent_tile_overhead
    period = max(
        _joined(w.persistent_overlap, main, loading + storing, issue), alone / config.teams
    )
    cycles = w.persistent_overhead + (turns - 1) * period + alone + storing
    return cycles * (_LONE_TEAM if turns == 1 and config.teams > 1 else 1)


def _joined(norm: float, *times: float) -> float:
    return sum([time**norm for time in times]) ** (1 / norm)


def memory_seconds(nbytes: float, chip: Chip) -> float:
    return nbytes / (chip.memory_gb_per_second * 1e9)
