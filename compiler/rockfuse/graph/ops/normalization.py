"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from rockfuse.graph.operation import Ints, fixed, operation, per_axis, tensor
from rockfuse.graph.ops.arithmetic import detach
from rockfuse.graph.ops.convolution import per_channel
from rockfuse.graph.ops.reductions import moments
from rockfuse.graph.ops.transcendental import rsqrt
from rockfuse.graph.primitives import Operand, convert, float_type, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import volume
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
        if volume(x.shape[axis] for axis in axes) < 2:
            raise Error(f"training needs more than one value a channel, but the shape is {x.shape}")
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
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    shapes = [it.shape for it in (weight, bias) if it is not None]
    if not shape or any(it != shape for it in (input.shape[-len(shape) :], *shapes)):
        raise Error(
            f"{shape} must end the input's shape {input.shape}, and be the weight's and bias's"
        )
    y = _standardized(input, range(input.ndim - len(shape), input.ndim), eps)
    y = y if weight is None else y * weight
    return convert(y if bias is None else y + bias, float_type(input))


@operation
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    channels, (groups,) = (
        fixed(_with_channels(input).shape[1], "the axis of channels"),
        per_axis("num_groups", num_groups, 1, 1),
    )
    if channels % groups:
        raise Error(f"num_groups={groups} does not divide the {channels} channels")
    grouped = view(input, Unmerge(1, (groups, channels // groups)))
    y = view(_standardized(grouped, range(2, grouped.ndim), eps), Merge(1, 2))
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
