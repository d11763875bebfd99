"""Picks the config of a recurrent layer, from an estimate of the time of one step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import lru_cache
from typing import Any

from rockfuse.hardware.chips import Chip
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.recurrence import (
    RUN,
    SIMDS_PER_WORKGROUP,
    VECTOR_UNITS,
    Product,
    RnnConfig,
    RnnProblem,
    Share,
    WeightPlacement,
    loads_a_step_ahead,
    streams_weights,
    weight_placements,
)
from rockfuse.tiling.space import ConfigSpace
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import ceil_div, round_up

# Cycles, and bytes per cycle and compute unit. Those of grids and of interleaving are fitted to the
# steps of DeepBench's RNNs and of the large case, on an H200.
_BATCH_CYCLES, _GRID_CYCLES = 300, 700
_CYCLES_PER_SLICE, _CYCLES_PER_WAVE = 5.4, 10
_PROBE_CYCLES, _POLLING_SLOWDOWN = 230, 2.7
_MAIL_CYCLES, _MAIL_BANDWIDTH = 590, 4.7
_INTERLEAVING_CYCLES, _HELD_BANDWIDTH = 260, 42
# Without a grid's waits, a step on the matrix unit takes this share of the sum of its parts.
_BATCH_OVERLAP = 0.7
_LDS_BANDWIDTH, _LONE_WAVE_SLOWDOWN = 128, 1.25
# From one matrix instruction to the next on the same accumulator.
_MATRIX_LATENCY = 33
# A step's GEMM finds some of its weights in a cache, which that model does not expect.
_WARM_GEMM = 0.8
# A cooperative launch takes as long as so many plain ones.
_GRID_LAUNCHES = 2
_SPLITS = (1, 2, 4)
# These bound a kernel's code, all of which is unrolled.
_MAX_PER_THREAD, _MAX_MULTIPLIES = 16, 4608
_MAX_STREAMED = 0.4
# A guess at how far the models of a step and of a GEMM may disagree.
_FUSING_MARGIN = 1.25


def ranked(problem: RnnProblem, space: ConfigSpace[Any]) -> list[RnnConfig]:
    """Configs from the fastest to the slowest. "step" has some, unless there is an input."""
    return list(_step_seconds(problem, space))


def input_pays(
    fused: RnnProblem,
    config: RnnConfig,
    apart: RnnProblem,
    apart_config: RnnConfig,
    gemm: GemmProblem,
    space: ConfigSpace[Any],
) -> bool:
    """Whether the input product clearly adds less to the steps than it takes as a GEMM."""
    if streams_weights(fused, config, space.chip):
        return False  # each step would wait for weights from the cache
    added = added_seconds(fused, config, apart, apart_config, space)
    return _FUSING_MARGIN * added < space.best_seconds(gemm, split=True)


def added_seconds(
    problem: RnnProblem,
    config: RnnConfig,
    before: RnnProblem,
    config_before: RnnConfig,
    space: ConfigSpace[Any],
) -> float:
    """How much longer all steps take than they did."""
    step = _step_seconds(problem, space)[config] - _step_seconds(before, space)[config_before]
    return step * problem.steps


@lru_cache(256)
def _step_seconds(problem: RnnProblem, space: ConfigSpace[Any]) -> dict[RnnConfig, float]:
    chip, timed = space.chip, [] if problem.input else list(_stepwise(problem, space))
    stepping = min((seconds for seconds, _ in timed), default=0)
    for seconds, config in _persistent(problem, chip):
        if config.slices > 1 and config.workgroups(problem) > chip.assured_multiprocessors:
            # Smaller cards take steps in its place, and count as much as full-size ones.
            seconds = max(seconds, (seconds + stepping) / 2)
        timed.append((seconds, config))
    return {config: seconds for seconds, config in sorted(timed, key=lambda it: it[0])}


def _persistent(problem: RnnProblem, chip: Chip) -> Iterator[tuple[float, RnnConfig]]:
    for plain in _shapes(problem, chip):
        for config in _forms(problem, plain, chip):
            if (cycles := _cycles(problem, config, chip)) is not None:
                rounds = ceil_div(config.workgroups(problem), chip.compute_units)
                start = chip.launch_seconds * (_GRID_LAUNCHES if config.slices > 1 else 1)
                yield rounds * cycles / (chip.gigahertz * 1e9) + start / problem.steps, config


def _shapes(problem: RnnProblem, chip: Chip) -> Iterator[RnnConfig]:
    widest = round_up(max(it.units for it in problem.products), VECTOR_UNITS)
    slicings = sorted({ceil_div(widest, units) for units in range(RUN, widest + 1, RUN)})
    slicings = slicings[:1] if problem.input else slicings
    blocks = [it for it in (1, 2, 4, 8, 16, 32, 64, 128) if it < 2 * problem.batch]
    slicings = [it for it in slicings if _may_hold_weights(problem, it, chip)]
    for block_b, slices, threads in itertools.product(blocks, slicings, (128, 256, 512)):
        splits = [it for it in (1, 2, 4, 8, 16) if it * chip.wave_size <= threads]
        for waves_k in itertools.product(splits, repeat=len(problem.products)):
            config = RnnConfig("grid" if slices > 1 else "batch", block_b, slices, threads, waves_k)
            if slices > 1 and config.workgroups(problem) > chip.multiprocessors:
                break
            if not _is_small(problem, config):
                break
            yield config


def _may_hold_weights(problem: RnnProblem, slices: int, chip: Chip) -> bool:
    """A quick look, which spares most configs of a wide layer the model."""
    weights = sum(it.gates * it.units * it.k for it in problem.products)
    registers = 4 * chip.registers_per_simd_lane * chip.wave_size * SIMDS_PER_WORKGROUP
    room = (registers + chip.lds_per_workgroup) * round_up(slices, _SPLITS[-1])
    return (1 - _MAX_STREAMED) * weights * element_bytes(problem.precision) <= room


def _forms(problem: RnnProblem, plain: RnnConfig, chip: Chip) -> Iterator[RnnConfig]:
    if plain.strategy == "batch":
        yield plain
        if loads_a_step_ahead(problem, plain) and problem.batch > plain.block_b:
            yield replace(plain, interleaved=True)
        return
    # Smaller blocks shorten a workgroup's vector too, and for nothing, while the chip has room.
    is_full = plain.block_b == 1 or 2 * plain.workgroups(problem) > chip.assured_multiprocessors
    for split_k, polls in itertools.product(_splits(problem) if is_full else (1,), (False, True)):
        config = replace(
            plain, polls=polls, split_k=split_k, slices=round_up(plain.slices, split_k)
        )
        if plain.slices >= split_k and config.workgroups(problem) <= chip.multiprocessors:
            yield config


def _cycles(problem: RnnProblem, config: RnnConfig, chip: Chip) -> float | None:
    """One step of one workgroup, with its part of loading the weights."""
    if (places := weight_placements(problem, config, chip)) is None:
        return None
    shares, cell = Share.all_of(problem, config, chip), _cell_cycles(problem, config, chip)
    products = waits = 0.0
    for share, place in zip(shares, places, strict=True):
        if (multiplying := _product_cycles(problem, share, place)) is None:
            return None
        products += multiplying
        waits += share.fragments * share.fragment_bytes / problem.steps / chip.cache_bandwidths[0]
        if problem.input and share is shares[-1]:  # it needs no barrier of its own
            cell += share.vector_bytes / _LDS_BANDWIDTH
            cell += 0 if problem.shares_accumulators else 2 * share.sum_bytes / _LDS_BANDWIDTH
        else:
            cell += 2 * share.sum_bytes / _LDS_BANDWIDTH
            waits += _exchange_cycles(share)
    if config.polls:  # it still starts with one barrier
        waits += chip.grid_barrier_seconds * chip.gigahertz * 1e9 / problem.steps
    if config.interleaved:  # its sequences have only half a step to arrive
        held = config.block_b * problem.products[0].units * problem.held_bytes
        waits += _INTERLEAVING_CYCLES + held / _HELD_BANDWIDTH
    cycles = waits + (2 * math.hypot(cell, products) if config.interleaved else cell + products)
    overlaps = config.slices == 1 and shares[0].instruction.is_matrix
    return cycles * (_BATCH_OVERLAP if overlaps else 1)


def _product_cycles(problem: RnnProblem, share: Share, place: WeightPlacement) -> float | None:
    config, chip, instruction = share.config, share.chip, share.instruction
    streamed = share.fragments - place.registers - place.lds
    multiplies = share.tiles_m * share.fragments * instruction.fragment_k // instruction.lane_k
    if config.blocks * multiplies > _MAX_MULTIPLIES or streamed > _MAX_STREAMED * share.fragments:
        return None
    if config.polls and not (instruction.is_matrix or share.polls_whole_vector):
        return None  # LLVM would sink plain FMAs out of the loop that retries, and spill the vector
    waves, size = config.threads // chip.wave_size, instruction.m * instruction.n * instruction.k
    multiply = multiplies * size * max(waves, chip.simds_per_unit) / instruction.rate
    lane_bytes = instruction.fragment_k * share.element_bytes * instruction.operand_rows[0]
    # A load of the vector is a little quicker if all lanes read the same bytes.
    reads = share.tiles_m * share.slabs * config.threads * lane_bytes
    lds = reads * (1 if instruction.is_matrix else 0.75) + place.lds * share.fragment_bytes
    loads = streamed * share.fragment_bytes / chip.cache_bandwidths[0]
    if config.slices > 1:
        vector = config.block_b * share.product.k * share.element_bytes / config.split_k
        # Waves that poll go past the L1 cache, and so do not share their loads.
        vector *= _POLLING_SLOWDOWN * share.waves_n if config.polls else 1
        loads += vector / chip.cache_bandwidths[1]
    together = waves * ceil_div(config.workgroups(problem), chip.compute_units)
    is_alone = together <= chip.simds_per_unit
    if not instruction.is_matrix:  # a wave that has its SIMD to itself mostly waits for LDS
        return math.hypot(multiply, lds / _LDS_BANDWIDTH * (1 + is_alone), loads)
    multiply = max(multiply, multiplies / (share.tiles_m * share.tiles_n) * _MATRIX_LATENCY)
    return math.hypot(multiply, lds / _LDS_BANDWIDTH, loads) * _LONE_WAVE_SLOWDOWN**is_alone


def _exchange_cycles(share: Share) -> float:
    """What a step waits for the vector, and for its team's sums."""
    config, chip = share.config, share.chip
    if config.slices == 1:
        return _BATCH_CYCLES
    cycles = _GRID_CYCLES + _CYCLES_PER_SLICE * config.slices
    cycles += _CYCLES_PER_WAVE * config.threads // chip.wave_size
    seconds = chip.polling_seconds if config.polls else chip.grid_barrier_seconds
    if config.polls and not share.polls_whole_vector:
        cycles += _PROBE_CYCLES
        seconds += chip.polling_seconds / 2  # there and back, without the way of the write
    if config.split_k > 1:
        cycles += _MAIL_CYCLES + 4 * share.mail_slot / config.slices / _MAIL_BANDWIDTH
        seconds += chip.polling_seconds
    return cycles + seconds * chip.gigahertz * 1e9


