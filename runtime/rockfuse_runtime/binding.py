"""Checks what a caller passes against a program's ports, and brings it to the device."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rockfuse_runtime import dlpack, dtypes
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device, Stream
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error, unknown
from rockfuse_runtime.program import Port, Program
from rockfuse_runtime.sizes import Extent, OpenSize, Requirement, Sizes, listed, solve


def check_names(
    what: str, given: Iterable[str], ports: Iterable[Port], *, all_needed: bool
) -> None:
    names, known = list(given), [port.name for port in ports]
    for name in names:
        if name not in known:
            raise unknown(what, name, known)
    if all_needed and (missing := [name for name in known if name not in names]):
        raise Error(f"missing {what} {', '.join(map(repr, missing))}")


def as_array(label: str, value: Any, device: Device, stream: Stream) -> Array | DeviceArray:
    """A device array if `value` is on a device, and otherwise a NumPy array."""
    try:
        if isinstance(value, DeviceArray):
            if value.device.dlpack_device != device.dlpack_device:
                raise Error(f"it is on {value.device.name}, and the model on {device.name}")
            value.use_on(stream)
            return value
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != dlpack.CPU:
            return DeviceArray.borrow(device, value, stream)
    except (Error, ValueError) as error:
        raise Error(f"{label}: {error}") from error
    return on_host(label, value)


def on_host(label: str, value: Any) -> Array:
    try:
        if isinstance(value, DeviceArray):
            return value.numpy()
        if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
            tensor = dlpack.borrow(value, (dlpack.CPU, 0), 0)
            return np.asarray(tensor).view(tensor.dtype)
        array = np.asarray(value)
    except (Error, ValueError) as error:
        raise Error(f"{label}: {error}") from error
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        raise Error(f"{label} is a {type(value).__name__}, not an array")
    return array


def told_sizes(program: Program, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    return sizes_of(program.inputs, shapes, program.input_sizes, program.requirements)


def sizes_of(
    ports: Sequence[Port],
    shapes: Sequence[tuple[int, ...]],
    open_sizes: Iterable[OpenSize],
    requirements: Iterable[Requirement],
) -> dict[str, int]:
    """The open sizes that the shapes of the inputs tell, once all is known to fit."""
    axes, labels = [], []
    for port, shape in zip(ports, shapes, strict=True):
        label = f"input {port.name!r}"
        _match_fixed(label, port, shape)
        for wanted, actual in zip(port.shape, shape, strict=True):
            if isinstance(wanted, Extent):
                axes.append((wanted, actual))
                labels.append(label)
    solved, sizes = solve(axes), {}
    for size in open_sizes:
        if size.name not in solved:
            raise Error(f"the shapes of the inputs leave {size.name} undecided")
        sizes[size.name], source = solved[size.name]
        if objection := size.objection(sizes[size.name]):
            wanted, actual = axes[source]
            raise Error(f"{labels[source]} has {wanted} = {actual}, but {objection}")
    for port, shape in zip(ports, shapes, strict=True):
        match_shape(f"input {port.name!r}", port, shape, sizes)
    for requirement in requirements:
        requirement.check(sizes)
    return sizes


def match_shape(label: str, port: Port, shape: tuple[int, ...], sizes: Sizes) -> None:
    _match_fixed(label, port, shape)
    for wanted, actual in zip(port.shape, shape, strict=True):
        if isinstance(wanted, Extent) and (expected := wanted.resolve(sizes)) != actual:
            if wanted.scale == 1:
                raise Error(f"{label} has {wanted} = {actual}, but another array has {expected}")
            raise Error(
                f"{label} has {wanted} = {actual}, but {listed(sizes, wanted)} makes it {expected}"
            )


def _match_fixed(label: str, port: Port, shape: tuple[int, ...]) -> None:
    pairs = zip(port.shape, shape, strict=False)
    if len(shape) != len(port.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        hint = ""
        if len(shape) == len(port.shape) and port.layout.order != tuple(range(len(shape))):
            hint = " (pass the logical shape, whatever the layout)"
        raise Error(f"{label} has shape {shape}, but the program needs {port.shape}{hint}")


def check_counts(label: str, counts: Array, largest: int) -> None:
    for sample in np.flatnonzero((counts < 0) | (counts > largest))[:1]:
        raise Error(
            f"{label}: sample {sample} has length {counts.flat[sample]}, "
            f"but the sequence has {largest} steps"
        )


def match_dtype(label: str, port: Port, array: Array | DeviceArray) -> None:
    if array.dtype != port.element:
        raise Error(f"{label} is {array.dtype}, but the program needs {port.dtype}: convert it")


def convert(label: str, port: Port, array: Array) -> Array:
    """Undoes what NumPy does unasked: float64 and int64 by default, and a file's byte order."""
    wanted = port.element
    if array.dtype.name == wanted.name or (
        array.dtype.name == "float64" and dtypes.is_float(wanted)
    ):
        return array.astype(wanted, copy=False)
    if array.dtype.kind in "iu" and wanted.kind in "iu":
        narrowed = array.astype(wanted)
        if not np.array_equal(narrowed, array):
            raise Error(f"{label} has values that do not fit in {wanted}")
        return narrowed
    match_dtype(label, port, array)
    return array


def to_device(
    label: str, port: Port, array: Array | DeviceArray, device: Device, stream: Stream
) -> DeviceArray:
    if isinstance(array, DeviceArray):
        match_dtype(label, port, array)
        if array.layout.matches(port.layout, array.shape):
            return array
        warnings.warn(
            f"{label} is not in the program's layout, so every call copies it through the host; "
            "put it on the device with that layout",
            stacklevel=4,
        )
        array = array.numpy()
    array = convert(label, port, array)
    return DeviceArray.allocate(device, array.shape, array.dtype, port.layout, stream).write(array)
