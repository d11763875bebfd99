"""The few kinds of node that every op decomposes into."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeGuard

import numpy as np

from rockfuse.graph import pointwise
from rockfuse.graph.nodes import Node
from rockfuse.graph.operation import (
    current_label,
    map_tensors,
    require_at_most,
    require_equal,
    tensor,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import transforms
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import (
    Condition,
    Expression,
    Shape,
    Size,
    bound,
    is_open,
    lowest,
    product,
    volume,
)
from rockfuse_dialects.transforms import Transform, View
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.soundness import MAX_ELEMENTS

Operand = Tensor | float | Expression
P = ParamSpec("P")

# Kernels move, convert and multiply these. For any other work they are widened first.
_STORAGE_TYPES = (dtypes.UINT8, *dtypes.FLOAT8)
_TAKE_ANY_BYTES = (
    "view concat gather convert detach gemm conv conv_bwd_data conv_bwd_weight".split()
)
_LOW_WORD = 0xFFFFFFFF
# Those of a float32 that no 16-bit float uses.
_SPARE_BITS = 0xFFF
# A scatter with so few terms or results needs no sort. One that does packs both into 63 bits.
FEW_ROWS, MAX_SORTED_TERMS, MAX_SORTED_ROWS = 32, 2**31 - 1, 2**32 - 1


def emit(
    kind: str, operands: Sequence[Tensor], shape: Shape, dtype: DType, /, **settings: Any
) -> Tensor:
    for operand in operands if kind not in _TAKE_ANY_BYTES else ():
        if operand.dtype in _STORAGE_TYPES:
            raise Error(f"it takes no {operand.dtype}: convert that with .to(dtype), or dequantize")
    positions = tuple(operand.position for operand in operands)
    return operands[0].graph.add(Node(kind, positions, shape, dtype, settings, current_label.get()))


def splat(beside: Tensor, number: float | Expression, shape: Shape, dtype: DType) -> Tensor:
    """`number` everywhere, in the graph of `beside`."""
    if isinstance(number, Expression):
        return expand(convert(_open_size(beside, number), dtype, rounds=True), shape)
    node = Node("splat", (), shape, dtype, {"number": as_element(number, dtype)})
    return beside.graph.add(node)


def iota(beside: Tensor, size: Size, dtype: DType = dtypes.INT32) -> Tensor:
    """0, 1, 2, ... in the graph of `beside`."""
    if dtype == dtypes.INT32 and bound(size) > 2**31:
        dtype = dtypes.INT64
    return beside.graph.add(Node("iota", (), (size,), dtype))


def positions(x: Tensor, axis: int, dtype: DType = dtypes.INT32) -> Tensor:
    """Each element's index along an axis of `x`, shaped to broadcast against it."""
    trailing = [transforms.Merge(1, 0)] * (x.ndim - 1 - axis % x.ndim)
    return view(iota(x, x.shape[axis], dtype), *trailing)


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
    if is_open(*(plain := View(x.shape, chain)).sizes):
        for condition in plain.conditions():
            x.graph.require(condition)
    return emit("view", [x], seen.shape, x.dtype, chain=seen.chain) if seen.chain else x


def expand(x: Tensor, shape: Shape) -> Tensor:
    """Only an axis with a fixed size of 1 is repeated. An open one must agree."""
    if x.shape == shape:
        return x
    if is_open(*x.shape, *shape) and x.ndim <= len(shape):
        pairs = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
        x = agree(x, tuple(new if old != 1 and is_open(old, new) else old for old, new in pairs))
    return view(x, *transforms.broadcast(x.shape, shape))


def agree(x: Tensor, shape: Shape, reason: str = "") -> Tensor:
    """`x` with the sizes of `shape`, which each call must find equal to its own."""
    reason = reason or f"the shapes {x.shape} and {shape} must agree"
    if x.ndim != len(shape):
        raise Error(reason)
    for own, wanted in zip(x.shape, shape, strict=True):
        require_equal(x, own, wanted, reason)
    seen = View(x.shape).then(*(transforms.Slice(axis, 0, n) for axis, n in enumerate(shape)))
    return emit("view", [x], shape, x.dtype, chain=seen.chain) if seen.chain else x


