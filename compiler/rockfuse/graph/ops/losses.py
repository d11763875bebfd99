"""Losses that compare values, element by element or vector by vector."""

from __future__ import annotations

import math

from rockfuse.graph.operation import operation
from rockfuse.graph.ops.activations import logsigmoid
from rockfuse.graph.ops.arithmetic import clamp, detach, minimum, where
from rockfuse.graph.ops.distances import pairwise_distance
from rockfuse.graph.ops.reductions import count
from rockfuse.graph.ops.transcendental import exp, log, log1p, rsqrt
from rockfuse.graph.primitives import (
    agree,
    in_float32,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime.errors import unknown


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's two older arguments win where they are given."""
    if size_average is not None or reduce is not None:
        averages, reduces = (flag is None or flag for flag in (size_average, reduce))
        return ("mean" if averages else "sum") if reduces else "none"
    if reduction not in ("none", "mean", "sum"):
        raise unknown("reduction", reduction, ["none", "mean", "sum"])
    return reduction


def reduced(
    losses: Tensor, size_average: bool | None, reduce: bool | None, reduction: str
) -> Tensor:
    kind = reduction_of(size_average, reduce, reduction)
    return losses if kind == "none" else losses.sum() if kind == "sum" else losses.mean()


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight


def _weighted_mean(losses: Tensor, weight: Tensor | None, kind: str) -> Tensor:
    """Here a mean divides by the sum of the weights."""
    if weight is not None:
        weight = agree(
            weight, losses.shape, f"weight has shape {weight.shape}, but must have {losses.shape}"
        )
    if weight is not None and kind == "mean":
        return (losses * weight).sum() / weight.sum()
    return reduced(_weighted(losses, weight), None, None, kind)


def _shaped_as(x: Tensor, target: Tensor) -> Tensor:
    return agree(
        target, x.shape, f"the input has shape {x.shape}, but the target has {target.shape}"
    )


@operation
@in_float32
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _weighted_mean(
        abs(input - target), weight, reduction_of(size_average, reduce, reduction)
    )


@operation
@in_float32
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _weighted_mean(
        (input - target) ** 2, weight, reduction_of(size_average, reduce, reduction)
    )


@operation
@in_float32
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    gap = abs(input - target)
    losses = where(gap < beta, gap * gap * (0.5 / beta), gap - 0.5 * beta) if beta else gap
    return reduced(losses, size_average, reduce, reduction)


@operation
@in_float32
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    if log_target:
        losses = exp(target) * (target - input)
    else:
        losses = target * (log(where(target == 0, 1, target)) - input)
    if reduction == "batchmean" and size_average is None and reduce is None:
        return losses.sum() / count(input, 0)
    return reduced(losses, size_average, reduce, reduction)


@operation
@in_float32
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    losses = exp(input) - target * input if log_input else input - target * log(input + eps)
    if full:  # Stirling's approximation of log(target!)
        n = clamp(target, min=1)
        losses += where(target > 1, n * log(n) - n + 0.5 * log(2 * math.pi * n), 0)
    return reduced(losses, size_average, reduce, reduction)


@operation
@in_float32
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """As in PyTorch, a logarithm stops at -100, and the gradient's divisor at 1e-12."""
    target = _shaped_as(input, target)
    p = detach(input)
    losses = (target - 1) * clamp(log1p(-p), min=-100) - target * clamp(log(p), min=-100)
    losses += (input - p) * detach((p - target) / clamp(p * (1 - p), min=1e-12))
    return reduced(_weighted(losses, weight), size_average, reduce, reduction)


@operation
@in_float32
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    target = _shaped_as(input, target)
    hits = _weighted(target * logsigmoid(input), pos_weight)
    losses = (target - 1) * logsigmoid(-input) - hits
    return reduced(_weighted(losses, weight), size_average, reduce, reduction)


@operation
@in_float32
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return reduced(-logsigmoid(input * target), size_average, reduce, reduction)


@operation
@in_float32
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    losses = where(target != -1, input, 0) + where(target != 1, clamp(margin - input, min=0), 0)
    return reduced(losses, size_average, reduce, reduction)


@operation
@in_float32
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return reduced(
        clamp(margin - widen(target * (input1 - input2)), min=0), size_average, reduce, reduction
    )


@operation
@in_float32
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    first, second = ((it * it).sum(-1) + 1e-12 for it in (input1, input2))
    cosine = (input1 * input2).sum(-1) * rsqrt(first * second)
    losses = where(target == 1, 1 - cosine, where(target == -1, clamp(cosine - margin, min=0), 0))
    return reduced(losses, size_average, reduce, reduction)


@operation
@in_float32
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    near, far = (pairwise_distance(anchor, it, p, eps) for it in (positive, negative))
    if swap:
        far = minimum(far, pairwise_distance(positive, negative, p, eps))
    return reduced(clamp(margin + near - far, min=0), size_average, reduce, reduction)
