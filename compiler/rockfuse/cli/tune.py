"""`rockfuse tune`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from rockfuse import api
from rockfuse.build.options import Options
from rockfuse.build.tuning_database import Database
from rockfuse.cli import models, subjects
from rockfuse.cli.output import complain, print_json
from rockfuse.tuning import search
from rockfuse.tuning.search import Limits, Outcome


def command(
    subject: subjects.Subject,
    target: models.Target = None,
    device: models.DeviceName = "auto",
    iterations: Annotated[
        int, typer.Option(help="Candidates for each problem.")
    ] = Limits.iterations,
    seconds: Annotated[float, typer.Option(help="Time for each problem.")] = Limits.seconds,
    database: Annotated[
        Path | None, typer.Option(help="Default: ROCKFUSE_TUNING_DB, or the user's.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Also what the database has.")] = False,
    allow_tf32: models.AllowTf32 = False,
    solver: models.Solver = "",
    autocast: models.Autocast = None,
    input_shape: models.InputShapes = None,
    as_json: models.AsJson = False,
) -> None:
    """Try solvers and configs for each convolution, GEMM and RNN, and record the best."""
    options = Options(api.resolve_target(target, device), allow_tf32, solver=solver)
    found = subjects.read(subject, options, autocast, input_shape)
    limits = Limits(iterations, seconds)
    store, opened, entries = Database(database), api.tuning_device(device, options.target), []
    for source, own in found:
        for outcome in search.tune(source, own, opened, store, limits, again=again):
            entries.append(_entry(outcome))
            for trial in outcome.trials:
                if trial.fault:
                    complain(
                        f"{trial.choice.solver} {trial.choice.config} is out: {trial.fault}", "note"
                    )
            if not as_json:
                print(_describe(outcome), flush=True)
    if as_json:
        print_json(entries)
    else:
        print(f"{len(entries)} results for {options.target} are in {store.path}")


def _entry(outcome: Outcome) -> dict[str, Any]:
    trials = [
        {
            "solver": it.choice.solver,
            "config": it.choice.config,
            "seconds": it.seconds,
            "fault": it.fault,
        }
        for it in outcome.trials
    ]
    choice = outcome.result.choice
    best = {"solver": choice.solver, "config": choice.config, "seconds": outcome.result.seconds}
    return {**outcome.site.key._asdict(), **best, "trials": trials}


def _describe(outcome: Outcome) -> str:
    result, key = outcome.result, outcome.site.key
    fields = (f"{name}={value}" for name, value in result.choice.config.items())
    time = "not timed" if result.seconds is None else f"{result.seconds * 1e6:.1f} us"
    origin = f"best of {result.candidates}" if outcome.trials else "known already"
    return (
        f"{key.problem}\n  {' '.join([result.choice.solver, *fields]).strip()}: {time} ({origin})"
    )
