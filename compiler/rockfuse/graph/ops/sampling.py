"""Reading an image between its pixels, at positions that come from a tensor.

All taps of all points are one gather of whole pixels, so the image's gradient is one scatter.
"""

from __future__ import annotations

from collections.abc import Sequence

from rockfuse.graph.operation import operation, require_at_most, tensor
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.primitives import (
    agree_along,
    convert,
    gather_rows,
    iota,
    is_real,
    reduce,
    splat,
    stored,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size, volume
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown

# The pixels that a point reads along each axis.
TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
PADDINGS = ("zeros", "border", "reflection")
# Of Keys' cubic convolution, as in PyTorch.
_CUBIC = -0.75


@operation
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    for name, chosen, options in (("mode", mode, TAPS), ("padding_mode", padding_mode, PADDINGS)):
        if not isinstance(chosen, str) or chosen not in options:
            raise unknown(name, chosen, list(options))
    if tensor("the input", input).ndim not in (4, 5) or (mode == "bicubic" and input.ndim == 5):
        raise Error(f"the input must have 4 axes, or 5 unless it is bicubic, not {input.shape}")
    if not is_real(input):
        raise Error(f"the input must be floats, not {input.dtype}")
    sampled = sample_grid(input, tensor("grid", grid), mode, padding_mode, bool(align_corners))
    return convert(sampled, input.dtype)


def sample_grid(x: Tensor, grid: Tensor, mode: str, padding: str, aligned: bool) -> Tensor:
    """For any number of spatial axes. The result is float32, unless it is of the nearest pixels."""
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or not is_real(grid):
        raise Error(f"the grid must be floats, with as many axes as the input {x.shape}")
    complaint = f"the grid {grid.shape} must have the batch of {x.shape}, and {rank} coordinates"
    grid = agree_along(grid, {0: x.shape[0], -1: rank}, complaint)
    points = view(widen(grid), Merge(1, rank))
    indices, weights = [], []
    for axis, size in enumerate(x.shape[2:]):
        require_at_most(x, 1, size, f"the input {x.shape} has no pixels")
        extent = splat(x, size, (), dtypes.FLOAT32)
        unit = points[..., rank - 1 - axis] + 1
        place = unit * ((extent - 1) / 2) if aligned else unit * (extent / 2) - 0.5
        # A cubic's taps are each brought inside, and not the point that they surround.
        if mode != "bicubic":
            place = _inside(place, extent, padding, aligned)
        index, weight = taps_of(place, mode)
        indices.append(_inside(index, extent, padding, aligned) if mode == "bicubic" else index)
        weights.append(weight)
    pixels = read_pixels(x, indices)
    if mode == "nearest":
        sampled = pixels[:, :, 0]
    else:
        sampled = reduce(widen(pixels) * weights_of(weights)[..., None], "sum", [2])
    return view(sampled.transpose(1, 2), Unmerge(2, grid.shape[1:-1]))


def taps_of(place: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The pixels around each place along one axis, as floats, and their weights: (..., taps)."""
    place = stored(place)[..., None]  # so that indices and weights agree on its floor
    if mode == "nearest":
        return place.round(), place.ones_like()
    steps = widen(iota(place, TAPS[mode])) - (TAPS[mode] // 2 - 1)
    fraction = place - place.floor()
    distance = where(steps <= 0, fraction - steps, steps - fraction)
    if mode == "bilinear":
        return place.floor() + steps, 1 - distance
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC
    return place.floor() + steps, where((steps == 0) | (steps == 1), near, far)


def read_pixels(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """(N, P, all taps, C), from each axis's taps (N, P, taps). Outside the image it is zero."""
    pixels = view(x, Merge(2, x.ndim - 2)).transpose(1, 2)
    dtype = dtypes.INT32 if volume(x.shape[2:]) < 2**31 else dtypes.INT64
    rows = splat(x, 0, (*indices[0].shape[:2], 1), dtype)
    for index, size in zip(indices, x.shape[2:], strict=True):
        own, earlier = _whole(index, size)[:, :, None], rows[..., None]
        rows = where((earlier >= 0) & (own >= 0), earlier * size + convert(own, dtype), -1)
        rows = view(rows, Merge(2, 2))
    taken = gather_rows(pixels, view(rows, Merge(1, 2)), fill=0)
    return view(taken, Unmerge(1, rows.shape[1:]))


def weights_of(by_axis: Sequence[Tensor]) -> Tensor:
    """(N, P, all taps), in the order of `read_pixels`."""
    weights = by_axis[0]
    for own in by_axis[1:]:
        weights = view(weights[..., None] * own[:, :, None], Merge(2, 2))
    return weights


def _whole(index: Tensor, size: Size) -> Tensor:
    """As an integer, or -1 outside the axis. No float that is too large gets converted."""
    return convert(where((index >= 0) & (index < size), index, -1), dtypes.INT32)


def _inside(place: Tensor, extent: Tensor, padding: str, aligned: bool) -> Tensor:
    """On the border itself there is no gradient, as in PyTorch."""
    if padding == "zeros":
        return place
    if padding == "reflection":
        start, span = (0.0, (extent - 1).clamp(min=1)) if aligned else (-0.5, extent)
        distance = abs(place - start)
        rest = distance - (distance / (2 * span)).floor() * (2 * span)
        place = where(rest <= span, rest, 2 * span - rest) + start
    return where(place > 0, where(place < extent - 1, place, extent - 1), 0)
