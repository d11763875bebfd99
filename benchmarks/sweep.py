"""Times many candidates for each convolution of a workload, and says how good the model's pick is.

python benchmarks/sweep.py benchmarks/workloads/rocmlir.txt --json sweep.json
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
from dataclasses import asdict
from pathlib import Path

import peer
from rockfuse import api
from rockfuse.cli import subjects
from rockfuse.options import Options
from rockfuse.tuning import search
from rockfuse.workers.pool import POOL
from rockfuse.workers.protocol import ListSites


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", help="a file of MIOpenDriver lines")
    parser.add_argument("--candidates", type=int, default=32)
    parser.add_argument("--every", type=int, default=1, help="take only every n-th problem")
    parser.add_argument("--json", type=Path, help="write every time here: what the model is fit to")
    args = parser.parse_args()
    target = api.resolve_target(None)
    device, limits, rows = (
        api.open_device("auto", target),
        search.Limits(args.candidates, math.inf),
        [],
    )
    for source, options in subjects.read(args.workload, Options(target))[:: args.every]:
        for site in POOL.ask(ListSites(source.code, options)):
            trials = search.try_candidates(site, options, device, limits, peer.assembled)
            times = [trial.seconds or math.inf for trial in trials]
            print(f"{times[0] / min(times):5.2f} of the best of {len(times)}: {site.key.problem}")
            rows.append(
                {
                    "problem": site.key.problem,
                    "loss": times[0] / min(times),
                    "trials": list(map(asdict, trials)),
                }
            )
            if args.json:
                args.json.write_text(json.dumps({"target": target, "rows": rows}))
    mean = statistics.geometric_mean(row["loss"] for row in rows)
    print(f"On {device.name}, the model's pick takes {mean:.3f} of the best time (geometric mean)")


if __name__ == "__main__":
    main()
