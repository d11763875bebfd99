"""Tries a site's candidates: compiled in parallel, checked, and then timed one at a time."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rockfuse.build import compilation, settings
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.build.progress import progress_bar
from rockfuse.build.tuning_database import Database, Result
from rockfuse.build.workers.pool import POOL
from rockfuse.build.workers.protocol import Choice, ListCandidates, ListSites, Site
from rockfuse.verification import accuracy, sample_data
from rockfuse_runtime import Device, Error, Model, Program, dtypes
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.program import Port

# The simulator checks a site of up to so many multiply-adds in about a second.
_MAX_SIMULATED = 1 << 28
_SECONDS_PER_TIMING = 2e-3


@dataclass(frozen=True)
class Limits:
    """For each site. Candidates come in a fixed order, so a limit only cuts the list short."""

    iterations: int = 32
    seconds: float = 20.0

    def __post_init__(self) -> None:
        if not (self.iterations >= 1 and self.seconds > 0):
            raise Error(f"tuning needs at least one iteration and some time, not {self}")


@dataclass(frozen=True)
class Trial:
    """`fault` says why a candidate is out. `seconds` comes only from a GPU."""

    choice: Choice
    seconds: float | None = None
    fault: str = ""


@dataclass(frozen=True)
class Outcome:
    """With no `trials`, the database had the result already."""

    site: Site
    result: Result
    trials: list[Trial]


def tune(
    source: Source,
    options: Options,
    device: Device | None,
    database: Database,
    limits: Limits,
    *,
    again: bool = False,
) -> Iterator[Outcome]:
    """Records each site as it is done. Without a GPU, the cost model's order decides."""
    with database.writing():  # a path that will not do must show before the work, not after
        pass
    known, timed = database.results(options.target), device is not None and device.kind != "sim"
    sites = (site for part in source.parts for site in POOL.ask(ListSites(part.code, options)))
    for site in {site.key: site for site in sites}.values():
        result = known.get(site.key)
        if result and not again and (result.seconds is not None or not timed):
            yield Outcome(site, result, [])
            continue
        trials = _try_candidates(site, options, device, limits)
        sound = [trial for trial in trials if not trial.fault]
        if not sound:
            raise Error(f"no candidate for {site.key.problem} works: {trials[0].fault}")
        best = min(sound, key=lambda trial: trial.seconds or 0)
        result = Result(best.choice, best.seconds, len(trials))
        database.record(options.target, site.key, result)
        yield Outcome(site, result, trials)


class Candidates:
    """The choices for a site, the most promising first, and the site alone built with each."""

    def __init__(self, site: Site, options: Options) -> None:
        self.choices: list[Choice] = POOL.ask(ListCandidates(site.code, options))
        constants = {}
        for name, (shape, element) in site.constants.items():
            dtype, layout = dtypes.BY_MLIR_NAME[element], Layout.row_major(len(shape))
            constants[name] = _data(Port(name, dtype.name, shape, layout), {}, site)
        self._source, self._options = Source(site.code, constants), options
        (self._alone,) = POOL.ask(ListSites(site.code, options))

    def build(self, choice: Choice | None) -> Program:
        choices = {self._alone.key: choice} if choice else {}
        return compilation.build(self._source, self._options, choices)


def _try_candidates(
    site: Site, options: Options, device: Device | None, limits: Limits
) -> list[Trial]:
    deadline, candidates = time.monotonic() + limits.seconds, Candidates(site, options)
    choices = candidates.choices[: limits.iterations]
    threads, trials = ThreadPoolExecutor(settings.workers()), []
    try:
        untuned, *programs = (
            threads.submit(candidates.build, choice) for choice in (None, *choices)
        )
        runs = device is not None and (device.kind != "sim" or site.multiply_adds <= _MAX_SIMULATED)
        judge = _Judge(site, untuned.result(), device, options) if device and runs else None
        with progress_bar(f"Tuning {site.key.problem[:50]}", len(choices)) as advance:
            for choice, program in zip(choices, programs, strict=True):
                trials.append(_try(choice, program.result(), judge))
                advance()
                if time.monotonic() > deadline and not all(trial.fault for trial in trials):
                    break
    finally:
        threads.shutdown(cancel_futures=True)
    return trials


def _try(choice: Choice, program: Program, judge: _Judge | None) -> Trial:
    if any(kernel.resources.spilled_registers for kernel in program.kernels):
        return Trial(choice, fault="it spills registers")
    try:
        return Trial(choice) if judge is None else judge.trial(choice, program)
    except Error as error:
        return Trial(choice, fault=str(error))


class _Judge:
    """Holds candidates to what the untuned program gives, on random data and poisoned outputs."""

    def __init__(self, site: Site, untuned: Program, device: Device, options: Options) -> None:
        self._device, ports = device, (*untuned.inputs, *untuned.outputs)
        self._inputs = {
            port.name: sample_data.place(device, port, _data(port, untuned.typical_sizes, site))
            for port in untuned.inputs
        }
        types = [dtypes.as_dtype(port.dtype) for port in ports]
        self._limit = accuracy.tolerance(types, allow_tf32=options.allow_tf32)
        self._expected = self._run(Model(untuned, device))

    def trial(self, choice: Choice, program: Program) -> Trial:
        model = Model(program, self._device)
        for name, actual in self._run(model).items():
            if (error := accuracy.relative_error(actual, self._expected[name])) > self._limit:
                return Trial(choice, fault=f"its result is wrong, by {error:.1e}")
        if self._device.kind == "sim":
            return Trial(choice)
        repeats = math.ceil(_SECONDS_PER_TIMING / 5 / model.time(self._inputs, repeats=1))
        return Trial(choice, model.time(self._inputs, repeats=repeats))

    def _run(self, model: Model) -> dict[str, Array]:
        outputs = model.run(
            self._inputs, out=sample_data.poisoned_outputs(self._device, model.program)
        )
        return {name: array.numpy() for name, array in outputs.items()}


def data_scale(site: Site) -> float:
    """Small enough that no sum overflows, and that an rnn does not amplify its rounding."""
    return site.sum_length ** (-0.5 if site.key.problem.startswith("rnn") else -0.25)


def _data(port: Port, sizes: dict[str, int], site: Site) -> Array:
    return sample_data.random_array(port, sizes, scale=data_scale(site))
