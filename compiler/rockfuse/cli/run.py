"""`rockfuse run`"""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from rockfuse import api
from rockfuse.build import compilation
from rockfuse.build.options import Options
from rockfuse.cli import models
from rockfuse.cli.output import FAILED, complain, print_table
from rockfuse.cli.waiting import with_progress
from rockfuse.graph.graph import Graph
from rockfuse.graph.reference import reference
from rockfuse.inspection import facts
from rockfuse.verification import accuracy, sample_data
from rockfuse_runtime import Error, Model, binding, dtypes, files, loader
from rockfuse_runtime.alternatives import Situation
from rockfuse_runtime.dtypes import Array

# A tie that rounds the other way is a whole step, and spreads through the later layers.
_QUANTIZED_LIMIT = 5e-2


def command(
    model: Annotated[str, typer.Argument(help="A program, or a model to compile first.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=FILE.npy", help="Without any, inputs are random."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz for the outputs.")
    ] = None,
    device: models.DeviceName = "auto",
    target: models.Target = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare with the float64 reference.")
    ] = False,
    time: Annotated[bool, typer.Option("--time", help="Time each kernel.")] = False,
    allow_tf32: models.AllowTf32 = False,
    solver: models.Solver = "",
    autocast: models.Autocast = None,
    input_shape: models.InputShapes = None,
) -> None:
    """Run a program or a model."""
    arrays = dict(map(_read_input, inputs or []))
    source, graph = (
        models.read_model(model, autocast, input_shape) if models.is_model(model) else (None, None)
    )
    if verify and graph is None:
        raise Error(
            "--verify needs the model's .py or .onnx file, which the reference is computed from"
        )
    if source is None:
        if autocast or input_shape or solver or allow_tf32:
            raise Error(f"{model} is compiled already, so options for the compiler cannot apply")
        program = loader.read_program(model)
        if target is not None and api.resolve_target(target) != program.target:
            raise Error(f"{model} was compiled for {program.target}, not for {target}")
    else:
        program = compilation.build(
            source, Options(api.resolve_target(target, device), allow_tf32, solver=solver)
        )
    loaded = api.load(program, device)
    if not arrays and program.inputs:
        where = f", at {facts.listed(program.typical_sizes)}" if program.open_sizes else ""
        complain(f"no --input was given, so the inputs are random{where}", "note")
        arrays = sample_data.random_inputs(program)

    with with_progress(loaded):
        results = loaded.run(arrays)
    print(f"Ran on {loaded.device.name}")
    for name, array in results.items():
        print(f"  {name}: {array.dtype}{list(array.shape)}")
    if output is not None:
        _save(results, output)
    if time:
        _print_times(loaded, arrays)
    if graph is not None and verify and not _verify(graph, arrays, results, allow_tf32):
        raise typer.Exit(FAILED)


def _read_input(argument: str) -> tuple[str, Array]:
    name, equals, path = argument.partition("=")
    if not equals:
        raise Error(f"--input takes NAME=FILE.npy, not {argument!r}")
    try:
        array = np.load(path, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, EOFError, zipfile.BadZipFile):
        array = None
    if not isinstance(array, np.ndarray):
        raise Error(f"{path} is no .npy file of numbers: write it with numpy.save")
    # NumPy's format has no name for bfloat16, and stores it as two plain bytes.
    return name, array.view(dtypes.BFLOAT16) if array.dtype.str[1:] == "V2" else array


def _save(results: dict[str, Array], path: Path) -> None:
    """Unlike numpy.savez, this takes any name. Floats that NumPy lacks are widened."""
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                is_foreign = array.dtype in (dtypes.BFLOAT16, *dtypes.FLOAT8)
                np.save(member, array.astype(np.float32) if is_foreign else array)


def _print_times(model: Model, arrays: dict[str, Array]) -> None:
    simulated = model.device.kind == "sim"
    if simulated:
        complain("these are the simulator's times on the CPU; they say nothing about a GPU", "note")
    repeats, program = 1 if simulated else 10, model.program
    times = model.time_launches(arrays, repeats=repeats)
    shapes = [arrays[port.name].shape for port in program.inputs]
    sizes = program.typical_sizes | binding.told_sizes(program, shapes)
    situation = Situation(sizes, fp16_alt=False, lacks_room=lambda _: False)
    names = (
        " + ".join(program.kernels[form.kernel].name for form in situation.choose(launch))
        for launch in program.launches
    )
    rows = [(name, f"{seconds * 1e6:.1f}") for name, seconds in zip(names, times, strict=True)]
    whole = sum(times) if simulated else model.time(arrays)
    print_table(["kernel", "us"], [*rows, ("whole program", f"{whole * 1e6:.1f}")])


def _verify(graph: Graph, arrays: dict[str, Array], results: dict[str, Array], tf32: bool) -> bool:
    limit = accuracy.tolerance((node.dtype for node in graph.nodes), allow_tf32=tf32)
    if any(node.kind == "quantize" for node in graph.nodes):
        limit = max(limit, _QUANTIZED_LIMIT)
    errors = {
        name: accuracy.relative_error(results[name], expected)
        for name, expected in reference(graph, arrays).items()
    }
    for name, error in errors.items():
        verdict = "ok" if error <= limit else "FAILED"
        print(f"  {name}: relative error {error:.1e}, limit {limit:.0e}: {verdict}")
    return all(error <= limit for error in errors.values())
