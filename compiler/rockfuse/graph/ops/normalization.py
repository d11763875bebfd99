"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from rockfuse.graph.operation import (
    Sizes,
    as_size,
    is_size,
    operation,
    require_at_most,
    sizes_per_axis,
    tensor,
)
from rockfuse.graph.ops.arithmetic import detach
from rockfuse.graph.ops.convolution import per_channel
from rockfuse.graph.ops.reductions import moments
from rockfuse.graph.ops.transcendental import rsqrt
from rockfuse.graph.primitives import (
    Operand,
    agree,
    agree_along,
    convert,
    float_type,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size, bound, product, volume
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import Error


@operation
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In training, running statistics that are parameters are updated after each call.

    With constant statistics, this folds to one multiply-add in float32. The scale stays out of a
    convolution's weights, where it could push float16 values into the subnormal range that some
    matrix instructions flush to zero.
    """
    x, axes = widen(_with_channels(input)), (0, *range(2, input.ndim))
    if training:
        values = product(x.shape[axis] for axis in axes)
        complaint = f"training needs more than one value a channel, but the shape is {x.shape}"
        if running_mean is not None or running_var is not None or bound(values) < 2:
            require_at_most(x, 2, values, complaint)
        seen = moments(x, axes)
        x, centre, variance = x - seen.pivot, seen.offset, seen.variance()
        _track("running_mean", running_mean, seen.mean, momentum)
        _track("running_var", running_var, seen.variance(correction=1), momentum)
    else:
        centre = detach(_channelwise("running_mean", running_mean, x))
        variance = detach(_channelwise("running_var", running_var, x))
    scale = rsqrt(variance + eps)
    if weight is not None:
        scale = scale * _channelwise("weight", weight, x)
    shift = -centre * scale
    if bias is not None:
        shift = shift + _channelwise("bias", bias, x)
    return convert(x * scale + shift, float_type(input))


@operation
def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    complaint = f"{shape} must end the input's shape {input.shape}, and be the weight's and bias's"
    if not 0 < len(shape) <= input.ndim or not all(map(is_size, shape)):
        raise Error(complaint)
    shape = tuple(as_size("normalized_shape", size) for size in shape)
    input = agree(input, input.shape[: -len(shape)] + shape, complaint)
    weight, bias = (None if own is None else agree(own, shape, complaint) for own in (weight, bias))
    y = _standardized(input, range(input.ndim - len(shape), input.ndim), eps)
    y = y if weight is None else y * weight
    return convert(y if bias is None else y + bias, float_type(input))


@operation
def group_norm(
    input: Tensor,
    num_groups: Size,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    channels = _with_channels(input).shape[1]
    (groups,) = sizes_per_axis(input, "num_groups", num_groups, 1, 1)
    complaint = f"num_groups={groups} does not divide the {channels} channels"
    x = agree_along(input, {1: channels // groups * groups}, complaint)
    grouped = view(x, Unmerge(1, (groups, channels // groups)))
    y = agree(view(_standardized(grouped, range(2, grouped.ndim), eps), Merge(1, 2)), input.shape)
    y = y if weight is None else y * _channelwise("weight", weight, y)
    return convert(y if bias is None else y + _channelwise("bias", bias, y), float_type(input))


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    if not volume(x.shape):
        return widen(x)
    x = widen(x)
    seen = moments(x, axes)
    return (x - seen.pivot - seen.offset) * rsqrt(seen.variance() + eps)


def _track(name: str, running: Tensor | None, observed: Tensor, momentum: Operand) -> None:
    if running is None:
        return
    per_channel(name, running, observed)
    if running.node.kind != "parameter":
        raise Error(f"training updates {name}, so it must come from graph.parameter, or be None")
    old = widen(running.graph.updated(running))
    new = old + (detach(observed).reshape(running.shape) - old) * momentum
    running.graph.update(running, convert(new, running.dtype))


def _with_channels(x: Tensor) -> Tensor:
    if tensor("the input", x).ndim < 2:
        raise Error(f"the input must be (batch, channels, ...), but its shape is {x.shape}")
    return x


def _channelwise(name: str, values: Tensor | None, x: Tensor) -> Tensor:
    return widen(per_channel(name, tensor(name, values), x))
