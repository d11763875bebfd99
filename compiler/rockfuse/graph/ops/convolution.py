"""Convolutions: ordinary and transposed, forward and backward, over 1 to 3 spatial axes.

`padding` is a number, one per axis, a (before, after) pair per axis, "same" or "valid".
`fp16_alt` is MIOpen's attribute: -1 (off forward, on backward), 0 or 1. It matters only on gfx90a.
int8 operands give int32 sums, which `out_dtype` may turn into floats or saturated int8.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockfuse.graph.operation import Ints, operation, per_axis, tensor
from rockfuse.graph.ops.arithmetic import clamp
from rockfuse.graph.primitives import convert, emit, product_type, view
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import Expression, Shape, Size, bounds, highest, is_open, maximum
from rockfuse_dialects.transforms import Merge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown
from rockfuse_runtime.settings import check_fp16_alt

Padding = str | int | Sequence[int] | Sequence[Sequence[int]]

# Among the two operands and the result.
_PLACES_OF_X_AND_W = {"conv": (0, 1), "conv_bwd_data": (2, 1), "conv_bwd_weight": (1, 2)}


def _convolution(rank: int) -> Any:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        out_dtype: Any = None,
        fp16_alt: int = -1,
    ) -> Tensor:
        x = _batched(input, weight, rank)
        geometry = geometry_of(x.shape, weight.shape, stride, padding, dilation, groups)
        shape = geometry.output_shape(x.shape, weight.shape)
        y = finish(
            direction("conv", x, weight, shape, geometry, fp16_alt, out_dtype), bias, out_dtype
        )
        return y if x is input else y[0]

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    conv.__doc__ = __doc__
    return operation(conv)


def _transposed_convolution(rank: int) -> Any:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        out_dtype: Any = None,
        fp16_alt: int = -1,
    ) -> Tensor:
        x = _batched(input, weight, rank)
        if x.shape[1] != weight.shape[0]:
            raise Error(
                f"weight {weight.shape} needs {weight.shape[0]} channels in input {x.shape}"
            )
        shape, geometry = upsampled(
            x.shape, weight.shape, stride, padding, output_padding, dilation, groups
        )
        y = direction("conv_bwd_data", x, weight, shape, geometry, fp16_alt, out_dtype)
        y = finish(y, bias, out_dtype)
        return y if x is input else y[0]

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    conv_transpose.__doc__ = __doc__
    return operation(conv_transpose)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))


@operation
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    rank = len(_size("weight", tensor("weight", weight).shape)) - 2
    if transposed:
        transposes = (conv_transpose1d, conv_transpose2d, conv_transpose3d)
        return transposes[rank - 1](
            input, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return (conv1d, conv2d, conv3d)[rank - 1](
        input, weight, bias, stride, padding, dilation, groups
    )


@operation
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """The input is (time, batch, channels), and the weight (taps, channels, filters)."""
    y = conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return y.permute(2, 0, 1)


@operation
def conv_backward_data(
    input_size: Sequence[Size],
    weight: Tensor,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    fp16_alt: int = -1,
) -> Tensor:
    """The gradient of a convolution's input. Arguments are as in `torch.nn.grad.conv2d_input`."""
    x, w = _size("input_size", input_size), tensor("weight", weight).shape
    geometry = _gradient_geometry(x, w, grad_output, stride, padding, dilation, groups)
    return direction("conv_bwd_data", grad_output, weight, x, geometry, fp16_alt, backward=True)


@operation
def conv_backward_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    fp16_alt: int = -1,
) -> Tensor:
    """The gradient of a convolution's weight. Arguments are as in `torch.nn.grad.conv2d_weight`."""
    x, w = tensor("input", input).shape, _size("weight_size", weight_size)
    geometry = _gradient_geometry(x, w, grad_output, stride, padding, dilation, groups)
    return direction("conv_bwd_weight", grad_output, input, w, geometry, fp16_alt, backward=True)


def direction(
    kind: str,
    first: Tensor,
    second: Tensor,
    shape: Shape,
    geometry: Geometry,
    fp16_alt: int,
    out_dtype: Any = None,
    *,
    backward: bool = False,
) -> Tensor:
    """One of the three primitives. `backward` says that it computes a gradient."""
    dtype = product_type(first, second)
    shapes = (first.shape, second.shape, shape)
    x, w = (shapes[place] for place in _PLACES_OF_X_AND_W[kind])
    for condition in geometry.conditions(x[2:], bounds(w[2:])):
        first.graph.require(condition)
    if out_dtype is not None and dtypes.is_float(dtype):
        dtype = dtypes.FLOAT32
    settings = {"geometry": geometry, "fp16_alt": check_fp16_alt(fp16_alt), "backward": backward}
    return emit(kind, [first, second], shape, dtype, **settings)


