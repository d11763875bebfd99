"""`rockfuse driver`"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rockfuse import api
from rockfuse.build import settings
from rockfuse.cli import models
from rockfuse.cli.output import BAD_INPUT, FAILED, complain, print_json, status_of
from rockfuse.miopen import commands, jobs, lines, replay
from rockfuse.miopen.command import Line
from rockfuse.miopen.jobs import Job
from rockfuse.miopen.lines import Mention
from rockfuse.miopen.replay import Result
from rockfuse.miopen.tasks import Task
from rockfuse_runtime import Device, Error, Program, files

_Built = list[tuple[Task, Program]]


def command(
    line: Annotated[str | None, typer.Argument(help="An MIOpenDriver line, in quotes.")] = None,
    file: Annotated[
        Path | None, typer.Option(help="A list of lines or an MIOpen log; - is stdin.")
    ] = None,
    target: models.Target = None,
    device: models.DeviceName = "auto",
    as_json: models.AsJson = False,
    compile_only: Annotated[bool, typer.Option("--compile-only", help="Run nothing.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the line as a program.")
    ] = None,
) -> None:
    """Replay MIOpenDriver lines: build, verify and, on a GPU, time each direction."""
    report = _Report(as_json)
    found = _find_lines(line, file, report)
    target = api.resolve_target(target, device)
    distinct = list(_distinct_jobs(found, report))
    if output is not None and len(distinct) > 1:
        raise Error(f"-o saves one problem, but there are {len(distinct)}")
    opened = None if compile_only or not distinct else api.open_device(device, target)
    for job, built in _build_ahead(distinct, target):
        try:
            if job.search is not None:
                replay.tune(job, target, api.tuning_device(device, target), job.search)
            pairs = _build(job, target) if built is None else built.result()
            results = [replay.replay(job, *pair, opened) for pair in pairs]
            report.add(job, target, opened, results)
            if output is not None:
                replay.build(job, job.problem.graph(), target).save(output)
        except (Error, MemoryError) as error:
            report.refuse(job.line, error)
    report.finish(repeats=len(found) - len(report.entries))


def _find_lines(line: str | None, file: Path | None, report: _Report) -> list[Line]:
    if (line is None) == (file is None):
        raise Error("give one line in quotes, such as 'convfp16 -n 2 -c 8 -k 16', or --file")
    if file is not None:
        line = lines.decode(sys.stdin.buffer.read() if str(file) == "-" else files.read(file))
    found = []
    for item in lines.scan(line or ""):
        if isinstance(item, Mention):
            report.note(item)
        else:
            found.append(item)
    if not found:
        names = ", ".join(commands.by_name())
        raise Error(f"{file or repr(line)} holds no driver command: {names}")
    return found


def _distinct_jobs(found: list[Line], report: _Report) -> Iterator[Job]:
    seen, texts = set(), set()
    for line in found:
        # A training run logs the same few lines a million times.
        text = (str(line), *line.variables.items(), line.logged)
        if text in texts:
            continue
        try:
            job = jobs.read(line)
        except Error as error:
            report.refuse(line, error)
            continue
        texts.add(text)
        if job.problem not in seen:
            seen.add(job.problem)
            yield job


def _build(job: Job, target: str) -> _Built:
    return [(task, replay.build(job, task.graph, target)) for task in job.problem.tasks()]


def _build_ahead(found: list[Job], target: str) -> Iterator[tuple[Job, Future[_Built] | None]]:
    """Later lines compile while this one runs, but for those that are to be tuned first."""
    threads = ThreadPoolExecutor(settings.workers())
    try:
        queue = deque(
            (job, None if job.search else threads.submit(_build, job, target)) for job in found
        )
        while queue:
            yield queue.popleft()
    finally:
        threads.shutdown(cancel_futures=True)


class _Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.entries: list[dict[str, Any]] = []
        self.statuses: list[int] = []
        self.unknown = self.mentions = 0
        self._complaints: set[tuple[str, str]] = set()

    def note(self, mention: Mention) -> None:
        self.mentions += 1
        complain(mention, "note")

    def add(self, job: Job, target: str, device: Device | None, results: list[Result]) -> None:
        entry = {"line": job.line.number, "command": str(job.line), "target": target}
        place = device.name if device else None
        self.entries.append({**entry, "device": place, "results": list(map(asdict, results))})
        self.statuses.append(FAILED if any(it.passed is False for it in results) else 0)
        if not self.as_json:
            print(f"{job.line}  [{place or f'compiled for {target}'}]")
            for result in results:
                print(f"  {_describe(result)}", flush=True)

    def refuse(self, line: Line, error: Exception) -> None:
        message = str(error) or "out of memory"
        self.entries.append({"line": line.number, "command": str(line), "error": message})
        self.statuses.append(status_of(error))
        self.unknown += isinstance(error, commands.UnknownCommandError)
        if (str(line), message) not in self._complaints:
            self._complaints.add((str(line), message))
            complain(f"line {line.number}: {message}\n  in: {line}")

    def finish(self, repeats: int) -> None:
        count = self.statuses.count
        summary = (
            f"{count(0)} ok, {count(FAILED)} failed, {count(BAD_INPUT) - self.unknown} refused, "
            f"{repeats} repeats skipped, {self.unknown} unknown"
        ) + f", {self.mentions} without a command" * bool(self.mentions)
        if self.as_json:
            print_json(sorted(self.entries, key=lambda entry: entry["line"]))
        if len(self.entries) + repeats + self.mentions > 1:
            print(summary, file=sys.stderr if self.as_json else sys.stdout)
        raise typer.Exit(max(self.statuses))


def _describe(result: Result) -> str:
    parts = [
        f"{result.direction:15}",
        f"{result.solver:13}",
        f"{result.kernels} kernel{'s' * (result.kernels != 1)}".ljust(9),
    ]
    if result.spilled_registers:
        parts.append(f"{result.spilled_registers} spilled registers")
    if result.passed is not None:
        parts.append(f"error {result.error:.1e} {'ok' if result.passed else 'FAILED'}")
    if result.seconds is not None:
        rate = (
            f"{result.tflops:6.1f} TFLOP/s"
            if result.tflops
            else f"{result.gb_per_second:6.0f} GB/s"
        )
        parts.append(f"{result.seconds * 1e6:9.1f} us  {rate}")
    if result.sampled_points is not None:
        parts.append(
            f"(verified on its corners and a random sample: {result.sampled_points} points)"
        )
    return "  ".join(parts)
