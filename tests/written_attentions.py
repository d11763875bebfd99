"""Attention as models write it out, with the ops of either rockfuse or PyTorch.

Each takes a query, a key and a value of (2, 3, length, 8), a bias, and which keys are seen.
"""

import math

import numpy as np

from support import random

LEAST = float(np.finfo(np.float32).min)


def arrays(dtype="float32"):
    """The second query of each sample sees no key."""
    shapes = [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (3, 5, 7)]
    seen = random((2, 1, 5, 7), seed=9) > -0.7
    seen[..., 0], seen[:, :, 1] = True, False
    return [*(random(shape, dtype, seed) for seed, shape in enumerate(shapes)), seen]


def scores(q, k):
    return q @ k.transpose(-1, -2)


def by_merged_heads(ops, q, k, v, bias, seen):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    logits = ops.bmm(q * 0.3, k.transpose(1, 2)).reshape(2, 3, 5, 7) + bias
    return ops.bmm(logits.reshape(6, 5, 7).softmax(-1), v)


def by_baddbmm(ops, q, k, v, bias, seen):
    return ops.baddbmm(bias, q[0], k[0].transpose(1, 2), alpha=0.4).softmax(-1) @ v[0]


FUSED = {
    "plain": lambda o, q, k, v, bias, seen: scores(q, k).softmax(-1) @ v,
    "divided": lambda o, q, k, v, bias, seen: o.softmax(scores(q, k) / 3 + bias, dim=-1) @ v,
    "scaled first": lambda o, q, k, v, bias, seen: scores(q * 0.6, k * 0.6).softmax(3) @ v,
    "scaled last": lambda o, q, k, v, bias, seen: ((bias + scores(q, k)) * 0.5).softmax(-1) @ v,
    "by a learnt scale": lambda o, q, k, v, bias, seen: (
        (scores(q, k) / bias.abs().mean()).softmax(-1) @ v
    ),
    "hidden": lambda o, q, k, v, bias, seen: (
        o.where(seen | (bias > 0), scores(q, k), -math.inf).softmax(-1) @ v
    ),
    "least": lambda o, q, k, v, bias, seen: (
        o.where(~seen, LEAST, scores(q, k) + bias).softmax(-1) @ v
    ),
    "filled": lambda o, q, k, v, bias, seen: (
        (o.where(seen, scores(q, k), -1e4) + bias).softmax(-1) @ v
    ),
    "shared keys": lambda o, q, k, v, bias, seen: scores(q, k[:, :1]).softmax(-1) @ v[:1],
    "merged heads": by_merged_heads,
    "baddbmm": by_baddbmm,
}
# These only look like it.
UNFUSED = {
    "over the queries": lambda o, q, k, v, bias, seen: scores(q, k).softmax(-2) @ v,
    "transposed": lambda o, q, k, v, bias, seen: scores(k, k).softmax(-1).transpose(-1, -2) @ v,
    "capped": lambda o, q, k, v, bias, seen: scores(q, k).tanh().softmax(-1) @ v,
    "weighed": lambda o, q, k, v, bias, seen: (scores(q, k) * bias).softmax(-1) @ v,
    "zeroed": lambda o, q, k, v, bias, seen: o.where(seen, scores(q, k), 0.0).softmax(-1) @ v,
    "lifted": lambda o, q, k, v, bias, seen: (
        (o.where(seen, scores(q, k), -1e4) * 1e-4).softmax(-1) @ v
    ),
    "over all heads": lambda o, q, k, v, bias, seen: (
        scores(q, k).flatten(1).softmax(-1).reshape(2, 3, 5, 7) @ v
    ),
}
