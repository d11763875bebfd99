"""Dropout. A mask is a function of the seed, the call and the element, so it is never stored."""

from __future__ import annotations

import math

import numpy as np

from rockfuse.graph.graph import Graph
from rockfuse.graph.operation import operation
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.primitives import convert, elementwise, iota, size_of, view
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Shape, product, volume
from rockfuse_dialects.transforms import Unmerge
from rockfuse_runtime import Error, dtypes

# The generator's state is a parameter, so that a checkpoint holds it.
STATE = "dropout.state"
# SplitMix64 (Steele, Lea and Flood, 2014): its step, and each round's shift and multiplier.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@operation
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _dropped(input, input.shape, p, training)


@operation
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Drops whole channels."""
    return _dropped(input, input.shape[:2] + (1,) * (input.ndim - 2), p, training)


def uniform(like: Tensor, stream: int = 0) -> Tensor:
    """float32 values in [0, 1). Each `stream` is another sequence."""
    bits = _draw(like, like.shape, stream)
    return (elementwise("shift_right", bits, 40) + 2**23).float() * 2.0**-24


def uniform_in_type(like: Tensor, stream: int = 0) -> Tensor:
    """Cut to the precision of `like`, so that none rounds up to 1."""
    steps = 2 ** {"float16": 11, "bfloat16": 8}.get(like.dtype.name, 24)
    return (uniform(like, stream) * steps).floor() / steps


def normal(like: Tensor, stream: int = 0) -> Tensor:
    """Standard normal float32 values, by the Box-Muller transform."""
    radius = ((1 - uniform(like, stream)).log() * -2).sqrt()
    return radius * (uniform(like, stream) * math.tau).cos()


def row_seeds(beside: Tensor, shape: Shape) -> Tensor:
    """Uniform int32 values, from each of which attention derives the mask of a row."""
    return convert(elementwise("shift_right", _draw(beside, shape), 32), dtypes.INT32)


def _dropped(x: Tensor, shape: Shape, p: float, training: bool) -> Tensor:
    if not isinstance(p, int | float) or not 0 <= p <= 1:
        raise Error(f"p must be from 0 to 1, not {p!r}")
    if not training or p == 0 or not volume(shape):
        return x
    if p == 1:
        return x * 0
    return where(_draw(x, shape) >= int(p * 2**64) - 2**63, x * (1 / (1 - p)), 0)


def _draw(beside: Tensor, shape: Shape, stream: int = 0) -> Tensor:
    """Uniform int64 values: the next ones of the graph's sequence."""
    count = size_of(beside, product(shape))
    distance = count * _signed(_STEP) if isinstance(count, Tensor) else _signed(count * _STEP)
    state = _advance(beside.graph, distance)
    bits = view(iota(beside, product(shape), dtypes.INT64), Unmerge(0, shape))
    bits = bits * _signed(_STEP) + (state + _signed(stream) if stream else state)
    for shift, multiplier in _ROUNDS:  # the last shift would change no bit that decides
        upper = elementwise("shift_right", bits, shift) & ((1 << 64 - shift) - 1)
        bits = (bits ^ upper) * _signed(multiplier)
    return bits


def _advance(graph: Graph, distance: Tensor | int) -> Tensor:
    """The generator's state before the move."""
    if (state := graph.random_state) is not None:
        graph.random_state = state + distance
        return state
    if STATE not in graph.parameters:
        start = np.random.SeedSequence(graph.seed % 2**64).generate_state(1, np.uint64)
        graph.parameter(STATE, start.view(np.int64)[0])
    state = graph.updated(graph.parameters[STATE])
    graph.update(graph.parameters[STATE], state + distance)
    return state


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
