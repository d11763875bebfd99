"""Casts to 8-bit floats, and their scaled product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rockfuse.graph.ops.quantization import dequantized, saturated
from rockfuse.graph.primitives import widen
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

# Which casts saturate depends on PyTorch's release.
_SATURATED = {
    dtype
    for dtype in dtypes.FLOAT8
    if torch.tensor(1e9, device="cpu").to(getattr(torch, dtype.name)).float().isfinite()
}


def cast(x: Tensor, dtype: DType) -> Tensor:
    return saturated(x, dtype) if dtype in _SATURATED and x.dtype != dtype else x.to(dtype)


def _scaled_mm(
    like: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """With a scale for each tensor, or for each row and each column."""
    if scale_result is not None:
        raise Error("scale_result means something else on each device")
    y = dequantized(a, widen(scale_a), None) @ dequantized(b, widen(scale_b), None)
    y = y if bias is None else y + widen(bias)
    return cast(y, like.dtype)


OPS: dict[str, Callable[..., Any]] = {"_scaled_mm": _scaled_mm}
