"""rockfuse as an ONNX backend: `prepare(model).run(inputs)`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from rockfuse import api
from rockfuse.onnx.importer import import_model
from rockfuse.onnx.values import NeedsValueError
from rockfuse_runtime import Error, Model, binding
from rockfuse_runtime.dtypes import Array

__all__ = ["is_compatible", "prepare", "run_model", "supports_device"]

Shapes = Mapping[str, tuple[int, ...]]


class Prepared(base.BackendRep):  # type: ignore[misc]
    """Compiles at the first run, and again for new values of shape inputs.

    A call that the model cannot take with open sizes gets a program for its own shapes.
    """

    def __init__(self, model: onnx.ModelProto, target: str | None, device: str) -> None:
        self._model, self._target, self._device = model, target, device
        constants = {it.name for it in model.graph.initializer}
        self._names = [it.name for it in model.graph.input if it.name not in constants]
        self._fixed: set[str] = set()
        self._loaded: dict[str, Model | Error] = {}
        self._has_warned = False

    def run(self, inputs: Mapping[str, Any] | Sequence[Any] | Array, **_: Any) -> tuple[Array, ...]:
        if not isinstance(inputs, Mapping):
            listed = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(listed) != len(self._names):
                raise Error(f"the model takes {self._names}, but {len(listed)} inputs were given")
            inputs = dict(zip(self._names, listed, strict=True))
        arrays = {name: np.asarray(it) for name, it in inputs.items()}
        model = self._model_for(arrays)
        results = model.run({name: it for name, it in arrays.items() if name not in self._fixed})
        return base.namedtupledict("Outputs", list(results))(*results.values())

    def _model_for(self, arrays: Mapping[str, Array]) -> Model:
        while True:
            fixed = {name: arrays[name] for name in sorted(self._fixed)}
            shapes = {name: it.shape for name, it in arrays.items() if name not in fixed}
            try:
                return self._fitting(shapes, fixed)
            except NeedsValueError as error:
                if self._fixed.issuperset(error.inputs):
                    raise
                self._fixed.update(error.inputs)

    def _fitting(self, shapes: Shapes, fixed: Mapping[str, Array]) -> Model:
        try:
            model = self._built({}, fixed)
            program = model.program
            binding.check_names("input", shapes, program.inputs, all_needed=True)
            given = [shapes[port.name] for port in program.inputs]
            binding.told_sizes(program, given)
        except Error as error:
            model = self._built(shapes, fixed)
            if not self._has_warned:
                warnings.warn(f"these shapes get a program of their own: {error}", stacklevel=4)
                self._has_warned = True
        return model

    def _built(self, shapes: Shapes, fixed: Mapping[str, Array]) -> Model:
        key = repr((shapes, {name: array.tolist() for name, array in fixed.items()}))
        if key not in self._loaded:
            try:
                program = api.compile(import_model(self._model, shapes, fixed), self._target)
            except Error as error:
                self._loaded[key] = error
            else:
                self._loaded[key] = api.load(program, self._device)
        if isinstance(found := self._loaded[key], Error):
            raise found.with_traceback(None)
        return found


def prepare(
    model: onnx.ModelProto, device: str = "CPU", *, target: str | None = None, **_: Any
) -> Prepared:
    """`device` is one of rockfuse's, or ONNX's "CPU" or "CUDA", which both mean "auto"."""
    return Prepared(
        model, target, "auto" if device.partition(":")[0] in ("CPU", "CUDA") else device
    )


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Array, ...]:
    return prepare(model, device, **options).run(inputs)


def supports_device(device: str) -> bool:
    return device == "CPU" or api.local_gpu() is not None


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    return supports_device(device)
