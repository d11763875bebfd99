"""ONNX's ops that read an image between its pixels."""

from __future__ import annotations

from dataclasses import dataclass

import rockfuse as rf
from rockfuse.graph.ops.sampling import PADDINGS, read_pixels, sample_grid, taps_of, weights_of
from rockfuse.graph.primitives import convert, expand, iota, reduce, stored, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.sizes import Size
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import Error

# Samples that adapt to a box lie over half a pixel apart, so at most 5 are within 1 of a pixel.
# One more on each side allows for rounding.
_NEAR_SAMPLES = 7


def _grid_sample(n: Node) -> Tensor:
    names = ("linear", "nearest", "cubic") if n.opset >= 20 else ("bilinear", "nearest", "bicubic")
    mode = n.choice("mode", *names)
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    padding, aligned = n.choice("padding_mode", *PADDINGS), bool(n.get("align_corners"))
    return convert(sample_grid(n[0], n[1], mode, padding, aligned), n[0].dtype)


@dataclass(frozen=True)
class _Bins:
    """How boxes are cut along an axis of `size` pixels. The tensors are (boxes, 1, 1)."""

    start: Tensor
    width: Tensor
    count: int
    size: Size

    def place(self, sample: Tensor, samples: Tensor | int) -> Tensor:
        """Of one of each bin's `samples`, as (boxes, bins, ...)."""
        first = self.start + widen(iota(sample, self.count))[:, None] * self.width
        return first + (sample + 0.5) * self.width / samples

    def clamped(self, place: Tensor) -> tuple[Tensor, Tensor]:
        """Also whether it counts: up to a pixel outside, a sample takes the border's value."""
        last = rf.full_like(self.start, self.size) - 1
        return rf.minimum(place.clamp(min=0), last), (place >= -1) & (place <= last + 1)


def _roi_align(n: Node) -> Tensor:
    x, boxes, images = n[0], widen(n[1]), n[2]
    if x.ndim != 4 or boxes.shape[1:] != (4,) or images.ndim != 1:
        raise Error(f"it needs images, and boxes of 4 numbers, not {x.shape} and {boxes.shape}")
    modes = ("half_pixel", "output_half_pixel")
    centred = n.opset >= 16 and n.choice("coordinate_transformation_mode", *modes) == modes[0]
    corners = stored(boxes * n.get("spatial_scale", 1.0))[..., None, None] - 0.5 * centred
    bins = []
    for axis, name in ((1, "output_height"), (0, "output_width")):
        start, count = corners[:, axis], n.get(name, 1)
        extent = corners[:, axis + 2] - start
        width = (extent if centred else extent.clamp(min=1)) / count
        bins.append(_Bins(start, width, count, x.shape[3 - axis]))
    combine, samples = n.choice("mode", "avg", "max"), n.get("sampling_ratio", 0)
    if samples > 0:
        return convert(_by_sampling(x, images, bins, samples, combine), x.dtype)
    if combine == "max":
        raise Error("the maximum needs a fixed count of samples: export it with a sampling_ratio")
    return convert(_by_products(x, images, bins), x.dtype)


def _by_sampling(
    x: Tensor, images: Tensor, bins: list[_Bins], samples: int, combine: str
) -> Tensor:
    """The images are one volume, in which each box reads its own slice."""
    shape = (images.shape[0], bins[0].count, bins[1].count)

    def by_point(taps: Tensor) -> Tensor:
        return view(expand(taps, (*shape, taps.shape[-1])), Merge(0, 3))[None]

    indices, weights = [by_point(widen(images)[:, None, None, None])], []
    for axis, own in enumerate(bins):
        place, counts = own.clamped(own.place(widen(iota(x, samples)), samples))
        index, weight = taps_of(place, "bilinear")
        pair = (index, rf.where(counts[..., None], weight, 0))
        index, weight = (by_point(it.flatten(2).unsqueeze(2 - axis)) for it in pair)
        indices.append(index)
        weights.append(weight)
    terms = widen(read_pixels(x.transpose(0, 1)[None], indices)) * weights_of(weights)[..., None]
    pooled = reduce(terms, "max", [2]) if combine == "max" else terms.sum(2) / samples**2
    return view(pooled[0], Unmerge(0, shape)).permute(0, 3, 1, 2)


def _by_products(x: Tensor, images: Tensor, bins: list[_Bins]) -> Tensor:
    """A box's size decides its count of samples. Its mean still weighs rows and columns apart."""
    (batch, channels, _, width), boxes = x.shape, images.shape[0]
    down, across = map(_pixel_weights, bins)
    is_own = iota(x, batch) == images[:, None]
    down = view(rf.where(is_own[:, None, :, None], down[:, :, None], 0), Merge(2, 2))
    rows = down @ view(widen(x).transpose(1, 2), Merge(2, 2), Merge(0, 2))
    rows = view(rows, Unmerge(2, (channels, width)), Merge(1, 2))
    pooled = rows @ across.transpose(1, 2)
    return pooled.reshape(boxes, bins[0].count, channels, bins[1].count).transpose(1, 2)


def _pixel_weights(bins: _Bins) -> Tensor:
    """(boxes, bins, pixels): each pixel's share of a bin's mean, from the samples near it."""
    samples = bins.width.ceil()
    pixels, least = widen(iota(samples, bins.size)), samples.clamp(min=1)
    spacing = bins.width / least
    first = (pixels - 1 - bins.place(samples.zeros_like(), least)) / spacing.clamp(min=0.5)
    first = stored((first.floor() - 1).clamp(min=0))
    numbers = first[..., None] + widen(iota(samples, _NEAR_SAMPLES))
    place, counts = bins.clamped(bins.place(numbers.flatten(2), least))
    counts = counts & (numbers.flatten(2) < samples)
    place, counts = (view(it, Unmerge(2, numbers.shape[2:])) for it in (place, counts))
    shares = (1 - abs(place - pixels[:, None])).clamp(min=0)
    return rf.where(counts, shares, 0).sum(3) / least


OPS: dict[str, Converter] = {"GridSample": _grid_sample, "RoiAlign": _roi_align}
