"""Rules that bring each of PyTorch's attention ops, and its backward op, to ours.

They differ in what they save. Each gets the log-sum-exp that its own kernel gives, and the slot for
its random state holds our seed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import DispatchKey

from rockfuse.torch import attention as ours
from rockfuse.torch import fakes

_aten = torch.ops.aten
_MATH = _aten._scaled_dot_product_attention_math.default
# (batch, length, heads, width), which is how the efficient kernel's output lies.
_BY_TOKEN = (0, 2, 1, 3)
# On NVIDIA, it pads its log-sum-exp to a multiple of this.
_EFFICIENT_BLOCK = 32
# Odd, and unrelated to the step from key to key.
_ROW_STEP = 0x2C1B3C6D


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    *,
    diagonal: Any = 0,
    order: Any = None,
    if_masked: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, which is `if_masked` for a row without keys, and the seed."""
    seed = _draw(query) if dropout else query.new_zeros((), dtype=torch.int64)
    settings = (*_dropout(query, seed, dropout), causal, diagonal, scale, True)
    y, logsumexp, _ = ours.attention(query, key, value, mask, *settings, order or _order_of(query))
    logsumexp = logsumexp.masked_fill(logsumexp == -math.inf, if_masked).squeeze(-1)
    return y * 0 if dropout == 1 else y, logsumexp, seed


def _backward(
    saved: tuple[Tensor, ...],
    mask: Tensor | None,
    seed: Any,
    dropout: float,
    causal: bool,
    scale: float | None,
    *,
    diagonal: Any = 0,
    of_mask: bool = False,
) -> tuple[Tensor, ...]:
    dy, query, key, value, y, logsumexp = saved
    rows = logsumexp.flatten(2).narrow(2, 0, query.shape[2]).unsqueeze(-1)
    settings = (*_dropout(query, seed, dropout), causal, diagonal, scale, True, of_mask)
    dy = dy * 0 if dropout == 1 else dy
    return tuple(ours.attention_backward(dy, y, rows, None, query, key, value, mask, *settings))


def _draw(beside: Tensor) -> Tensor:
    halves = (torch.rand(2, dtype=torch.float32, device=beside.device) * 2**16).long()
    return halves[0] * 2**16 + halves[1]


def _dropout(query: Tensor, seed: Tensor, dropout: float) -> tuple[Tensor | None, float]:
    """Each row's seed, and the rate. One of 1 is left to the caller."""
    if dropout in (0, 1):
        return None, 0.0
    rows = torch.arange(math.prod(query.shape[:-1]), device=query.device)
    return (rows * _ROW_STEP + seed).int().view(*query.shape[:-1], 1), dropout


def _order_of(query: Tensor) -> list[int]:
    strides = fakes.hints(query.stride())
    if None in strides or 0 in strides:
        return list(range(query.ndim))
    return [*sorted(range(query.ndim - 1), key=lambda axis: -strides[axis]), query.ndim - 1]


def _for_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p:  # which PyTorch refuses
        return NotImplemented
    return _forward(query, key, value, attn_mask, 0.0, is_causal, scale)[:2]


def _for_cpu_backward(
    *arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None
) -> Any:
    dropout_p, is_causal = arguments[6:]
    if dropout_p:
        return NotImplemented
    return _backward(arguments[:6], attn_mask, None, 0.0, is_causal, scale)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    """Its causal mask lets the last query see the last key."""
    if return_debug_mask:
        return NotImplemented
    queries, keys = query.shape[2], key.shape[2]
    y, logsumexp, seed = _forward(
        query,
        key,
        value,
        None,
        dropout_p,
        is_causal,
        scale,
        diagonal=keys - queries,
        if_masked=math.inf,
    )
    return y, logsumexp, None, None, queries, keys, seed, torch.zeros_like(seed), query.new_empty(0)


def _flash_backward(*arguments: Any, scale: float | None = None) -> Any:
    query, key, (dropout_p, is_causal, seed) = *arguments[1:3], arguments[10:13]
    diagonal = key.shape[2] - query.shape[2]
    return _backward(arguments[:6], None, seed, dropout_p, is_causal, scale, diagonal=diagonal)


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    y, logsumexp, seed = _forward(
        query, key, value, attn_bias, dropout_p, is_causal, scale, order=_BY_TOKEN
    )
    if not compute_log_sumexp:
        logsumexp = logsumexp.new_empty((*query.shape[:2], 0))
    elif not torch.version.hip:
        queries = query.shape[2]
        padded = (queries + _EFFICIENT_BLOCK - 1) // _EFFICIENT_BLOCK * _EFFICIENT_BLOCK
        logsumexp = torch.constant_pad_nd(logsumexp, (0, padded - queries), math.inf)
    return y, logsumexp, seed, torch.zeros_like(seed)


