"""ONNX's convolutions, pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import rockfuse as rf
from rockfuse.graph.operation import labelled
from rockfuse.graph.ops import convolution, pooling, resampling
from rockfuse.graph.primitives import convert, is_real, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import bound, bounds
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import Array


def _steps(n: Node) -> tuple[list[int], list[int]]:
    ones = [1] * (n[0].ndim - 2)
    return n.get("strides", ones), n.get("dilations", ones)


def _halves(n: Node, totals: list[int]) -> list[tuple[int, int]]:
    upper = n.get("auto_pad") == "SAME_UPPER"
    return [(it // 2, it - it // 2) if upper else (it - it // 2, it // 2) for it in totals]


def _pads(n: Node, taps: tuple[int, ...]) -> list[tuple[int, int]]:
    if n.get("auto_pad", "").startswith("SAME"):
        axes = zip(bounds(n[0].shape[2:]), taps, *_steps(n), strict=True)
        return _halves(n, [max((t - 1) * d - (size - 1) % s, 0) for size, t, s, d in axes])
    pads = n.get("pads", [0] * 2 * len(taps))
    return list(zip(pads, pads[len(taps) :], strict=False))


def _convolve(n: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    (strides, dilations), pads = _steps(n), _pads(n, bounds(w.shape[2:]))
    return (rf.conv1d, rf.conv2d, rf.conv3d)[x.ndim - 3](
        x, w, bias, strides, pads, dilations, n.get("group", 1)
    )


def _conv_integer(n: Node) -> Tensor:
    """(x - a)(w - b), multiplied out, so that each product has int8 operands."""

    def signed(values: Tensor, zero: Tensor | None) -> tuple[Tensor, Any]:
        shift = 0 if values.dtype == dtypes.INT8 else 128  # uint8 arrives as int32
        return (values - shift).to("int8"), (0 if zero is None else zero.to("int32")) - shift

    (x, a), (w, b) = signed(n[0], n[2]), signed(n[1], n[3])
    b = b.reshape(-1, *[1] * (x.ndim - 2)) if isinstance(b, Tensor) else b
    y = _convolve(n, x, w)
    if isinstance(b, Tensor) or b:
        y -= _convolve(n, x, rf.ones_like(w)) * b
    if isinstance(a, Tensor) or a:
        ones = n.full((1, *x.shape[1:]), 1, dtypes.INT8)
        y -= (_convolve(n, ones, w) - _convolve(n, ones, rf.ones_like(w)) * b) * a
    return y


def _conv_transpose(n: Node) -> Tensor:
    x, w, (strides, dilations) = n[0], n[1], _steps(n)
    image = bounds(x.shape[2:])
    taps = bounds(w.shape[2:])
    extra = n.get("output_padding", [0] * len(strides))
    reach = [
        (i - 1) * s + (t - 1) * d + 1
        for i, s, t, d in zip(image, strides, taps, dilations, strict=True)
    ]
    wanted = n.get("output_shape", [])[-len(image) :]
    if not wanted and n.get("auto_pad", "").startswith("SAME"):
        wanted = [size * step for size, step in zip(image, strides, strict=True)]
    if wanted:
        pads = _halves(
            n, [max(r + e - it, 0) for r, e, it in zip(reach, extra, wanted, strict=True)]
        )
    else:
        pads = _pads(n, taps)
        wanted = [r + e - sum(pad) for r, e, pad in zip(reach, extra, pads, strict=True)]
    before = tuple(pad[0] for pad in pads)
    after = tuple(r - b - it for r, b, it in zip(reach, before, wanted, strict=True))
    geometry = Geometry(tuple(strides), tuple(dilations), before, after, n.get("group", 1))
    shape = (x.shape[0], w.shape[1] * geometry.groups, *wanted)
    if geometry.output_shape(shape, w.shape) != x.shape:
        raise Error(f"weight {w.shape} does not fit input {x.shape}")
    with labelled("conv_transpose"):
        return convolution.finish(
            convolution.direction("conv_bwd_data", x, w, shape, geometry, -1), n[2], None
        )


def _windows(n: Node) -> tuple[tuple[int, ...], Geometry, list[tuple[int, int]]]:
    """The window, the geometry with what rounding up adds, and the padding without that."""
    taps, (strides, dilations) = tuple(n.get("kernel_shape")), _steps(n)
    pads, after = _pads(n, taps), []
    for size, (before, behind), t, s, d in zip(
        bounds(n[0].shape[2:]), pads, taps, strides, dilations, strict=True
    ):
        span = (t - 1) * d + 1
        extra = -(size + before + behind - span) % s
        rounds_up = (
            n.get("ceil_mode") and n.get("auto_pad", "NOTSET") == "NOTSET" and behind + extra < span
        )
        after.append(behind + extra * bool(rounds_up))
    return (
        taps,
        Geometry(tuple(strides), tuple(dilations), tuple(it[0] for it in pads), tuple(after)),
        pads,
    )


def _max_pool(n: Node) -> list[Tensor]:
    x, (taps, geometry, _) = n[0], _windows(n)
    with labelled("max_pool"):
        y = pooling.pool(x, "max", taps, geometry)
        if not n.wants(1):
            return [y]
        steps = range(geometry.rank) if n.get("storage_order") else reversed(range(geometry.rank))
        return [y, pooling.winners(x, taps, geometry, list(steps), across_images=True)]


def _average_pool(n: Node) -> Tensor:
    x, (taps, geometry, pads) = n[0], _windows(n)
    # ONNX's tests count what ceil_mode adds as padding. PyTorch does not, and its exported
    # models must keep their meaning; but it has no dilated windows.
    if max(geometry.dilations) > 1:
        pads = list(zip(geometry.pads_before, geometry.pads_after, strict=True))
    margins = pads if n.get("count_include_pad") else [(0, 0)] * geometry.rank
    counts = pooling.window_sizes(bounds(x.shape[2:]), taps, geometry, margins)
    with labelled("avg_pool"):
        divisors = x.graph.constant(counts, "float32")
        return convert(pooling.pool(widen(x), "sum", taps, geometry) / divisors, x.dtype)


def _resize(n: Node) -> Tensor:
    x, legacy = n[0], n.proto.op_type == "Upsample" or n.opset < 11
    axes = [it % x.ndim for it in n.get("axes", range(x.ndim))]
    scales, sizes = n.numbers(1 if legacy else 2, "scales"), n.numbers(3)
    if sizes:
        scales = [
            bound(size) / bound(x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)
        ]
        if choose := {"not_larger": min, "not_smaller": max}.get(n.get("keep_aspect_ratio_policy")):
            scales = [choose(scales)] * len(axes)
            sizes = [int(bound(x.shape[axis]) * scales[0] + 0.5) for axis in axes]
    mapping = n.get("coordinate_transformation_mode", "asymmetric" if legacy else "half_pixel")
    region = n.numbers(1) if mapping == "tf_crop_and_resize" else [0] * len(axes) + [1] * len(axes)
    outside: Any = False
    for number, (axis, scale) in enumerate(zip(axes, scales, strict=True)):
        length, span = bound(x.shape[axis]), region[number :: len(axes)]
        count = bound(sizes[number]) if sizes else int(length * scale)
        places = _places(mapping, length, count, scale, span)
        if not np.array_equal(places, np.arange(length)):
            x = _sample(n, x, axis, places, scale, legacy)
            if mapping == "tf_crop_and_resize":
                outside = outside | ((places < 0) | (places > length - 1)).reshape(
                    -1, *[1] * (x.ndim - 1 - axis)
                )
    if np.any(outside):
        x = rf.where(x.graph.constant(outside), n.get("extrapolation_value", 0.0), x)
    return convert(x if is_real(n[0]) or not is_real(x) else x.round(), n[0].dtype)


def _places(mapping: str, length: int, count: int, scale: float, span: Sequence[float]) -> Array:
    """Where in the source each result lies."""
    at, exact = np.arange(count), length * scale
    fraction = at / (count - 1) if count > 1 else at + 0.5 * (mapping != "align_corners")
    centred = (at + 0.5) / scale - 0.5
    return {
        "asymmetric": at / scale,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + length / 2 * (1 - count / exact),
        "pytorch_half_pixel": centred * (count > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": fraction * (length - 1),
        "tf_crop_and_resize": (span[0] + fraction * (span[1] - span[0])) * (length - 1),
    }[mapping]


def _sample(n: Node, x: Tensor, axis: int, places: Array, scale: float, legacy: bool) -> Tensor:
    mode = n.get("mode", "nearest")
    if mode == "nearest":
        rounding = {
            "floor": np.floor(places),
            "ceil": np.ceil(places),
            "round_prefer_floor": np.ceil(places - 0.5),
            "round_prefer_ceil": np.floor(places + 0.5),
        }[n.get("nearest_mode", "floor" if legacy else "round_prefer_floor")]
        return resampling.pick(x, axis, rounding)
    cubic = n.get("cubic_coeff_a", -0.75) if mode == "cubic" else None
    neighbours, weights = resampling.taps(
        places, cubic, max(1 / scale, 1) if n.get("antialias") else 1
    )
    if n.get("exclude_outside"):
        weights *= (neighbours >= 0) & (neighbours < bound(x.shape[axis]))
        weights /= weights.sum(1, keepdims=True)
    return resampling.blend(x, axis, neighbours, weights)


OPS: dict[str, Converter] = {
    "Conv": lambda n: _convolve(n, n[0], n[1], n[2]),
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalMaxPool": lambda n: n[0].amax(list(range(2, n[0].ndim)), True),
    "GlobalAveragePool": lambda n: n[0].mean(list(range(2, n[0].ndim)), True),
    "Resize": _resize,
    "Upsample": _resize,
}
