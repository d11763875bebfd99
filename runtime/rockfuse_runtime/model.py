"""The executor: a program that is loaded on a device."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from rockfuse_runtime import binding, checkpoint, dtypes, settings, timing
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device, Dispatch, OutOfMemoryError, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error, RunError
from rockfuse_runtime.program import Argument, Launch, Port, Program, resolve
from rockfuse_runtime.signals import Signals

# How many sets of addresses and sizes a model remembers, each with its recorded graph.
_REMEMBERED_CALLS = 16

Buffers = Mapping[tuple[str, str], DeviceArray]


@dataclass
class _Replay:
    """The dispatches for one set of addresses and sizes; a graph once they come up again."""

    dispatches: list[Dispatch]
    launch_graph: Callable[[Stream], None] | None = None


class Model:
    """Call it with the inputs by name. Calls from several threads take turns."""

    def __init__(self, program: Program, device: Device, fp16_alt: int | None = None) -> None:
        if not device.accepts(program):
            raise Error(
                f"the program was compiled for {program.target}, but the device is {device.name}: "
                f"compile it again with target={device.target!r}"
            )
        _check_room(program, device)
        self.program, self.device = program, device
        self._alt = settings.fp16_alt_override(fp16_alt)
        self._lock = threading.Lock()
        self._replays: OrderedDict[tuple[int, ...], _Replay] = OrderedDict()
        self._functions: dict[int, Any] = {}
        numbers = sorted({self._kernel_of(launch) for launch in program.launches})
        with ThreadPoolExecutor() as threads:  # NVIDIA's driver compiles a kernel as it loads it
            list(threads.map(self._load_kernel, numbers))
        self._workspace = device.empty((program.workspace_bytes,), dtypes.INT8)
        self._signals = Signals(device, program.signal_bytes)
        self._stream: Stream = 0
        weights = dict(program.weights)
        self._parameters = {
            port.name: _upload_parameter(device, port, weights.pop(f"p{number}"))
            for number, port in enumerate(program.parameters)
        }
        self._resident: Buffers = {
            **{("constant", name): _upload(device, it) for name, it in weights.items()},
            **{("parameter", name): it for name, it in self._parameters.items()},
        }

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
        stream, out = _stream_handle(stream), out or {}
        buffers, sizes, on_device = self._bind(inputs, out, stream)
        with self._lock:
            self._move_to(stream)
            self._launch(buffers, sizes, stream)
        results: dict[str, Any] = {}
        for port in self.program.outputs:
            array, given = buffers["output", port.name], out.get(port.name)
            array.check = self._signals.check if self.program.signal_bytes else None
            if isinstance(given, np.ndarray):
                given[...] = array.numpy()
            results[port.name] = (
                given if given is not None else array if on_device else array.numpy()
            )
        return results

    def state_dict(self) -> dict[str, Array]:
        """A copy of each parameter, the optimizer's among them."""
        with self._lock:
            self._signals.check()
            return {
                name: np.asarray(it.numpy(), order="C") for name, it in self._parameters.items()
            }

    def load_state_dict(
        self, state: Mapping[str, Any] | str | os.PathLike[str], *, strict: bool = True
    ) -> None:
        """Takes arrays by name, or a safetensors file. If any does not fit, nothing changes.

        Unless `strict`, it takes the names that both sides have.
        """
        if isinstance(state, str | os.PathLike):
            state = checkpoint.read(state)
        arrays = checkpoint.match(state, self.program.parameters, strict=strict)
        with self._lock:
            for name, array in arrays.items():
                self._parameters[name].write(array)

    def save_state_dict(self, path: str | os.PathLike[str]) -> None:
        """Writes the parameters as safetensors. A file is replaced only by a complete one."""
        checkpoint.write(path, self.state_dict())

    def time(self, inputs: Mapping[str, Any], *, repeats: int = 10) -> float:
        """The seconds that the device takes for one call. Parameters keep their values."""
        return self._time(inputs, repeats, lambda launches: [list(chain(*launches))])[0]

    def time_launches(self, inputs: Mapping[str, Any], *, repeats: int = 10) -> list[float]:
        """The seconds of each launch, repeated alone, so with warm caches."""
        return self._time(inputs, repeats, list)

    def _time(
        self,
        inputs: Mapping[str, Any],
        repeats: int,
        split: Callable[[list[list[Dispatch]]], list[list[Dispatch]]],
    ) -> list[float]:
        buffers, sizes, _ = self._bind(inputs, {}, 0)
        with self._lock:
            self._move_to(0)
            runs = split(self._dispatches(buffers, sizes))
            before = [(it, it.numpy()) for it in self._parameters.values()]
            try:
                return [timing.median_seconds(self.device, run * repeats) / repeats for run in runs]
            finally:
                for parameter, array in before:
                    parameter.write(array)
                self._signals.check()

    def _load_kernel(self, number: int) -> None:
        self._functions[number], unload = self.device.load(self.program.kernels[number])
        _when_collected(self, unload)

    def _move_to(self, stream: Stream) -> None:
        if stream != self._stream:
            for array in (self._workspace, self._signals.counters, *self._resident.values()):
                array.use_on(stream)
            self._stream = stream

    def _bind(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any], stream: Stream
    ) -> tuple[dict[tuple[str, str], DeviceArray], dict[str, int], bool]:
        """The call's device arrays, its symbolic sizes, and whether any input was on the device."""
        program, device = self.program, self.device
        if not isinstance(inputs, Mapping) or not isinstance(out, Mapping):
            raise Error("inputs and outputs go by name: pass a dictionary of arrays")
        binding.check_names("input", inputs, program.inputs, all_needed=True)
        binding.check_names("output", out, program.outputs, all_needed=False)
        buffers: dict[tuple[str, str], DeviceArray] = {}
        sizes: dict[str, int] = {}
        on_device = False
        for port in program.inputs:
            label = f"input {port.name!r}"
            array = binding.as_array(label, inputs[port.name], device, stream)
            binding.match_shape(label, port, array.shape, program.symbols, sizes)
            on_device |= isinstance(array, DeviceArray)
            buffers["input", port.name] = binding.to_device(label, port, array, device, stream)
        for port in program.inputs:
            if port.largest is not None:
                counts, (largest,) = (
                    buffers["input", port.name].numpy(),
                    resolve((port.largest,), sizes),
                )
                binding.check_counts(f"input {port.name!r}", counts, largest)
        for port in program.outputs:
            array = self._bind_output(port, out.get(port.name), sizes, stream)
            if port.name in out and any(_overlap(array, other) for other in buffers.values()):
                raise Error(f"output {port.name!r} shares memory with another array of the call")
            buffers["output", port.name] = array
        return buffers, sizes, on_device

    def _bind_output(
        self, port: Port, given: Any, sizes: dict[str, int], stream: Stream
    ) -> DeviceArray:
        if given is not None:
            label = f"output {port.name!r}"
            array = binding.as_array(label, given, self.device, stream)
            binding.match_shape(label, port, array.shape, self.program.symbols, sizes)
            binding.match_dtype(label, port, array)
            if isinstance(array, DeviceArray):
                if not array.layout.matches(port.layout, array.shape):
                    raise Error(f"{label} must have its axes in the order {port.layout.order}")
                return array
            if array is not given or not array.flags.writeable:
                raise Error(f"{label} must be a device array or a writable NumPy array")
        shape = resolve(port.shape, sizes)
        return DeviceArray.allocate(self.device, shape, np.dtype(port.dtype), port.layout, stream)

    def _launch(self, buffers: Buffers, sizes: dict[str, int], stream: Stream) -> None:
        key = (*(array.address for array in buffers.values()), *sizes.values())
        replay = self._replays.get(key)
        if replay is None:
            replay = self._replays[key] = _Replay(list(chain(*self._dispatches(buffers, sizes))))
            if len(self._replays) > _REMEMBERED_CALLS:
                self._replays.popitem(last=False)
        elif (
            replay.launch_graph is None
            and replay.dispatches
            and self.device.can_record(replay.dispatches)
        ):
            replay.launch_graph, destroy = self.device.record_graph(replay.dispatches)
            _when_collected(replay, destroy)
        self._replays.move_to_end(key)
        if replay.launch_graph is not None:
            replay.launch_graph(stream)
        else:
            for dispatch in replay.dispatches:
                self.device.launch(dispatch, stream)

    def _dispatches(self, buffers: Buffers, sizes: dict[str, int]) -> list[list[Dispatch]]:
        """Those of each launch."""
        buffers = {**self._resident, **buffers}
        arenas = {"workspace": self._workspace, "signals": self._signals.counters}

        def span(argument: Argument) -> tuple[int, int]:
            buffer = arenas.get(argument.space) or buffers[argument.space, argument.name]
            return buffer.address + argument.offset, min(argument.nbytes, buffer.nbytes)

        dispatches = []
        for launch in self.program.launches:
            number = self._kernel_of(launch)
            kernel, spans = self.program.kernels[number], list(map(span, launch.arguments))
            scalars, (rounds,) = (
                [sizes[it] for it in kernel.symbols],
                resolve((kernel.rounds,), sizes),
            )
            fixed = (kernel, self._functions[number], kernel.grid(sizes), spans)
            dispatches.append(
                [Dispatch(*fixed, scalars + [it] * bool(rounds)) for it in range(rounds + 1)]
            )
        return dispatches

    def _kernel_of(self, launch: Launch) -> int:
        alt = launch.alt if self._alt is None else self._alt
        return launch.alt_kernel if alt and launch.alt_kernel is not None else launch.kernel

    def __repr__(self) -> str:
        return f"<Model on {self.device.name}: {self.program}>"


