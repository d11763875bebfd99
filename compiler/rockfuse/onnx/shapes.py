"""ONNX's ops that rearrange, pick or fill."""

from __future__ import annotations

import itertools

import numpy as np

import rockfuse as rf
from rockfuse.graph.ops.resampling import pick
from rockfuse.graph.ops.shapes import flatten_front, unflatten_front
from rockfuse.graph.primitives import broadcast_shapes, expand, iota, size_of, view
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Known, Node
from rockfuse_dialects.sizes import Symbol, bound, product
from rockfuse_dialects.transforms import Merge
from rockfuse_runtime import Error, dtypes


def _reshape(n: Node) -> Tensor:
    x, sizes = n[0], enumerate(n.numbers(1, "shape"))
    return x.reshape([x.shape[i] if it == 0 and not n.get("allowzero") else it for i, it in sizes])


def _flatten(n: Node) -> Tensor:
    x, axis = n[0], n.get("axis", 1)
    axis += x.ndim * (axis < 0)
    return view(x, Merge(axis, x.ndim - axis), Merge(0, axis))


def _unsqueeze(n: Node) -> Tensor:
    x, axes = n[0], n.numbers(1, "axes")
    return view(x, *(Merge(axis, 0) for axis in sorted(it % (x.ndim + len(axes)) for it in axes)))


def _slice(n: Node) -> Tensor:
    x, starts, ends = n[0], n.numbers(1, "starts"), n.numbers(2, "ends")
    axes = n.numbers(3, "axes", range(len(starts)))
    steps = n.numbers(4, default=itertools.repeat(1))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        before, size = (slice(None),) * (axis % x.ndim), x.shape[axis]
        if (
            isinstance(size, Symbol)
            and step == 1
            and bound(end) >= bound(size)
            and start in (0, -1)
        ):
            x = x[(*before, -1, None)] if start else x
        else:  # unlike Python, ONNX starts at the first element from before it
            x = x[(*before, slice(max(start, -bound(size)), end, step))]
    return x


def _split(n: Node) -> list[Tensor]:
    x, axis = n[0], n.get("axis", 0)
    sizes = n.numbers(1, "split")
    return list(x.split(sizes, axis) if sizes else x.chunk(len(n.proto.output), axis))


def _wrapped(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    return rf.where(indices < 0, indices + size_of(x, x.shape[axis]), indices)


def _gather(n: Node) -> Tensor:
    x, axis, given = n[0], n.get("axis", 0) % n[0].ndim, n.inputs[1]
    if isinstance(given, Known) and not given.array.ndim:
        return x[(*[slice(None)] * axis, int(given.array))]
    indices = _wrapped(n[1], x, axis)
    taken = x.index_select(axis, flatten_front(indices, indices.ndim))
    taken = unflatten_front(
        taken.permute(axis, *range(axis), *range(axis + 1, x.ndim)), indices.shape
    )
    count = indices.ndim
    return taken.permute(
        *range(count, count + axis), *range(count), *range(count + axis, taken.ndim)
    )


def _pad(n: Node) -> Tensor:
    x, pads, mode = n[0], n.numbers(1, "pads"), n.get("mode", "constant")
    axes = n.numbers(3, default=range(x.ndim))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if mode == "constant":
            amounts = [0, 0] * (x.ndim - 1 - axis % x.ndim) + [before, after]
            x = rf.pad(x, amounts, value=n.numbers(2, default=[n.get("value", 0)])[0])
        elif before or after:
            kept = np.arange(bound(x.shape[axis]))[max(-before, 0) : min(after, 0) or None]
            x = pick(x, axis % x.ndim, np.pad(kept, (max(before, 0), max(after, 0)), mode))
    return x


def _depth_to_space(n: Node) -> Tensor:
    (batch, channels, height, width), block = n[0].shape, n.get("blocksize")
    depth = channels // block**2
    if n.get("mode", "DCR") == "DCR":
        x = n[0].reshape(batch, block, block, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = n[0].reshape(batch, depth, block, block, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * block, width * block)


def _space_to_depth(n: Node) -> Tensor:
    (batch, channels, height, width), block = n[0].shape, n.get("blocksize")
    x = n[0].reshape(batch, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if n.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.permute(order).flatten(1, 3)


def _constant_of_shape(n: Node) -> Tensor:
    value = n.get("value", np.zeros(1, np.float32))
    return n.full(n.numbers(0), value.item(), dtypes.as_dtype(value.dtype))


def _range(n: Node) -> Tensor:
    """One of fixed length is folded."""
    (start,), (limit,), (step,) = map(n.numbers, range(3))
    if (start, step) != (0, 1):
        raise Error("up to an open size, it must count from 0 in steps of 1")
    return iota(n[0], limit, n[0].dtype)


def _size(n: Node) -> Known:
    total = Known.of_sizes((product(sorted(n[0].shape, key=lambda it: isinstance(it, int))),))
    return Known(total.array[0], {symbol: it[0] for symbol, it in total.tripled.items()})


OPS: dict[str, Converter] = {
    "Shape": lambda n: Known.of_sizes(n[0].shape[n.get("start") : n.get("end")]),
    "Size": _size,
    "Range": _range,
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda n: expand(n[0], broadcast_shapes(n[0].shape, tuple(n.numbers(1)))),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": lambda n: n[0].squeeze(n.numbers(1, "axes")),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda n: n[0].permute(n.get("perm")) if n.get("perm") else n[0].T,
    "Concat": lambda n: rf.cat(n.tensors, n.get("axis")),
    "Split": _split,
    "Slice": _slice,
    "Tile": lambda n: n[0].tile(n.numbers(1)),
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": lambda n: rf.gather(
        n[0], n.get("axis", 0), _wrapped(n[1], n[0], n.get("axis", 0))
    ),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
