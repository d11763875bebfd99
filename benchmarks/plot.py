"""Draws the rows that convolutions.py wrote with --json, beside the GPU's limit."""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

from rockfuse.miopen import jobs, lines
from rockfuse.miopen.conv_problem import DIRECTIONS, ConvProblem
from rockfuse_dialects.sizes import volume


def least_seconds(
    problem: ConvProblem, direction: str, teraflops: float, terabytes: float
) -> float:
    """At the peak rate of f16 arithmetic, or of moving each tensor once."""
    x, w, y = (volume(problem.shape(name)) for name in "xwy")
    if max(problem.shape("w")[2:]) == 1 and direction != "backward_data":  # a stride skips pixels
        x = y // problem.shape("y")[1] * problem.shape("x")[1]
    return max(2 * problem.multiply_adds / teraflops, 2 * (x + w + y) / terabytes) / 1e12


def name_of(problem: ConvProblem) -> str:
    (_, channels, side, _), (filters, _, taps, _) = problem.shape("x"), problem.shape("w")
    return f"{taps}x{taps}/{problem.geometry.strides[0]}, {channels} to {filters}, {side}px"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--peer", default="cuDNN")
    parser.add_argument("--gpu", default="NVIDIA H100")
    parser.add_argument("--teraflops", type=float, default=989)
    parser.add_argument(
        "--terabytes", type=float, default=3.35, help="a second, to and from memory"
    )
    args = parser.parse_args()
    rows = json.loads(args.rows.read_text())
    figure, panels = pyplot.subplots(1, 3, figsize=(11, 5.6), sharey=True, layout="constrained")
    for direction, panel in zip(DIRECTIONS, panels, strict=True):
        own = [row for row in rows if row["direction"] == direction]
        problems = [
            jobs.read(next(lines.commands(f"convfp16 {it['problem']}"))).problem for it in own
        ]
        least = [least_seconds(it, direction, args.teraflops, args.terabytes) for it in problems]
        shares = {
            key: [a / row[key] for a, row in zip(least, own, strict=True)]
            for key in ("rockfuse", "peer")
        }
        names, means = list(map(name_of, problems)), {}
        for key, label, colour in (
            ("peer", args.peer, "#8a93a5"),
            ("rockfuse", "rockfuse", "#c8361f"),
        ):
            panel.plot(shares[key], names, "o", color=colour, label=label, markersize=5)
            means[key] = statistics.geometric_mean(shares[key])
        speed = f"{means['rockfuse'] / means['peer']:.2f} of {args.peer}'s speed"
        panel.set(title=f"{direction.replace('_', ' ')}\n{speed}", xlim=(0, 1))
        panel.grid(color="#e6e8ee")
        print(f"{direction}: {speed}, {means['rockfuse']:.0%} of the limit")
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower left")
    figure.supxlabel(f"Share of the limit of an {args.gpu}; right is faster")
    figure.savefig(args.picture, dpi=90)


if __name__ == "__main__":
    main()
