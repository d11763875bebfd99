"""Matrix products."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from rockfuse.graph.operation import axis_of, operation, tensor
from rockfuse.graph.ops.arithmetic import add, mul
from rockfuse.graph.ops.shapes import flatten_front, stack, unflatten_front
from rockfuse.graph.primitives import (
    agree,
    agree_along,
    broadcast_shapes,
    convert,
    emit,
    expand,
    plainest,
    product_type,
    result_type,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import typical
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.settings import check_fp16_alt


def gemm(a: Tensor, b: Tensor, fp16_alt: int, *, backward: bool = False) -> Tensor:
    """(G, M, K) times (G, N, K) gives (G, M, N)."""
    shape, alt = (*a.shape[:2], b.shape[1]), check_fp16_alt(fp16_alt)
    return emit("gemm", [a, b], shape, product_type(a, b), fp16_alt=alt, backward=backward)


def _paired(
    a: Tensor, b: Tensor, axes: Iterable[tuple[int, int]], complaint: str
) -> tuple[Tensor, Tensor]:
    """The operands, with one size for each pair of an axis of `a` and an axis of `b`."""
    for left, right in axes:
        size = plainest(a.shape[left], b.shape[right])
        a, b = agree_along(a, {left: size}, complaint), agree_along(b, {right: size}, complaint)
    return a, b


@operation
def matmul(input: Tensor, other: Tensor, *, fp16_alt: int = -1) -> Tensor:
    product_type(input, other)
    complaint = f"cannot multiply shapes {input.shape} and {other.shape}"
    if not input.ndim or not other.ndim:
        raise Error(complaint)
    input, other = _paired(input, other, [(-1, -min(other.ndim, 2))], complaint)
    if other.ndim == 1:
        return matmul(input, other[:, None], fp16_alt=fp16_alt).squeeze(-1)
    if input.ndim == 1:
        return matmul(input[None], other, fp16_alt=fp16_alt).squeeze(-2)
    a, b = input, other.transpose(-1, -2)
    if b.ndim == 2:  # one tall product uses tiles better than many short ones
        rows = a.shape[:-1]
        c = gemm(flatten_front(a, len(rows))[None], b[None], fp16_alt)[0]
        return unflatten_front(c, rows)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (flatten_front(expand(it, batch + it.shape[-2:]), len(batch)) for it in (a, b))
    return unflatten_front(gemm(a, b, fp16_alt), batch)


@operation
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, fp16_alt: int = -1
) -> Tensor:
    product_type(input, weight)
    complaint = (
        f"input {input.shape} and weight {weight.shape} do not fit: "
        "weight must be (out_features, in_features)"
    )
    if weight.ndim not in (1, 2) or not input.ndim:
        raise Error(complaint)
    input, weight = _paired(input, weight, [(-1, -1)], complaint)
    y = matmul(input, weight.T, fp16_alt=fp16_alt)
    if bias is None:
        return y
    return y + convert(tensor("bias", bias), y.dtype)


def _ranked(first: Tensor, second: Tensor, *ranks: int) -> Tensor:
    """The product of operands that must have these ranks, and equal batches."""
    product_type(first, second)
    complaint = (
        f"needs operands with {ranks[0]} and {ranks[1]} axes, and no broadcasting, "
        f"but their shapes are {first.shape} and {second.shape}"
    )
    if (first.ndim, second.ndim) != ranks:
        raise Error(complaint)
    return matmul(*_paired(first, second, [(0, 0)] * (first.ndim == 3), complaint))


def _added(x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With a beta of 0, `x` is not read: its NaNs do not spread."""
    x, scaled = (
        expand(tensor("the input", x), product.shape),
        product if alpha == 1 else product * alpha,
    )
    return add(scaled, x, alpha=beta) if beta else scaled


@operation
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _ranked(input, mat2, 2, 2)


@operation
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return _ranked(input, vec, 2, 1)


@operation
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _ranked(input, mat2, 3, 3)


