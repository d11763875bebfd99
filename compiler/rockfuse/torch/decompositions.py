"""How PyTorch breaks its ops down into those that we convert.

PyTorch's rules promise the first result's values, and no more. Each is wrapped so that its results
also have the types, strides and storage of the op's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.multiprocessing.reductions import StorageWeakRef

from rockfuse.torch import aten, fakes

Rule = Callable[..., Any]

# Not in PyTorch's core set, or in it but without a converter of ours.
_ALSO_DECOMPOSED = """_log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _softmax_backward_data _batch_norm_with_update
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward cudnn_batch_norm
    cudnn_batch_norm_backward miopen_batch_norm miopen_batch_norm_backward native_batch_norm
    native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward max_pool2d_backward reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d linalg_vector_norm"""

# Their rules lay the result out otherwise than eager does, and tracing believes the rules.
_KEPT_WHOLE = {"max_unpool2d", "max_unpool3d"}


@cache
def table() -> dict[Any, Rule]:
    ops = torch.ops.aten
    packets = (getattr(ops, name, None) for name in _ALSO_DECOMPOSED.split())
    rules = {**core_aten_decompositions(), **get_decompositions(list(filter(None, packets)))}
    # A forward op saves results for its backward op, so the two are decomposed together. PyTorch
    # has the forward rules alone, and that of attention gives weights in place of the log-sum-exp.
    rules |= {
        ops._scaled_dot_product_flash_attention_for_cpu.default: _attention,
        ops._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
        ops._weight_norm_interface.default: _weight_norm,
        ops._weight_norm_interface_backward.default: _weight_norm_backward,
    }
    return {
        op: rule if aten.is_view(op) else partial(_faithfully, op, rule)
        for op, rule in rules.items()
        if not aten.has(op) and aten.name_of(op) not in _KEPT_WHOLE
    }


def _faithfully(op: Any, rule: Rule, /, *arguments: Any, **keywords: Any) -> Any:
    if op._schema.is_mutable or any(result.alias_info for result in op._schema.returns):
        return rule(*arguments, **keywords)
    with disable_proxy_modes_tracing():
        expected = op(*arguments, **keywords)
    operands = fakes.tensors_in((arguments, keywords))
    if _stays_whole(operands, fakes.tensors_in(expected)):
        return NotImplemented
    results = rule(*arguments, **keywords)
    taken = {StorageWeakRef(operand.untyped_storage()) for operand in operands}
    if isinstance(results, tuple | list):
        parts = list(map(partial(_like, taken), results, expected))
        return parts if isinstance(results, list) else tuple(parts)
    return _like(taken, results, expected)


def _stays_whole(operands: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
    """Where PyTorch would run the parts, its own kernel is faster, and rounds as eager does."""
    tensors = [*(operand for operand in operands if operand.ndim), *results[:1]]
    return not all(map(fakes.is_supported, tensors)) or any(
        result.dtype == torch.uint8 for result in results[:1]
    )


def _like(taken: set[StorageWeakRef], result: Any, expected: Any) -> Any:
    """`result` with the type and strides of `expected`, alone in a storage that is not `taken`."""
    if not isinstance(result, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return result
    sizes = fakes.hints(result.shape)
    if None in sizes or sizes != fakes.hints(expected.shape):
        return result
    layout, own = fakes.dense_layout(expected), fakes.dense_layout(result)
    result, storage = result.to(expected.dtype), result.untyped_storage()
    fills = fakes.hints([storage.nbytes()]) == [math.prod(sizes) * result.itemsize]
    alone = fills and StorageWeakRef(storage) not in taken
    if layout is not None and not (alone and own and own.matches(layout, sizes)):
        stored = result.permute(layout.order).clone(memory_format=torch.contiguous_format)
        result = stored.permute([layout.order.index(axis) for axis in range(result.ndim)])
    taken.add(StorageWeakRef(result.untyped_storage()))
    return result


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """A row that is masked whole gives zeros, and a log-sum-exp of zero."""
    if dropout_p:
        return NotImplemented
    scores = _scores(query, key, is_causal, attn_mask, scale)
    peak = scores.amax(-1, keepdim=True)
    masked = peak == -math.inf
    peak = peak.masked_fill(masked, 0)
    powers = (scores - peak).exp()
    total = powers.sum(-1, keepdim=True).masked_fill(masked, 1)
    return powers @ _for_each_head(value, query) / total, (peak + total.log()).squeeze(-1)


def _attention_backward(
    dy: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    y: torch.Tensor,
    logsumexp: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p:
        return NotImplemented
    dy = dy.float()
    weights = (_scores(query, key, is_causal, attn_mask, scale) - logsumexp[..., None]).exp()
    d_weights = dy @ _for_each_head(value, query).mT
    d_scores = weights * (d_weights - (dy * y).sum(-1, keepdim=True)) * _scale(query, scale)
    d_key, d_value = (
        gradient.unflatten(1, (key.shape[1], -1)).sum(2)
        for gradient in (d_scores.mT @ query.float(), weights.mT @ dy)
    )
    return d_scores @ _for_each_head(key, query), d_key, d_value


def _scores(
    query: torch.Tensor,
    key: torch.Tensor,
    is_causal: bool,
    mask: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * _scale(query, scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    return scores if mask is None else scores + mask


def _scale(query: torch.Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _for_each_head(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """In float32. A group of the query's heads may share one head of keys and values."""
    group = query.shape[1] // shared.shape[1]
    return shared.float().unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2)


def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> Any:
    norms = _sum_beside(dim, v.float().square()).sqrt()
    return v * (g / norms), norms


def _weight_norm_backward(
    dw: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> Any:
    direction = v / norms.float()
    dg = _sum_beside(dim, dw * direction)
    return (dw - direction * dg) * (g / norms.float()), dg


def _sum_beside(dim: int, x: torch.Tensor) -> torch.Tensor:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    return x.sum(others, keepdim=True) if others else x
