"""Convolutions and pooling. A backward op is our own gradient of the forward one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rockfuse as rf
from rockfuse.graph.ops import pooling
from rockfuse.graph.tensor import Tensor

# The backward ops whose last argument holds the places of the maxima, and the ops that find those.
PLACES_OF_MAXIMA = {
    torch.ops.aten.max_pool2d_with_indices_backward.default: torch.ops.aten.max_pool2d_with_indices,
    torch.ops.aten.max_pool3d_with_indices_backward.default: torch.ops.aten.max_pool3d_with_indices,
}


def gradient(function: Callable[..., Tensor], dy: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    own = x.detach()  # a node of its own, which no other operand depends on
    return rf.grad(function(own, *arguments), [own], dy)[0]


def _convolution_backward(
    dy: Tensor, x: Tensor, w: Tensor, bias_sizes: object, *arguments: Any
) -> list[Tensor | None]:
    *geometry, wanted = arguments
    x, w = x.detach(), w.detach()
    gradients = rf.grad(rf.convolution(x, w, None, *geometry), [x, w], dy)
    gradients.append(dy.sum([0, *range(2, dy.ndim)]))
    return [it if needed else None for it, needed in zip(gradients, wanted, strict=True)]


def _max_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    window = pooling.geometry_of(x, rank, size, stride, padding, dilation, ceil_mode)
    places = pooling.winners(x, *window, range(rank)[::-1], across_images=False)
    return pooling.pool(x, "max", *window), places


def _max_pool_backward(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The last argument holds the places of the maxima."""
    return gradient(function, *arguments[:-1])


OPS: dict[str, Callable[..., Any]] = {
    "convolution": rf.convolution,
    "convolution_backward": _convolution_backward,
}
for _rank in (2, 3):
    _average, _adaptive = f"avg_pool{_rank}d", f"adaptive_avg_pool{_rank}d"
    OPS |= {
        _average: getattr(rf, _average),
        f"{_average}_backward": partial(gradient, getattr(rf, _average)),
        f"_{_adaptive}": getattr(rf, _adaptive),
        f"_{_adaptive}_backward": lambda dy, x, name=_adaptive, rank=_rank: gradient(
            getattr(rf, name), dy, x, dy.shape[-rank:]
        ),
        f"max_pool{_rank}d_with_indices": partial(_max_pool, _rank),
        f"max_pool{_rank}d_with_indices_backward": partial(
            _max_pool_backward, getattr(rf, f"max_pool{_rank}d")
        ),
    }
