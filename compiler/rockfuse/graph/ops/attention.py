"""Attention, in memory that is linear in the length."""

from __future__ import annotations

import math
from dataclasses import replace

from rockfuse.graph.attention.heads import arrange
from rockfuse.graph.attention.primitive import attend
from rockfuse.graph.operation import operation, tensor
from rockfuse.graph.ops.dropout import row_seeds
from rockfuse.graph.primitives import convert, is_real, splat, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.attention import Attention
from rockfuse_runtime import Error, dtypes


@operation
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that is masked from every key gives zeros."""
    types = [tensor(*it).dtype for it in (("query", query), ("key", key), ("value", value))]
    if len(set(types)) > 1 or not is_real(query):
        listed = ", ".join(map(str, types))
        raise Error(f"query, key and value must have one float type, not {listed}")
    mask_type = dtypes.BOOL if attn_mask is None else tensor("attn_mask", attn_mask).dtype
    if mask_type != dtypes.BOOL and not dtypes.is_float(mask_type):
        raise Error(f"attn_mask must be boolean or a float, not {mask_type}")
    if not isinstance(dropout_p, int | float) or not 0 <= dropout_p <= 1:
        raise Error(f"dropout_p must be from 0 to 1, not {dropout_p!r}")
    if scale is not None and not isinstance(scale, int | float):
        raise Error(f"scale must be a number, not {scale!r:.60}")
    query, factor = with_scale(query, scale)
    attention = Attention(factor, causal=bool(is_causal), dropout=float(dropout_p))
    if dropout_p == 1:
        return (
            attended(replace(attention, dropout=0.0), query, key, value, attn_mask, enable_gqa) * 0
        )
    return attended(attention, query, key, value, attn_mask, enable_gqa)


def attended(
    attention: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    grouped: bool,
) -> Tensor:
    heads, operands = arrange(attention, query, key, value, mask, grouped=grouped)
    if attention.dropout:
        seeds = row_seeds(query, (*heads.front, heads.queries, 1))
        operands = operands._replace(seeds=heads.rows(seeds))
    return heads.from_rows(attend("forward", attention, operands)[0])


def with_scale(query: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The default is one over the root of the width. If that is open, it goes into the query."""
    width = query.shape[-1] if query.ndim else 1
    if scale is not None:
        return query, float(scale)
    if isinstance(width, int):
        return query, 1 / math.sqrt(width or 1)
    return convert(widen(query) * splat(query, width, (), dtypes.FLOAT32).rsqrt(), query.dtype), 1.0
