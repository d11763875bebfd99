"""The entry point. Exit status: 0 done, 1 a run or a verification failed, 2 bad input."""

from __future__ import annotations

import sys
import warnings

import typer

from rockfuse.cli import check, compile, doctor, driver, inspect, opt, run, solvers, tune
from rockfuse.cli.output import complain, status_of
from rockfuse_runtime import Error

app = typer.Typer(
    help="Compiles neural networks into fused AMD GPU kernels, and runs them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("compile")(compile.command)
app.command("run")(run.command)
app.command("inspect")(inspect.command)
app.command("opt")(opt.command)
app.command("driver")(driver.command)
app.command("solvers")(solvers.command)
app.command("tune")(tune.command)
app.command("doctor")(doctor.command)
app.command("check")(check.command)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: complain(message, "warning")
    try:
        app(prog_name="rockfuse")
    except (Error, MemoryError) as error:
        complain(str(error) or "out of memory")
        sys.exit(status_of(error))
