"""What a driver line comes to, whatever its command."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rockfuse.graph.graph import Graph
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import Array

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Verdict:
    """`error` is relative, by norms. `points` is how many were checked, if not all were."""

    passed: bool
    error: float
    points: int | None = None


@dataclass(frozen=True)
class Task:
    """One direction of a problem. `prepare` adjusts random inputs; `verify` takes outputs too."""

    direction: str
    graph: Graph
    multiply_adds: int
    verify: Callable[[Arrays, Arrays], Verdict]
    prepare: Callable[[dict[str, Array]], None] | None = None
    # What to call the algorithm if no kernel names a solver.
    algorithm: str = "elementwise"


def is_written(output: Array) -> bool:
    """Outputs start with every bit set, so even a sampled check sees an element left out."""
    bits = output.view(f"u{output.itemsize}")
    return not dtypes.is_float(output.dtype) or bool(
        bits.max(initial=0) != np.iinfo(bits.dtype).max
    )


class Problem(Protocol):
    """Equal problems run once."""

    def __hash__(self) -> int: ...

    def tasks(self) -> list[Task]: ...

    def graph(self) -> Graph:
        """All its directions in one graph."""

    def options(self) -> dict[str, Any]:
        """The fields of `Options` that the problem sets."""
