"""Fits the cost model's weights to recorded times, and prints them with their held-out error.

measurements.py lists the files that it takes.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import measurements
from measurements import Measurement
from rockfuse.hardware import chips
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.tiling import cost
from rockfuse.tiling.configs import GemmConfig
from rockfuse.tiling.weights import WEIGHTS, Weights

FOLDS = 4
# Errors beyond this count less than their square.
OUTLIER = 0.1
# Where times come without configs: so often the model picks its best ones, and is fitted to those.
ROUNDS = 2


@dataclass(frozen=True)
class Fit:
    """Each weight is drawn to that of `start` with the force `prior`, so few times move it little.

    The loop that was timed is `speedup` times as fast as that of its config, and its times hold
    `overhead` seconds that are none of the kernel's.
    """

    chip: chips.Chip
    start: Weights
    prior: float
    speedup: float
    overhead: float

    def seconds(self, one: Measurement, config: GemmConfig, weights: Weights) -> float:
        space, problem = config_space(self.chip), one.problem
        usage, loop = (
            space.usage(config, problem.precision),
            space.loop_of(config, problem.precision),
        )
        # Somebody else's kernel ran, even if our estimate of registers has no room for it.
        usage = replace(usage, registers=min(usage.registers, 256))
        competing = loop.competing_instructions(problem, config, usage)
        speedup = loop.speedup * self.speedup
        return cost.seconds(problem, config, self.chip, usage, competing, speedup, weights)

    def config(self, one: Measurement, weights: Weights) -> GemmConfig:
        return one.config or min(
            config_space(self.chip).ranked(one.problem, split=True),
            key=lambda config: self.seconds(one, config, weights),
        )

    def misses(
        self, times: list[Measurement], configs: list[GemmConfig], weights: Weights
    ) -> np.ndarray:
        """Logarithms of the predicted time over the measured one."""
        pairs = zip(times, configs, strict=True)
        predicted = np.array([self.seconds(one, config, weights) for one, config in pairs])
        return np.log((predicted + self.overhead) / [one.seconds for one in times])

    def errors(self, times: list[Measurement], weights: Weights) -> np.ndarray:
        return self.misses(times, [self.config(one, weights) for one in times], weights)

    def weights(self, times: list[Measurement]) -> Weights:
        start, sites = np.array(astuple(self.start)), sites_of(times)
        # Other libraries split K in other ways, so only a sweep says what our splits cost.
        free = np.array([bool(sites) or "split" not in name for name in asdict(self.start)])

        def scaled(logs: np.ndarray) -> list[float]:
            return (start * np.exp(logs * free)).tolist()

        def residuals(logs: np.ndarray, configs: list[GemmConfig]) -> np.ndarray:
            misses = self.misses(times, configs, Weights(*scaled(logs)))
            for site in sites:  # an error common to a GEMM's configs changes no choice
                misses[site] -= 0.8 * misses[site].mean()
            # Squared, this is the soft L1 loss. The prior stays quadratic.
            softened = misses * np.sqrt(2 / (1 + np.sqrt(1 + (misses / OUTLIER) ** 2)))
            return np.concatenate([self.prior * logs, softened])

        weights, logs = self.start, 0 * start
        for _ in range(1 if all(one.config for one in times) else ROUNDS):
            configs = [self.config(one, weights) for one in times]
            logs = least_squares(residuals, logs, ftol=1e-4, args=(configs,)).x
            weights = Weights(*(float(f"{one:.2g}") for one in scaled(logs)))
        return weights

    def held_out(self, times: list[Measurement]) -> np.ndarray:
        """Each error comes from a fit that saw no time of its shape."""
        folds = {shape: n % FOLDS for n, shape in enumerate(dict.fromkeys(t.shape for t in times))}
        errors = []
        for fold in set(folds.values()):
            seen = [one for one in times if folds[one.shape] != fold]
            unseen = [one for one in times if folds[one.shape] == fold]
            errors.append(self.errors(unseen, self.weights(seen) if seen else self.start))
        return np.concatenate(errors)

    def loss(self, times: list[Measurement], weights: Weights) -> float:
        """The time of the model's picks over that of the best configs that were timed."""
        ratios = []
        for site in sites_of(times):
            own = [times[number] for number in site]
            pick = min(own, key=lambda one: self.seconds(one, one.config, weights))
            ratios.append(pick.seconds / min(one.seconds for one in own))
        return float(np.exp(np.log(ratios).mean()))


def sites_of(times: list[Measurement]) -> list[list[int]]:
    """For each GEMM that a sweep timed with several configs, the numbers of its times."""
    found = defaultdict(list)
    for number, one in enumerate(times):
        if one.shape == one.problem:
            found[one.problem].append(number)
    return [site for site in found.values() if len(site) > 2]


def summary(errors: np.ndarray) -> str:
    median, worst = np.percentile(np.abs(np.expm1(errors)), [50, 90])
    bias = np.exp(np.median(errors))
    return f"median error {median:.1%}, 90th percentile {worst:.0%}, over measured {bias:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--target", help="the chip of a table's times")
    parser.add_argument("--start", choices=WEIGHTS, help="the weights to start from")
    parser.add_argument("--prior", type=float, default=0.15, help="how hard they draw")
    parser.add_argument("--speedup", type=float, default=1, help="of the timed loop over ours")
    parser.add_argument("--overhead", type=float, help="in each time, in us (default: a launch)")
    args = parser.parse_args()
    if not (target := args.target or measurements.target_of(args.files[0])):
        parser.error("a table needs --target")
    chip, by_family = chips.find(target), defaultdict(list)
    for one in (one for path in args.files for one in measurements.read(path, chip)):
        by_family[cost.family_of(chip, one.problem.precision)].append(one)
    for family, times in by_family.items():
        # A sweep times replays that run back to back, which hides the launch.
        launch = 0 if sites_of(times) else chip.launch_seconds
        overhead = launch if args.overhead is None else args.overhead * 1e-6
        start = WEIGHTS.get(args.start, Weights())
        start = replace(start, split_microseconds=chip.launch_seconds * 1e6)
        fit, old = Fit(chip, start, args.prior, args.speedup, overhead), WEIGHTS[family]
        weights = fit.weights(times)
        print(f"{family}: {asdict(weights)}")
        print(f"  {len(times)} times of {len({one.shape for one in times})} shapes")
        print(f"  present weights: {summary(fit.errors(times, old))}")
        print(f"  fitted, held out: {summary(fit.held_out(times))}")
        if sites_of(times):
            before, after = (fit.loss(times, one) for one in (old, weights))
            print(f"  picks go from {before:.3f} to {after:.3f} of the best")


if __name__ == "__main__":
    main()
