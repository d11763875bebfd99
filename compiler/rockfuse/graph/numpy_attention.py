"""The `attention` primitive in NumPy, for the reference."""

from __future__ import annotations

import numpy as np

from rockfuse_dialects.attention import HASH_ROUNDS, KEY_STEP, Attention, Direction, Operands
from rockfuse_runtime.dtypes import Array


def attend(direction: Direction, attention: Attention, operands: Operands[Array]) -> list[Array]:
    query, key, value, mask, seeds, dy, logsumexp, remainder, delta = operands
    scores = query @ key.swapaxes(-1, -2) * attention.scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    queries, keys = map(np.arange, scores.shape[-2:])
    if attention.causal:
        assert isinstance(attention.diagonal, int)
        scores = np.where(keys <= queries[:, None] + attention.diagonal, scores, -np.inf)
    factors = 1.0 if seeds is None else _kept(attention, seeds, keys) * attention.gain

    def below(level: Array) -> Array:
        return scores - np.where(attention.safe & (level == -np.inf), 0, level)

    if dy is None:
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        total = np.exp(below(peak)).sum(-1, keepdims=True)
        log_total = np.log(np.where(total == 0, 1, total))
        logsumexp = peak + log_total
        remainder = np.where(peak == -np.inf, 0, peak - logsumexp + log_total)
        return [np.exp(below(peak) - log_total) * factors @ value, logsumexp, remainder]

    assert logsumexp is not None
    weights = np.exp(below(logsumexp) - (0 if remainder is None else remainder))
    d_scores = weights * (dy @ value.swapaxes(-1, -2) * factors - delta)
    if direction == "query":
        return [d_scores @ key * attention.scale, d_scores]
    d_key = d_scores.swapaxes(-1, -2) @ query * attention.scale
    d_value = (weights * factors).swapaxes(-1, -2) @ dy
    return [each.sum(2, keepdims=True) for each in (d_key, d_value)]


def _kept(attention: Attention, seeds: Array, keys: Array) -> Array:
    bits = seeds + keys.astype(np.int32) * np.int32(KEY_STEP)
    for shift, multiplier in HASH_ROUNDS:
        bits = (bits ^ (bits.view(np.uint32) >> shift).view(np.int32)) * np.int32(multiplier)
    kept: Array = bits >= attention.threshold
    return kept
