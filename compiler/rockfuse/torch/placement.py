"""Which nodes of PyTorch's graph go into which program, and which PyTorch runs itself.

What crosses between the two must be what eager has there, down to strides, offset and aliasing.
A program's outputs are dense and share nothing, so no view ever leaves one. Instead, whoever reads
a view derives it from its base: a program by indexing, and PyTorch as a true view.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from rockfuse.torch import aten, conversion, fakes

Places = dict[fx.Node, torch.device]

# Their result has a copy of the first operand's whole storage, which tracing does not always show.
_CLONE_STORAGE = {"as_strided_scatter", "copy", "select_scatter", "slice_scatter"}


@dataclass(frozen=True)
class Group:
    """Nodes that run as one program at `place`, or in PyTorch if that is None."""

    nodes: list[fx.Node]
    place: torch.device | None

    @property
    def operands(self) -> list[fx.Node]:
        inside = set(self.nodes)
        read = (operand for node in self.nodes for operand in node.all_input_nodes)
        return [operand for operand in dict.fromkeys(read) if operand not in inside]


def groups(calls: list[fx.Node], known: set[fx.Node], end: fx.Node) -> list[Group]:
    """In the order to run them. `known` are the calls whose sizes the host has by then."""
    calls = _with_parts_attached(calls)
    places = _places(calls, known)
    _keep_storage_in_pytorch(calls, places)
    views = set(filter(is_view, places))
    found, underived = [], set(views)

    def in_pytorch(nodes: list[fx.Node]) -> list[Group]:
        nodes = _with_views(nodes, underived)
        underived.difference_update(nodes)
        return [Group([node], None) for node in nodes if node is not end]

    for place, run in itertools.groupby((node for node in calls if node not in views), places.get):
        nodes = list(run)
        found += [Group(_with_views(nodes, views), place)] if place else in_pytorch(nodes)
    return found + in_pytorch([end])


def is_view(node: fx.Node) -> bool:
    return aten.is_view(_whole(node).target)


def _whole(node: fx.Node) -> fx.Node:
    """The node with several results that this one picks from, or else itself."""
    return node.args[0] if node.target is operator.getitem else node


def _parts(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem]


def _with_parts_attached(calls: list[fx.Node]) -> list[fx.Node]:
    """What picks from a node's several results follows it at once."""
    wanted = set(calls)
    ordered = (part for node in calls for part in (node, *_parts(node)) if part in wanted)
    return list(dict.fromkeys(ordered))


def _places(calls: list[fx.Node], known: set[fx.Node]) -> Places:
    """The device of each node that can go into a program.

    Beside work on a GPU, CPU tensors stay on the host: copying them would stall the caller's
    stream, and break its capture.
    """
    has_gpu = fakes.has_gpu(calls)
    places: Places = {}
    for node in calls:
        if _whole(node) in places:
            places[node] = places[_whole(node)]
        elif _whole(node) is node and node in known and not conversion.obstacle(node):
            place = fakes.tensors_of(node)[0].device
            if place.type == "cuda" or not has_gpu:
                places[node] = place
    return places


def _keep_storage_in_pytorch(calls: list[fx.Node], places: Places) -> None:
    """Takes from `places` each op whose result PyTorch sees, unless that is a dense block."""
    seen: set[fx.Node] = set()
    for node in reversed(calls):
        if node in places and any(user in seen or user not in places for user in node.users):
            if _whole(node) is not node or is_view(node):
                seen.add(node)
            elif not _gives_dense_blocks(node):
                for gone in (node, *_parts(node)):
                    del places[gone]


def _gives_dense_blocks(node: fx.Node) -> bool:
    cloned = fakes.tensors_of(node.args[0]) if aten.name_of(node.target) in _CLONE_STORAGE else []
    return all(map(fakes.fills_storage, [*cloned, *fakes.tensors_of(node)]))


def _with_views(nodes: Iterable[fx.Node], views: set[fx.Node]) -> list[fx.Node]:
    """The nodes, each behind those of the `views` that it reads."""
    ordered: dict[fx.Node, None] = {}
    for node in nodes:
        pending = [node]
        while pending:
            operands = pending[-1].all_input_nodes
            if missing := [view for view in operands if view in views and view not in ordered]:
                pending += missing
            else:
                ordered[pending.pop()] = None
    return list(ordered)
