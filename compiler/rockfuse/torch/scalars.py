"""Arithmetic on Python's floats, which PyTorch traces as ops on scalar tensors of the CPU.

It stays on the host, and runs ahead of all else, so that it cuts no program in two.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from rockfuse.torch import fakes


def normalize_casts(graph: fx.Graph) -> None:
    """PyTorch adds this arithmetic after all decompositions, with a cast that is slow to call.

    It also leaves the cast to type promotion, where a float64 scalar meets a narrower tensor.
    """
    for node in list(graph.nodes):
        if node.target is torch.ops.prims.convert_element_type.default:
            node.replace_all_uses_with(_cast(node, *node.args))
            graph.erase_node(node)
        elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
            traced = fakes.tensors_in([operand.meta["val"] for operand in node.all_input_nodes])
            deciding = [fake for fake in traced if fake.ndim and fake.is_floating_point()]
            if deciding and all(map(fakes.is_supported, deciding)):
                for operand in filter(_is_scalar, node.all_input_nodes):
                    if operand.meta["val"].dtype == torch.float64:
                        node.replace_input_with(operand, _cast(node, operand, torch.float32))


def _cast(user: fx.Node, operand: fx.Node, dtype: torch.dtype) -> fx.Node:
    copy = torch.ops.aten._to_copy.default
    with user.graph.inserting_before(user):
        cast = user.graph.call_function(copy, (operand,), {"dtype": dtype})
    cast.meta = user.meta | {"val": copy(operand.meta["val"], dtype=dtype)}
    return cast


def on_host(calls: Sequence[fx.Node]) -> list[fx.Node]:
    """Those in float64 with all that leads to them; and beside work on a GPU, all of them."""
    scalars: dict[fx.Node, None] = {}
    for node in calls:
        operands = (
            operand in scalars
            or fakes.is_size(operand)
            or (operand.op != "call_function" and _is_scalar(operand))
            for operand in node.all_input_nodes
        )
        if _is_scalar(node) and _is_pure(node) and all(operands):
            scalars[node] = None
    if fakes.has_gpu(calls):
        return list(scalars)
    chosen: set[fx.Node] = set()
    for node in reversed(scalars):
        fakes_read = fakes.tensors_in([near.meta["val"] for near in (node, *node.all_input_nodes)])
        if any(fake.dtype == torch.float64 for fake in fakes_read) or chosen & node.users.keys():
            chosen.add(node)
    return [node for node in scalars if node in chosen]


def _is_scalar(node: fx.Node) -> bool:
    fake = node.meta.get("val")
    return isinstance(fake, torch.Tensor) and fake.is_cpu and not fake.ndim


def _is_pure(node: fx.Node) -> bool:
    """Whether it may run earlier than it was traced."""
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return is_aten and not node.is_impure() and None not in fakes.symbol_hints(node).values()
