"""`rockfuse check`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from rockfuse import api
from rockfuse.checkup import outcomes, report
from rockfuse.checkup.outcomes import Outcome
from rockfuse.cli import models
from rockfuse.cli.output import FAILED, to_json
from rockfuse_runtime import Error, files, loader
from rockfuse_runtime.errors import NoDeviceError
from rockfuse_runtime.gpu import GpuDevice

_DEFAULT_OUTPUT = Path("rockfuse-check.json")


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The report.")] = _DEFAULT_OUTPUT,
    device: models.DeviceName = "auto",
    target: models.Target = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="The cases with this in their name.")
    ] = "",
) -> None:
    """Run each kind of kernel against the reference, time a few, and write a report to share."""
    target = api.resolve_target(target, device)
    gpu, why_simulated = _find_gpu(device, target)
    # By its number: should a fault take this GPU away, "auto" would go on without it.
    planned = outcomes.run_all(target, f"{gpu.kind}:{gpu.ordinal}" if gpu else "sim", only)
    machine = report.machine(target, gpu, why_simulated)
    done: list[Outcome] = []

    def save(*, complete: bool) -> None:
        text = to_json(machine | report.results(done, complete=complete))
        files.write(output, f"{text}\n".encode())

    # It is saved as it grows, because a GPU that hangs may take the machine with it.
    save(complete=False)
    place = gpu.name if gpu else f"the simulator of {target}, not on a GPU"
    print(f"Running on {place}" + f": {why_simulated}" * (gpu is None), flush=True)
    for outcome in planned:
        done.append(outcome)
        save(complete=False)
        print(_describe(outcome), flush=True)
    save(complete=True)
    counts = report.results(done, complete=True)["summary"]
    print(f"{', '.join(f'{count} {status}' for status, count in counts.items())} on {place}")
    print(f"The report is {output}. It holds no names, paths or serial numbers.")
    if counts["failed"]:
        raise typer.Exit(FAILED)


def _find_gpu(device: str, target: str) -> tuple[GpuDevice | None, str]:
    """The GPU, or else why the simulator takes its place."""
    reason = "--device sim was given"
    if device != "sim":
        try:
            gpu = loader.open_gpu(device, target)
        except NoDeviceError as error:
            if device != "auto":
                raise
            reason = str(error)
        else:
            if gpu.target != target:
                raise Error(f"{gpu.name} cannot run {target}'s kernels; --device sim can")
            return gpu, ""
    api.open_device("sim", target)  # refuses a target that it cannot run
    return None, reason


def _describe(outcome: Outcome) -> str:
    parts = [
        f"{outcome.name:34}",
        f"{'FAILED' if outcome.status == 'failed' else outcome.status:7}",
    ]
    if outcome.error is not None:
        parts.append(f"error {outcome.error:.1e}")
    if outcome.seconds is not None:
        parts.append(f"measured {outcome.seconds * 1e6:8.1f} us")
    if outcome.timed and outcome.estimated_seconds is not None:
        parts.append(f"estimated {outcome.estimated_seconds * 1e6:8.1f} us")
    return "  ".join([*parts, outcome.message]).rstrip()
