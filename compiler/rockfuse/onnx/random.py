"""ONNX's random ops. They draw from the graph's generator, in a stream that `seed` picks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import rockfuse as rf
from rockfuse.graph.ops.dropout import normal, uniform, uniform_in_type
from rockfuse.graph.primitives import convert, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node, element_type, held_as
from rockfuse_dialects.sizes import Shape
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType


def _stream(n: Node) -> int:
    if n.get("seed") is None:
        return 0
    bits = int(np.float32(n.get("seed")).view(np.uint32))
    return int(np.random.SeedSequence(bits).generate_state(1, np.uint64)[0])


def _type(n: Node, default: DType) -> DType:
    return default if n.get("dtype") is None else held_as(element_type(n.get("dtype")))


def _drawing(draw: Callable[[Node, Tensor], Tensor]) -> Converter:
    """`draw` takes a tensor like its result."""

    def converter(n: Node) -> Tensor:
        given = n.value(0)
        shape: Shape = n.get("shape", ()) if given is None else given.shape
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise Error(f"{list(shape)} is no shape")
        dtype = _type(n, dtypes.FLOAT32 if given is None else given.dtype)
        return convert(draw(n, n.full(shape, 0, dtypes.as_dtype(dtype))), dtype)

    return converter


def _normal(n: Node, like: Tensor) -> Tensor:
    return normal(like, _stream(n)) * n.get("scale", 1.0) + n.get("mean", 0.0)


def _uniform(n: Node, like: Tensor) -> Tensor:
    low, high = n.get("low", 0.0), n.get("high", 1.0)
    return uniform_in_type(like, _stream(n)) * (high - low) + low


def _multinomial(n: Node) -> Tensor:
    """The largest logit under Gumbel noise."""
    logits = widen(n[0])[:, None]
    like = n.full((logits.shape[0], n.get("sample_size", 1), logits.shape[2]), 0, dtypes.FLOAT32)
    noise = -(-rf.clamp(uniform(like, _stream(n)), min=2.0**-25).log()).log()
    return convert((logits + noise).argmax(2), _type(n, dtypes.INT32))


OPS: dict[str, Converter] = {
    **dict.fromkeys(["RandomNormal", "RandomNormalLike"], _drawing(_normal)),
    **dict.fromkeys(["RandomUniform", "RandomUniformLike"], _drawing(_uniform)),
    "Bernoulli": _drawing(lambda n, like: uniform(like, _stream(n)) < widen(n[0])),
    "Multinomial": _multinomial,
}
