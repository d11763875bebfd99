"""Compiles and runs the cases, and turns whatever happens to each into its outcome."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from rockfuse.build import compilation, settings, solver_names
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.build.workers.pool import POOL
from rockfuse.build.workers.protocol import ListSolvers, Offer
from rockfuse.checkup import cases
from rockfuse.checkup.cases import Case, LineCase
from rockfuse.checkup.privacy import anonymous
from rockfuse.checkup.runner import Runner
from rockfuse_runtime import Error, Program
from rockfuse_runtime.device import NoRoomError
from rockfuse_runtime.errors import RunError


@dataclass
class Outcome:
    """`line` repeats the case under `rockfuse driver`. `error` is relative, by norms.

    Only a `timed` case that ran on a GPU has `seconds`.
    """

    name: str
    line: str | None = None
    timed: bool = False
    status: Literal["passed", "failed", "skipped"] = "failed"
    message: str = ""
    error: float | None = None
    seconds: float | None = None
    estimated_seconds: float | None = None
    kernels: list[dict[str, Any]] = field(default_factory=list)


class _SkippedError(Exception):
    """The chip or the device has no such kernel, and no program needs it there."""


def run_all(target: str, device: str, only: str = "") -> Iterator[Outcome]:
    """`only` is a part of the names to run."""
    chosen = [case for case in cases.all_cases() if only.lower() in case.name.lower()]
    if not chosen:
        raise Error(f"no case has {only!r} in its name")
    return _run(chosen, target, device)


def _run(chosen: list[Case], target: str, device: str) -> Iterator[Outcome]:
    """Later cases compile while this one runs."""
    with ExitStack() as cleanup:
        threads, runner = ThreadPoolExecutor(settings.workers()), Runner(device)
        cleanup.callback(threads.shutdown, cancel_futures=True)
        cleanup.callback(runner.stop)
        work = []
        for case in chosen:
            outcome = (
                Outcome(case.name, case.line, case.timed)
                if isinstance(case, LineCase)
                else Outcome(case.name)
            )
            work.append((case, outcome, threads.submit(_compile, case, outcome, target, device)))
        for case, outcome, compiled in work:
            _finish(case, outcome, compiled, runner)
            yield outcome


def _compile(case: Case, outcome: Outcome, target: str, device: str) -> Program:
    source, options = Source.of(case.graph()), Options(target, **case.options())
    if outcome.timed or options.solver:
        outcome.estimated_seconds = _offer(source, options).estimated_seconds
    if outcome.timed and device == "sim":
        raise _SkippedError("the simulator cannot time")
    try:
        # No tuning results: reports are to be compared with each other, and with the cost model.
        return compilation.build(source, options, {})
    except Error as error:
        if isinstance(error, RunError) or "strategy=" not in str(error):
            raise
        raise _SkippedError(error) from None


def _offer(source: Source, options: Options) -> Offer:
    """That of the solver which the case's one convolution gets."""
    (offers,) = POOL.ask(ListSolvers(source.code, replace(options, solver=""))).values()
    names = solver_names.parse(options.solver)
    allowed = [offer for offer in offers if (offer.solver in names if names else offer.chosen)]
    if applicable := [offer for offer in allowed if offer.applies]:
        return min(applicable, key=lambda offer: offer.estimated_seconds)
    raise _SkippedError("; ".join(f"{offer.solver} {offer.reason}" for offer in allowed))


def _finish(case: Case, outcome: Outcome, compiled: Future[Program], runner: Runner) -> None:
    try:
        program = compiled.result()
        outcome.kernels = _describe(program)
        passed, outcome.error, outcome.seconds = runner.run(case, program)
    except (_SkippedError, NoRoomError) as reason:
        outcome.status, outcome.message = "skipped", anonymous(str(reason))
    except Error as error:
        outcome.message = anonymous(str(error))
    except Exception:
        outcome.message = anonymous(traceback.format_exc())
    else:
        outcome.status = "passed" if passed else "failed"
        outcome.message = "" if passed else "the result differs from the reference"


def _describe(program: Program) -> list[dict[str, Any]]:
    return [
        {
            "fused": kernel.fused,
            "solver": kernel.solver,
            "threads": kernel.threads,
            "config": kernel.config,
            **asdict(kernel.resources),
        }
        for kernel in program.kernels
    ]
