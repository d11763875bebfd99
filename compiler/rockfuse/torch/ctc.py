"""The CTC loss as two PyTorch ops of our own, and the rules that bring each of ATen's to them.

ATen's read the lengths on the host, to size what they save. Ours leave the lengths in tensors, so
they can be traced. `aten/ctc.py` converts them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rockfuse.torch import standalone
from rockfuse.torch.aten import ctc as converters

_aten = torch.ops.aten
_MEAN, _SUM = 1, 2


def _forward(
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """Each sample's loss, and the arrivals. `zero_infinity` acts only on the gradient."""
    problem = [log_probs, targets, frames, labels, blank]
    losses, arrivals = standalone.run(converters.forward, problem, _axes(targets))
    return losses, arrivals


def _gradient(
    losses: Tensor,
    arrivals: Tensor,
    zero_infinity: bool,
    log_probs: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    blank: int,
) -> Tensor:
    """Of each sample's loss."""
    arguments = [losses, arrivals, zero_infinity, log_probs, targets, frames, labels, blank]
    return standalone.run(converters.gradient, arguments, ["b", "bts", "", *_axes(targets)])[0]


def _axes(targets: Tensor) -> list[str]:
    return ["tb", "bn"[-targets.ndim :], "b", "b"]


def _empty_results(log_probs: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    (steps, batch), room = log_probs.shape[:2], targets.shape[-1]
    states = 2 * (room if targets.ndim == 2 else torch.sym_min(room, steps)) + 1
    return log_probs.new_empty(batch), log_probs.new_empty((batch, steps, states))


def _empty_gradient(losses: Tensor, arrivals: Tensor, _: bool, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.mark_non_differentiable(output[1])
    ctx.blank, ctx.zero_infinity = inputs[4:]


def _backward(ctx: Any, d_losses: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    losses, arrivals, *problem = ctx.saved_tensors
    slopes = ctc_gradient(losses, arrivals, ctx.zero_infinity, *problem, ctx.blank)
    return slopes * d_losses[:, None], *[None] * 5


ctc = torch.library.custom_op("rockfuse::ctc", _forward, mutates_args=())
ctc_gradient = torch.library.custom_op("rockfuse::ctc_gradient", _gradient, mutates_args=())
ctc.register_fake(_empty_results)
ctc_gradient.register_fake(_empty_gradient)
ctc.register_autograd(_backward, setup_context=_keep)


def _operands(log_probs: Tensor, *integers: Tensor | Sequence[int]) -> list[Tensor]:
    place = log_probs.device
    targets, frames, labels = (
        it.to(place) if isinstance(it, Tensor) else torch.tensor(it, device=place)
        for it in integers
    )
    if targets.dtype not in (torch.int32, torch.int64):
        targets = targets.long()
    return [log_probs.float(), targets, frames.reshape(-1), labels.reshape(-1)]


def _loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    batched = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    operands = _operands(batched, targets, input_lengths, target_lengths)
    losses = ctc(*operands, blank, zero_infinity)[0]
    if zero_infinity:
        losses = torch.where(losses == math.inf, 0, losses)
    if reduction == _MEAN:
        losses = (losses / operands[3].clamp(min=1)).mean()
    elif reduction == _SUM or log_probs.ndim != 3:
        losses = losses.sum()
    return losses.to(log_probs.dtype)


def _with_alphas(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    """The second result is what our backward pass reads, and nothing else can use."""
    return ctc(*_operands(log_probs, targets, input_lengths, target_lengths), blank, zero_infinity)


def _with_gradient(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    deterministic: bool,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """cuDNN and MIOpen apply a softmax first, and give the gradient at once."""
    x, *others = _operands(log_probs.log_softmax(2), targets, input_lengths, target_lengths)
    losses, arrivals = ctc(x, *others, blank, zero_infinity)
    return losses, ctc_gradient(losses.detach(), arrivals, False, x.detach(), *others, blank)


# Each op with the overload that takes lists of lengths. Another takes tensors.
_BY_NAME: dict[tuple[str, str], Callable[..., Any]] = {
    ("ctc_loss", "IntList"): _loss,
    ("_ctc_loss", "default"): _with_alphas,
    ("_cudnn_ctc_loss", "default"): _with_gradient,
    ("miopen_ctc_loss", "default"): _with_gradient,
}
RULES = {
    getattr(getattr(_aten, name), overload): rule
    for (name, of_lists), rule in _BY_NAME.items()
    for overload in (of_lists, "Tensor")
    if hasattr(_aten, name)
}