def agree_along(x: Tensor, sizes: Mapping[int, Size], reason: str) -> Tensor:
    """`agree`, for some axes."""
    own = {axis % x.ndim: size for axis, size in sizes.items()}
    return agree(x, tuple(own.get(axis, size) for axis, size in enumerate(x.shape)), reason)


def plainest(*sizes: Size) -> Size:
    """The one that stands for several sizes which must agree."""
    return min(sizes, key=lambda size: (is_open(size), len(str(size)), str(size)))


def common_shape(*shapes: Shape) -> Shape:
    """What to make tensors `agree` with. Unequal ranks are left for that to refuse."""
    return tuple(plainest(*sizes) for sizes in zip(*shapes, strict=False))


def convert(x: Tensor, dtype: DType, *, rounds: bool = False) -> Tensor:
    """Unless it `rounds`, a kernel may keep more precision than the narrower float type has."""
    if tensor("the input", x).dtype == dtype:
        return x
    if dtype in dtypes.FLOAT8:
        return emit("convert", [widen(x)], x.shape, dtype, rounds=True)
    if x.dtype in dtypes.FLOAT8 and dtype != dtypes.FLOAT32:
        return convert(widen(x), dtype, rounds=rounds)
    if dtype == dtypes.UINT8 and is_real(x):
        x = convert(x, dtypes.INT32)
    sign = {"unsigned": True} if x.dtype == dtypes.UINT8 else {}
    return emit("convert", [x], x.shape, dtype, rounds=rounds, **sign)


def widen(x: Tensor) -> Tensor:
    """`x` as float32, for the inner steps of an op."""
    return convert(x, dtypes.FLOAT32)


