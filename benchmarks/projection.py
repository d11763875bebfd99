"""Sets the cost model's times beside those that MIOpen recorded on an AMD GPU. It needs no GPU.

The result is a projection: nothing of ours runs. The table is a CSV file of convolutions as
measurements.py takes it, of which the f16 rows count. Each has two estimates: that of the kernel,
and the rougher one of `rockfuse solvers`, which leaves out how the operands lie in memory.
"""

from __future__ import annotations

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

import measurements
import rockfuse as rf
from rockfuse.hardware import chips
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.miopen import jobs, lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--target", required=True)
    args = parser.parse_args()
    chip, speeds = chips.find(args.target), defaultdict(list)
    for row in csv.DictReader(args.table.read_text().splitlines()):
        line, seconds = row["problem"], float(row["ms"]) * 1e-3
        theirs = measurements.convolution(line, None, seconds)
        if not theirs or theirs.problem.precision != "f16" or row.get("suspect") == "1":
            continue
        problem = jobs.read(next(lines.commands(line))).problem
        (offers,) = rf.solvers(problem.graph(), args.target).values()
        estimates = (
            config_space(chip).best_seconds(theirs.problem, split=True),
            next(offer for offer in offers if offer.chosen).estimated_seconds,
        )
        pair = [seconds / (estimate + chip.launch_seconds) for estimate in estimates]
        speeds[problem.directions[0]].append(pair)
        print(f"{pair[0]:5.2f} {pair[1]:5.2f}  {seconds * 1e6:8.1f} us  {line}")
    for direction, pairs in speeds.items():
        kernel, solver = zip(*pairs, strict=True)
        print(
            f"{direction}, {len(pairs)} rows: MIOpen's time over ours is "
            f"{statistics.geometric_mean(kernel):.2f} ({min(kernel):.2f} to {max(kernel):.2f}), "
            f"and {statistics.geometric_mean(solver):.2f} by `rockfuse solvers`"
        )


if __name__ == "__main__":
    main()
