"""The upsample ops, with the pixels that PyTorch's eager kernels pick."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from rockfuse.graph.ops.resampling import resize
from rockfuse.graph.primitives import is_real, splat
from rockfuse.graph.tensor import Tensor
from rockfuse.torch import fakes
from rockfuse.torch.aten.windows import gradient
from rockfuse_dialects.sizes import Shape
from rockfuse_runtime import Error

_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
}
_DECOMPOSING = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


@contextmanager
def kept_whole() -> Iterator[None]:
    """While PyTorch traces, it swaps these ops for Python kernels that pick other pixels.

    No table of decompositions reaches those, so they are set aside, as `torch.export` does.
    """
    with ExitStack() as stack:
        for name in _MODES:
            forward = getattr(torch.ops.aten, name)
            backward = getattr(torch.ops.aten, f"{name}_backward").default
            for op in (forward.default, forward.vec, backward):
                stack.callback(op._dispatch_cache.clear)
                stack.enter_context(patch.dict(op.py_kernels))
                op._dispatch_cache.clear()
            for key in _DECOMPOSING:
                forward.default.py_kernels.pop(key, None)
                forward.vec.py_kernels[key] = partial(_with_sizes, forward.default)
            # Most of the built-in ones cannot take open sizes.
            backward.py_kernels[DispatchKey.Meta] = partial(_empty_gradient, name)
        yield


def _with_sizes(op: Any, x: torch.Tensor, sizes: Any, *arguments: Any) -> torch.Tensor:
    *align_corners, scales = arguments
    return op(
        x, upsample_compute_output_size(x.shape, sizes, scales), *align_corners, *scales or ()
    )


def _empty_gradient(name: str, dy: torch.Tensor, _: Any, shape: Any, *__: Any) -> torch.Tensor:
    follows = name != "upsample_bicubic2d" and (dy.ndim == 4 or name == "upsample_trilinear3d")
    order = suggest_memory_format(dy) if follows else torch.contiguous_format
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=order)


def _resize(
    mode: str, on_gpu: bool, channels_last: bool | None, x: Tensor, sizes: Shape, *options: Any
) -> Tensor:
    nearest = mode.startswith("nearest")
    if not nearest and not is_real(x):
        raise Error(f"on {x.dtype}")
    align_corners, *given = (False, *options) if nearest else options
    scales = [scale if scale and scale > 0 else None for scale in given]
    scales += [None] * (len(sizes) - len(scales))
    if on_gpu:
        axes = zip(x.shape[2:], sizes, scales, strict=True)
        if any(length == size and scale not in (None, 1) for length, size, scale in axes):
            raise Error("with a scale that leaves a size as it is")  # each GPU kernel has its way
        channels_last = mode == "nearest-exact"
    return resize(x, sizes, mode, scales, align_corners, channels_last=channels_last)


def _forward(
    mode: str, fake: torch.Tensor, x: Tensor, sizes: Sequence[Any], *options: Any
) -> Tensor:
    """The CPU has a kernel for more than three channels that lie innermost."""
    innermost = fake.ndim > 3 and fakes.lies_as(fake, (0, *range(2, fake.ndim), 1))
    channels_last = True if innermost and x.shape[1] not in (1, 2, 3) else None
    return _resize(mode, not fake.is_cpu, channels_last, x, tuple(sizes), *options)


def _backward(
    mode: str, fake: torch.Tensor, dy: Tensor, _: Any, shape: Sequence[Any], *options: Any
) -> Tensor:
    """The CPU's kernels place the gradient as its channels-last kernel picks the pixels."""
    x = splat(dy, 0, tuple(shape), dy.dtype)
    return gradient(partial(_resize, mode, not fake.is_cpu, True), dy, x, dy.shape[2:], *options)


# Each takes the traced first operand before the op's arguments.
OPS: dict[str, Callable[..., Any]] = {
    **{name: partial(_forward, mode) for name, mode in _MODES.items()},
    **{f"{name}_backward": partial(_backward, mode) for name, mode in _MODES.items()},
}
