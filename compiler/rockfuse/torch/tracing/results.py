"""Gives traced results the types, strides and storage that eager gives them.

PyTorch's decompositions promise only values, and its fake tensors now and then lie otherwise than
real ones. Eager's own kernel has the last word, so where layouts are mixed it is run once.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from rockfuse.torch import aten, fakes

Rule = Callable[..., Any]

# These are costly, and like batch norm on a GPU would start a vendor's library.
_PRODUCTS = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"}
_PRODUCTS |= {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}

# Nobody sees the strides of a rule's inner steps.
_within_rule = ContextVar("within_rule", default=False)


def as_in_eager(op: Any, rule: Rule | None, /, *arguments: Any, **keywords: Any) -> Any:
    """A decomposition: by `rule`, or without one the op itself. NotImplemented keeps the op."""
    aliases = aten.is_view(op) or any(result.alias_info for result in op._schema.returns)
    if aliases or _within_rule.get():
        return rule(*arguments, **keywords) if rule else NotImplemented
    if fakes.counts(op, arguments, keywords):  # each trace of it would make a new symbol
        return NotImplemented
    operands = fakes.tensors_in((arguments, keywords))
    if rule is None and all(map(_is_row_major, operands)):
        return NotImplemented
    with disable_proxy_modes_tracing():
        traced = op(*arguments, **keywords)
    if _stays_whole(op, operands, fakes.tensors_in(traced)):
        return NotImplemented
    expected = traced
    if not all(map(_is_row_major, [*operands, *fakes.tensors_in(traced)])):
        expected = _in_eager(op, arguments, keywords, traced)
    if rule is None and all(map(_lies_alike, tree_leaves(traced), tree_leaves(expected))):
        return NotImplemented

    token = _within_rule.set(True)
    try:
        results = (rule or op)(*arguments, **keywords)
        taken = {StorageWeakRef(operand.untyped_storage()) for operand in operands}
        if not isinstance(results, tuple | list):
            return _like(results, expected, taken)
        parts = [_like(*pair, taken) for pair in zip(results, expected, strict=True)]
        return parts if isinstance(results, list) else tuple(parts)
    finally:
        _within_rule.reset(token)


def _is_row_major(fake: torch.Tensor) -> bool:
    with disable_proxy_modes_tracing():  # or comparing open sizes would add nodes to the graph
        return fake.layout == torch.strided and fakes.lies_as(fake, range(fake.ndim))


def _stays_whole(op: Any, operands: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
    """Where PyTorch would run the parts, its own kernel is faster, and rounds as eager does."""
    if not results:
        return False
    if aten.name_of(op) in ("linspace", "logspace") and not results[0].is_floating_point():
        return True  # the rule cuts each value to an integer, and the kernel cuts the two ends
    tensors = [*(operand for operand in operands if operand.ndim), results[0]]
    return results[0].dtype == torch.uint8 or not all(map(fakes.is_supported, tensors))


def _in_eager(op: Any, arguments: Any, keywords: Any, traced: Any) -> Any:
    """The op's results for made-up operands of the traced sizes; `traced` if it cannot be run."""
    name, operands = aten.name_of(op), fakes.tensors_in((arguments, keywords))
    is_costly = name in _PRODUCTS or ("batch_norm" in name and operands[0].is_cuda)
    if is_costly or torch.Tag.nondeterministic_seeded in op.tags:
        return traced
    # An integer may be an index, which zero always is, or a divisor.
    fill = int(torch.Tag.pointwise in op.tags or name == "floor_divide")

    def made_up(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            (value,) = fakes.hints([value])
            return value.node.hint if isinstance(value, fakes.SYMBOLIC) else value
        sizes, strides = fakes.hints(value.shape), fakes.hints(value.stride())
        real = torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.fake_device)
        return real.fill_(fill)

    try:
        with _disable_current_modes(), no_python_dispatcher():
            return op(*tree_map(made_up, arguments), **tree_map(made_up, keywords))
    except (RuntimeError, TypeError, IndexError):  # such as sizes that depend on the data
        return traced


def _lies_alike(result: Any, expected: Any) -> bool:
    """Also where the two cannot be compared."""
    if not isinstance(result, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return True
    sizes = fakes.hints(result.shape)
    if None in sizes or sizes != fakes.hints(expected.shape):
        return True
    own, wanted = fakes.dense_layout(result), fakes.dense_layout(expected)
    return wanted is None or (own is not None and own.matches(wanted, sizes))


def _like(result: Any, expected: Any, taken: set[StorageWeakRef]) -> Any:
    """`result` with the type and strides of `expected`, alone in a storage that is not `taken`."""
    if not isinstance(result, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return result
    sizes = fakes.hints(result.shape)
    if None in sizes or sizes != fakes.hints(expected.shape):
        return result
    result, layout = result.to(expected.dtype), fakes.dense_layout(expected)
    alone = fakes.fills_storage(result) and StorageWeakRef(result.untyped_storage()) not in taken
    if layout is not None and not (alone and _lies_alike(result, expected)):
        stored = result.permute(layout.order).clone(memory_format=torch.contiguous_format)
        result = stored.permute([layout.order.index(axis) for axis in range(result.ndim)])
    taken.add(StorageWeakRef(result.untyped_storage()))
    return result
