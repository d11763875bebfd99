"""The cost model: the time of a GEMM with a config, without running anything."""

from __future__ import annotations

from rockfuse.hardware.chips import Chip
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import Usage, tile_count
from rockfuse.tiling.weights import WEIGHTS, Weights
from rockfuse_dialects.sizes import ceil_div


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
    result_bytes = 4 if config.split_k > 1 else problem.result_bytes
    steps = ceil_div(problem.k, config.block_k * config.split_k)
    per_unit = ceil_div(tile_count(problem, config) * config.split_k, chip.compute_units)
    occupancy = min(usage.occupancy(chip, min(config.stages, steps)), per_unit)

    busy_simds = min(1.0, usage.waves * occupancy / chip.simds_per_unit)
    multiply_adds = config.block_m * config.block_n * config.block_k
    multiply = multiply_adds / (usage.instruction.rate * busy_simds)
    in_f32 = usage.instruction.is_matrix and usage.instruction.operand == "f32"
    multiply *= w.f32_slowdown if in_f32 else w.slowdown
    load = usage.stage_bytes / w.cache_bandwidth
    load *= 1 if problem.a_k_contiguous or problem.b_k_contiguous else w.transposed_loads
    lds = (usage.stage_bytes + usage.lds_read_bytes) / w.lds_bandwidth
    step = _joined(w.overlap, multiply, load, lds)
    step += w.issue_cycles * competing_instructions * usage.waves / chip.simds_per_unit
    step /= speedup
    store = config.block_m * config.block_n * result_bytes / w.store_bandwidth

    # A unit is bound by its throughput, or by the latency of the tiles that it holds at once.
    in_flight = max(config.stages - 1 - (config.stages > 3), 1)
    lone_step = _joined(w.overlap, step + w.step_overhead, w.load_latency / in_flight)
    lone_tile = steps * lone_step + store + w.tile_overhead
    throughput = per_unit * (steps * step + store)
    cycles = max(throughput + w.tile_overhead, ceil_div(per_unit, occupancy) * lone_tile)

    written = problem.batches * problem.m * problem.n * config.split_k * result_bytes
    memory = w.memory_traffic * memory_seconds(problem.operand_bytes + written, chip)
    total = _joined(w.memory_overlap, cycles / (chip.gigahertz * 1e9), memory)
    adding = w.split_microseconds * 1e-6 + w.split_traffic * memory_seconds(written, chip)
    return total + (adding if config.split_k > 1 else 0)


def _joined(norm: float, *times: float) -> float:
    return sum(time**norm for time in times) ** (1 / norm)


def memory_seconds(nbytes: float, chip: Chip) -> float:
    return nbytes / (chip.memory_gb_per_second * 1e9)
