"""Times many GEMM configs for each convolution of a workload, to fit the cost model to.

python benchmarks/sweep.py benchmarks/workloads/resnet50.txt sweep.json
"""

from __future__ import annotations

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple
from pathlib import Path

import convolutions
import peer
from rockfuse import api, compilation, settings
from rockfuse.options import Options
from rockfuse.tiling import cost
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.workers.pool import POOL
from rockfuse.workers.protocol import ListProblems


def varied(problem: GemmProblem, target: str, count: int) -> list[GemmConfig]:
    """The model's favourites, with no more than three of one tile."""
    chosen: list[GemmConfig] = []
    for config in cost.ranked(problem, Options(target).chip, split=True):
        alike = [
            it for it in chosen if (it.block_m, it.block_n) == (config.block_m, config.block_n)
        ]
        if len(alike) < 3:
            chosen.append(config)
    return chosen[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--configs", type=int, default=24)
    args = parser.parse_args()
    peer.prepare()
    target, rows = api.resolve_target(None), []

    def build(source: compilation.Source, config: GemmConfig) -> api.Program:
        program = compilation.build(source, Options(target, gemm_config=astuple(config)))
        return peer.assembled(program)

    with ThreadPoolExecutor(settings.workers()) as threads:
        pending = []
        for text, conv, direction in convolutions.read_problems(args.workload, "float16"):
            source = compilation.Source.of(conv.graph(direction))
            for problem in POOL.ask(ListProblems(source.code, Options(target))):
                builds = {
                    it: threads.submit(build, source, it)
                    for it in varied(problem, target, args.configs)
                }
                pending.append((text, conv, direction, problem, builds))
    for text, conv, direction, problem, builds in pending:
        tensors = convolutions.random_tensors(conv)
        expected = convolutions.exact(conv, direction, tensors)
        times = [
            (
                astuple(config),
                convolutions.checked_seconds(built.result(), direction, tensors, expected, 5),
            )
            for config, built in builds.items()
        ]
        rows.append(
            {"text": text, "direction": direction, "problem": asdict(problem), "times": times}
        )
        args.output.write_text(json.dumps({"target": target, "rows": rows}))


if __name__ == "__main__":
    main()
