"""The stated limits of a graph. An op checks them before any work that grows with a size."""

from __future__ import annotations

import math

from rockfuse_dialects.sizes import Shape, lowest
from rockfuse_runtime import Error
from rockfuse_runtime.soundness import MAX_ELEMENTS, MAX_RANK

MAX_NODES = 1_000_000
MAX_TABLE = 2**27


def check_shape(shape: Shape) -> None:
    """An open size counts at its least. Each call checks the limit for itself."""
    if len(shape) > MAX_RANK:
        raise Error(f"a tensor has {len(shape)} axes, past the limit of {MAX_RANK}")
    if math.prod(max(lowest(size), 1) for size in shape) > MAX_ELEMENTS:
        raise Error(f"the shape {shape} is past the limit of {MAX_ELEMENTS:,} elements")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise Error(f"the graph is past the limit of {MAX_NODES:,} primitive operations")


def check_table(entries: int, what: str) -> None:
    """A table is a constant that an op works out on the host."""
    if entries > MAX_TABLE:
        raise Error(f"{what} need a table of {entries:,} entries, past the limit of {MAX_TABLE:,}")