def _cell_cycles(problem: RnnProblem, config: RnnConfig, chip: Chip) -> float:
    """A lone wave issues an instruction only every other cycle."""
    per_thread = max(config.per_thread(it.units) for it in problem.products)
    lanes = chip.instructions["f32"].rate
    return per_thread * problem.cell_instructions * max(config.threads / lanes, 2)


def _stepwise(problem: RnnProblem, space: ConfigSpace[Any]) -> Iterator[tuple[float, RnnConfig]]:
    precision, chip = problem.precision, space.chip
    candidates = space.candidates(GemmProblem(1, 1, 1, 1, precision, 4, 0))
    for tiles, split_k in itertools.product(candidates, _splits(problem)):
        if any(tiles.block_m < it.gates * RUN * split_k for it in problem.products):
            continue
        teams = max(_teams(it, tiles, split_k) for it in problem.products)
        config = RnnConfig(
            "step",
            tiles.block_n,
            teams * split_k,
            tiles.threads(chip.instructions[precision]),
            (1,) * len(problem.products),
            astuple(tiles),
            split_k=split_k,
        )
        shares = Share.all_of(problem, config, chip)
        if not _is_small(problem, config) or shares[0].sum_bytes > chip.lds_per_workgroup:
            continue
        seconds = _cell_cycles(problem, config, chip) / (chip.gigahertz * 1e9)
        for it in problem.products:
            weights = problem.directions * it.gates * it.units * it.k * element_bytes(precision)
            gemm = GemmProblem(
                problem.directions * split_k,
                teams * tiles.block_m,
                problem.batch,
                ceil_div(it.k, split_k),
                precision,
                4,
                weights,
            )
            seconds += _WARM_GEMM * space.seconds(gemm, tiles)
            seconds += config.launches_per_product * chip.launch_seconds
        yield seconds, config


def _teams(product: Product, tiles: GemmConfig, split_k: int) -> int:
    units = tiles.block_m // product.gates // (RUN * split_k) * RUN * split_k
    return ceil_div(round_up(product.units, VECTOR_UNITS), units)


def _splits(problem: RnnProblem) -> tuple[int, ...]:
    return _SPLITS if len(problem.products) == 1 else _SPLITS[:1]


def _is_small(problem: RnnProblem, config: RnnConfig) -> bool:
    widths = [it.units for it in problem.products]
    widths += [problem.input.vector_units] if problem.input else []
    return all(config.per_thread(width) <= _MAX_PER_THREAD for width in widths)
