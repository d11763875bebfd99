"""From a line to the job that it asks for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rockfuse.build.tuning_database import Database
from rockfuse.miopen import commands
from rockfuse.miopen.command import Line
from rockfuse.miopen.flags import Flag
from rockfuse.miopen.tasks import Problem
from rockfuse.tuning.search import Limits

_DATABASE_VARIABLE = "MIOPEN_USER_DB_PATH"
_ITERATIONS_VARIABLE = "MIOPEN_DEBUG_TUNING_ITERATIONS_MAX"


@dataclass(frozen=True)
class Job:
    line: Line
    problem: Problem
    verify: bool
    # With none, the job is not timed.
    iterations: int
    database: Database
    # The limits of the search, if the line asks for one.
    search: Limits | None


def read(line: Line) -> Job:
    command, dtype = commands.find(line.command)
    values = command.values(line)
    folder = line.variables.get(_DATABASE_VARIABLE)
    cap = Flag("", _ITERATIONS_VARIABLE, 1, minimum=1)
    limits = Limits(int(cap.read(line.variables.get(_ITERATIONS_VARIABLE, str(Limits.iterations)))))
    return Job(
        line,
        command.read(line, values, dtype),
        bool(values["verify"]),
        max(values["iter"], 1),
        Database(folder and Path(folder).expanduser() / "rockfuse.db"),
        limits if values["search"] else None,
    )