@operation
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    complaint = f"needs two vectors of one length, not {input.shape} and {tensor.shape}"
    if (input.ndim, tensor.ndim) != (1, 1):
        raise Error(complaint)
    products = mul(*_paired(input, tensor, [(0, 0)], complaint))
    return convert(products.sum(), products.dtype)


@operation
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if (input.ndim, vec2.ndim) != (1, 1):
        raise Error(f"needs two vectors, not shapes {input.shape} and {vec2.shape}")
    return input[:, None] * vec2


@operation
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _added(input, mm(mat1, mat2), beta, alpha)


@operation
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(input, mv(mat, vec), beta, alpha)


@operation
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if result_type(input, vec1, vec2) == dtypes.BOOL:
        beta, alpha = bool(beta), bool(alpha)
    return _added(input, outer(vec1, vec2), beta, alpha)


@operation
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _added(input, bmm(batch1, batch2), beta, alpha)


@operation
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    bmm(batch1, batch2)  # checks the shapes
    return _added(input, tensordot(batch1, batch2, ([0, 2], [0, 1])), beta, alpha)


@operation
def chain_matmul(*matrices: Tensor) -> Tensor:
    """Multiplies in the order that takes the least work."""
    sizes = [typical(matrix.shape[0]) for matrix in matrices] + [typical(matrices[-1].shape[-1])]

    @functools.cache
    def plan(first: int, stop: int) -> tuple[int, int]:
        """The work for `matrices[first:stop]`, and where to cut it."""
        costs = (
            (
                plan(first, cut)[0] + plan(cut, stop)[0] + sizes[first] * sizes[cut] * sizes[stop],
                cut,
            )
            for cut in range(first + 1, stop)
        )
        return min(costs, default=(0, first))

    def multiply(first: int, stop: int) -> Tensor:
        cut = plan(first, stop)[1]
        return mm(multiply(first, cut), multiply(cut, stop)) if cut > first else matrices[first]

    return multiply(0, len(matrices))


@operation
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    if len(pairs) != 2 or not all(isinstance(own, Sequence) for own in pairs):
        raise Error(f"dims must be a number, or a list of axes for each operand, not {dims}")
    left, right = (
        [axis_of(it, x.ndim) for it in own] for own, x in zip(pairs, (a, b), strict=True)
    )
    complaint = f"dims {dims} do not pair equal sizes of {a.shape} and {b.shape}"
    if len(left) != len(right):
        raise Error(complaint)
    a, b = _paired(a, b, zip(left, right, strict=True), complaint)
    a, b = (
        flatten_front(x.permute(*own, *(it for it in range(x.ndim) if it not in own)), len(own))
        for x, own in ((a, left), (b, right))
    )
    rows, columns = (
        a.permute(*range(1, a.ndim), 0),
        flatten_front(b.permute(*range(1, b.ndim), 0), b.ndim - 1),
    )
    c = matmul(rows, columns.T)
    c = unflatten_front(c.permute(-1, *range(c.ndim - 1)), b.shape[1:])
    return c.permute(*range(b.ndim - 1, c.ndim), *range(b.ndim - 1))


@operation
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    complaint = f"weight {weight.shape} does not fit inputs {input1.shape} and {input2.shape}"
    weight = agree(weight, weight.shape[:1] + input1.shape[-1:] + input2.shape[-1:], complaint)
    y = (tensordot(input1, weight, ([-1], [1])) * input2[..., None, :]).sum(-1)
    return y if bias is None else y + bias


@operation
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    shape = broadcast_shapes(input.shape, other.shape)
    complaint = f"needs an axis of size 3, but the shape is {shape} and dim is {dim}"
    if dim is None and 3 not in shape:
        raise Error(complaint)
    dim = shape.index(3) if dim is None else axis_of(dim, len(shape))
    a, b = (agree_along(expand(x, shape), {dim: 3}, complaint).unbind(dim) for x in (input, other))
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], dim)
