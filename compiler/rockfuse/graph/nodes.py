"""A graph as plain data: what the reference evaluates and what the lowering is sent."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rockfuse_dialects.sizes import Condition, Shape, Size
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.layout import Layout


@dataclass(frozen=True)
class Node:
    """One primitive. `operands` are earlier nodes, by position; `label` is the user's op."""

    kind: str
    operands: tuple[int, ...]
    shape: Shape
    dtype: DType
    settings: dict[str, Any] = field(default_factory=dict)
    label: str = ""


@dataclass(frozen=True)
class Terminal:
    """A named input, output or parameter."""

    name: str
    node: int
    layout: Layout
    # For an input that holds lengths, the greatest that they may be.
    largest: Size | None = None


@dataclass(frozen=True)
class Region:
    """An arm of a branch, or a loop's body. Its conditions matter only in a call that runs it."""

    results: tuple[int, ...]
    host_nodes: tuple[int, ...]
    conditions: tuple[Condition, ...]


@dataclass(frozen=True)
class Network:
    """A whole graph, without the data of its constants."""

    nodes: tuple[Node, ...]
    inputs: tuple[Terminal, ...]
    outputs: tuple[Terminal, ...]
    parameters: tuple[Terminal, ...]
    # The value that each of these parameters takes at the end of a call.
    updates: tuple[Terminal, ...]
    conditions: tuple[Condition, ...] = ()
    # Read-backs, branches and loops. They all run, in this order, since each sets open sizes.
    host_nodes: tuple[int, ...] = ()

    @property
    def terminals(self) -> tuple[tuple[Terminal, ...], ...]:
        return self.inputs, self.outputs, self.parameters, self.updates


def ancestors(nodes: Sequence[Node], roots: Iterable[int], ends: Container[int] = ()) -> list[int]:
    """The roots and all that they depend on, operands first, but for what lies behind `ends`."""
    needed = set(roots)
    for position in range(max(needed, default=-1), -1, -1):
        if position in needed and position not in ends:
            needed.update(nodes[position].operands)
    return sorted(needed)
