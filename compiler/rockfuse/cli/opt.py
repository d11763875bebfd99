"""`rockfuse opt`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from rockfuse.build import compilation
from rockfuse.cli import models
from rockfuse_runtime import Error


def command(
    file: Annotated[Path, typer.Argument(help="MLIR of any stage, as `compile --emit` writes it.")],
    passes: Annotated[
        list[str] | None,
        typer.Option("--pass", metavar="NAME", help="A pass to run. Repeat it for several."),
    ] = None,
) -> None:
    """Verify IR, run passes on it, and print the result."""
    text = models.read_ir(file)
    try:
        result = compilation.run_passes(text, [name.replace("-", "_") for name in passes or []])
    except Error as error:
        raise type(error)(f"{file}: {error}") from None
    print(result, end="")