def _efficient_backward(*arguments: Any, scale: float | None = None) -> Any:
    bias, y, logsumexp, seed, _, dropout_p, wanted, *causal = arguments[4:]
    saved, of_mask = (*arguments[:4], y, logsumexp), bias is not None and wanted[3]
    found = _backward(saved, bias, seed, dropout_p, any(causal), scale, of_mask=of_mask)
    return *found[:3], found[3].sum_to_size(bias.shape) if of_mask else None


def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    y, logsumexp, seed = _forward(
        query, key, value, attn_bias, dropout_p, is_causal, scale, if_masked=-math.inf
    )
    lengths = query.shape[2], key.shape[2]
    return y, logsumexp.unsqueeze(-1), None, None, *lengths, seed, torch.zeros_like(seed), None


def _cudnn_backward(*arguments: Any, scale: float | None = None) -> Any:
    (seed, _, bias), (dropout_p, is_causal) = arguments[6:9], arguments[13:]
    return _backward(arguments[:6], bias, seed, dropout_p, is_causal, scale)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    safe: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and the weights, with a gradient. Heads are grouped, and other axes broadcast."""
    shared = torch.broadcast_shapes(key.shape[:-2], value.shape[:-2], (1,))
    front = torch.broadcast_shapes(query.shape[:-2], (*shared[:-1], 1))
    rank = max(query.ndim, key.ndim, value.ndim)
    query = query.expand(*front, *query.shape[-2:])
    key, value = (x.expand(*front[:-1], shared[-1], *x.shape[-2:]) for x in (key, value))
    mask = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
    seeds, rate = _dropout(query, _draw(query) if dropout else query, dropout)
    y = ours.attention(
        query, key, value, mask, seeds, rate, causal, 0, scale, safe, range(query.ndim)
    )[0]
    # Unless someone reads them, these leave the graph.
    weights = ours.softmax(ours.scores_of(query, key, mask, causal, 0, scale))[0]
    results = y, ours.dropped(weights, seeds, rate).to(y.dtype)
    y, weights = (x * 0 if dropout == 1 else x for x in results)
    return (y, weights) if rank > 2 else (y.squeeze(0), weights.squeeze(0))


def _math(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    given = (query, key, value, attn_mask, dropout_p, is_causal, dropout_mask)
    is_plain = all(fakes.is_supported(x) and not x.is_nested for x in given[:3])
    # This op adds a boolean mask as it is, and refuses a mask beside a causal one.
    odd_mask = attn_mask is not None and (is_causal or not attn_mask.is_floating_point())
    if odd_mask or dropout_mask is not None or not is_plain or not query.is_floating_point():
        key_of_op = DispatchKey.CompositeImplicitAutograd
        return _MATH._op_dk(key_of_op, *given, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    elif not enable_gqa:
        front = torch.broadcast_shapes(*(x.shape[:-2] for x in given[:3]))
        query = query.expand(*front, *query.shape[-2:])
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale)


@contextmanager
def math_kept_whole() -> Iterator[None]:
    """PyTorch breaks this op down ahead of autograd, where no table of decompositions reaches."""
    keys = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
    _MATH._dispatch_cache.clear()
    try:
        with patch.dict(_MATH.py_kernels, dict.fromkeys(keys, _math)):
            yield
    finally:
        _MATH._dispatch_cache.clear()


_BY_NAME: dict[str, Callable[..., Any]] = {
    "flash_attention_for_cpu": _for_cpu,
    "flash_attention_for_cpu_backward": _for_cpu_backward,
    "flash_attention": _flash,
    "flash_attention_backward": _flash_backward,
    "efficient_attention": _efficient,
    "efficient_attention_backward": _efficient_backward,
    "cudnn_attention": _cudnn,
    "cudnn_attention_backward": _cudnn_backward,
}
RULES = {getattr(_aten, f"_scaled_dot_product_{name}").default: it for name, it in _BY_NAME.items()}
