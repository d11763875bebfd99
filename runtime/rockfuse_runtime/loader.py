"""Finding a GPU, and putting a program on it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import cache
from operator import attrgetter

from rockfuse_runtime import archive, soundness
from rockfuse_runtime.cuda import CudaDevice
from rockfuse_runtime.device import Device
from rockfuse_runtime.errors import Error, NoDeviceError, unknown
from rockfuse_runtime.gpu import GpuDevice
from rockfuse_runtime.hip import HipDevice
from rockfuse_runtime.model import Model
from rockfuse_runtime.program import Program

ProgramSource = Program | str | os.PathLike[str]
GPU_KINDS: dict[str, Callable[[int], GpuDevice]] = {"hip": HipDevice, "cuda": CudaDevice}


def load(
    program: ProgramSource, device: str | Device = "auto", *, fp16_alt: int | None = None
) -> Model:
    """Puts a program, or the file that holds one, on "hip", "cuda", "hip:1" or the "auto" GPU.

    `fp16_alt` overrides that attribute of every op: 0 is off, 1 is on, and -1 leaves each its own.
    """
    program = read_program(program)
    if not isinstance(device, Device):
        device = open_gpu(device, program.target)
    return Model(program, device, fp16_alt)


def read_program(source: ProgramSource) -> Program:
    if isinstance(source, Program):
        return source
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise Error(f"expected a compiled program or the path of one, but got a {kind}")
    program = archive.read(Program, source)
    soundness.check(program, source)
    return program


def open_gpu(
    name: str = "auto",
    preferred_target: str | None = None,
    strength: Callable[[GpuDevice], float] = attrgetter("multiprocessors"),
) -> GpuDevice:
    """Unless `name` has a number, the strongest GPU; of `preferred_target` if there is one."""
    match = re.fullmatch(r"auto|(hip|cuda)(?::(\d+))?", str(name))
    if not match:
        raise unknown("device", name, ["auto", *GPU_KINDS, "sim"])
    kind, ordinal = match.groups()
    if ordinal is not None:
        return _open(kind, int(ordinal))
    gpus = list_gpus(kind) if kind else _all_gpus()
    return max(gpus, key=lambda gpu: (gpu.target == preferred_target, strength(gpu)))


def list_gpus(kind: str) -> list[GpuDevice]:
    """Those of one vendor, in its driver's order. Raises if there is none."""
    return [_open(kind, ordinal) for ordinal in range(_open(kind, 0).device_count)]


def _all_gpus() -> list[GpuDevice]:
    found, reasons = [], []
    for kind in GPU_KINDS:
        try:
            found += list_gpus(kind)
        except NoDeviceError as error:
            reasons.append(str(error))
    if not found:
        raise NoDeviceError(f"no GPU was found: {'; '.join(reasons)}")
    return found


@cache
def _open(kind: str, ordinal: int) -> GpuDevice:
    return GPU_KINDS[kind](ordinal)
