"""Picks a few variants of a GEMM that together serve all its sizes, and the sizes that each takes.

Every variant is a kernel to compile, so one is added only if it cuts the time over the range.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rockfuse.tiling import cost
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import tile_count
from rockfuse.tiling.space import MIN_STEPS, ConfigSpace
from rockfuse_dialects.sizes import ceil_div

_MAX_VARIANTS = 3
# What one more variant must save: of the mean time over all sizes, or of the time at one.
_MIN_MEAN_GAIN, _MIN_PEAK_GAIN = 0.05, 0.3
# Between neighbouring sizes, a smaller gain is no reason for one more band.
_MIN_BAND_GAIN = 0.03
# Candidates are the best few configs at every so many of the likely sizes, and of the others.
_ANCHOR_SPACINGS, _BEST_FEW = (3, 9), 3
# The typical size gets a variant that is this near the best.
_NEAR_BEST = 0.01
# A size this many doublings from the typical one counts half. One far below it, or far above
# it, counts so little.
_LIKELY_OCTAVES, _LEAST_WEIGHTS = 3, (0.05, 0.4)
# An open kernel takes longer to work out where its tile lies.
_OPEN_OVERHEAD = 1.5
# Stands for the slowdown at a size that no variant serves yet.
_HOPELESS = 1e6


@dataclass(frozen=True, order=True)
class Variant:
    """With a `fill`, K is split until each compute unit has so many workgroups."""

    config: GemmConfig
    fill: int = 0


@dataclass(frozen=True)
class Band:
    """It takes the calls with up to `limit` results that no earlier band takes."""

    limit: float
    variant: Variant


def results_of(problem: GemmProblem) -> int:
    return problem.batches * problem.m * problem.n


def bands(
    problems: Sequence[GemmProblem],
    typical: GemmProblem,
    space: ConfigSpace[Any],
    split_gain: float,
) -> list[Band]:
    """`problems` sample the sizes, smallest first. Split-K must be `split_gain` times as fast."""
    if results_of(typical) > results_of(problems[-1]):
        typical = problems[-1]
    others = (problem for problem in problems if results_of(problem) != results_of(typical))
    problems = sorted([*others, typical], key=results_of)
    usual = problems.index(typical)
    octaves = (math.log2(results_of(problem) / results_of(typical)) for problem in problems)
    # A typical size that is the largest says nothing of the others.
    reach = math.inf if usual == len(problems) - 1 else _LIKELY_OCTAVES
    weights = [max(1 / (1 + (n / reach) ** 4), _LEAST_WEIGHTS[n > 0]) for n in octaves]
    anchors = [
        problem
        for number, problem in enumerate(problems)
        if not (number - usual) % _ANCHOR_SPACINGS[weights[number] < 0.5] or problem is problems[-1]
    ]
    slowdowns = _slowdowns(problems, _candidates(anchors, space, split_gain), space, split_gain)
    firsts = [variant for variant, row in slowdowns.items() if row[usual] <= 1 + _NEAR_BEST]
    chosen = _cover(firsts, slowdowns, weights)

    found: list[Band] = []
    for number in reversed(range(len(problems))):
        best = min(chosen, key=lambda variant: slowdowns[variant][number])
        margin = 1 if number == usual else 1 - _MIN_BAND_GAIN
        if not found:
            found.append(Band(math.inf, best))
        elif slowdowns[best][number] < slowdowns[found[-1].variant][number] * margin:
            between = math.isqrt(results_of(problems[number]) * results_of(problems[number + 1]))
            found.append(Band(between, best))
    return found[::-1]


def _candidates(
    problems: Sequence[GemmProblem], space: ConfigSpace[Any], split_gain: float
) -> list[Variant]:
    found = set()
    for problem in problems:
        found |= set(map(Variant, space.ranked(problem)[:_BEST_FEW]))
        if split_gain < math.inf and results_of(problem) < space.chip.compute_units * 128 * 128:
            for config in heapq.nsmallest(_BEST_FEW, space.splits(problem), space.order(problem)):
                workgroups = tile_count(problem, config) * config.split_k
                fill = ceil_div(workgroups, space.chip.compute_units)
                found.add(Variant(replace(config, split_k=1), fill))
    return sorted(found)


def _slowdowns(
    problems: Sequence[GemmProblem],
    variants: Sequence[Variant],
    space: ConfigSpace[Any],
    split_gain: float,
) -> dict[Variant, list[float]]:
    """For each size, a variant's time over that of a program compiled for the size."""
    weights = cost.weights_for(space.chip, problems[0].precision)
    weights = replace(weights, tile_overhead=weights.tile_overhead * _OPEN_OVERHEAD)

    def seconds(problem: GemmProblem, variant: Variant) -> float:
        config = variant.config
        if variant.fill:
            filling = space.chip.compute_units * variant.fill // tile_count(problem, config)
            parts = min(filling, problem.k // (MIN_STEPS * config.block_k))
            if parts < 2:
                return math.inf
            config = replace(config, split_k=parts)
        return space.seconds(problem, config, weights) + space.chip.launch_seconds

    table: dict[Variant, list[float]] = {variant: [] for variant in variants}
    for problem in problems:
        times = {variant: seconds(problem, variant) for variant in variants}
        whole = min(time for variant, time in times.items() if not variant.fill)
        splits = whole >= split_gain * min(times.values())
        best = min(times.values()) if splits else whole
        for variant, time in times.items():
            table[variant].append(time / best if splits or not variant.fill else math.inf)
    return table


def _regret(slowdown: float) -> float:
    """The cost model cannot tell small losses from none, so a large one counts for more."""
    loss = math.log(min(slowdown, _HOPELESS))
    return loss * (0.5 + 3 * loss)


def _cover(
    firsts: Sequence[Variant], slowdowns: dict[Variant, list[float]], weights: Sequence[float]
) -> list[Variant]:
    """One of `firsts`, and those that help most. Earlier ones may give way to better ones."""

    def served(chosen: Sequence[Variant]) -> list[float]:
        return [min(times) for times in zip(*(slowdowns[one] for one in chosen), strict=True)]

    def mean(chosen: Sequence[Variant]) -> float:
        pairs = zip(weights, served(chosen), strict=True)
        return sum(weight * _regret(slowdown) for weight, slowdown in pairs) / sum(weights)

    def completed(others: Sequence[Variant]) -> list[Variant]:
        return min(([*others, variant] for variant in slowdowns), key=mean)

    chosen = min(([variant] for variant in firsts), key=mean)
    while len(chosen) < _MAX_VARIANTS:
        more = completed(chosen)
        for _ in chosen[1:]:
            more = completed([more[0], *more[2:]])
        more = min(([variant, *more[1:]] for variant in firsts), key=mean)
        gains = zip(weights, served(chosen), served(more), strict=True)
        peak = max(weight * math.log(old / new) for weight, old, new in gains if new < math.inf)
        if mean(chosen) - mean(more) < _MIN_MEAN_GAIN and peak < _MIN_PEAK_GAIN:
            break
        chosen = more
    return chosen
