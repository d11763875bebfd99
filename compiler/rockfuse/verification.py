"""Checking a model's outputs against the float64 reference."""

from __future__ import annotations

import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from rockfuse.graph.graph import Graph
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import Array, DType


def relative_error(actual: Array, expected: Array) -> float:
    """The norm of the difference over the norm of `expected`. NaNs and infinities must coincide."""
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return math.inf
    distance = float(np.linalg.norm(actual[finite] - expected[finite]))
    if not math.isfinite(distance):
        return math.inf
    return distance / (float(np.linalg.norm(expected[finite])) or 1.0)


def tolerance(graph: Graph, *, allow_tf32: bool = False) -> float:
    """What rounding explains in a whole network: it follows the narrowest float type in it."""
    types: Iterable[DType] = {node.dtype for node in graph.nodes if dtypes.is_float(node.dtype)}
    steps = [float(ml_dtypes.finfo(dtype).eps) for dtype in types]
    if not steps:
        return 0.0
    return max(10 * max(steps), 1e-2 if allow_tf32 else 1e-4)
