"""ONNX's Resize and Upsample.

Lengths and source coordinates are worked out in float32, in the order that ONNX Runtime uses: one
rounding more or less makes an axis a pixel shorter, or picks the neighbouring pixel.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import rockfuse as rf
from rockfuse.graph.limits import check_shape
from rockfuse.graph.operation import axis_of, require_at_most
from rockfuse.graph.ops import resampling
from rockfuse.graph.ops.places import (
    Places,
    at_least,
    choose,
    floor,
    multiply_add,
    numbers,
    real_size,
    rounded,
)
from rockfuse.graph.primitives import convert, holds, is_real
from rockfuse.graph.scaling import scaled_size
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.formulas import NoFormulaError
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.sizes import (
    Condition,
    Size,
    bound,
    ceil_div,
    exact_quotient,
    is_open,
    maximum,
    minimum,
)
from rockfuse_runtime import Error

_CROP = "tf_crop_and_resize"
_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners", _CROP),
)
# ONNX Runtime takes a coordinate that is this close to a half for a tie.
_TIE = rounded(1e-6)
# float32 holds every position up to here.
_EXACT_POSITIONS = 1 << 24
# An upsampling whose rounding picks another pixel only past this position is a repeat all the same,
# and a call that gets that far is refused.
_FAR = 1 << 20

# A boolean scalar, if the answer depends on the call.
Answer = Tensor | bool


@dataclass(frozen=True)
class _Axis:
    """`count` results from `length` pixels. `region` is the part that is read, in fractions.

    `scale` is a tensor if it follows the call.
    """

    number: int
    length: Size
    count: Size
    scale: Places
    region: tuple[float, float] = (0, 1)

    def keeps_extent(self, x: Tensor) -> Answer:
        return self.region == (0, 1) and holds(x, Condition(self.count, "==", self.length))


def _all(answers: list[Answer]) -> Answer:
    if any(answer is False for answer in answers):
        return False
    unsure = [answer for answer in answers if answer is not True]
    return functools.reduce(operator.and_, unsure) if unsure else True


def _resize(n: Node) -> Tensor:
    x, mode = n[0], n.choice("mode", "nearest", "linear", "cubic")
    mapping = "asymmetric" if _is_old(n) else n.choice("coordinate_transformation_mode", *_MAPPINGS)
    axes = _axes(n, x, mapping)
    counts = {axis.number: axis.count for axis in axes}
    shape = tuple(counts.get(number, size) for number, size in enumerate(x.shape))
    check_shape(shape)
    if 0 in shape:
        return n.full(shape, 0, x.dtype)
    # ONNX Runtime copies an image that keeps its shape, whatever the scales.
    is_copy = _all([axis.keeps_extent(x) for axis in axes])
    outside: list[Any] = []
    for axis in axes:
        is_unscaled = isinstance(axis.scale, Tensor) or axis.scale == 1 or n.get("antialias")
        stays = axis.keeps_extent(x) if is_unscaled else is_copy
        if stays is True:
            continue
        if mode == "nearest" and (times := _repeats(n, x, axis, mapping)):
            x = resampling.repeat(x, axis.number, times)
            continue
        at = numbers(x, axis.count, tabled=stays is False and not is_open(axis.length))
        if isinstance(at, Tensor) and (mode, mapping) == ("nearest", "half_pixel_symmetric"):
            raise NoFormulaError("along an open axis, half_pixel_symmetric picks no exact pixel")
        places = choose(stays, rounded(at), _places(x, mapping, rounded(at), axis))
        if mode == "nearest":
            x = resampling.pick(x, axis.number, _nearest(places, _rounding(n, axis)))
        elif isinstance(at, Tensor) or not np.array_equal(places, np.arange(bound(axis.length))):
            x = _interpolate(n, x, axis, places, stays)
        if mapping == _CROP:
            beyond = (places < 0) | (places > axis.length - 1)
            outside.append(beyond.reshape(axis.count, *[1] * (x.ndim - 1 - axis.number)))
    fill = n.get("extrapolation_value", 0.0)
    for beyond in outside:
        if isinstance(beyond, Tensor) or beyond.any():
            x = rf.where(beyond, fill if is_real(x) else int(fill), x)
    if is_real(x) and not is_real(n[0]):
        limits = np.iinfo(n.inputs[0].dtype)  # type: ignore[union-attr]
        x = x.round().clamp(float(limits.min), float(limits.max))
    return convert(x, n[0].dtype)


def _is_old(n: Node) -> bool:
    return n.proto.op_type == "Upsample" or n.opset < 11


def _axes(n: Node, x: Tensor, mapping: str) -> list[_Axis]:
    chosen = [axis_of(axis, x.ndim) for axis in n.get("axes") or range(x.ndim)]
    scales, counts = n.numbers(1 if _is_old(n) else 2, "scales"), n.sizes(3)
    if len(counts or scales or ()) != len(chosen) or len(set(chosen)) < len(chosen):
        raise Error(f"it needs a scale or a size for each of the axes {chosen}")
    if counts:
        axes = [_to_count(x, axis, it) for axis, it in zip(chosen, counts, strict=True)]
        axes = _keep_aspect_ratio(n, axes)
    else:
        axes = [_by_scale(x, axis, it) for axis, it in zip(chosen, scales, strict=True)]
    if mapping != _CROP:
        return axes
    region = n.numbers(1, default=[])
    if len(region) != 2 * len(axes):
        raise Error(f"roi needs a start and an end for each of the axes {chosen}")
    return [replace(axis, region=(region[i], region[len(axes) + i])) for i, axis in enumerate(axes)]


def _by_scale(x: Tensor, number: int, scale: float) -> _Axis:
    if not 0 < scale < np.inf:
        raise Error(f"a scale must be above zero and finite, not {scale}")
    length = x.shape[number]
    return _Axis(number, length, scaled_size(x.graph, length, scale, np.float32), rounded(scale))


def _to_count(x: Tensor, number: int, count: Size) -> _Axis:
    length = x.shape[number]
    for lesser, greater in ((0, count), (minimum(count, 1), length)):
        require_at_most(x, lesser, greater, f"cannot resize {length} pixels to {count}")
    if is_open(length) and isinstance(times := exact_quotient(count, length), int) and times:
        return _by_scale(x, number, times)
    above, below = (real_size(x, maximum(size, 1)) for size in (count, length))
    return _Axis(number, length, count, rounded(above / below))


def _keep_aspect_ratio(n: Node, axes: list[_Axis]) -> list[_Axis]:
    policy = n.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return axes
    if any(isinstance(axis.scale, Tensor) for axis in axes):
        raise NoFormulaError(f"{policy} rounds open sizes in ways that no formula follows")
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in axes)

    def scaled(axis: _Axis) -> _Axis:
        if isinstance(axis.length, int):
            return replace(
                axis, count=int(rounded(scale * rounded(axis.length)) + 0.5), scale=scale
            )
        twice = scaled_size(n.graph, axis.length, 2 * scale, np.float32)
        return replace(axis, count=(twice + 1) // 2, scale=scale)

    return list(map(scaled, axes))


def _repeats(n: Node, x: Tensor, axis: _Axis, mapping: str) -> int:
    """How often each pixel of an open axis is repeated, which takes no gather. Else 0."""
    times = exact_quotient(axis.count, axis.length) if is_open(axis.length) else None
    if not isinstance(times, int) or isinstance(axis.scale, Tensor) or axis.scale != times:
        return 0
    if mapping in ("align_corners", _CROP):
        return 0
    checked = min(bound(axis.count), _EXACT_POSITIONS)
    reach = _repeats_to(checked, times, mapping, _rounding(n, axis))
    if reach < min(checked, _FAR):
        return 0
    reason = f"float32 positions repeat each pixel {times} times only up to {reach}"
    require_at_most(x, axis.count, reach, reason)
    return times


@functools.cache
def _repeats_to(count: int, times: int, mapping: str, rounding: str) -> int:
    """How many of the first `count` results are repeats. Their places do not depend on a length."""
    axis = _Axis(0, 2, 2 * times, float(times))
    for start in range(0, count, _FAR):
        at = np.arange(start, min(start + _FAR, count))
        picked = _nearest(_places(None, mapping, rounded(at), axis), rounding).clip(0)
        if (differs := picked != at // times).any():
            return start + int(differs.argmax())
    return count


def _places(beside: Any, mapping: str, at: Places, axis: _Axis) -> Places:
    """Where in the source the results `at` lie."""
    scale, is_single = axis.scale, holds(beside, Condition(axis.count, "==", 1))
    last, steps = real_size(beside, axis.length - 1), real_size(beside, maximum(axis.count - 1, 1))
    match mapping:
        case "asymmetric":
            return rounded(at / scale)
        case "align_corners":
            return rounded(multiply_add(at, last) / steps)
        case "half_pixel_symmetric":
            length, count = real_size(beside, axis.length), real_size(beside, axis.count)
            lost = rounded(1 - rounded(count / rounded(scale * length)))
            return rounded(rounded(length / 2 * lost) + (at + 0.5) / scale - 0.5)
        case "tf_crop_and_resize":
            start, end = map(rounded, axis.region)
            along = multiply_add(multiply_add(at, rounded(end - start)), last)
            middle = rounded(rounded(start + end) / 2 * last)
            first = multiply_add(last, start)
            return choose(is_single, at + middle, rounded(first + rounded(along / steps)))
    centres = rounded(rounded(at + 0.5) / scale)
    if mapping == "tf_half_pixel_for_nn":
        return centres
    return choose(mapping == "pytorch_half_pixel" and is_single, at, rounded(centres - 0.5))


def _rounding(n: Node, axis: _Axis) -> str:
    if _is_old(n):
        return "ceil" if axis.scale < 1 else "floor"
    return n.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def _nearest(places: Places, rounding: str) -> Places:
    below = floor(places)
    if rounding == "floor":
        return below
    if rounding == "ceil":
        return -floor(-places)
    past_half = rounded(rounded(places - below) - 0.5)
    return below + (past_half > _TIE if rounding == "round_prefer_floor" else past_half >= -_TIE)


def _interpolate(n: Node, x: Tensor, axis: _Axis, places: Places, stays: Answer) -> Tensor:
    cubic = n.get("cubic_coeff_a", -0.75) if n.get("mode") == "cubic" else None
    radius, stretch = 1 if cubic is None else 2, 1.0
    reach: Size = radius
    if n.get("antialias") and isinstance(axis.scale, Tensor):
        stretch = at_least(1 / axis.scale, 1.0)
        reach = maximum(ceil_div(radius * axis.length, maximum(axis.count, 1)), radius)
    elif n.get("antialias") and axis.scale < 1:
        stretch, reach = choose(stays, 1.0, 1 / axis.scale), math.ceil(radius / axis.scale)
    neighbours, weights = resampling.taps(places, cubic, stretch, reach)
    if n.get("exclude_outside"):
        weights = choose((neighbours >= 0) & (neighbours < axis.length), weights, 0.0)
        totals = weights.sum(1)[:, None]
        weights = weights / choose(totals == 0, 1.0, totals)
    return resampling.blend(x, axis.number, neighbours, weights)


OPS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
