"""Attention as two PyTorch ops of our own, to which tracing brings each of PyTorch's.

Tensors are (..., heads, length, width), and keys and values may have fewer heads than queries. The
other tensors have a row for each query. `rockfuse_dialects.attention` says what they mean.

`aten/attention.py` converts these ops. The code here runs only where PyTorch has to run them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rockfuse_dialects.attention import HASH_ROUNDS, KEY_STEP, Attention


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    dropout: float,
    causal: bool,
    diagonal: int,
    scale: float | None,
    safe: bool,
    order: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, whose axes lie in this `order`, the log-sum-exp and its remainder."""
    scores = scores_of(query, key, mask, causal, diagonal, scale)
    weights, logsumexp, remainder = softmax(scores)
    y = dropped(weights, seeds, dropout) @ _for_each_head(value, query)
    y = y if safe else y.masked_fill(logsumexp == -math.inf, math.nan)
    return (
        _empty_output(query, value, order).copy_(y),
        logsumexp.contiguous(),
        remainder.contiguous(),
    )


def _gradients(
    dy: Tensor,
    y: Tensor,
    logsumexp: Tensor,
    remainder: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    dropout: float,
    causal: bool,
    diagonal: int,
    scale: float | None,
    safe: bool,
    of_mask: bool,
) -> list[Tensor]:
    """The gradients of the query, the key and the value, and if `of_mask` that of the scores."""
    level = _finite(logsumexp) if safe else logsumexp
    shifted = scores_of(query, key, mask, causal, diagonal, scale) - level
    weights, dy = (shifted if remainder is None else shifted - remainder).exp(), dy.float()
    d_weights = dropped(dy @ _for_each_head(value, query).mT, seeds, dropout)
    d_scores = weights * (d_weights - (dy * y).sum(-1, keepdim=True))
    scaled = d_scores * _scale(query, scale)
    d_key, d_value = (
        gradient.unflatten(-3, (key.shape[-3], -1)).sum(-3)
        for gradient in (scaled.mT @ query.float(), dropped(weights, seeds, dropout).mT @ dy)
    )
    found = [scaled @ _for_each_head(key, query), d_key, d_value, d_scores]
    empty = _empty_gradients(dy, y, logsumexp, remainder, query, key, value, mask, of_mask)
    return [result.copy_(gradient) for result, gradient in zip(empty, found, strict=False)]


def scores_of(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    causal: bool,
    diagonal: int,
    scale: float | None,
) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * _scale(query, scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None] + diagonal, -math.inf)
    return scores


def softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, which are zero in a row that is masked whole, the log-sum-exp, its remainder."""
    peak = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True)
    powers = (scores - _finite(peak)).exp()
    total = powers.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    logsumexp = peak + total.log()
    return powers / total, logsumexp, _finite(peak) - _finite(logsumexp) + total.log()


def dropped(weights: Tensor, seeds: Tensor | None, dropout: float) -> Tensor:
    if seeds is None:
        return weights
    keys = torch.arange(weights.shape[-1], dtype=torch.int32, device=weights.device)
    bits = seeds + keys * KEY_STEP
    for shift, multiplier in HASH_ROUNDS:
        bits = (bits ^ (bits >> shift & (1 << 32 - shift) - 1)) * multiplier
    return torch.where(
        bits >= Attention(1.0, dropout=dropout).threshold, weights / (1 - dropout), 0
    )


def _finite(level: Tensor) -> Tensor:
    return level.masked_fill(level == -math.inf, 0)


def _scale(query: Tensor, scale: float | None) -> Any:
    return 1 / torch.sym_sqrt(query.shape[-1] or 1) if scale is None else scale


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """In float32."""
    sizes = (*shared.shape[:-2], query.shape[-3] // shared.shape[-3], *shared.shape[-2:])
    return shared.float().unsqueeze(-3).expand(sizes).flatten(-4, -3)


def _empty_output(query: Tensor, value: Tensor, order: Sequence[int]) -> Tensor:
    shape = (*query.shape[:-1], value.shape[-1])
    return torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    columns = (query.new_empty((*query.shape[:-1], 1), dtype=torch.float32) for _ in range(2))
    return _empty_output(query, value, others[-1]), *columns


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    query, key, value, mask = arguments[4:8]
    of_scores = [mask.new_empty((*query.shape[:-1], key.shape[-2]))] if arguments[-1] else []
    return [*map(torch.empty_like, (query, key, value)), *of_scores]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[5:-1]


def _backward(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    y, logsumexp, remainder, query, key, value, mask, seeds = ctx.saved_tensors
    remainder = remainder if mask is not None and mask.is_floating_point() else None
    tensors = (dy, y, logsumexp, remainder, query, key, value, mask, seeds)
    gradients = attention_backward(*tensors, *ctx.settings, ctx.needs_input_grad[3])
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


attention = torch.library.custom_op("rockfuse::attention", _forward, mutates_args=())
attention_backward = torch.library.custom_op(
    "rockfuse::attention_backward", _gradients, mutates_args=()
)
attention.register_fake(_empty_results)
attention_backward.register_fake(_empty_gradients)
attention.register_autograd(_backward, setup_context=_keep)