def per_channel(name: str, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of `x`, shaped to broadcast against it."""
    if tensor(name, values).shape != x.shape[1:2]:
        raise Error(f"{name} has shape {values.shape}, but must have {x.shape[1:2]}")
    return view(values, *[Merge(1, 0)] * (x.ndim - 2))


def finish(y: Tensor, bias: Tensor | None, out_dtype: Any) -> Tensor:
    dtype = y.dtype if out_dtype is None else dtypes.as_dtype(out_dtype)
    if dtype not in (y.dtype, dtypes.INT8) and not dtypes.is_float(dtype):
        raise Error(f"out_dtype={dtype} is not offered for sums of type {y.dtype}")
    if dtypes.is_float(dtype):
        y = convert(y, dtypes.FLOAT32 if out_dtype is not None else dtype)
    elif dtypes.is_float(y.dtype):
        raise Error(f"out_dtype={dtype} needs int8 operands")
    if bias is not None:
        bias = per_channel("bias", bias, y)
        if dtypes.is_float(bias.dtype) and not dtypes.is_float(dtype):
            raise Error(f"a {bias.dtype} bias needs a float result: pass out_dtype")
        y = y + convert(bias, y.dtype)
    return convert(clamp(y, -128, 127) if dtype == dtypes.INT8 else y, dtype)


def _batched(x: Tensor, weight: Tensor, rank: int) -> Tensor:
    product_type(x, weight)
    if x.ndim not in (rank + 1, rank + 2) or weight.ndim != rank + 2:
        raise Error(
            f"input and weight must each have {rank + 2} axes (channels second), "
            f"but their shapes are {x.shape} and {weight.shape}"
        )
    return x if x.ndim == rank + 2 else x[None]


def _size(name: str, shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) not in (3, 4, 5):
        raise Error(f"{name} must be a shape with 3 to 5 axes, not {shape!r}")
    return tuple(it if isinstance(it, Expression) else per_axis(name, it, 1, 0)[0] for it in shape)


def geometry_of(
    x: Shape, w: Shape, stride: Ints, padding: Padding, dilation: Ints, groups: int
) -> Geometry:
    rank = len(w) - 2
    strides, dilations = (
        per_axis("stride", stride, rank, 1),
        per_axis("dilation", dilation, rank, 1),
    )
    (count,) = per_axis("groups", groups, 1, 1)
    if padding == "same":  # the output is ceil(input / stride) long; an odd total goes behind
        axes = zip(x[2:], bounds(w[2:]), strides, dilations, strict=True)
        totals = [maximum((taps - 1) * gap - (n - 1) % step, 0) for n, taps, step, gap in axes]
        ahead = tuple(total // 2 for total in totals)
        return Geometry(strides, dilations, ahead, tuple(n - n // 2 for n in totals), count)
    if padding == "valid":
        padding = 0
    elif isinstance(padding, str):
        raise unknown("padding", padding, ["same", "valid"])
    sides = list(padding) if isinstance(padding, tuple | list) else [padding]
    if len(sides) not in (1, rank):
        raise Error(f"padding must have one entry, or one for each of {rank} axes, not {padding}")
    pairs = [per_axis("padding", side, 2, 0) for side in sides] * (rank // len(sides))
    before, after = zip(*pairs, strict=True)
    return Geometry(strides, dilations, before, after, count)


def _gradient_geometry(x: Shape, w: Shape, dy: Tensor, *settings: Any) -> Geometry:
    if len(x) != len(w) or len(w) not in (3, 4, 5):
        raise Error(f"input {x} and weight {w} must both have 3, 4 or 5 axes")
    geometry = geometry_of(x, w, *settings)
    if tensor("grad_output", dy).shape != (expected := geometry.output_shape(x, w)):
        raise Error(f"grad_output has shape {dy.shape}, but the convolution gives {expected}")
    return geometry


def upsampled(
    y: Shape, w: Shape, stride: Ints, padding: Padding, extra: Ints, dilation: Ints, groups: int
) -> tuple[Shape, Geometry]:
    """The shape of a transposed convolution's result, and the convolution that leads back."""
    rank = len(w) - 2
    strides, extras = (
        per_axis("stride", stride, rank, 1),
        per_axis("output_padding", extra, rank, 0),
    )
    if is_open(*w[2:]) or 0 in y[2:]:
        raise Error(f"input {y} must not be empty along a spatial axis, nor weight {w} open")
    scaled = [size * step for size, step in zip(y[2:], strides, strict=True)]
    g = geometry_of((*y[:2], *scaled), w, stride, padding, dilation, groups)
    image, after = [], []
    for axis, (size, taps) in enumerate(zip(y[2:], bounds(w[2:]), strict=True)):
        if extras[axis] >= max(strides[axis], g.dilations[axis]):
            raise Error(f"output_padding {extra} must be smaller than the stride or the dilation")
        reach = (size - 1) * strides[axis] + (taps - 1) * g.dilations[axis] + 1
        length = reach - g.pads_before[axis] - g.pads_after[axis]
        image.append((size * strides[axis] if padding == "same" else length) + extras[axis])
        if highest(image[-1]) < 1:
            raise Error(f"padding {padding} leaves no output along spatial axis {axis}")
        # May be negative: output padding past a stride must not add a window on the way back.
        after.append(reach - g.pads_before[axis] - image[-1])
    geometry = Geometry(g.strides, g.dilations, g.pads_before, tuple(after), g.groups)
    shape = (y[0], w[1] * g.groups, *image)
    geometry.output_shape(shape, w)
    return shape, geometry
