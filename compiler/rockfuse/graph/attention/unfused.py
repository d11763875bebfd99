"""Attention as separate products, whose memory is quadratic in the length.

It serves heads that are open or too wide for the kernels, and gradients of gradients.
"""

from __future__ import annotations

import math

from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.products import matmul
from rockfuse.graph.primitives import convert, elementwise, emit, is_real, positions, reduce, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.attention import HASH_ROUNDS, KEY_STEP, Attention, Direction, Operands

_GROUP, _KEYS = 2, 4


def attend(direction: Direction, attention: Attention, operands: Operands[Tensor]) -> list[Tensor]:
    query, key, value = map(widen, operands[:3])
    scores, dtype = _scores(attention, query, key, operands.mask), operands.query.dtype

    def dropped(x: Tensor) -> Tensor:
        if operands.seeds is None:
            return x
        return where(_kept(attention, operands.seeds, x), x * attention.gain, 0)

    if direction == "forward":
        weights, logsumexp, remainder = _softmax(attention, scores)
        return [convert(matmul(dropped(weights), value), dtype), logsumexp, remainder]

    assert operands.output_gradient is not None and operands.logsumexp is not None
    dy, shifted = widen(operands.output_gradient), scores - _finite(attention, operands.logsumexp)
    weights = (shifted if operands.remainder is None else shifted - operands.remainder).exp()
    d_scores = weights * (dropped(matmul(dy, value.transpose(-1, -2))) - operands.delta)
    if direction == "query":
        d_mask = [convert(d_scores, it.dtype) for it in [operands.mask] if is_real(it)]
        return [convert(matmul(d_scores, key) * attention.scale, dtype), *d_mask]
    d_key = matmul(d_scores.transpose(-1, -2), query) * attention.scale
    d_value = matmul(dropped(weights).transpose(-1, -2), dy)
    return [convert(each.sum(_GROUP, keepdim=True), dtype) for each in (d_key, d_value)]


def _scores(attention: Attention, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    scores = matmul(query, key.transpose(-1, -2)) * attention.scale
    if mask is not None:
        scores = scores + widen(mask) if is_real(mask) else where(mask, scores, -math.inf)
    if attention.causal:
        visible = positions(scores, -1) <= positions(scores, -2) + attention.diagonal
        scores = where(visible, scores, -math.inf)
    return scores


def _softmax(attention: Attention, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the log-sum-exp and its remainder."""
    peak = reduce(scores, "max", [_KEYS])[..., None]
    peak = emit("detach", [peak], peak.shape, peak.dtype)
    powers = (scores - _finite(attention, peak)).exp()
    total = powers.sum(_KEYS, keepdim=True)
    total = where(total == 0, 1, total)
    logsumexp = peak + total.log()
    return powers / total, logsumexp, where(peak == -math.inf, 0, peak - logsumexp + total.log())


def _finite(attention: Attention, level: Tensor) -> Tensor:
    """What to subtract from a row's scores, so that one without keys gets weights of zero."""
    return where(level == -math.inf, 0, level) if attention.safe else level


def _kept(attention: Attention, seeds: Tensor, like: Tensor) -> Tensor:
    bits = seeds + positions(like, -1) * KEY_STEP
    for shift, multiplier in HASH_ROUNDS:
        upper = elementwise("shift_right", bits, shift) & ((1 << 32 - shift) - 1)
        bits = (bits ^ upper) * multiplier
    return bits >= attention.threshold
