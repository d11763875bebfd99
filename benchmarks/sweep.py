"""Times many candidates for each site of a workload, and says how good the untuned program is.

python benchmarks/sweep.py benchmarks/workloads/rocmlir.txt --every 3 --least 30

fit.py fits the cost model to the times that --json writes.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

import peer
import rockfuse as rf
from rockfuse import api
from rockfuse.build import settings
from rockfuse.build.options import Options
from rockfuse.build.workers.pool import POOL
from rockfuse.build.workers.protocol import Choice, ListSites, Site
from rockfuse.cli import subjects
from rockfuse.tuning.search import Candidates, data_scale
from rockfuse.verification import accuracy
from rockfuse_runtime.program import Port, resolve


def tensor_for(port: Port, program: rf.Program, spread: float) -> torch.Tensor:
    shape = resolve(port.shape, program.symbols)
    empty = torch.empty_strided(shape, port.layout.strides(shape), device="cuda")
    dtype = getattr(torch, port.dtype)
    return empty.normal_(0, spread if dtype.is_floating_point else 20).to(dtype)


def times(site: Site, programs: Sequence[rf.Program]) -> Iterator[float]:
    """Each result is first checked against the first program's."""
    first, expected = programs[0], {}
    spread = 0.5 * data_scale(site)
    inputs = {it.name: tensor_for(it, first, spread) for it in first.inputs}
    limit = accuracy.tolerance(it.element for it in (*first.inputs, *first.outputs))
    for program in programs:
        model, out = rf.load(program), {it.name: tensor_for(it, first, 9) for it in first.outputs}
        expected = expected or out
        for name, result in model.run(inputs, out=out).items():
            if (error := peer.relative_error(result, expected[name].float())) > limit:
                raise ArithmeticError(f"{site.key.problem}: relative error {error:.1e}")
        yield model.time(inputs, repeats=peer.REPEATS if site.multiply_adds < 1 << 35 else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", help="a file of MIOpenDriver lines")
    parser.add_argument("--candidates", type=int, default=32)
    parser.add_argument("--least", type=int, default=1, help="skip sites with fewer candidates")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th problem")
    parser.add_argument("--spread", type=int, default=1, help="and every n-th candidate")
    parser.add_argument("--json", type=Path, help="write every time here")
    args = parser.parse_args()
    peer.prepare()
    target, rows, work = api.resolve_target(None), [], []

    def build(candidates: Candidates, choice: Choice | None) -> rf.Program:
        return peer.assembled(candidates.build(choice))

    with ThreadPoolExecutor(settings.workers()) as threads:
        for source, options in subjects.read(args.workload, Options(target))[:: args.every]:
            for site in POOL.ask(ListSites(source.code, options)):
                candidates = Candidates(site, options)
                choices = [None, *candidates.choices[:: args.spread][: args.candidates]]
                if len(choices) > args.least:
                    work.append(
                        (site, choices, [threads.submit(build, candidates, it) for it in choices])
                    )
    for site, choices, programs in work:
        untuned, *others = times(site, [it.result() for it in programs])
        loss = untuned / min(untuned, *others)
        print(
            f"{loss:5.2f} of the best of {len(others):2}, {untuned * 1e6:7.1f} us: "
            f"{site.key.problem}"
        )
        trials = [
            {**asdict(it), "seconds": time} for it, time in zip(choices[1:], others, strict=True)
        ]
        rows.append({"problem": site.key.problem, "loss": loss, "trials": trials})
        if args.json:
            args.json.write_text(json.dumps({"target": target, "rows": rows}))
    mean = statistics.geometric_mean(row["loss"] for row in rows)
    print(f"untuned programs take {mean:.3f} of the best time (geometric mean of {len(rows)})")


if __name__ == "__main__":
    main()
