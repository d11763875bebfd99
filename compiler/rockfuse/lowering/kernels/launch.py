"""What a scheduled kernel needs of its launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import Buffer
from rockfuse_dialects.sizes import Size

Buffers = Mapping[ir.Value, Buffer]


@dataclass(frozen=True)
class Launch:
    """The workgroups are the product of `grid`. `shown` is the config as users see it."""

    threads: int
    grid: list[Size]
    shown: dict[str, int]
    emit: Callable[[KernelBuilder, Buffers], None]
    cooperative: bool = False
    rounds: Size = 0
    # If set, so many workgroups must fit on a compute unit, which limits their registers.
    occupancy: int = 0
    # Whether the next kernel may wait beside this one, on a chip that starts kernels early.
    starts_next: bool = False
