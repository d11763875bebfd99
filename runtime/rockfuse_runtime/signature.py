"""Turns the arguments of one call into the device arrays that a program is launched on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rockfuse_runtime import binding
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error
from rockfuse_runtime.program import Port, Program
from rockfuse_runtime.sizes import Sizes, resolve


@dataclass(frozen=True)
class _Fit:
    """What follows from the shapes of the inputs."""

    input_shapes: list[tuple[int, ...]]
    sizes: dict[str, int]


class Signature:
    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._device = program, device
        self._labels = {port.name: f"input {port.name!r}" for port in program.inputs}
        self._last: _Fit | None = None
        self._last_outputs: tuple[Sizes | None, list[tuple[int, ...]]] = (None, [])

    def bind_inputs(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any], stream: Stream
    ) -> tuple[list[DeviceArray], dict[str, int], bool]:
        """The inputs, the open sizes that they tell, and whether any of them was on the device."""
        program, device = self._program, self._device
        if not isinstance(inputs, dict | Mapping) or not isinstance(out, dict | Mapping):
            raise Error("inputs and outputs go by name: pass a dictionary of arrays")
        if inputs.keys() != self._labels.keys():
            binding.check_names("input", inputs, program.inputs, all_needed=True)
        if out:
            binding.check_names("output", out, program.outputs, all_needed=False)
        given = [
            binding.as_array(label, inputs[name], device, stream)
            for name, label in self._labels.items()
        ]
        fit, arrays, on_device = self._fit([it.shape for it in given]), [], False
        for port, array in zip(program.inputs, given, strict=True):
            on_device |= isinstance(array, DeviceArray)
            arrays.append(binding.to_device(self._labels[port.name], port, array, device, stream))
            # Lengths only mask steps, so those of a capture, which we cannot read, are safe.
            if port.largest is not None and not device.is_capturing(stream):
                self._check_lengths(port, array, resolve((port.largest,), fit.sizes)[0])
        return arrays, fit.sizes, on_device

    def bind_outputs(
        self, inputs: Sequence[DeviceArray], out: Mapping[str, Any], stream: Stream, sizes: Sizes
    ) -> list[DeviceArray]:
        ports, arrays = self._program.outputs, list[DeviceArray]()
        if (last := self._last_outputs)[0] is not sizes:
            last = self._last_outputs = sizes, [resolve(port.shape, sizes) for port in ports]
        for port, shape in zip(ports, last[1], strict=True):
            placed = None
            if (own := out.get(port.name)) is not None:
                placed = self._given_output(port, own, sizes, [*inputs, *arrays], stream)
            arrays.append(
                placed
                or DeviceArray.allocate(self._device, shape, port.element, port.layout, stream)
            )
        return arrays

    def _fit(self, shapes: list[tuple[int, ...]]) -> _Fit:
        """Most calls have the shapes of the one before."""
        if (fit := self._last) is None or fit.input_shapes != shapes:
            fit = self._last = _Fit(shapes, binding.told_sizes(self._program, shapes))
        return fit

    def _check_lengths(self, port: Port, array: Array | DeviceArray, largest: int) -> None:
        label = self._labels[port.name]
        binding.check_counts(label, binding.on_host(label, array), largest)

    def _given_output(
        self, port: Port, given: Any, sizes: Sizes, others: list[DeviceArray], stream: Stream
    ) -> DeviceArray | None:
        """None for a host array, which is filled afterwards."""
        label = f"output {port.name!r}"
        array = binding.as_array(label, given, self._device, stream)
        binding.match_shape(label, port, array.shape, sizes)
        binding.match_dtype(label, port, array)
        if isinstance(array, np.ndarray):
            if array is not given or not array.flags.writeable:
                raise Error(f"{label} must be a device array or a writable NumPy array")
            return None
        if not array.layout.matches(port.layout, array.shape):
            raise Error(f"{label} must have its axes in the order {port.layout.order}")
        if any(_overlap(array, other) for other in others):
            raise Error(f"{label} shares memory with another array of the call")
        return array


def _overlap(first: DeviceArray, second: DeviceArray) -> bool:
    end = min(first.address + first.nbytes, second.address + second.nbytes)
    return max(first.address, second.address) < end
