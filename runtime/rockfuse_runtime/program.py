"""A compiled program: kernels, weights, and the list of launches that runs them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Literal

import numpy as np

from rockfuse_runtime import archive
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.errors import Error, unknown
from rockfuse_runtime.host_steps import HostStep, sizes_set_by
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.sizes import Extent as Extent
from rockfuse_runtime.sizes import OpenSize, Requirement, Sizes, value_of
from rockfuse_runtime.sizes import resolve as resolve

# HIP counts a grid's threads per axis in 32 bits, so a longer row of workgroups is folded.
GRID_ROW = 1 << 22
# Kernels count their workgroups in 32 bits.
MAX_WORKGROUPS = 1 << 31
# A grid barrier's counter is at least this once a workgroup has stopped waiting for the others.
GAVE_UP = 1 << 62
# Where a block of the workspace may start.
BLOCK_ALIGNMENT = 256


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

    def nbytes(self, sizes: Sizes) -> int:
        shape = tuple(max(length, 0) for length in resolve(self.shape, sizes))
        return self.layout.elements(shape) * self.element.itemsize


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of the chip, read off its machine code. PTX tells no registers."""

    lds_bytes: int
    vector_registers: int | None = None
    scalar_registers: int | None = None
    spilled_registers: int | None = None


@dataclass(frozen=True)
class Scalar:
    """An integer argument: a size, or a part of what replaces the division by one.

    For `x` under `2 ** (bits - 1)`, `x // size` is `(2 * x * multiplier) >> (bits + shift)`.
    """

    size: int | Extent
    role: Literal["value", "multiplier", "shift"]
    bits: Literal[32, 64]

    def resolve(self, sizes: Sizes) -> int:
        size = value_of(self.size, sizes)
        if self.role == "value":
            return size % (1 << self.bits)
        # Beyond this, every quotient is 0 anyway.
        divisor = min(max(size, 1), 1 << self.bits - 1)
        shift = (divisor - 1).bit_length()
        return shift if self.role == "shift" else -(-(1 << self.bits - 1 + shift) // divisor)


@dataclass(frozen=True)
class Kernel:
    """Takes its buffers as pointers, then its `scalars`. A call must meet its `requirements`.

    All workgroups of a `cooperative` kernel must be resident at once. One with `rounds` is launched
    with each number from 0 to that, both included, as its last argument. `source` is the IR that it
    was compiled from, for people to read.
    """

    name: str
    threads: int
    workgroups: tuple[int | Extent, ...]
    cooperative: bool
    rounds: int | Extent
    scalars: tuple[Scalar, ...]
    requirements: tuple[Requirement, ...]
    dynamic_lds_bytes: int
    resources: Resources
    fused: tuple[str, ...]
    solver: str
    config: dict[str, int | str]
    source: str = field(repr=False, metadata=archive.OWN_MEMBER)
    code_object: bytes = field(repr=False, metadata=archive.OWN_MEMBER)
    assembly: str = field(repr=False, metadata=archive.OWN_MEMBER)
    simulator_bitcode: bytes = field(repr=False, metadata=archive.OWN_MEMBER)

    LISTED = ("symbols",)

    @property
    def symbols(self) -> tuple[str, ...]:
        """The open sizes that its scalars follow."""
        extents = (scalar.size for scalar in self.scalars if isinstance(scalar.size, Extent))
        return tuple(sorted({name for extent in extents for name in extent.symbols}))

    def grid(self, sizes: Sizes) -> tuple[int, int]:
        count = math.prod(max(factor, 0) for factor in resolve(self.workgroups, sizes))
        return min(count, GRID_ROW), -(-count // GRID_ROW)


@dataclass(frozen=True)
class Argument:
    """A named buffer, with its size at the bounds of all symbols. `offset` is into an arena.

    One that has a `block` takes that one's offset and size in each call.
    """

    space: Literal["input", "output", "parameter", "constant", "kept", "workspace", "signals"]
    name: str
    offset: int
    nbytes: int
    block: int | None = None


@dataclass(frozen=True)
class Block:
    """A part of a workspace that follows the call. It starts where all earlier ones `below` end."""

    nbytes: int | Extent
    below: tuple[int, ...]


def lay_out(blocks: Sequence[Block], sizes: Sizes) -> tuple[list[tuple[int, int]], int]:
    """The offset and the bytes of each block, and the bytes of all."""
    places: list[tuple[int, int]] = []
    ends: list[int] = []
    for block in blocks:
        offset = max(map(ends.__getitem__, block.below), default=0)
        places.append((offset, nbytes := max(value_of(block.nbytes, sizes), 0)))
        ends.append(offset - (-nbytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT)
    return places, max(ends, default=0)


@dataclass(frozen=True)
class Fp16Alt:
    """Holds if FP16 ALT is on: by the user's override, or without one, by `default`."""

    default: bool
    name: Literal["fp16_alt"] = "fp16_alt"


@dataclass(frozen=True)
class NoRoom:
    """Holds if the device cannot start all workgroups of the launch's cooperative kernel."""

    name: Literal["no_room"] = "no_room"


@dataclass(frozen=True)
class AtMost:
    """Holds in a call that makes `size` no larger than `limit`."""

    size: Extent
    limit: int
    name: Literal["at_most"] = "at_most"


# A file tells them apart by `name`. alternatives.py evaluates them, at the sizes of a call.
Condition = Fp16Alt | NoRoom | AtMost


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
    """What `rockfuse.compile` returns.

    `weights` holds the constants, and the start of the parameter number `n` as "p{n}".
    `workspace_bytes` is that at the bounds. Without `blocks`, every call takes as much.
    Without `steps`, a call runs all `launches` in order.
    """

    target: str
    multiprocessor: Multiprocessor
    open_sizes: tuple[OpenSize, ...]
    requirements: tuple[Requirement, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parameters: tuple[Port, ...]
    kernels: tuple[Kernel, ...]
    launches: tuple[Launch, ...]
    blocks: tuple[Block, ...]
    workspace_bytes: int
    signal_bytes: int
    simulator_abi: int
    weights: dict[str, Array] = field(compare=False, metadata=archive.OWN_MEMBER)
    steps: tuple[HostStep, ...] = ()
    kept: tuple[Port, ...] = ()

    LISTED = ("symbols",)

    @property
    def symbols(self) -> dict[str, int]:
        """The bound of each open size."""
        return {size.name: size.max for size in self.open_sizes}

    @property
    def input_sizes(self) -> tuple[OpenSize, ...]:
        """The open sizes that the inputs' shapes tell. The others follow the data."""
        later = sizes_set_by(self.steps)
        return tuple(size for size in self.open_sizes if size.name not in later)

    @property
    def typical_sizes(self) -> dict[str, int]:
        return {size.name: size.typical for size in self.open_sizes}

    @property
    def least_sizes(self) -> dict[str, int]:
        return {size.name: size.min for size in self.open_sizes}

    def workspace_at(self, /, **sizes: int) -> int:
        """The bytes of workspace for one call, given each open size by name."""
        for name in sizes.keys() - self.symbols.keys():
            raise unknown("open size", name, self.symbols)
        for size in self.open_sizes:
            if not isinstance(value := sizes.get(size.name), Integral):
                raise Error(f"workspace_at needs an integer for {size.name!r}, not {value!r}")
            if objection := size.objection(int(value)):
                raise Error(f"{size.name} is {value}, but {objection}")
        sizes = {name: int(value) for name, value in sizes.items()}
        for requirement in self.requirements:
            requirement.check(sizes)
        return self.arena(sizes)[1]

    def arena(self, sizes: Sizes) -> tuple[list[tuple[int, int]], int]:
        return lay_out(self.blocks, sizes) if self.blocks else ([], self.workspace_bytes)

    def bytes_of(self, argument: Argument, sizes: Sizes) -> int:
        ports = {"input": self.inputs, "output": self.outputs, "kept": self.kept}
        for port in ports.get(argument.space, ()):
            if port.name == argument.name:
                return port.nbytes(sizes)
        if argument.block is None:
            return argument.nbytes
        return max(value_of(self.blocks[argument.block].nbytes, sizes), 0)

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
