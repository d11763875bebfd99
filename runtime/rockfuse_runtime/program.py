"""A compiled program: kernels, weights, and the list of launches that runs them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from rockfuse_runtime import archive
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.layout import Layout

# HIP counts a grid's threads per axis in 32 bits, so a longer row of workgroups is folded.
GRID_ROW = 1 << 22
# A grid barrier's counter is at least this once a workgroup has stopped waiting for the others.
GAVE_UP = 1 << 62


@dataclass(frozen=True)
class Extent:
    """`scale` times a symbolic size, divided by `divisor` and rounded up."""

    symbol: str
    scale: int = 1
    divisor: int = 1

    def resolve(self, sizes: Mapping[str, int]) -> int:
        return -(-sizes[self.symbol] * self.scale // self.divisor)

    def __repr__(self) -> str:
        text = self.symbol if self.scale == 1 else f"{self.scale}*{self.symbol}"
        return text if self.divisor == 1 else f"ceil({text}/{self.divisor})"


def resolve(shape: tuple[int | Extent, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else size.resolve(sizes) for size in shape)


@dataclass(frozen=True)
class Port:
    """An input, an output or a parameter, by its logical shape."""

    name: str
    dtype: str
    shape: tuple[int | Extent, ...]
    layout: Layout
    # For an input that holds lengths, the greatest that they may be.
    largest: int | Extent | None = None

    @cached_property
    def element(self) -> DType:
        return np.dtype(self.dtype)

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        return self.layout.elements(resolve(self.shape, sizes)) * self.element.itemsize


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of the chip, read off its machine code. PTX tells no registers."""

    lds_bytes: int
    vector_registers: int | None = None
    scalar_registers: int | None = None
    spilled_registers: int | None = None


@dataclass(frozen=True)
class Kernel:
    """Takes its buffers as pointers, then each of its `symbols` as a 32-bit integer.

    All workgroups of a `cooperative` kernel must be resident at once. One with `rounds` is launched
    with each number from 0 to that, both included, as its last argument. `source` is the IR that it
    was compiled from, for people to read.
    """

    name: str
    threads: int
    workgroups: tuple[int | Extent, ...]
    cooperative: bool
    rounds: int | Extent
    symbols: tuple[str, ...]
    dynamic_lds_bytes: int
    resources: Resources
    fused: tuple[str, ...]
    solver: str
    config: dict[str, int]
    source: str = field(repr=False, metadata=archive.OWN_MEMBER)
    code_object: bytes = field(repr=False, metadata=archive.OWN_MEMBER)
    assembly: str = field(repr=False, metadata=archive.OWN_MEMBER)
    simulator_bitcode: bytes = field(repr=False, metadata=archive.OWN_MEMBER)

    def grid(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        count = math.prod(resolve(self.workgroups, sizes))
        return min(count, GRID_ROW), -(-count // GRID_ROW)


@dataclass(frozen=True)
class Argument:
    """A named buffer, with its size at the bounds of all symbols. `offset` is into an arena."""

    space: Literal["input", "output", "parameter", "constant", "workspace", "signals"]
    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Fp16Alt:
    """Holds if FP16 ALT is on: by the user's override, or without one, by `default`."""

    default: bool
    name: Literal["fp16_alt"] = "fp16_alt"


@dataclass(frozen=True)
class NoRoom:
    """Holds if the device cannot start all workgroups of the launch's cooperative kernel."""

    name: Literal["no_room"] = "no_room"


# A file tells them apart by `name`. alternatives.py evaluates them, at the sizes of a call.
Condition = Fp16Alt | NoRoom


@dataclass(frozen=True)
class Alternative:
    """Launches with the same effect as another, to run in its place if all conditions hold."""

    when: tuple[Condition, ...]
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Launch:
    """A step of a program. The first of its alternatives that applies takes its place."""

    kernel: int
    arguments: tuple[Argument, ...]
    alternatives: tuple[Alternative, ...] = ()

    LISTED = ("alt_kernel", "alt")

    def forms(self) -> Iterator[Launch]:
        """Itself, and every launch that may take its place."""
        yield self
        for alternative in self.alternatives:
            for launch in alternative.launches:
                yield from launch.forms()

    @property
    def alt_kernel(self) -> int | None:
        """The FP16 ALT twin of `kernel`."""
        return self._twin()[0]

    @property
    def alt(self) -> bool:
        """Whether that twin is the default."""
        return self._twin()[1]

    def _twin(self) -> tuple[int | None, bool]:
        for alternative in self.alternatives:
            match alternative:
                case Alternative([Fp16Alt(default)], [twin]):
                    return twin.kernel, default
        return None, False


@dataclass(frozen=True)
class Multiprocessor:
    """What a workgroup runs on: a compute unit, RDNA's pair of them (a WGP), or NVIDIA's SM."""

    wave_size: int
    simds: int
    max_waves_per_simd: int
    registers_per_lane: int
    register_granule: int
    lds_bytes: int

    def occupancy(self, kernel: Kernel) -> int:
        """How many of the kernel's workgroups it holds at once."""
        used = kernel.resources
        granules = -(-max(used.vector_registers or 0, 1) // self.register_granule)
        by_registers = self.registers_per_lane // (granules * self.register_granule)
        waves = -(-kernel.threads // self.wave_size)
        slots = min(by_registers, self.max_waves_per_simd) * self.simds
        return min(slots // waves, self.lds_bytes // max(used.lds_bytes, 1))


@dataclass(frozen=True, repr=False)
class Program:
    """What `rockfuse.compile` returns. `symbols` gives the bound of each symbolic size.

    `weights` holds the constants, and the start of the parameter number `n` as "p{n}".
    """

    target: str
    multiprocessor: Multiprocessor
    symbols: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parameters: tuple[Port, ...]
    kernels: tuple[Kernel, ...]
    launches: tuple[Launch, ...]
    workspace_bytes: int
    signal_bytes: int
    simulator_abi: int
    weights: dict[str, Array] = field(compare=False, metadata=archive.OWN_MEMBER)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program. An existing file is replaced only by a complete one."""
        archive.write(self, path)

    def __repr__(self) -> str:
        def ports(group: tuple[Port, ...]) -> str:
            return ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in group)

        return (
            f"<Program for {self.target}: ({ports(self.inputs)}) -> ({ports(self.outputs)}), "
            f"{len(self.launches)} launches of {len(self.kernels)} kernels>"
        )

    def __str__(self) -> str:
        kernels = (self.kernels[launch.kernel] for launch in self.launches)
        lines = (
            f"  {' + '.join(it.fused)}" + f" ({it.solver})" * bool(it.solver) for it in kernels
        )
        return "\n".join([repr(self)[1:-1], *lines])
