"""ONNX's Attention. It is fused unless it caps its scores, which takes separate products."""

from __future__ import annotations

import math

import rockfuse as rf
from rockfuse.graph.ops.attention import attended, with_scale
from rockfuse.graph.primitives import convert, is_real, positions, widen, widest
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.attention import Attention
from rockfuse_dialects.sizes import Size
from rockfuse_runtime import Error


def _attention(n: Node) -> list[Tensor]:
    query, key, value, mask, past_key, past_value, lengths = (n[number] for number in range(7))
    is_packed, past = query.ndim == 3, 0 if past_key is None else past_key.shape[2]
    if is_packed:
        heads = (n.get("q_num_heads"), *[n.get("kv_num_heads")] * 2)
        if None in heads:
            raise Error("inputs of 3 axes need q_num_heads and kv_num_heads")
        query, key, value = map(_by_head, (query, key, value), heads)
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise Error("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if past_key is not None:
        key, value = rf.cat([past_key, key], 2), rf.cat([past_value, value], 2)

    scaled, scale = with_scale(query, n.get("scale"))
    # With lengths, each sample has a diagonal of its own, which takes a mask.
    is_causal = bool(n.get("is_causal")) and lengths is None
    attention = Attention(scale, is_causal, past if is_causal else 0)
    mask = _mask(n, query, key, mask, past, lengths)
    stages = _stages(n, attention, scaled, key, mask)
    if n.get("softcap", 0.0) > 0:
        y = convert(stages[-1], value.dtype) @ _for_each_head(value, query)
    else:
        common = widest(query.dtype, value.dtype)
        q, k, v = (convert(x, common) for x in (scaled, key, value))
        y = attended(attention, q, k, v, mask, grouped=True)
    y, shown = (convert(x, query.dtype) for x in (y, stages[n.get("qk_matmul_output_mode", 0)]))
    return [y.transpose(1, 2).flatten(2) if is_packed else y, key, value, shown]


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    batch, heads, *matrix = shared.shape
    return shared[:, :, None].expand(batch, heads, query.shape[1] // heads, *matrix).flatten(1, 2)


def _mask(
    n: Node, query: Tensor, key: Tensor, mask: Tensor | None, past: Size, lengths: Tensor | None
) -> Tensor | None:
    """The node's own, which may stop short of the last keys, with its window and its lengths."""
    if mask is not None:
        mask = mask if is_real(mask) or mask.dtype == bool else widen(mask)
        missing = key.shape[2] - mask.shape[-1]
        mask = rf.pad(mask, (0, missing), value=-math.inf if is_real(mask) else 0)
    keys, limits = positions(key, 2)[:, 0], []
    own = positions(query, 2) + past
    left, right = n.get("left_window_size", -1), n.get("right_window_size", -1)
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        own, right = own + (lengths - query.shape[2]), 0 if n.get("is_causal") else right
        limits.append(keys < lengths)
    limits += [keys >= own - left] if left >= 0 else []
    limits += [keys <= own + right] if right >= 0 else []
    for seen in limits:
        mask = seen if mask is None else _hidden(mask, seen)
    return mask


def _hidden(mask: Tensor, seen: Tensor) -> Tensor:
    return rf.where(seen, mask, -math.inf) if is_real(mask) else mask & seen


def _stages(
    n: Node, attention: Attention, query: Tensor, key: Tensor, mask: Tensor | None
) -> list[Tensor]:
    """The scores as they are, capped, masked, and as weights. What nothing reads costs nothing."""
    plain = widen(query) @ widen(_for_each_head(key, query)).transpose(2, 3) * attention.scale
    cap = n.get("softcap", 0.0)
    masked = capped = (plain / cap).tanh() * cap if cap > 0 else plain
    if mask is not None:
        masked = masked + mask if is_real(mask) else _hidden(masked, mask)
    if attention.causal:
        masked = _hidden(masked, positions(masked, 3) <= positions(masked, 2) + attention.diagonal)
    has_keys = (masked != -math.inf).any(-1, keepdim=True)
    return [plain, capped, masked, rf.where(has_keys, masked.softmax(-1), 0)]


OPS: dict[str, Converter] = {"Attention": _attention}
