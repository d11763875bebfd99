"""Sampling on a grid. The backward op is our own gradient of the forward one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import rockfuse as rf
from rockfuse.graph.ops.sampling import PADDINGS
from rockfuse.graph.tensor import Tensor

# By ATen's numbers.
_MODES = ("bilinear", "nearest", "bicubic")


def _sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return rf.grid_sample(x, grid, _MODES[mode], PADDINGS[padding], align_corners)


def _sample_backward(
    dy: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    x, grid = x.detach(), grid.detach()
    return list(rf.grad(_sample(x, grid, mode, padding, align_corners), [x, grid], dy))


OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["grid_sampler_2d", "grid_sampler_3d"], _sample),
    **dict.fromkeys(["grid_sampler_2d_backward", "grid_sampler_3d_backward"], _sample_backward),
}
