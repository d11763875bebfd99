"""`rockfuse compile`"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from rockfuse import api
from rockfuse.build import compilation
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.build.workers.protocol import KERNEL_STAGES, PROGRAM_STAGES
from rockfuse.cli import models
from rockfuse.hardware import chips
from rockfuse_runtime import Error, Program, archive, files, tensor_files
from rockfuse_runtime.errors import unknown

_KINDS = ("program", "hsaco", *PROGRAM_STAGES, *KERNEL_STAGES)


def command(
    model: Annotated[
        str, typer.Argument(help="file.py[:function] returning a Graph, file.onnx or file.mlir.")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Where to write.")] = None,
    target: models.Target = None,
    emit: Annotated[str, typer.Option(help=f"One of: {', '.join(_KINDS)}.")] = "program",
    allow_tf32: models.AllowTf32 = False,
    solver: models.Solver = "",
    autocast: models.Autocast = None,
    input_shape: models.InputShapes = None,
) -> None:
    """Compile a model into a program, into bare code objects, or into one stage's text."""
    if emit not in _KINDS:
        raise unknown("value of --emit", emit, _KINDS)
    options = Options(api.resolve_target(target), allow_tf32, solver=solver)
    if emit == "hsaco" and (output is None or options.chip.vendor != "amd"):
        raise Error(
            f"--emit hsaco needs a folder (-o) and an AMD target, such as {chips.DEFAULT_TARGET}"
        )
    source = models.read_model(model, autocast, input_shape)[0]
    if emit not in ("program", "hsaco"):
        _write_stage(source, options, emit, output)
        return
    program = compilation.build(source, options)
    output = output or Path(Path(model.partition(".py:")[0]).name).with_suffix(".rfp")
    if emit == "hsaco":
        _write_code_objects(program, output)
    else:
        program.save(output)
    launches, kernels = len(program.launches), len(program.kernels)
    print(f"{output}: {launches} launches of {kernels} kernels for {program.target}")


def _write_stage(source: Source, options: Options, stage: str, output: Path | None) -> None:
    text = compilation.show(source, options, stage)
    if output is None:
        print(text)
        return
    files.write(output, text.encode())
    if stage == "rock" and source.weights and source.script is None:
        tensor_files.save(output.with_suffix(".safetensors"), source.weights)


def _write_code_objects(program: Program, folder: Path) -> None:
    """The launch list is the program's manifest, with each kernel's file and largest grid."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from error
    listing = archive.describe(program)
    for kernel, entry in zip(program.kernels, listing["kernels"], strict=True):
        entry |= {"file": f"{kernel.name}.hsaco", "grid": [*kernel.grid(program.symbols), 1]}
        files.write(folder / entry["file"], kernel.code_object)
    tensor_files.save(folder / "weights.safetensors", program.weights)
    files.write(folder / "launches.json", json.dumps(listing, indent=1).encode())
