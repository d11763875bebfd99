"""Normalisation layers."""

from __future__ import annotations

from rockfuse.graph.operation import operation, tensor
from rockfuse.graph.ops.arithmetic import rsqrt
from rockfuse.graph.ops.convolution import per_channel
from rockfuse.graph.primitives import convert, float_type, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime import Error


@operation
def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """With constant statistics, this folds to one multiply-add in float32.

    The scale stays out of a convolution's weights, where it could push float16 values into the
    subnormal range that some matrix instructions flush to zero.
    """
    if tensor("the input", input).ndim < 2:
        raise Error(f"the input must be (batch, channels, ...), but its shape is {input.shape}")
    if training:
        raise Error("training=True is not supported")

    def channelwise(name: str, values: Tensor) -> Tensor:
        return widen(per_channel(name, values, input))

    scale = rsqrt(channelwise("running_var", running_var) + eps)
    if weight is not None:
        scale = scale * channelwise("weight", weight)
    shift = -channelwise("running_mean", running_mean) * scale
    if bias is not None:
        shift = shift + channelwise("bias", bias)
    return convert(widen(input) * scale + shift, float_type(input))