def _check_room(program: Program, device: Device) -> None:
    """Inputs and outputs count at their smallest."""
    smallest = dict.fromkeys(program.symbols, 1)
    ports = sum(
        math.prod(resolve(port.shape, smallest)) * np.dtype(port.dtype).itemsize
        for port in (*program.inputs, *program.outputs)
    )
    weights = sum(array.nbytes for array in program.weights.values())
    if (needed := program.workspace_bytes + weights + ports) > device.memory_bytes:
        raise OutOfMemoryError(
            f"the program needs {needed:,} bytes ({program.workspace_bytes:,} of workspace, "
            f"{weights:,} of weights and {ports:,} of inputs and outputs), but {device.name} has "
            f"{device.memory_bytes:,}: use a smaller batch or fewer steps"
        )


def _upload(device: Device, array: Array) -> DeviceArray:
    return device.empty(array.shape, array.dtype).write(array)


def _upload_parameter(device: Device, port: Port, stored: Array) -> DeviceArray:
    shape = resolve(port.shape, {})
    return device.empty(shape, stored.dtype, port.layout).write(port.layout.unpack(stored, shape))


def _overlap(first: DeviceArray, second: DeviceArray) -> bool:
    end = min(first.address + first.nbytes, second.address + second.nbytes)
    return max(first.address, second.address) < end


def _stream_handle(stream: Any) -> Stream:
    """Takes a handle, or PyTorch's stream object."""
    handle = getattr(stream, "cuda_stream", stream) or 0
    if not isinstance(handle, int):
        raise Error(f"stream must be a handle from device.create_stream(), not {stream!r}")
    return handle


def _when_collected(owner: object, cleanup: Callable[[], None]) -> None:
    def quietly() -> None:
        with suppress(RunError):  # a device that has faulted refuses every call
            cleanup()

    weakref.finalize(owner, quietly).atexit = False
