"""What commands take as a model, and the options that they share."""

from __future__ import annotations

import re
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from rockfuse.build.compilation import Source
from rockfuse.graph.autocast import autocast
from rockfuse.graph.graph import Graph
from rockfuse.miopen import lines
from rockfuse.onnx_entry import from_onnx
from rockfuse_runtime import Error, files, tensor_files

DEFAULT_FUNCTION = "build"

Target = Annotated[
    str | None, typer.Option(help="A chip, such as gfx1100. Default: the local GPU, else gfx942.")
]
DeviceName = Annotated[str, typer.Option("--device", help="auto, hip, hip:1, cuda or sim.")]
AllowTf32 = Annotated[bool, typer.Option("--allow-tf32", help="Let f32 products use TF32.")]
Solver = Annotated[
    str, typer.Option(help="Force a solver for every convolution, or one of a list.")
]
Autocast = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="Build the model under float16 or bfloat16 autocast."),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="NAME=1x3x224x224",
        help="For ONNX. An open size is MIN..MAX/MULTIPLE@TYPICAL, or a part of that, as ..64.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def is_model(name: str) -> bool:
    return _split(name)[0].suffix in (".py", ".onnx", ".mlir")


def read_model(
    name: str, low: str | None = None, input_shapes: list[str] | None = None
) -> tuple[Source, Graph | None]:
    """`file.py[:function]`, `file.onnx`, or `file.mlir` with its weights in `file.safetensors`."""
    path, function = _split(name)
    if not is_model(name):
        raise Error(f"{name} is no model: give file.py, file.py:function, file.onnx or file.mlir")
    if input_shapes and path.suffix != ".onnx":
        raise Error("--input-shape is for ONNX models: others state their own shapes")
    if path.suffix == ".mlir":
        if low is not None:
            raise Error("--autocast acts on ops as a model builds them, and IR is past that")
        weights = path.with_suffix(".safetensors")
        tensors = tensor_files.load(weights)[0] if weights.exists() else {}
        return Source(read_ir(path), tensors), None
    with autocast(low or "float16", enabled=low is not None):
        if path.suffix == ".onnx":
            graph = from_onnx(path, dict(map(_read_shape, input_shapes or [])))
        else:
            graph = _call(path, function)
    return Source.of(graph), graph


def read_ir(path: Path) -> str:
    """As an editor or a shell on any system may have saved it."""
    text = lines.decode(files.read(path)).removeprefix("\N{BYTE ORDER MARK}")
    if "\0" in text:
        raise Error(f"{path} is no text, and so no IR")
    return re.sub(r"\r\n?", "\n", text)


def _read_shape(argument: str) -> tuple[str, list[int | str]]:
    name, _, text = argument.rpartition("=")
    sizes = re.split("[xX,\N{MULTIPLICATION SIGN}]", text.replace(" ", "")) if text else []
    if not name or not all(re.fullmatch(r"\d+|(\?|\d*\.\.\d*)[/@\d]*", size) for size in sizes):
        raise Error(
            "--input-shape takes NAME=1x3x224x224, with open sizes as in "
            f"NAME=..64x3x..x32..4096/8@512, not {argument!r}"
        )
    return name, [int(size) if size.isdecimal() else size for size in sizes]


def _split(name: str) -> tuple[Path, str | None]:
    file, _, function = name.rpartition(":")
    return (Path(file), function) if file.endswith(".py") else (Path(name), None)


def _call(path: Path, function: str | None) -> Graph:
    files.read(path)  # for its error
    sys.path.insert(0, str(path.resolve().parent))  # as when Python runs the file
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
        own = [
            key
            for key, it in names.items()
            if callable(it) and getattr(it, "__module__", "") == path.stem
        ]
        function = function or (own[0] if len(own) == 1 else DEFAULT_FUNCTION)
        if not callable(names.get(function)):
            raise Error(
                f"it has no function {function!r}; name one as {path}:FUNCTION "
                f"(it has: {', '.join(own) or 'none'})"
            )
        graph = names[function]()
    except Exception as error:
        frames = [
            it for it in traceback.extract_tb(error.__traceback__) if it.filename == str(path)
        ]
        place = f"{path}:{frames[-1].lineno}" if frames else str(path)
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise Error(f"{place}: {kind}{error}") from error
    if not isinstance(graph, Graph):
        raise Error(f"{path}:{function} must return an rf.Graph, not a {type(graph).__name__}")
    return graph
