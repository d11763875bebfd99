"""What the forward pass saves for the backward pass, and in which layout."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.torch import aten, conversion, fakes, placement
from rockfuse_dialects.transforms import Permute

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


def store_cheaply(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """Only the backward pass sees the outputs past the first `results`, so their form is ours."""
    _share_concats(forward, backward, results)
    _save_channels_last(forward, backward, results)
    forward.recompile()
    backward.recompile()


def _share_concats(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """What is a slice of a saved cat is not saved again, as a dense block's prefixes would be."""
    end = forward.graph.output_node()
    outputs = list(end.args[0])
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = [node for node in outputs[results:] if node.name in inputs and _has_sizes(node)]
    saved.sort(key=lambda node: -math.prod(_hinted_shape(node)))
    wholes: list[fx.Node] = []
    for node in saved:
        places = ((whole, place) for whole in wholes if (place := _place_in(whole, node)))
        if node.op == "call_function" and (found := next(places, None)):
            given, whole = inputs[node.name], inputs[found[0].name]
            _replace_input(
                given, node.meta["val"], partial(_call, _aten.slice.Tensor, whole, *found[1])
            )
            backward.graph.erase_node(given)
            del outputs[outputs.index(node, results)]
        elif _original(node).target == _aten.cat.default:
            wholes.append(node)
    end.args = (tuple(outputs),)
    forward.graph.eliminate_dead_code()


def _place_in(whole: fx.Node, node: fx.Node) -> tuple[int, int, int] | None:
    """The axis, start and end of a slice that equals the node, and is aligned for wide loads."""
    fake, axis = node.meta["val"], _axis_of(_original(whole))
    if fake.dtype != whole.meta["val"].dtype or not fakes.fills_storage(fake):
        return None
    parts, run = _parts(whole, axis), _parts(node, axis)
    if run[0] not in parts:
        return None
    first, lengths = parts.index(run[0]), [part.meta["val"].shape[axis] for part in parts]
    aligned = all(isinstance(n, int) and n * fake.itemsize % ACCESS_BYTES == 0 for n in lengths)
    if not aligned or parts[first : first + len(run)] != run:
        return None
    return axis, sum(lengths[:first]), sum(lengths[: first + len(run)])


def _parts(node: fx.Node, axis: int) -> list[fx.Node]:
    """What it joins along the axis, at any depth. Any other tensor is its own only part."""
    parts, pending = [], [node]
    while pending:
        node = _original(pending.pop())
        if node.target == _aten.cat.default and _axis_of(node) == axis and _joins_plainly(node):
            pending += reversed(node.args[0])
        else:
            parts.append(node)
    return parts


def _axis_of(cat: fx.Node) -> int:
    return (*cat.args, cat.kwargs.get("dim", 0))[1] % cat.meta["val"].ndim


def _joins_plainly(cat: fx.Node) -> bool:
    """A cat may also convert its parts, and skip empty vectors."""
    kinds = {(node.meta["val"].ndim, node.meta["val"].dtype) for node in (cat, *cat.args[0])}
    return len(kinds) == 1


def _original(node: fx.Node) -> fx.Node:
    while node.target in (_aten.clone.default, _aten.detach.default, _aten.alias.default):
        node = node.args[0]
    return node


def _save_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """Programs hold a convolution's activations channels last, whatever eager does."""
    convolutions = forward.graph.find_nodes(op="call_function", target=_aten.convolution.default)
    activations = {_hinted_shape(it) for node in convolutions for it in (node, node.args[0])}
    end = forward.graph.output_node()
    outputs = list(end.args[0])
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for number, saved in enumerate(outputs[results:], results):
        if saved.name not in inputs or not _has_sizes(saved):
            continue
        fake = saved.meta["val"]
        order = (0, *range(2, fake.ndim), 1)
        if _hinted_shape(saved) not in activations or fakes.lies_as(fake, order):
            continue
        base = _base_of(saved)
        is_ours = base.op == "call_function" and not conversion.obstacle(base)
        is_shown = any(isinstance(it, fx.Node) and _base_of(it) is base for it in outputs[:results])
        if is_ours and not is_shown and fakes.lies_as(fake, range(fake.ndim)):
            with forward.graph.inserting_before(end):
                outputs[number] = _permuted_copy(saved, order)
            given, back = inputs[saved.name], list(Permute(order).undo().order)
            given.meta = {"val": outputs[number].meta["val"]}
            _replace_input(given, fake, partial(_call, _aten.permute.default, given, back))
    end.args = (tuple(outputs),)


def _replace_input(given: fx.Node, traced: torch.Tensor, derive: Callable[[], fx.Node]) -> None:
    """Its readers get the strides that they were traced with. In a program, that costs nothing."""
    layout = fakes.dense_layout(traced)
    assert layout is not None
    if users := sorted(given.users):
        with given.graph.inserting_before(users[0]):
            stored = _permuted_copy(derive(), layout.order)
            restored = _call(
                _aten.permute.default, stored, list(Permute(layout.order).undo().order)
            )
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


def _has_sizes(node: fx.Node) -> bool:
    """Whether it is a plain tensor whose sizes do not depend on data."""
    fake = node.meta.get("val")
    is_plain = isinstance(fake, torch.Tensor) and fakes.is_supported(fake)
    return is_plain and not free_unbacked_symbols(fake)
