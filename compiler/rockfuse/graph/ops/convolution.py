"""Convolutions: ordinary and transposed, forward and backward, over 1 to 3 spatial axes.

`padding` is a number, one per axis, a (before, after) pair per axis, "same" or "valid".
`fp16_alt` is MIOpen's attribute: -1 (off forward, on backward), 0 or 1. It matters only on gfx90a.
int8 operands give int32 sums, which `out_dtype` may turn into floats or saturated int8.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockfuse.graph.operation import (
    Ints,
    Sizes,
    listed_sizes,
    map_tensors,
    operation,
    per_axis,
    require_at_most,
    require_equal,
    tensor,
)
from rockfuse.graph.ops.arithmetic import clamp
from rockfuse.graph.primitives import (
    agree,
    agree_along,
    convert,
    emit,
    plainest,
    product_type,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import (
    Expression,
    Shape,
    Size,
    highest,
    is_open,
    lowest,
    maximum,
)
from rockfuse_dialects.transforms import Merge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown
from rockfuse_runtime.settings import check_fp16_alt

Padding = str | Size | Sequence[Size] | Sequence[Sequence[Size]]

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
        _check_padding(x, padding)
        x, weight = map(agree, (x, weight), _fitted(x, x.shape, weight.shape, geometry.groups))
        shape = geometry.output_shape(x.shape, weight.shape)
        y = finish(
            direction("conv", x, weight, shape, geometry, fp16_alt, out_dtype), bias, out_dtype
        )
        return y if y.ndim == input.ndim else y[0]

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
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        out_dtype: Any = None,
        fp16_alt: int = -1,
    ) -> Tensor:
        x = _batched(input, weight, rank)
        complaint = f"weight {weight.shape} needs {weight.shape[0]} channels in input {x.shape}"
        channels = _in_groups(x, plainest(x.shape[1], weight.shape[0]), groups)
        x = agree_along(x, {1: channels}, complaint)
        weight = agree_along(weight, {0: channels}, complaint)
        _check_padding(x, [padding, output_padding])
        shape, geometry = upsampled(
            x.shape, weight.shape, stride, padding, output_padding, dilation, groups
        )
        _check_upsampled(x, shape, geometry, output_padding)
        y = direction("conv_bwd_data", x, weight, shape, geometry, fp16_alt, out_dtype)
        y = finish(y, bias, out_dtype)
        return y if y.ndim == input.ndim else y[0]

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
    output_padding: Sizes,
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
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: Size = 0) -> Tensor:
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
    wanted = _size("input_size", input_size)
    x, w, dy, geometry = _gradient_problem(
        wanted, tensor("weight", weight).shape, grad_output, stride, padding, dilation, groups
    )
    dx = direction("conv_bwd_data", dy, agree(weight, w), x, geometry, fp16_alt, backward=True)
    return agree(dx, wanted)


@operation
def conv_backward_weight(
    input: Tensor,
    weight_size: Sequence[Size],
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    fp16_alt: int = -1,
) -> Tensor:
    """The gradient of a convolution's weight. Arguments are as in `torch.nn.grad.conv2d_weight`."""
    wanted = _size("weight_size", weight_size)
    x, w, dy, geometry = _gradient_problem(
        tensor("input", input).shape, wanted, grad_output, stride, padding, dilation, groups
    )
    dw = direction("conv_bwd_weight", dy, agree(input, x), w, geometry, fp16_alt, backward=True)
    return agree(dw, wanted)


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
    for condition in geometry.conditions(x[2:], w[2:]):
        first.graph.require(condition)
    if out_dtype is not None and dtypes.is_float(dtype):
        dtype = dtypes.FLOAT32
    settings = {"geometry": geometry, "fp16_alt": check_fp16_alt(fp16_alt), "backward": backward}
    return emit(kind, [first, second], shape, dtype, **settings)


