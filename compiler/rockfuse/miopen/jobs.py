"""From a line to the job that it asks for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rockfuse.build.tuning_database import Database
from rockfuse.miopen import conv_flags, fused_problem, rnn_problem
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.lines import Line
from rockfuse.miopen.tasks import Problem
from rockfuse.tuning.search import Limits
from rockfuse_runtime import dtypes
from rockfuse_runtime.errors import unknown

_DATABASE_VARIABLE = "MIOPEN_USER_DB_PATH"
_ITERATIONS_VARIABLE = "MIOPEN_DEBUG_TUNING_ITERATIONS_MAX"
_FLOAT_SUFFIXES = {"": dtypes.FLOAT32, "fp16": dtypes.FLOAT16, "bfp16": dtypes.BFLOAT16}
# Each command's element type, and the module that has its FLAGS and reads them.
COMMANDS = {
    **{f"conv{suffix}": (dtype, conv_flags) for suffix, dtype in _FLOAT_SUFFIXES.items()},
    "convint8": (dtypes.INT8, conv_flags),
    **{f"rnn{suffix}": (dtype, rnn_problem) for suffix, dtype in _FLOAT_SUFFIXES.items()},
    **{f"CBAInfer{suffix}": (dtype, fused_problem) for suffix, dtype in _FLOAT_SUFFIXES.items()},
}


@dataclass(frozen=True)
class Job:
    line: Line
    problem: Problem
    verify: bool
    iterations: int
    database: Database
    # The limits of the search, if the line asks for one.
    search: Limits | None


def read(line: Line) -> Job:
    if line.command not in COMMANDS:
        raise unknown("command", line.command, COMMANDS)
    dtype, reader = COMMANDS[line.command]
    values = Values(reader.FLAGS, line.arguments)
    folder = line.variables.get(_DATABASE_VARIABLE)
    cap = Flag("", _ITERATIONS_VARIABLE, 1, minimum=1)
    limits = Limits(int(cap.read(line.variables.get(_ITERATIONS_VARIABLE, str(Limits.iterations)))))
    return Job(
        line,
        reader.read(line, values, dtype),
        bool(values["verify"]),
        max(values["iter"], 1),
        Database(folder and Path(folder).expanduser() / "rockfuse.db"),
        limits if values["search"] else None,
    )
