"""A loaded program, as users call it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rockfuse_runtime import checkpoint
from rockfuse_runtime.device import Device, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error
from rockfuse_runtime.executor import Executor, Trace
from rockfuse_runtime.interpreter import Interpreter
from rockfuse_runtime.program import Program
from rockfuse_runtime.signature import Signature


class Model:
    """Call it with the inputs by name. Calls from several threads take turns."""

    def __init__(self, program: Program, device: Device, fp16_alt: int | None = None) -> None:
        self.program, self.device = program, device
        self._executor = Executor(program, device, fp16_alt)
        self._signature = Signature(program, device)

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        return self.run(inputs)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        stream: Stream | None = None,
        out: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Gives the outputs by name, and fills those that `out` supplies.

        With only host arrays in, the outputs are NumPy arrays. With a device array among the
        inputs they stay on the device, and the call returns once the work is queued on `stream`.
        """
        stream, out, program = _stream_handle(stream), {} if out is None else out, self.program
        arrays, sizes, on_device = self._signature.bind_inputs(inputs, out, stream)
        if program.steps:
            with self._executor.lock:
                outputs = Interpreter(self._executor, arrays, sizes, stream).run(
                    partial(self._signature.bind_outputs, arrays, out, stream)
                )
        else:
            outputs = self._signature.bind_outputs(arrays, out, stream, sizes)
            self._executor.enqueue(arrays + outputs, sizes, stream)
        results: dict[str, Any] = {}
        for port, array in zip(program.outputs, outputs, strict=True):
            array.check = self._executor.signals.check if program.signal_bytes else None
            given = out.get(port.name)
            if isinstance(given, np.ndarray):
                given[...] = array.numpy()
            elif given is None:
                given = array if on_device else array.numpy()
            results[port.name] = given
        return results

    def state_dict(self) -> dict[str, Array]:
        """A copy of each parameter, the optimizer's among them."""
        with self._executor.lock:
            self._executor.signals.check()
            parameters = self._executor.parameters.items()
            return {name: np.asarray(it.numpy(), order="C") for name, it in parameters}

    def load_state_dict(
        self, state: Mapping[str, Any] | str | os.PathLike[str], *, strict: bool = True
    ) -> None:
        """Takes arrays by name, or a safetensors file. If any does not fit, nothing changes.

        Unless `strict`, it takes the names that both sides have.
        """
        if isinstance(state, str | os.PathLike):
            state = checkpoint.read(state)
        arrays = checkpoint.match(state, self.program.parameters, strict=strict)
        with self._executor.lock:
            for name, array in arrays.items():
                self._executor.parameters[name].write(array)

    def save_state_dict(self, path: str | os.PathLike[str]) -> None:
        """Writes the parameters as safetensors. A file is replaced only by a complete one."""
        with self._executor.lock:
            self._executor.signals.check()
            checkpoint.write(path, self._executor.parameters)

    def time(self, inputs: Mapping[str, Any], *, repeats: int = 10) -> float:
        """The seconds that the device takes for one call. Parameters keep their values.

        What the host does between launches, such as reading a size back, is not counted.
        """
        return self._time(inputs, repeats, apart=False)[0]

    def time_launches(self, inputs: Mapping[str, Any], *, repeats: int = 10) -> list[float]:
        """The seconds of each launch, repeated alone, so with warm caches."""
        return self._time(inputs, repeats, apart=True)

    def _time(self, inputs: Mapping[str, Any], repeats: int, *, apart: bool) -> list[float]:
        if not isinstance(repeats, int) or repeats < 1:
            raise Error(f"repeats must be a positive integer, not {repeats!r}")
        arrays, sizes, _ = self._signature.bind_inputs(inputs, {}, 0)
        executor, bind_outputs = (
            self._executor,
            partial(self._signature.bind_outputs, arrays, {}, 0),
        )
        with executor.lock, executor.keeping_parameters():
            trace: Trace = []
            if self.program.steps:
                Interpreter(executor, arrays, sizes, 0, trace).run(bind_outputs)
            else:
                trace.append((executor.whole, arrays + bind_outputs(sizes), sizes))
            return executor.time(trace, repeats, apart=apart)

    def __repr__(self) -> str:
        return f"<Model on {self.device.name}: {self.program!r}>"


def _stream_handle(stream: Any) -> Stream:
    """Takes a handle, or PyTorch's stream object."""
    handle = getattr(stream, "cuda_stream", stream) or 0
    if not isinstance(handle, int):
        raise Error(f"stream must be a handle from device.create_stream(), not {stream!r}")
    return handle
