"""The cost model: the time of a GEMM with a config, without running anything."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.hardware.chips import Chip
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import Usage, tile_count
from rockfuse_dialects.sizes import ceil_div

LAUNCH_SECONDS = 2.5e-6


@dataclass(frozen=True)
class Weights:
    """Cycles, and bytes per cycle and compute unit."""

    cache_bandwidth: float = 48
    lds_bandwidth: float = 128
    store_bandwidth: float = 32
    load_latency: float = 800
    step_overhead: float = 80
    tile_overhead: float = 1500
    # The time of loading, as a multiple, where neither operand is K-contiguous.
    transposed_loads: float = 1.0
    # What each other instruction of a main loop takes from the matrix unit's time.
    issue_cycles: float = 4
    # The norm that joins times which overlap imperfectly: 1 adds them, infinity takes the largest.
    overlap: float = 3.0
    # The same, between the chip's work and the time of memory.
    memory_overlap: float = 3.0
    # What the split sums cost, as a multiple of reading them once; and their kernel's start.
    split_traffic: float = 1.0
    split_microseconds: float = LAUNCH_SECONDS * 1e6
    # The time of the multiplications, as a multiple of that at the peak rate.
    slowdown: float = 1.0


# By vendor, and by whether matrix instructions multiply. benchmarks/fit.py fitted NVIDIA's to times
# on an H100. AMD's are estimates from the manuals.
WEIGHTS = {
    ("amd", True): Weights(),
    ("amd", False): Weights(),
    ("nvidia", True): Weights(
        cache_bandwidth=51,
        lds_bandwidth=150,
        store_bandwidth=22,
        load_latency=1200,
        step_overhead=14,
        tile_overhead=1600,
        transposed_loads=0.89,
        overlap=4,
        memory_overlap=2.3,
        split_traffic=1.2,
        split_microseconds=0.93,
        slowdown=0.84,
    ),
    ("nvidia", False): Weights(
        cache_bandwidth=39,
        lds_bandwidth=130,
        store_bandwidth=34,
        load_latency=760,
        step_overhead=79,
        tile_overhead=1900,
        transposed_loads=1,
        overlap=1.4,
        memory_overlap=3,
        split_traffic=1,
        split_microseconds=3.6,
        slowdown=1.2,
    ),
}


def weights_for(chip: Chip, precision: str) -> Weights:
    return WEIGHTS[chip.vendor, chip.instructions[precision].is_matrix]


def seconds(
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    usage: Usage,
    competing_instructions: float,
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
    load = usage.stage_bytes / w.cache_bandwidth
    load *= 1 if problem.a_k_contiguous or problem.b_k_contiguous else w.transposed_loads
    lds = (usage.stage_bytes + usage.lds_read_bytes) / w.lds_bandwidth
    step = _joined(w.overlap, multiply * w.slowdown, load, lds)
    step += w.issue_cycles * competing_instructions * usage.waves / chip.simds_per_unit
    store = config.block_m * config.block_n * result_bytes / w.store_bandwidth

    # A unit is bound by its throughput, or by the latency of the tiles that it holds at once.
    in_flight = max(config.stages - 1 - (config.stages > 3), 1)
    lone_step = _joined(w.overlap, step + w.step_overhead, w.load_latency / in_flight)
    lone_tile = steps * lone_step + store + w.tile_overhead
    throughput = per_unit * (steps * step + store)
    cycles = max(throughput + w.tile_overhead, ceil_div(per_unit, occupancy) * lone_tile)

    written = problem.batches * problem.m * problem.n * config.split_k * result_bytes
    memory = memory_seconds(problem.operand_bytes + written, chip)
    total = _joined(w.memory_overlap, cycles / (chip.gigahertz * 1e9), memory)
    adding = w.split_microseconds * 1e-6 + w.split_traffic * memory_seconds(written, chip)
    return total + (adding if config.split_k > 1 else 0)


def _joined(norm: float, *times: float) -> float:
    return sum(time**norm for time in times) ** (1 / norm)


def memory_seconds(nbytes: float, chip: Chip) -> float:
    return nbytes / (chip.memory_gb_per_second * 1e9)
