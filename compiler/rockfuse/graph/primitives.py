"""The few kinds of node that every op decomposes into."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse.graph import pointwise
from rockfuse.graph.nodes import Node
from rockfuse.graph.operation import current_label, tensor
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import transforms
from rockfuse_dialects.sizes import Shape, Size
from rockfuse_dialects.transforms import Transform, View
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

Operand = Tensor | float


def emit(
    kind: str, operands: Sequence[Tensor], shape: Shape, dtype: DType, /, **settings: Any
) -> Tensor:
    positions = tuple(operand.position for operand in operands)
    return operands[0].graph.add(Node(kind, positions, shape, dtype, settings, current_label.get()))


def splat(beside: Tensor, number: float, shape: Shape, dtype: DType) -> Tensor:
    """`number` everywhere, in the graph of `beside`."""
    node = Node("splat", (), shape, dtype, {"number": as_element(number, dtype)})
    return beside.graph.add(node)


def as_element(number: Any, dtype: DType) -> float:
    """`number` as a tensor of `dtype` would hold it."""
    if not isinstance(number, int | float):
        raise Error(f"expected a tensor or a number, not {number!r:.60}")
    try:
        with np.errstate(over="ignore"):
            return dtype.type(number).item()
    except (OverflowError, ValueError):
        raise Error(f"{number} does not fit in {dtype}") from None


def view(x: Tensor, *chain: Transform) -> Tensor:
    seen = View(tensor("the input", x).shape).then(*chain)
    return emit("view", [x], seen.shape, x.dtype, chain=seen.chain) if seen.chain else x


def expand(x: Tensor, shape: Shape) -> Tensor:
    return view(x, *transforms.broadcast(x.shape, shape))


def convert(x: Tensor, dtype: DType, *, rounds: bool = False) -> Tensor:
    """Unless it `rounds`, a kernel may keep more precision than the narrower float type has."""
    if tensor("the input", x).dtype == dtype:
        return x
    return emit("convert", [x], x.shape, dtype, rounds=rounds)


def widen(x: Tensor) -> Tensor:
    """`x` as float32, for the inner steps of an op."""
    return convert(x, dtypes.FLOAT32)


def float_type(x: Tensor) -> DType:
    """The type of a result that is real even where `x` is not."""
    return x.dtype if dtypes.is_float(tensor("the input", x).dtype) else dtypes.FLOAT32


def elementwise(name: str, *operands: Operand) -> Tensor:
    """Promotes and broadcasts as PyTorch does. A condition comes first and stays as it is."""
    function = pointwise.FUNCTIONS[name]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    conditions, values = operands[: function.conditions], operands[function.conditions :]
    dtype = result_type(*values)
    if function.domain == "real" and not dtypes.is_float(dtype):
        dtype = dtypes.FLOAT32
    if function.domain == "bits" and dtypes.is_float(dtype):
        raise Error(f"needs integers or booleans, not {dtype}")
    if function.domain == "number" and dtype == dtypes.BOOL:
        raise Error("needs numbers, not booleans; convert them with .to(dtype)")

    # A Python number is not rounded to a 16-bit type: x * 1e5 must not overflow on its own.
    numbers = [value for value in values if not isinstance(value, Tensor)]
    inexact = dtypes.is_float(dtype) and any(as_element(it, dtype) != it for it in numbers)
    working = dtypes.FLOAT32 if inexact and not function.compares else dtype
    shape = broadcast_shapes(*(operand.shape for operand in tensors))

    def prepare(operand: Operand, wanted: DType) -> Tensor:
        if isinstance(operand, Tensor):
            return expand(convert(operand, wanted), shape)
        return splat(tensors[0], operand, shape, wanted)

    prepared = [prepare(it, dtypes.BOOL) for it in conditions]
    prepared += [prepare(it, working) for it in values]
    if function.compares:
        return emit("elementwise", prepared, shape, dtypes.BOOL, function=name)
    return convert(emit("elementwise", prepared, shape, working, function=name), dtype)


def reduce(x: Tensor, kind: str, axes: Sequence[int], dtype: DType | None = None) -> Tensor:
    """Drops `axes`. Sums and products of floats are formed in float32."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    moved = view(x, transforms.Permute((*kept, *axes)))
    shape = moved.shape[: len(kept)]
    return emit("reduce", [moved], shape, dtype or x.dtype, combine=kind, axes=len(axes))


def product_type(first: Tensor, second: Tensor) -> DType:
    """The result type of a convolution or a matrix product."""
    if tensor("the input", first).dtype != tensor("the second operand", second).dtype:
        raise Error(
            f"the operands are {first.dtype} and {second.dtype}; give them one type with .to(dtype)"
        )
    if first.dtype != dtypes.INT8 and not dtypes.is_float(first.dtype):
        raise Error(f"needs float32, float16, bfloat16 or int8 operands, not {first.dtype}")
    return dtypes.INT32 if first.dtype == dtypes.INT8 else first.dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            raise Error(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def result_type(*operands: Operand) -> DType:
    """PyTorch's rule: a number or a 0-D tensor counts only if it is of a higher category."""
    tiers: list[list[DType]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Tensor):
            tiers[operand.ndim == 0].append(operand.dtype)
        elif isinstance(operand, int | float):
            kinds = {bool: dtypes.BOOL, int: dtypes.INT64}
            tiers[2].append(kinds.get(type(operand), dtypes.FLOAT32))
        else:
            raise Error(f"expected a tensor or a number, not {operand!r:.60}")
    return max((functools.reduce(_promote, tier) for tier in tiers if tier), key=_category)


def _promote(first: DType, second: DType) -> DType:
    if {first, second} == {dtypes.FLOAT16, dtypes.BFLOAT16}:
        return dtypes.FLOAT32
    return max(first, second, key=lambda dtype: (_category(dtype), dtype.itemsize))


def _category(dtype: DType) -> int:
    return 2 if dtypes.is_float(dtype) else int(dtype != dtypes.BOOL)
