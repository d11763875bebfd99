"""ONNX's DFT and STFT, as matrix products. A complex number is a last axis of two floats."""

from __future__ import annotations

import math

import numpy as np

import rockfuse as rf
from rockfuse.graph.operation import axis_of, fixed, require_at_most
from rockfuse.graph.primitives import agree, convert, iota, splat, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.sizes import Size, minimum
from rockfuse_dialects.transforms import Embed, Merge, Unmerge
from rockfuse_runtime import Error, dtypes

# A longer transform is split into two factors, where its length has any.
_LONGEST_PRODUCT = 512
# Of a table of roots that is compiled into the program.
_MAX_TABLED = 1 << 22


def _dft(n: Node) -> Tensor:
    x, inverse, onesided = _signal(n[0]), bool(n.get("inverse")), bool(n.get("onesided"))
    axis = axis_of(n.numbers(2, default=[-2])[0] if n.opset >= 20 else n.get("axis", 1), x.ndim)
    if axis == x.ndim - 1:
        raise Error("the last axis holds the real and imaginary parts, and cannot be transformed")
    x, given = x.transpose(axis, -2), x.shape[axis]
    (length,) = n.sizes(1, default=[2 * (given - 1) if inverse and onesided else given])
    require_at_most(x, 1, length, f"the length must be at least 1, not {length}")
    x = x.narrow(-2, 0, minimum(given, length // 2 + 1 if inverse and onesided else length))
    if inverse and onesided:  # each of the other bins stands for its mirror image too
        bins = iota(x, x.shape[-2], dtypes.INT64)[:, None]
        doubled = rf.where((bins == 0) | (2 * bins == length), x, 2 * x)
        y = _transform(doubled, length, length, 1)[..., :1]
    else:
        y = _transform(x, length, length // 2 + 1 if onesided else length, 1 if inverse else -1)
    return convert((y / length if inverse else y).transpose(axis, -2), n[0].dtype)


def _stft(n: Node) -> Tensor:
    # PyTorch's exporter leaves out the last axis of a real signal, and ONNX Runtime takes that.
    x = _signal(n[0][..., None] if n[0].ndim == 2 else n[0])
    window, step = n[2], fixed(n.sizes(1)[0], "frame_step")
    if x.ndim != 3 or step < 1:
        raise Error(f"it needs a signal of 3 axes and a positive step, not {x.shape} and {step}")
    (length,) = n.sizes(3, default=[x.shape[1] if window is None else window.shape[0]])
    require_at_most(x, length, x.shape[1], "a frame must fit in the signal")
    frames = view(x, Embed(1, ((x.shape[1] - length) // step + 1, length), (step, 1)))
    if window is not None:
        frames = frames * agree(window, (length,), "the window must be as long as a frame")[:, None]
    bins = length // 2 + 1 if n.get("onesided", 1) else length
    return convert(_transform(frames, length, bins, -1), n[0].dtype)


def _signal(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise Error(f"the last axis must be 1 for real numbers or 2 for complex, in {x.shape}")
    return widen(x)


def _transform(x: Tensor, length: Size, bins: Size, sign: int) -> Tensor:
    """The first `bins` of the transform of (..., samples, 1 or 2), with zeros up to `length`."""
    if isinstance(length, int) and length > _LONGEST_PRODUCT:
        factor = max(it for it in range(1, math.isqrt(length) + 1) if length % it == 0)
        if factor > 1:
            padded = rf.pad(x, [0, 0, 0, length - x.shape[-2]])
            return _by_factors(padded, factor, length // factor, sign).narrow(-2, 0, bins)
    cos, sin = _roots(x, x.shape[-2], bins, length, sign)
    of_real, of_imaginary = rf.stack([cos, sin], -1), rf.stack([-sin, cos], -1)
    basis = of_real[:, None] if x.shape[-1] == 1 else rf.stack([of_real, of_imaginary], 1)
    flat = view(x, Merge(x.ndim - 2, 2)) @ view(basis, Merge(2, 2), Merge(0, 2))
    return view(flat, Unmerge(x.ndim - 2, (bins, 2)))


def _by_factors(x: Tensor, first: int, second: int, sign: int) -> Tensor:
    """A step of Cooley and Tukey: transforms down the columns, twiddles, and along the rows."""
    axis = x.ndim - 2
    columns = view(x, Unmerge(axis, (first, second))).transpose(axis, axis + 1)
    real, imaginary = _transform(columns, first, first, sign).unbind(-1)
    cos, sin = _roots(x, second, first, first * second, sign)
    turned = rf.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    rows = _transform(turned.transpose(axis, axis + 1), second, second, sign)
    return view(rows.transpose(axis, axis + 1), Merge(axis, 2))


def _roots(beside: Tensor, rows: Size, columns: Size, length: Size, sign: int) -> list[Tensor]:
    """The cosine and sine of `sign * row * column / length` turns.

    A table's zeros keep their tiny float64 errors. Exporters write a phase as `atan(im / re)`,
    which is NaN in a bin that comes out as exactly 0. ONNX Runtime's bins do not.
    """
    sizes = [size for size in (rows, columns, length) if isinstance(size, int)]
    if len(sizes) == 3 and sizes[0] * sizes[1] <= _MAX_TABLED:
        angles = np.outer(range(sizes[0]), range(sizes[1])) % sizes[2] * (math.tau / sizes[2])
        tables = (np.cos(angles), sign * np.sin(angles))
        return [beside.graph.constant(it, dtypes.FLOAT32) for it in tables]
    steps = iota(beside, rows, dtypes.INT64)[:, None] * iota(beside, columns, dtypes.INT64)
    whole = splat(beside, length, (), dtypes.INT64)
    steps = steps - rf.div(steps, whole, rounding_mode="trunc") * whole
    angle = widen(steps) / widen(whole) * math.tau
    cos = rf.where((4 * steps == whole) | (4 * steps == 3 * whole), 0, angle.cos())
    return [cos, rf.where(2 * steps == whole, 0, angle.sin() * sign)]


OPS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
