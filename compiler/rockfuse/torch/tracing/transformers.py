"""Rules for the ops that torch.nn's attention and encoder layers become in inference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rockfuse.torch.tracing.attention import attend

_KEY_PADDING = 1


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The mask hides wherever it is not zero, and a row that it hides whole gives NaN."""
    if query.is_nested:
        return NotImplemented
    if query is key is value:
        projected = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        projected = tuple(
            map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
        )
    query, key, value = (x.unflatten(-1, (num_heads, -1)).transpose(1, 2) for x in projected)
    seen = None if mask is None else mask == 0
    if seen is not None and mask_type == _KEY_PADDING:
        seen = seen[:, None, None]
    y, weights = attend(query, key, value, seen, 0.0, False, None)
    if seen is not None:
        y, weights = (torch.where(seen.any(-1, keepdim=True), x, math.nan) for x in (y, weights))
    y = F.linear(y.transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return y, None
    return y, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(x: Tensor, embed_dim: int, num_heads: int, *arguments: Any) -> Any:
    if x.is_nested:
        return NotImplemented
    projections, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    norms, (up, down) = (arguments[7:9], arguments[9:11]), (arguments[11:13], arguments[13:15])
    mask, mask_type, *_ = *arguments[15:], None, None

    def attention(x: Tensor) -> Any:
        settings = (mask, False, False, mask_type)
        return _multi_head_attention(x, x, x, embed_dim, num_heads, *projections, *settings)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), *down)

    for layer, (weight, bias) in zip((attention, feed_forward), norms, strict=True):
        if norm_first:
            x = x + layer(F.layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = F.layer_norm(x + layer(x), [embed_dim], weight, bias, eps)
    return x


RULES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
