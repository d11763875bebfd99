"""Losses whose targets are class numbers. A number that is no class gives NaN."""

from __future__ import annotations

from rockfuse.graph.operation import operation
from rockfuse.graph.ops.activations import relu
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.convolution import per_channel
from rockfuse.graph.ops.indexing import gather, integers, take_rows
from rockfuse.graph.ops.losses import reduced, reduction_of
from rockfuse.graph.ops.reductions import count, log_softmax
from rockfuse.graph.ops.scans import cumsum
from rockfuse.graph.primitives import (
    agree,
    in_float32,
    is_real,
    positions,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime import Error


@operation
@in_float32
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return _likelihood(
        input, target, weight, ignore_index, reduction_of(size_average, reduce, reduction)
    )


@operation
@in_float32
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`target` holds class numbers, or a probability for each class."""
    if not 0 <= label_smoothing <= 1:
        raise Error(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    axis, kind = min(input.ndim - 1, 1), reduction_of(size_average, reduce, reduction)
    logs = log_softmax(input, axis)
    if not is_real(target):
        return _likelihood(logs, target, weight, ignore_index, kind, label_smoothing)
    complaint = f"probabilities {target.shape} must have the input's shape {input.shape}"
    target = agree(target, input.shape, complaint)
    smoothed = target * (1 - label_smoothing) + label_smoothing / count(input, axis)
    return reduced(-(_by_class(logs, weight) * smoothed).sum(axis), None, None, kind)


def _by_class(x: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return x
    return x * per_channel("weight", weight, x if x.ndim > 1 else x[None])


def _picked(x: Tensor, target: Tensor) -> Tensor:
    axis = min(x.ndim - 1, 1)
    expected, given = x.shape[:axis] + x.shape[axis + 1 :], integers("the target", target).shape
    target = agree(
        target, expected, f"input {x.shape} needs a target of shape {expected}, not {given}"
    )
    return gather(x, axis, target.unsqueeze(axis)).squeeze(axis)


def _likelihood(
    logs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignored: int,
    kind: str,
    smoothing: float = 0,
) -> Tensor:
    weighted, counted = _by_class(logs, weight), target != ignored
    target = where(counted, target, 0)
    losses = -_picked(weighted, target)
    if smoothing:
        losses = losses * (1 - smoothing) - weighted.mean(min(logs.ndim - 1, 1)) * smoothing
    losses = where(counted, losses, 0)
    if kind != "mean":
        return reduced(losses, None, None, kind)
    shares = widen(counted) if weight is None else where(counted, take_rows(weight, target), 0)
    return losses.sum() / shares.sum()


@operation
@in_float32
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    input = input if input.ndim else input[None]
    if p not in (1, 2) or input.ndim not in (1, 2):
        raise Error(f"needs p of 1 or 2 and one or two axes, not p={p} and shape {input.shape}")
    if weight is not None:
        complaint = f"weight has shape {weight.shape}, but must have {input.shape[-1:]}"
        weight = agree(weight, input.shape[-1:], complaint)
    shape, target = input.shape[:-1] or target.shape, target.reshape(input.shape[:-1])
    shortfalls = relu(margin - _picked(input, target)[..., None] + input) ** int(p)
    losses = where(positions(input, -1) == target[..., None], 0, shortfalls).mean(-1)
    losses = losses if weight is None else losses * take_rows(weight, target)
    return reduced(losses.reshape(shape), size_average, reduce, reduction)


@operation
@in_float32
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Each row of `target` lists classes, up to its first negative number."""
    if not input.ndim and not target.ndim:
        input, target = input[None], target[None]
    complaint = f"input {input.shape} and target {target.shape} must be one shape, of 1 or 2 axes"
    target = agree(integers("the target", target), input.shape, complaint)
    if input.ndim not in (1, 2):
        raise Error(complaint)
    listed = (cumsum(target < 0, -1) == 0)[..., None]
    is_label = (listed & (target[..., None] == positions(input, -1))).any(-2)
    scores = gather(input, -1, where(listed[..., 0], target, 0))
    shortfalls = relu(1 - scores[..., None] + input[..., None, :])
    losses = where(listed & ~is_label[..., None, :], shortfalls, 0).sum((-2, -1))
    return reduced(losses / count(input, -1), size_average, reduce, reduction)
