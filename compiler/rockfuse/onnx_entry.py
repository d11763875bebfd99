"""`rf.from_onnx`. It is outside `onnx/`, which cannot be imported without an optional package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rockfuse.graph.graph import Graph
from rockfuse_dialects.sizes import Size
from rockfuse_runtime import Error


def from_onnx(model: Any, input_shapes: Mapping[str, Sequence[Size | str]] | None = None) -> Graph:
    """Imports an ONNX model, or the file that holds one.

    Each open size becomes a `Dim` with a generous bound. `input_shapes` gives an input's axes, or
    one named size, as numbers, as `Dim`s, or as ranges such as "..4096" and "64..4096/8@512".
    """
    try:
        from rockfuse.onnx.importer import import_model
    except ModuleNotFoundError as error:
        raise Error(f"reading ONNX needs the package {error.name}: pip install onnx") from None
    return import_model(model, input_shapes or {})
