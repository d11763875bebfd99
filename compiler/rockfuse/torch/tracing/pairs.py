"""Rules for forward ops that save a result for their backward op, and for those backward ops.

PyTorch has the forward rules alone, and what they save is not what its backward kernels read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> Any:
    norms = _sum_beside(dim, v.float().square()).sqrt()
    return v * (g / norms), norms


def _weight_norm_backward(
    dw: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> Any:
    direction = v / norms.float()
    dg = _sum_beside(dim, dw * direction)
    return (dw - direction * dg) * (g / norms.float()), dg


def _sum_beside(dim: int, x: torch.Tensor) -> torch.Tensor:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    return x.sum(others, keepdim=True) if others else x


_aten = torch.ops.aten
RULES: dict[Any, Callable[..., Any]] = {
    _aten._weight_norm_interface.default: _weight_norm,
    _aten._weight_norm_interface_backward.default: _weight_norm_backward,
}
