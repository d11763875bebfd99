"""Rules for forward ops that save a result for their backward op, and for those backward ops.

PyTorch has the forward rules alone, and what they save is not what its backward kernels read: that
of attention gives the weights in place of the log-sum-exp.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """A row that is masked whole gives zeros, and a log-sum-exp of zero."""
    if dropout_p:
        return NotImplemented
    scores = _scores(query, key, is_causal, attn_mask, scale)
    peak = scores.amax(-1, keepdim=True)
    masked = peak == -math.inf
    peak = peak.masked_fill(masked, 0)
    powers = (scores - peak).exp()
    total = powers.sum(-1, keepdim=True).masked_fill(masked, 1)
    return powers @ _for_each_head(value, query) / total, (peak + total.log()).squeeze(-1)


def _attention_backward(
    dy: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    y: torch.Tensor,
    logsumexp: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p:
        return NotImplemented
    dy = dy.float()
    weights = (_scores(query, key, is_causal, attn_mask, scale) - logsumexp[..., None]).exp()
    d_weights = dy @ _for_each_head(value, query).mT
    d_scores = weights * (d_weights - (dy * y).sum(-1, keepdim=True)) * _scale(query, scale)
    d_key, d_value = (
        gradient.unflatten(1, (key.shape[1], -1)).sum(2)
        for gradient in (d_scores.mT @ query.float(), weights.mT @ dy)
    )
    return d_scores @ _for_each_head(key, query), d_key, d_value


def _scores(
    query: torch.Tensor,
    key: torch.Tensor,
    is_causal: bool,
    mask: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * _scale(query, scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    return scores if mask is None else scores + mask


def _scale(query: torch.Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _for_each_head(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """In float32. A group of the query's heads may share one head of keys and values."""
    group = query.shape[1] // shared.shape[1]
    return shared.float().unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2)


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
    _aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    _aten._weight_norm_interface.default: _weight_norm,
    _aten._weight_norm_interface_backward.default: _weight_norm_backward,
}