def per_channel(name: str, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of `x`, shaped to broadcast against it."""
    complaint = f"{name} has shape {tensor(name, values).shape}, but must have {x.shape[1:2]}"
    return view(agree(values, x.shape[1:2], complaint), *[Merge(1, 0)] * (x.ndim - 2))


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
        axes = zip(x[2:], w[2:], strides, dilations, strict=True)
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
    pairs = [listed_sizes("padding", side, 2, 0) for side in sides] * (rank // len(sides))
    before, after = zip(*pairs, strict=True)
    return Geometry(strides, dilations, before, after, count)


def _check_padding(beside: Tensor, padding: object) -> None:
    def check(amount: object) -> None:
        if isinstance(amount, Expression):
            require_at_most(beside, 0, amount, f"a padding of {amount} must not be negative")

    map_tensors(check, padding)


def _in_groups(beside: Tensor, channels: Size, groups: int) -> Size:
    """An open size in a form that shows that `groups` divides it, which each call checks."""
    if not is_open(channels):
        return channels
    (count,) = per_axis("groups", groups, 1, 1)
    whole = channels // count * count
    require_equal(beside, channels, whole, f"groups={count} does not divide {channels} channels")
    return whole


def _fitted(beside: Tensor, x: Shape, w: Shape, groups: int) -> tuple[Shape, Shape]:
    """The shapes, with open channels in forms that show that they fit."""
    if not is_open(x[1], *w[:2]):
        return x, w
    each = plainest(x[1] // groups, w[1])
    complaint = f"weight {w} with groups={groups} needs {w[1] * groups} channels in input {x}"
    require_equal(beside, x[1], w[1] * groups, complaint)
    return (x[0], each * groups, *x[2:]), (_in_groups(beside, w[0], groups), each, *w[2:])


def _gradient_problem(
    x: Shape, w: Shape, dy: Tensor, stride: Ints, padding: Padding, dilation: Ints, groups: int
) -> tuple[Shape, Shape, Tensor, Geometry]:
    if len(x) != len(w) or len(w) not in (3, 4, 5):
        raise Error(f"input {x} and weight {w} must both have 3, 4 or 5 axes")
    geometry = geometry_of(x, w, stride, padding, dilation, groups)
    _check_padding(tensor("grad_output", dy), padding)
    x, w = _fitted(dy, x, w, geometry.groups)
    expected = geometry.output_shape(x, w)
    for condition in geometry.conditions(x[2:], w[2:]):
        dy.graph.require(condition)
    complaint = f"grad_output has shape {dy.shape}, but the convolution gives {expected}"
    return x, w, agree(dy, expected, complaint), geometry


def _check_upsampled(x: Tensor, shape: Shape, geometry: Geometry, extra: Sizes) -> None:
    """What `upsampled` could not settle, for open sizes."""
    for axis, amount in enumerate(listed_sizes("output_padding", extra, geometry.rank, 0)):
        limit = max(geometry.strides[axis], geometry.dilations[axis]) - 1
        complaint = f"output_padding {extra} must be smaller than the stride or the dilation"
        require_at_most(x, amount, limit, complaint)
        where = f"along spatial axis {axis}"
        require_at_most(x, 1, x.shape[2 + axis], f"input {x.shape} must not be empty {where}")
        require_at_most(x, 1, shape[2 + axis], f"the padding leaves no output {where}")


def upsampled(
    y: Shape, w: Shape, stride: Ints, padding: Padding, extra: Sizes, dilation: Ints, groups: int
) -> tuple[Shape, Geometry]:
    """The shape of a transposed convolution's result, and the convolution that leads back."""
    rank = len(w) - 2
    strides, extras = (
        per_axis("stride", stride, rank, 1),
        listed_sizes("output_padding", extra, rank, 0),
    )
    if is_open(*w[2:]) or 0 in y[2:]:
        raise Error(f"input {y} must not be empty along a spatial axis, nor weight {w} open")
    scaled = [size * step for size, step in zip(y[2:], strides, strict=True)]
    g = geometry_of((*y[:2], *scaled), w, stride, padding, dilation, groups)
    image, after = [], []
    for axis, (size, taps) in enumerate(zip(y[2:], w[2:], strict=True)):
        if lowest(extras[axis]) >= max(strides[axis], g.dilations[axis]):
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