def in_float32(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """The op works in float32, and gives its result in the widest float type that it was given."""

    @functools.wraps(function)
    def widened(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
        given = [it for it in (*arguments, *keywords.values()) if is_real(it)]
        wide = functools.partial(map_tensors, lambda it: widen(it) if is_real(it) else it)
        result = function(*wide(arguments), **wide(keywords))
        return convert(result, result_type(*given)) if given else result

    return widened


def is_real(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and dtypes.is_float(value.dtype)


def float_type(x: Tensor) -> DType:
    """The type of a result that is real even where `x` is not."""
    return x.dtype if dtypes.is_float(tensor("the input", x).dtype) else dtypes.FLOAT32


def elementwise(name: str, *operands: Operand) -> Tensor:
    """Promotes and broadcasts as PyTorch does. A condition comes first and stays as it is."""
    function = pointwise.FUNCTIONS[name]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    conditions, values = operands[: function.conditions], operands[function.conditions :]
    dtype = result_type(*values)
    if name != "where" and (narrow := [it for it in tensors if it.dtype in dtypes.FLOAT8]):
        raise Error(f"it takes no {narrow[0].dtype}: convert that with .to(dtype), or dequantize")
    if function.domain == "real" and not dtypes.is_float(dtype):
        dtype = dtypes.FLOAT32
    if function.domain == "bits" and dtypes.is_float(dtype):
        raise Error(f"needs integers or booleans, not {dtype}")
    if function.domain == "number" and dtype == dtypes.BOOL:
        raise Error("needs numbers, not booleans; convert them with .to(dtype)")

    # A Python number is not rounded to a 16-bit type: x * 1e5 must not overflow on its own.
    numbers = [value for value in values if not isinstance(value, Tensor)]
    inexact = dtypes.is_float(dtype) and any(
        isinstance(number, Expression) or as_element(number, dtype) != number for number in numbers
    )
    working = dtypes.FLOAT32 if inexact and not function.compares else dtype
    if dtype in _STORAGE_TYPES:
        working = dtypes.INT32 if dtype == dtypes.UINT8 else dtypes.FLOAT32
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


def reduce(x: Tensor, kind: str, axes: Sequence[int], *, pooling: Geometry | None = None) -> Tensor:
    """Drops `axes`. Sums and products of floats are formed in float32.

    Equal maxima share the gradient, except in the windows of a `pooling`: the first gets it all.
    """
    if not axes:
        return x
    if x.dtype == dtypes.UINT8:
        return convert(reduce(convert(x, dtypes.INT32), kind, axes, pooling=pooling), x.dtype)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    moved = view(x, transforms.Permute((*kept, *axes)))
    settings = {"combine": kind, "axes": len(axes), "pooling": pooling}
    return emit("reduce", [moved], moved.shape[: len(kept)], x.dtype, **settings)


def bin_sums(x: Tensor, counts: Shape) -> Tensor:
    """Cuts each of the last axes into so many equal bins, and sums the pixels each overlaps."""
    return emit("bin_sums", [x], (*x.shape[: -len(counts)], *counts), x.dtype, rank=len(counts))


def size_of(beside: Tensor, size: Size) -> Tensor | int:
    """A size as a value: an int64 scalar if it is open, which costs no launch."""
    return size if isinstance(size, int) else _open_size(beside, size)


def _open_size(beside: Tensor, size: Expression) -> Tensor:
    return beside.graph.add(Node("size", (), (), dtypes.INT64, {"size": size}))


def holds(beside: Tensor, condition: Condition) -> Tensor | bool:
    """A boolean scalar if the answer depends on the call."""
    if condition.always_holds or condition.never_holds:
        return condition.always_holds
    excess = splat(beside, condition.left - condition.right, (), dtypes.INT64)
    return elementwise("le" if condition.relation == "<=" else "eq", excess, 0)


def first_maximum(x: Tensor, axes: int, preferred: Tensor | None = None) -> Tensor:
    """The flat position of the first largest element within the last `axes` axes, as int64.

    An element that is not `preferred` loses every tie, and must not be the only maximum.
    """
    trailing, reduced = x.shape[x.ndim - axes :], range(x.ndim - axes, x.ndim)
    count = min(volume(trailing), MAX_ELEMENTS)
    if is_real(x) and lowest(product(trailing)) <= _LOW_WORD < count:  # a bound must not cost speed
        complaint = "along open axes, the place of a maximum counts in 32 bits"
        require_at_most(x, product(trailing), count := _LOW_WORD, complaint)
    flat = iota(x, product(trailing), dtypes.INT64)
    # `count` is only a bound, but all that it has to do is to keep priorities positive.
    priority = count - view(flat, transforms.Unmerge(0, trailing))
    if preferred is not None:
        priority = elementwise("where", preferred, priority, 0)
    rank = (
        emit("elementwise", [widen(x)], x.shape, dtypes.INT32, function="ordinal")
        if is_real(x)
        else x
    )
    if not is_real(x) or count > _LOW_WORD:
        peak = view(reduce(rank, "max", reduced), *(transforms.Merge(it, 0) for it in reduced))
        return count - reduce(elementwise("where", rank == peak, priority, 0), "max", reduced)
    # One pass over value and position together. Comparing with a maximum found earlier would
    # fail where a kernel computes x again, and rounds it differently.
    if x.dtype.itemsize == 2 and count <= _SPARE_BITS:
        keys = (rank & ~_SPARE_BITS) | convert(priority, dtypes.INT32)
        return count - convert(reduce(keys, "max", reduced) & _SPARE_BITS, dtypes.INT64)
    keys = elementwise("shift_left", convert(rank, dtypes.INT64), 32) | priority
    return count - (reduce(keys, "max", reduced) & _LOW_WORD)


def gather_rows(source: Tensor, rows: Tensor, fill: float = math.nan) -> Tensor:
    """(B, V, D) at rows (B, N) gives (B, N, D). A row out of range is `fill`, or 0 in integers."""
    shape, fill = (*rows.shape, source.shape[2]), float(fill if is_real(source) else 0)
    return emit("gather", [source, rows], shape, source.dtype, fill=fill)


def move_rows(source: Tensor, rows: Tensor, inverse: Tensor) -> Tensor:
    """A gather that takes no row twice, and fills with zeros. `inverse` says where each went."""
    shape = (*rows.shape, source.shape[2])
    return emit("gather", [source, rows, inverse], shape, source.dtype, fill=0.0)


def stored(x: Tensor) -> Tensor:
    """`x`, the same to the last bit for all its readers.

    Kernels that each compute a float again may round it differently, which a rank or a floor would
    magnify. A gather reads its source from memory.
    """
    same = splat(x, 0, (1, 1), dtypes.INT32)
    whole = move_rows(view(x, transforms.Merge(0, x.ndim))[None, None], same, same)
    return view(whole[0, 0], transforms.Unmerge(0, x.shape))


def sort_words(words: Tensor, bits: range) -> Tensor:
    """Each row of (B, N) int64 `words`, stably ascending in `bits`, above which they are zero."""
    return emit("sort", [words], words.shape, words.dtype, bits=bits)


def scatter_rows(values: Tensor, rows: Tensor, count: Size, combine: str = "sum") -> Tensor:
    """Combines (B, N, D) at rows (B, N) of (B, count, D). Skips a row out of range.

    A result without any term is the neutral element.
    """
    if values.dtype == dtypes.BOOL:
        as_extreme = "max" if combine in ("sum", "max") else "min"
        extreme = scatter_rows(convert(values, dtypes.INT32), rows, count, as_extreme)
        return extreme > 0
    if min(bound(rows.shape[1]), bound(count)) > FEW_ROWS:
        complaint = "a scatter takes under 2**31 indices, into under 2**32 places"
        require_at_most(rows, rows.shape[1], MAX_SORTED_TERMS, complaint)
        require_at_most(rows, count, MAX_SORTED_ROWS, complaint)
    shape = (rows.shape[0], count, values.shape[2])
    return emit("scatter", [values, rows], shape, values.dtype, kind=combine)


def last_writers(rows: Tensor, count: Size) -> Tensor:
    """(B, count): the last position in rows (B, N) that names each row, or a negative number."""
    numbers = expand(iota(rows, rows.shape[1]), rows.shape)[..., None]
    shape = (rows.shape[0], count, 1)
    return emit("scatter", [numbers, rows], shape, numbers.dtype, kind="max")[..., 0]


def product_type(first: Tensor, second: Tensor) -> DType:
    """The result type of a convolution or a matrix product."""
    if tensor("the input", first).dtype != tensor("the second operand", second).dtype:
        raise Error(
            f"the operands are {first.dtype} and {second.dtype}; give them one type with .to(dtype)"
        )
    if first.dtype in dtypes.FLOAT8:
        return dtypes.FLOAT32
    if first.dtype != dtypes.INT8 and not dtypes.is_float(first.dtype):
        raise Error(f"needs float32, float16, bfloat16 or int8 operands, not {first.dtype}")
    return dtypes.INT32 if first.dtype == dtypes.INT8 else first.dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(sizes) - {1}
        # `expand` makes it a condition that the others agree.
        chosen = plainest(*distinct or [1])
        if any(Condition(size, "==", chosen).never_holds for size in distinct):
            raise Error(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(chosen)
    return tuple(result)


def widest(*types: DType) -> DType:
    return functools.reduce(_promote, types)


def result_type(*operands: Operand) -> DType:
    """PyTorch's rule: a number or a 0-D tensor counts only if it is of a higher category."""
    tiers: list[list[DType]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Tensor):
            tiers[operand.ndim == 0].append(operand.dtype)
        elif isinstance(operand, Expression):
            tiers[2].append(dtypes.INT64)
        elif isinstance(operand, int | float):
            kinds = {bool: dtypes.BOOL, int: dtypes.INT64}
            tiers[2].append(kinds.get(type(operand), dtypes.FLOAT32))
        else:
            raise Error(f"expected a tensor or a number, not {operand!r:.60}")
    return max((widest(*tier) for tier in tiers if tier), key=_category)


def _promote(first: DType, second: DType) -> DType:
    if {first, second} == {dtypes.FLOAT16, dtypes.BFLOAT16}:
        return dtypes.FLOAT32
    if {first, second} == {dtypes.INT8, dtypes.UINT8}:
        return dtypes.INT32
    if first != second and {first, second} <= {*dtypes.FLOAT8}:
        return dtypes.FLOAT32
    return max(first, second, key=lambda dtype: (_category(dtype), dtype.itemsize))


def _category(dtype: DType) -> int:
    return 2 if dtypes.is_float(dtype) or dtype in dtypes.FLOAT8 else int(dtype != dtypes.BOOL)
