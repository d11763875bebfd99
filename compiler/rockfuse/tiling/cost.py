"""The cost model, which picks a GEMM's config without running anything."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from rockfuse.hardware.chips import Chip
from rockfuse.tiling.configs import (
    ACCESS_BYTES,
    PRECISION_BYTES,
    GemmConfig,
    GemmProblem,
    candidates,
)
from rockfuse_dialects.sizes import ceil_div

LAUNCH_SECONDS = 2.5e-6
_MAX_PARTIAL_BYTES = 256 << 20
# Barriers, the branch, and the scalar arithmetic of a step.
_LOOP_INSTRUCTIONS = 16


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
    problem: GemmProblem, config: GemmConfig, chip: Chip, weights: Weights | None = None
) -> float:
    """The time of the GEMM's kernel, and of the one that adds up its splits; no first launch."""
    w = weights or weights_for(chip, problem.precision)

    precision, instruction = problem.precision, chip.instructions[problem.precision]
    result_bytes = 4 if config.split_k > 1 else problem.result_bytes
    tiles = problem.batches * config.split_k
    tiles *= ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)
    steps = ceil_div(problem.k, config.block_k * config.split_k)
    per_unit = ceil_div(tiles, chip.compute_units)
    waves = config.threads(chip, precision) // chip.wave_size
    occupancy = min(
        replace(config, stages=min(config.stages, steps)).occupancy(chip, precision), per_unit
    )

    stage_bytes = config.stage_bytes(precision)
    busy_simds = min(1.0, waves * occupancy / chip.simds_per_unit)
    multiply = config.block_m * config.block_n * config.block_k / (instruction.rate * busy_simds)
    load = stage_bytes / w.cache_bandwidth
    load *= 1 if problem.a_k_contiguous or problem.b_k_contiguous else w.transposed_loads
    lds = (stage_bytes + _lds_read_bytes(config, chip, precision)) / w.lds_bandwidth
    step = _joined(w.overlap, multiply * w.slowdown, load, lds)
    if instruction.is_matrix and instruction.family != "wgmma":
        step += (
            w.issue_cycles
            * _other_instructions(problem, config, chip)
            * waves
            / chip.simds_per_unit
        )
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


def _other_instructions(problem: GemmProblem, config: GemmConfig, chip: Chip) -> float:
    """In one step of one wave that stages its tiles through registers."""
    size, threads = PRECISION_BYTES[problem.precision], config.threads(chip, problem.precision)
    count = (
        _LOOP_INSTRUCTIONS
        + _lds_read_bytes(config, chip, problem.precision) / threads / ACCESS_BYTES
    )
    for rows, across in (
        (config.block_m, not problem.a_k_contiguous),
        (config.block_n, not problem.b_k_contiguous),
    ):
        loads = max(rows * config.block_k * size / threads / ACCESS_BYTES, 1)
        # A transposition shuffles each register, and writes a row at a time.
        count += 2 * loads + (4 * loads + max(ACCESS_BYTES / size - loads, 0) if across else loads)
    return count


def _lds_read_bytes(config: GemmConfig, chip: Chip, precision: str) -> float:
    """What all waves of a workgroup read from LDS in one step."""
    instruction = chip.instructions[precision]
    lanes, row_bytes = instruction.lanes, config.block_k * PRECISION_BYTES[precision]
    if instruction.family == "wgmma":
        return (
            config.block_m * config.waves_n + config.block_n * config.block_m // lanes.rows
        ) * row_bytes
    rows = config.block_m * config.waves_n + config.block_n * config.waves_m
    if lanes.exchanges:
        return rows * row_bytes * (1 if lanes.splits_k else 2)
    # Each lane reads its own rows and columns, and pairs of lanes share a read.
    per_lane = (
        config.block_m // config.waves_m // lanes.rows
        + config.block_n // config.waves_n // lanes.columns
    )
    return per_lane * row_bytes * config.threads(chip, precision) / 2


@lru_cache(1024)
def ranked(problem: GemmProblem, chip: Chip, *, split: bool = False) -> list[GemmConfig]:
    """Configs from the fastest to the slowest; with `split`, those that split k too."""
    configs = list(candidates(problem, chip))
    if split:
        configs += [
            replace(config, split_k=ways)
            for config in configs
            for ways in _splits(problem, config, chip)
        ]
    return sorted(configs, key=lambda config: (seconds(problem, config, chip), config))


def best_seconds(problem: GemmProblem, chip: Chip, *, split: bool = False) -> float:
    return seconds(problem, ranked(problem, chip, split=split)[0], chip)


def _splits(problem: GemmProblem, config: GemmConfig, chip: Chip) -> set[int]:
    """The numbers of splits that just fill the chip, each with some steps of its own."""
    tiles = (
        problem.batches * ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)
    )
    steps = ceil_div(problem.k, config.block_k)
    limit = min(steps // 2, _MAX_PARTIAL_BYTES // (4 * problem.batches * problem.m * problem.n))
    fills = {1, 2, config.occupancy(chip, problem.precision)}
    wanted = {min(chip.compute_units * fill // tiles, limit) for fill in fills}
    return {ceil_div(steps, ceil_div(steps, ways)) for ways in wanted if ways > 1}
