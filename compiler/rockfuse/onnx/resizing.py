"""ONNX's Resize and Upsample.

Lengths and source coordinates are worked out in float32, in the order that ONNX Runtime uses: one
rounding more or less makes an axis a pixel shorter, or picks the neighbouring pixel.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import rockfuse as rf
from rockfuse.graph.limits import check_shape
from rockfuse.graph.operation import axis_of
from rockfuse.graph.ops import resampling
from rockfuse.graph.primitives import convert, is_real
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import formulas
from rockfuse.onnx.formulas import NoFormulaError
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.sizes import Size, Symbol, bound
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import Array

_CROP = "tf_crop_and_resize"
_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners", _CROP),
)
# ONNX Runtime takes a coordinate that is this close to a half for a tie.
_TIE = np.float32(1e-6)


@dataclass(frozen=True)
class _Axis:
    """`count` results from `length` pixels. `region` is the part that is read, in fractions."""

    number: int
    length: Size
    count: Size
    scale: np.float32
    region: tuple[float, float] = (0, 1)

    @property
    def keeps_extent(self) -> bool:
        return self.count == self.length and self.region == (0, 1)


def _resize(n: Node) -> Tensor:
    x, mode = n[0], n.choice("mode", "nearest", "linear", "cubic")
    mapping = "asymmetric" if _is_old(n) else n.choice("coordinate_transformation_mode", *_MAPPINGS)
    axes = _axes(n, x, mapping)
    # ONNX Runtime copies an image that keeps its shape, whatever the scales.
    if all(axis.keeps_extent for axis in axes):
        return x
    counts = {axis.number: axis.count for axis in axes}
    shape = tuple(counts.get(number, size) for number, size in enumerate(x.shape))
    check_shape(shape)
    if 0 in shape:
        return n.full(shape, 0, x.dtype)
    outside: Any = False
    for axis in axes:
        if axis.keeps_extent and (axis.scale == 1 or n.get("antialias")):
            continue
        if isinstance(axis.length, Symbol) or isinstance(axis.count, Symbol):
            x = _repeat(n, x, axis, mapping)
            continue
        places = _places(mapping, axis.length, axis.count, axis)
        if mode == "nearest":
            x = resampling.pick(x, axis.number, _nearest(n, places, axis))
        elif not np.array_equal(places, np.arange(axis.length)):
            x = _interpolate(n, x, axis, places)
        if mapping == _CROP:
            beyond = (places < 0) | (places > axis.length - 1)
            outside = outside | beyond.reshape(-1, *[1] * (x.ndim - 1 - axis.number))
    if np.any(outside):
        fill = n.get("extrapolation_value", 0.0)
        x = rf.where(x.graph.constant(outside), fill if is_real(x) else int(fill), x)
    if is_real(x) and not is_real(n[0]):
        limits = np.iinfo(n.inputs[0].dtype)  # type: ignore[union-attr]
        x = x.round().clamp(float(limits.min), float(limits.max))
    return convert(x, n[0].dtype)


def _is_old(n: Node) -> bool:
    return n.proto.op_type == "Upsample" or n.opset < 11


def _axes(n: Node, x: Tensor, mapping: str) -> list[_Axis]:
    numbers = [axis_of(axis, x.ndim) for axis in n.get("axes") or range(x.ndim)]
    scales, counts = n.numbers(1 if _is_old(n) else 2, "scales"), n.sizes(3)
    if len(counts or scales or ()) != len(numbers) or len(set(numbers)) < len(numbers):
        raise Error(f"it needs a scale or a size for each of the axes {numbers}")
    if counts:
        axes = [
            _to_count(axis, x.shape[axis], it) for axis, it in zip(numbers, counts, strict=True)
        ]
        axes = _keep_aspect_ratio(n, axes)
    else:
        axes = [
            _by_scale(axis, x.shape[axis], it) for axis, it in zip(numbers, scales, strict=True)
        ]
    if mapping != _CROP:
        return axes
    region = n.numbers(1, default=[])
    if len(region) != 2 * len(axes):
        raise Error(f"roi needs a start and an end for each of the axes {numbers}")
    return [replace(axis, region=(region[i], region[len(axes) + i])) for i, axis in enumerate(axes)]


def _by_scale(number: int, length: Size, scale: float) -> _Axis:
    if not 0 < scale < np.inf:
        raise Error(f"a scale must be above zero and finite, not {scale}")
    if isinstance(length, int):
        return _Axis(number, length, int(np.float32(length) * np.float32(scale)), np.float32(scale))
    if scale % 1:
        raise NoFormulaError(f"cannot scale the open size {length} by {scale:g}")
    return _Axis(number, length, length * int(scale), np.float32(scale))


def _to_count(number: int, length: Size, count: Size) -> _Axis:
    if isinstance(length, int) and isinstance(count, int):
        if count < 0 or (count and not length):
            raise Error(f"cannot resize {length} pixels to {count}")
        return _Axis(number, length, count, np.float32(count or 1) / np.float32(length or 1))
    scale = formulas.exact_divide(formulas.of_size(count), formulas.of_size(length))
    if not isinstance(scale, int):
        raise NoFormulaError(f"cannot resize {length} pixels to {count}")
    return _by_scale(number, length, scale)


def _keep_aspect_ratio(n: Node, axes: list[_Axis]) -> list[_Axis]:
    policy = n.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return axes
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in axes)

    def scaled(axis: _Axis) -> _Axis:
        if isinstance(axis.length, Symbol):
            return _by_scale(axis.number, axis.length, float(scale))
        return replace(axis, count=int(float(scale * np.float32(axis.length)) + 0.5), scale=scale)

    return list(map(scaled, axes))


def _repeat(n: Node, x: Tensor, axis: _Axis, mapping: str) -> Tensor:
    """An open axis can only have each of its pixels repeated."""
    if n.get("mode", "nearest") == "nearest" and mapping not in ("align_corners", _CROP):
        # These coordinates do not depend on the length, so the longest axis proves all others.
        longest, times = bound(axis.length), int(axis.scale)
        picked = _nearest(n, _places(mapping, longest, longest * times, axis), axis)
        if np.array_equal(picked.clip(0), np.arange(longest).repeat(times)):
            return resampling.pick(x, axis.number, picked)
    raise NoFormulaError(f"along the open size {axis.length}, it can only repeat each pixel")


def _places(mapping: str, length: int, count: int, axis: _Axis) -> Array:
    """Where in the source each result lies."""
    at, scale = np.arange(count, dtype=np.float32), axis.scale
    last, steps = np.float32(length - 1), np.float32(max(count - 1, 1))
    match mapping:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * last / steps
        case "half_pixel_symmetric":
            offset = np.float32(length / 2) * (1 - np.float32(count) / (scale * np.float32(length)))
            return (offset + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        case "tf_crop_and_resize":
            start, end = map(np.float32, axis.region)
            if count == 1:
                return at + (start + end) / 2 * last
            return start * last + at * (end - start) * last / steps
        case "pytorch_half_pixel" if count == 1:
            return at
    return (at + 0.5) / scale - 0.5


def _nearest(n: Node, places: Array, axis: _Axis) -> Array:
    if _is_old(n):
        rounding = "ceil" if axis.scale < 1 else "floor"
    else:
        ties = ("round_prefer_floor", "round_prefer_ceil")
        rounding = n.choice("nearest_mode", *ties, "floor", "ceil")
    below = np.floor(places)
    past_half = places - below - 0.5
    up: Array = {
        "floor": np.zeros(len(places), bool),
        "ceil": places > below,
        "round_prefer_floor": past_half > _TIE,
        "round_prefer_ceil": past_half >= -_TIE,
    }[rounding]
    return below.astype(np.int64) + up


def _interpolate(n: Node, x: Tensor, axis: _Axis, places: Array) -> Tensor:
    cubic = n.get("cubic_coeff_a", -0.75) if n.get("mode") == "cubic" else None
    stretch = max(1 / float(axis.scale), 1) if n.get("antialias") else 1
    neighbours, weights = resampling.taps(places.astype(np.float64), cubic, stretch)
    if n.get("exclude_outside"):
        weights *= (neighbours >= 0) & (neighbours < axis.length)
        totals = weights.sum(1, keepdims=True)
        weights /= np.where(totals, totals, 1)
    return resampling.blend(x, axis.number, neighbours, weights)


OPS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
