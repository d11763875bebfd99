"""Fits the cost model's weights to the times that sweep.py wrote, and prints them."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, astuple
from itertools import groupby
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from rockfuse.hardware import chips
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.tiling import cost
from rockfuse.tiling.configs import GemmConfig, GemmProblem

# One GEMM, with the time of each config.
Site = tuple[GemmProblem, dict[GemmConfig, float]]
# How hard each weight is drawn to its estimate, so that few times cannot send it far.
PRIOR = 0.15


def read(paths: list[Path]) -> tuple[chips.Chip, list[Site]]:
    sites, files = [], [json.loads(path.read_text()) for path in paths]
    for row in (row for file in files for row in file["rows"]):
        trials = sorted((it for it in row["trials"] if it.get("gemm")), key=lambda it: it["solver"])
        for gemm, own in groupby(trials, lambda it: it["gemm"]):
            times = {GemmConfig(**it["config"]): it["seconds"] for it in own}
            sites += [(GemmProblem(**gemm), times)] if len(times) > 2 else []
    return chips.find(files[0]["target"]), sites


def misses(site: Site, chip: chips.Chip, weights: cost.Weights) -> np.ndarray:
    """Logarithms. An error common to a site's configs counts little: it changes no choice."""
    problem, times = site
    errors = np.log([config_space(chip).seconds(problem, it, weights) / times[it] for it in times])
    return errors - 0.8 * errors.mean()


def loss(sites: list[Site], chip: chips.Chip, weights: cost.Weights) -> float:
    ratios = [
        times[min(times, key=lambda it: config_space(chip).seconds(problem, it, weights))]
        / min(times.values())
        for problem, times in sites
    ]
    return float(np.exp(np.log(ratios).mean()))


def fit(sites: list[Site], chip: chips.Chip) -> cost.Weights:
    start = np.array(astuple(cost.Weights()))

    def residuals(logs: np.ndarray) -> np.ndarray:
        weights = cost.Weights(*(start * np.exp(logs)))
        return np.concatenate([PRIOR * logs, *(misses(it, chip, weights) for it in sites)])

    best = least_squares(residuals, 0 * start, loss="soft_l1", f_scale=0.1).x
    return cost.Weights(*(float(f"{it:.2g}") for it in start * np.exp(best)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+")
    chip, sites = read(parser.parse_args().sweeps)
    for matrix in (True, False):
        own = [it for it in sites if chip.instructions[it[0].precision].is_matrix == matrix]
        if own:
            weights, old = fit(own, chip), cost.WEIGHTS[chip.vendor, matrix]
            print(f"{chip.vendor, matrix}: {asdict(weights)}")
            before, after = (loss(own, chip, it) for it in (old, weights))
            print(f"  on {len(own)} sites, picks go from {before:.3f} to {after:.3f} of the best")


if __name__ == "__main__":
    main()
