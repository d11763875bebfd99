"""What `tune` and `solvers` work on: a model, a driver line, or a file of such lines."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Annotated

import typer

from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.cli import models
from rockfuse.cli.output import complain
from rockfuse.miopen import jobs, lines
from rockfuse_runtime import Error, files

Subject = Annotated[
    str,
    typer.Argument(metavar="MODEL_OR_LINES", help="A model, a driver line, or a file of lines."),
]


def read(
    subject: str, options: Options, low: str | None = None, input_shapes: list[str] | None = None
) -> list[tuple[Source, Options]]:
    if models.is_model(subject):
        return [(models.read_model(subject, low, input_shapes)[0], options)]
    text = lines.decode(files.read(subject)) if os.path.isfile(subject) else subject  # noqa: PTH113  (it may be too long for a path)
    found = []
    for line in lines.scan(text):
        if isinstance(line, lines.Mention):
            complain(line, "note")
            continue
        try:
            problem = jobs.read(line).problem
            own = replace(options, **{key: it for key, it in problem.options().items() if it != ""})
        except Error as error:
            raise Error(f"line {line.number}: {error}\n  in: {line}") from None
        found += [(Source.of(task.graph), own) for task in problem.tasks()]
    if not found:
        raise Error(f"{subject} is no model, no driver line and no file of such lines")
    return found
