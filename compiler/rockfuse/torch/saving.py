"""What the forward pass saves for the backward pass, and in which layout."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.utils.checkpoint import CheckpointPolicy

from rockfuse.torch import aten, conversion, fakes, placement

_aten = torch.ops.aten
_PADS = re.compile(r"(reflection|replication)_pad\dd|constant_pad_nd")
_NEAREST = re.compile(r"_?upsample_nearest(_exact)?\dd")


def recompute_views(joint: fx.Graph) -> None:
    """A convolution reads pads and repeats as views, so what lies under them is saved instead."""
    for node in joint.find_nodes(op="call_function", target=_aten.convolution_backward.default):
        chain, x = [], node.args[1]
        while x.target == _aten._to_copy.default or _is_our_view(x):
            chain.append(x)
            x = x.args[0]
        while chain and not _is_our_view(chain[-1]):
            chain.pop()
        for link in chain:
            link.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            link.meta.setdefault("ac_graph_id", 0)


def _is_our_view(node: fx.Node) -> bool:
    if not aten.has(node.target):
        return False
    name = aten.name_of(node.target)
    if not (_PADS.fullmatch(name) or _NEAREST.fullmatch(name)) or conversion.obstacle(node):
        return False
    sizes = zip(_hinted_shape(node), _hinted_shape(node.args[0]), strict=True)
    return bool(_PADS.fullmatch(name)) or all(old and new % old == 0 for new, old in sizes)


def save_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """Programs hold a convolution's activations with their channels innermost, whatever eager does.

    Only the backward pass sees what is saved, so that can stay as it lies. The first `results`
    outputs are the user's.
    """
    convolutions = forward.graph.find_nodes(op="call_function", target=_aten.convolution.default)
    activations = {_hinted_shape(it) for node in convolutions for it in (node, node.args[0])}
    end = forward.graph.output_node()
    outputs = list(end.args[0])
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for number, saved in enumerate(outputs[results:], results):
        if saved.name not in inputs or not isinstance(fake := saved.meta["val"], torch.Tensor):
            continue
        order = (0, *range(2, fake.ndim), 1)
        if _hinted_shape(saved) not in activations or fakes.lies_as(fake, order):
            continue
        base = _base_of(saved)
        is_ours = base.op == "call_function" and not conversion.obstacle(base)
        is_shown = any(isinstance(it, fx.Node) and _base_of(it) is base for it in outputs[:results])
        if is_ours and not is_shown and fakes.lies_as(fake, range(fake.ndim)):
            with forward.graph.inserting_before(end):
                outputs[number] = _permuted_copy(saved, order)
            _restore(inputs[saved.name], outputs[number].meta["val"])
    end.args = (tuple(outputs),)
    forward.recompile()
    backward.recompile()


def _restore(given: fx.Node, channels_last: torch.Tensor) -> None:
    """Its readers get what they were traced with. In a program, that costs nothing."""
    users, rank = sorted(given.users), channels_last.ndim
    given.meta = {"val": channels_last}
    if users:
        with given.graph.inserting_before(users[0]):
            restored = _permuted_copy(given, (0, rank - 1, *range(1, rank - 1)))
        for user in users:
            user.replace_input_with(given, restored)


def _permuted_copy(x: fx.Node, order: Sequence[int]) -> fx.Node:
    permuted = _call(_aten.permute.default, x, list(order))
    return _call(_aten.clone.default, permuted, memory_format=torch.contiguous_format)


def _call(op: Any, x: fx.Node, *arguments: Any, **keywords: Any) -> fx.Node:
    node = x.graph.call_function(op, (x, *arguments), keywords)
    with detect_fake_mode([x.meta["val"]]):
        node.meta["val"] = op(x.meta["val"], *arguments, **keywords)
    return node


def _base_of(node: fx.Node) -> fx.Node:
    while node.op == "call_function" and placement.is_view(node):
        node = node.args[0]
    return node


def _hinted_shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(fakes.hints(node.meta["val"].shape))
