"""ONNX's convolutions and pooling."""

from __future__ import annotations

import rockfuse as rf
from rockfuse.graph.operation import fixed, labelled
from rockfuse.graph.ops import convolution, pooling
from rockfuse.graph.primitives import agree_along, convert, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import Size, is_open, maximum, minimum
from rockfuse_runtime import Error


def _taps(n: Node, w: Tensor) -> tuple[int, ...]:
    taps = tuple(fixed(size, "a filter's axis") for size in w.shape[2:])
    if tuple(n.get("kernel_shape") or taps) != taps:
        raise Error(f"kernel_shape {n.get('kernel_shape')} is not that of the weight {w.shape}")
    return taps


def _steps(n: Node) -> tuple[list[int], list[int]]:
    ones = [1] * (n[0].ndim - 2)
    return n.get("strides") or ones, n.get("dilations") or ones


def _auto_pad(n: Node) -> str:
    return n.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _halves(n: Node, totals: list[Size]) -> list[tuple[Size, Size]]:
    upper = _auto_pad(n) == "SAME_UPPER"
    return [(t // 2, t - t // 2) if upper else (t - t // 2, t // 2) for t in totals]


def _pads(n: Node, taps: tuple[int, ...]) -> list[tuple[Size, Size]]:
    if _auto_pad(n).startswith("SAME"):
        axes = zip(n[0].shape[2:], taps, *_steps(n), strict=True)
        return _halves(n, [maximum((t - 1) * d - (size - 1) % s, 0) for size, t, s, d in axes])
    pads = (_auto_pad(n) == "NOTSET" and n.get("pads")) or [0] * 2 * len(taps)
    if len(pads) != 2 * len(taps):
        raise Error(f"pads {pads} must hold two amounts for each of {len(taps)} axes")
    return list(zip(pads, pads[len(taps) :], strict=False))


def _with_channels(x: Tensor, count: Size, w: Tensor) -> Tensor:
    """Exporters also leave the channels of an image open."""
    return agree_along(x, {1: count}, f"weight {w.shape} needs {count} channels in {x.shape}")


def fitted(n: Node, x: Tensor, w: Tensor) -> tuple[Tensor, Geometry]:
    """The input with the channels that the weight needs, and the convolution's geometry."""
    (strides, dilations), pads, groups = _steps(n), _pads(n, _taps(n, w)), n.get("group", 1)
    if not 3 <= x.ndim == w.ndim <= 5:
        raise Error(f"the input and the weight need 3 to 5 axes, not {x.shape} and {w.shape}")
    x = _with_channels(x, w.shape[1] * groups, w)
    return x, convolution.geometry_of(x.shape, w.shape, strides, pads, dilations, groups)


def convolve(n: Node, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    x, own = fitted(n, x, w)
    pads = list(zip(own.pads_before, own.pads_after, strict=True))
    function = (rf.conv1d, rf.conv2d, rf.conv3d)[x.ndim - 3]
    return function(x, w, bias, own.strides, pads, own.dilations, own.groups)


def _conv_transpose(n: Node) -> Tensor:
    w, (strides, dilations) = n[1], _steps(n)
    x = _with_channels(n[0], w.shape[0], w)
    image, taps = n[0].shape[2:], _taps(n, w)
    extra = n.get("output_padding", [0] * len(strides))
    reach = [
        (i - 1) * s + (t - 1) * d + 1
        for i, s, t, d in zip(image, strides, taps, dilations, strict=True)
    ]
    wanted = n.get("output_shape", [])[-len(image) :]
    if not wanted and _auto_pad(n).startswith("SAME"):
        wanted = [size * step for size, step in zip(image, strides, strict=True)]
    if wanted:
        pads = _halves(
            n, [maximum(r + e - it, 0) for r, e, it in zip(reach, extra, wanted, strict=True)]
        )
    else:
        pads = _pads(n, taps)
        wanted = [r + e - pad[0] - pad[1] for r, e, pad in zip(reach, extra, pads, strict=True)]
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


def _windows(n: Node) -> tuple[tuple[int, ...], Geometry, list[tuple[Size, Size]]]:
    """The window, the geometry with what rounding up adds, and the padding without that."""
    taps, (strides, dilations) = tuple(n.get("kernel_shape")), _steps(n)
    pads, after = _pads(n, taps), []
    for size, (before, behind), t, s, d in zip(
        n[0].shape[2:], pads, taps, strides, dilations, strict=True
    ):
        span = (t - 1) * d + 1
        extra = -(size + before + behind - span) % s
        room = span - behind - 1
        if not n.get("ceil_mode") or _auto_pad(n).startswith("SAME"):
            after.append(behind)
        elif is_open(extra):  # padding that no window reaches does no harm
            after.append(behind + maximum(minimum(s - 1, room), 0))
        else:  # rounding up adds a window only if it starts before the padding behind
            after.append(behind + extra * (extra <= room))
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
    with labelled("avg_pool"):
        divisors = pooling.divisors(x, taps, geometry, margins)
        return convert(pooling.pool(widen(x), "sum", taps, geometry) / divisors, x.dtype)


OPS: dict[str, Converter] = {
    "Conv": lambda n: convolve(n, n[0], n[1], n[2]),
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalMaxPool": lambda n: n[0].amax(list(range(2, n[0].ndim)), True),
    "GlobalAveragePool": lambda n: n[0].mean(list(range(2, n[0].ndim)), True),
}
