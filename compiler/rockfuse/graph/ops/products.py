"""Matrix products."""

from __future__ import annotations

from rockfuse.graph.operation import operation, tensor
from rockfuse.graph.primitives import broadcast_shapes, convert, emit, expand, product_type, view
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Symbol, bounds, volume
from rockfuse_dialects.transforms import Merge, Pad, Slice, Unmerge
from rockfuse_runtime import Error
from rockfuse_runtime.settings import check_fp16_alt


def gemm(a: Tensor, b: Tensor, fp16_alt: int, *, backward: bool = False) -> Tensor:
    """(G, M, K) times (G, N, K) gives (G, M, N)."""
    shape, alt = (*a.shape[:2], b.shape[1]), check_fp16_alt(fp16_alt)
    return emit("gemm", [a, b], shape, product_type(a, b), fp16_alt=alt, backward=backward)


@operation
def matmul(input: Tensor, other: Tensor, *, fp16_alt: int = -1) -> Tensor:
    product_type(input, other)
    if not input.ndim or not other.ndim or input.shape[-1] != other.shape[-min(other.ndim, 2)]:
        raise Error(f"cannot multiply shapes {input.shape} and {other.shape}")
    if other.ndim == 1:
        return matmul(input, other[:, None], fp16_alt=fp16_alt).squeeze(-1)
    if input.ndim == 1:
        return matmul(input[None], other, fp16_alt=fp16_alt).squeeze(-2)
    a, b = input, other.transpose(-1, -2)
    if b.ndim == 2:  # one tall product uses tiles better than many short ones
        rows = a.shape[:-1]
        c = gemm(_flatten_front(a, len(rows))[None], b[None], fp16_alt)[0]
        return _unflatten_front(c, rows)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (_flatten_front(expand(it, batch + it.shape[-2:]), len(batch)) for it in (a, b))
    return _unflatten_front(gemm(a, b, fp16_alt), batch)


def _flatten_front(x: Tensor, count: int) -> Tensor:
    """Merges the first axes. A symbolic size behind the first is filled up to its bound."""
    return view(x, *(Pad(axis, 0, 0) for axis in range(1, count)), Merge(0, count))


def _unflatten_front(x: Tensor, sizes: tuple[int | Symbol, ...]) -> Tensor:
    filled = (sizes[0], *bounds(sizes[1:]))
    trims = [Slice(axis, 0, size) for axis, size in enumerate(sizes) if volume(sizes)]
    return view(x, Unmerge(0, filled), *trims)


@operation
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, fp16_alt: int = -1
) -> Tensor:
    product_type(input, weight)
    if weight.ndim not in (1, 2) or input.shape[-1:] != weight.shape[-1:]:
        raise Error(
            f"input {input.shape} and weight {weight.shape} do not fit: "
            "weight must be (out_features, in_features)"
        )
    y = matmul(input, weight.T, fp16_alt=fp16_alt)
    if bias is None:
        return y
    if tensor("bias", bias).shape not in (weight.shape[:-1], (1,), ()):
        raise Error(
            f"bias has shape {bias.shape}, but weight {weight.shape} needs {weight.shape[:-1]}"
        )
    return y + convert(bias, y.dtype)
