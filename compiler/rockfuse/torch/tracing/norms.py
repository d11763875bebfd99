"""Rules for norms that take fewer small kernels than PyTorch's, and fewer loads a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

_aten = torch.ops.aten
_INFERENCE_BATCH_NORM = _aten._native_batch_norm_legit_no_training.default


def _batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    momentum: float,
    eps: float,
) -> Any:
    """One multiply-add. In float32 that loses nothing of a 16-bit input, whatever its mean."""
    rule = decomposition_table[_INFERENCE_BATCH_NORM]
    y, *saved = rule(x, weight, bias, mean, variance, momentum, eps)
    if x.element_size() == 2:
        scale = _times((variance.float() + eps).rsqrt(), weight)
        shift = -mean.float() * scale if bias is None else bias.float() - mean.float() * scale
        shape = (-1, *[1] * (x.ndim - 2))
        y = x.float() * scale.reshape(shape) + shift.reshape(shape)
    return y, *saved


def _group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    grouped = _in_groups(x, groups)
    variance, mean = torch.var_mean(grouped, list(range(2, x.ndim + 1)), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    y = _times((grouped - mean) * rstd, _by_group(weight, grouped))
    y = y if bias is None else y + _by_group(bias, grouped)
    return y.flatten(1, 2), mean.reshape(batch, groups), rstd.reshape(batch, groups)


def _group_norm_backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    mean: torch.Tensor,
    rstd: torch.Tensor,
    weight: torch.Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """Two sums over each channel's pixels serve all three gradients."""
    dy, x = _in_groups(dy, groups), _in_groups(x, groups)
    mean, rstd = (it.float().reshape(batch, groups, *[1] * (x.ndim - 2)) for it in (mean, rstd))
    centred, scale, axes = x - mean, _by_group(weight, x), list(range(3, x.ndim))
    d_shift, d_scale = (it.sum(axes, keepdim=True) if axes else it for it in (dy, dy * centred))
    d_scale = d_scale * rstd
    offset, slope = (
        _times(it, scale).sum(2, keepdim=True) * rstd / (channels // groups * pixels)
        for it in (d_shift, d_scale)
    )
    dx = _times(dy * rstd, scale) - centred * (slope * rstd) - offset
    gradients = dx.flatten(1, 2), d_scale.sum(0).flatten(), d_shift.sum(0).flatten()
    return tuple(it if needed else None for it, needed in zip(gradients, wanted, strict=True))


def _in_groups(x: torch.Tensor, groups: int) -> torch.Tensor:
    return x.float().unflatten(1, (groups, x.shape[1] // groups))


def _by_group(values: torch.Tensor | None, grouped: torch.Tensor) -> Any:
    shape = (*grouped.shape[1:3], *[1] * (grouped.ndim - 3))
    return None if values is None else values.reshape(shape)


def _times(x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    return x if weight is None else x * weight.float()


RULES: dict[Any, Callable[..., Any]] = {
    _INFERENCE_BATCH_NORM: _batch_norm,
    _aten.native_group_norm.default: _group_norm,
    _aten.native_group_norm_backward.default: _group_norm_backward,
}
