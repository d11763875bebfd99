"""Seeded inputs and poisoned outputs for a program, quick to make at any size."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import numpy as np

from rockfuse_runtime import Device, DeviceArray, Program, dtypes
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.program import Port, resolve

# Larger arrays repeat this many values. A prime, so that no wrapped offset finds the same value.
_PERIOD = 1_048_573


def random_inputs(
    program: Program, sizes: Mapping[str, int] | None = None, *, exact_in_bf16: bool = False
) -> dict[str, Array]:
    """Floats are uniform in [-1, 1]. Open sizes default to their typical values."""
    sizes = {**program.typical_sizes, **(sizes or {})}
    return {port.name: random_array(port, sizes, exact_in_bf16) for port in program.inputs}


def random_array(
    port: Port, sizes: Mapping[str, int], exact_in_bf16: bool = False, scale: float = 1
) -> Array:
    shape, dtype = resolve(port.shape, sizes), dtypes.as_dtype(port.dtype)
    stored = port.layout.stored_shape(shape)
    rng = np.random.default_rng(zlib.crc32(port.name.encode()))
    count = min(math.prod(stored), _PERIOD)
    values: Array
    if dtypes.is_float(dtype) or dtype in dtypes.FLOAT8:
        values = (
            rng.integers(-256, 257, count) / 256
            if exact_in_bf16
            else rng.uniform(-scale, scale, count)
        )
    else:
        values = (
            rng.integers(-128, 128, count) if dtype == dtypes.INT8 else rng.integers(0, 2, count)
        )
    values = values.astype(dtype)
    flat = np.tile(values, -(-math.prod(stored) // max(count, 1)))[: math.prod(stored)]
    return port.layout.unpack(flat.reshape(stored), shape)


def place(device: Device, port: Port, array: Array) -> DeviceArray:
    return device.empty(array.shape, array.dtype, port.layout).write(array)


def poison(shape: tuple[int, ...], dtype: DType) -> Array:
    """Every bit is set: a NaN in each float type."""
    return np.full(shape, -1, f"i{dtype.itemsize}").view(dtype)


def poisoned_outputs(device: Device, program: Program) -> dict[str, DeviceArray]:
    """Open sizes are at their typical values."""
    outputs = {}
    for port in program.outputs:
        shape, dtype = resolve(port.shape, program.typical_sizes), dtypes.as_dtype(port.dtype)
        stored = poison(port.layout.stored_shape(shape), dtype)
        outputs[port.name] = place(device, port, port.layout.unpack(stored, shape))
    return outputs
