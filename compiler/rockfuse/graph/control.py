"""Nodes that the host carries out: reading sizes back, branches and loops.

Each sets open sizes of its own. A condition is a size too, so one that follows from shapes alone
needs no read-back. The nodes of an arm or a body lie in the same graph, as a `Region`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from rockfuse.graph.graph import Dim, Graph
from rockfuse.graph.nodes import Node, Region, ancestors
from rockfuse.graph.operation import current_label, fixed, require_equal
from rockfuse.graph.primitives import convert, emit
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import (
    Shape,
    Size,
    bound,
    lowest,
    minimum,
    product,
    symbols_in,
    typical,
)
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

# That of any open size.
LARGEST = 2**31 - 1
# How far an axis that a loop changes may grow, and its length for the choice of tiles.
_GROWN, _TYPICALLY_GROWN = 2**24, 64


def new_size(graph: Graph, stem: str, most: int, *, least: int = 0, usual: int = 1) -> Dim:
    """An open size for a host node to set."""
    most = min(max(most, 1), LARGEST)
    name = graph.host_size_name(stem)
    return Dim(name, most, min=least, typical=sorted([least, usual, most])[1])


def read_back(values: Tensor, sizes: Sequence[Dim]) -> None:
    """From here on, `sizes` are the elements of `values`. The host waits for them."""
    assert fixed(product(values.shape), "what is read back") == len(sizes)
    words = convert(values, dtypes.INT64)
    _add_host_node(values.graph, "read", [words.position], sizes=tuple(sizes))


def read_size(value: Tensor, stem: str, most: int, *, least: int = 0, usual: int = 1) -> Dim:
    """A tensor of one element as an open size. A call that takes it out of range is refused."""
    size = new_size(value.graph, stem, most, least=least, usual=usual)
    read_back(value, [size])
    return size


@dataclass(frozen=True)
class Iteration:
    """What a loop's body gives. It `goes_on` unless that is 0. `rows` are stacked."""

    goes_on: Size
    carried: Sequence[Tensor]
    rows: Sequence[Tensor] = ()


def branch(
    graph: Graph,
    condition: Size,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """The results of `then` in a call whose condition is not 0. Only that arm runs."""
    start, arms, states = len(graph.nodes), [], []
    for build in (then, otherwise):
        with graph.scope() as scope:
            results = list(build())
        arms.append(scope.region([result.position for result in results]))
        states.append(scope.updates)
    updated = list(dict.fromkeys(name for state in states for name in state))
    before = {name: graph.updated(graph.parameters[name]).position for name in updated}
    arms = [
        replace(arm, results=(*arm.results, *(state.get(name, before[name]) for name in updated)))
        for arm, state in zip(arms, states, strict=True)
    ]
    if len(arms[0].results) != len(arms[1].results):
        raise Error("its branches give different numbers of results")

    joined: dict[tuple[Size, Size], Dim] = {}

    def join(first: Size, second: Size) -> Size:
        if first != second and (first, second) not in joined:
            least = max(min(lowest(first), lowest(second)), 0)
            most, usual = max(bound(first), bound(second)), max(typical(first), typical(second))
            joined[first, second] = new_size(graph, "chosen", most, least=least, usual=usual)
        return joined.get((first, second), first)

    types = []
    for pair in zip(*(arm.results for arm in arms), strict=True):
        first, second = (Tensor(graph, position) for position in pair)
        _check_alike(first, second, "its branches give")
        types.append((tuple(map(join, first.shape, second.shape)), first.dtype))
    node = _add_host_node(
        graph,
        "branch",
        _captured(graph, arms, start),
        condition=condition,
        arms=tuple(arms),
        sizes=tuple(joined.values()),
        values=tuple(tuple(pair[arm] for pair in joined) for arm in range(2)),
        results=tuple(types),
    )
    return _with_updates(graph, _results(node), updated)


def loop(
    graph: Graph,
    starts: Size,
    initial: Sequence[Tensor],
    body: Callable[[Dim, list[Tensor]], Iteration],
    most: Size = LARGEST,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carried values, and the stacked rows. No iteration runs if `starts` is 0.

    `body` takes the iteration's number, which stays under `most`, and the carried values. It is
    built anew until it is known which of their axes change, and which parameters it updates.
    """
    count = new_size(graph, "iteration", bound(most), usual=min(typical(most), _TYPICALLY_GROWN))
    running = new_size(graph, "running", 1)
    changing: dict[tuple[int, int], Dim] = {}
    updated: list[str] = []
    while True:
        firsts = [*initial, *(graph.updated(graph.parameters[name]) for name in updated)]
        start = len(graph.nodes)
        with graph.scope() as scope:
            given = [
                _carried(graph, number, first, changing) for number, first in enumerate(firsts)
            ]
            iteration = body(count, _with_updates(graph, given, updated))
            inner = (graph.nodes[at].settings["sizes"] for at in scope.host_nodes)
            settled = _row_sizes(iteration.rows, count, chain([count], changing.values(), *inner))
        if more := [name for name in scope.updates if name not in updated]:
            updated += more
            continue
        lasts = [*iteration.carried, *(Tensor(graph, scope.updates[name]) for name in updated)]
        if not (found := _changed_axes(given, lasts, changing)):
            break
        changing |= found

    region = scope.region([result.position for result in (*lasts, *iteration.rows)])
    types = [(value.shape, value.dtype) for value in given]
    for row in iteration.rows:
        types.append(((count, *(settled.get(size, size) for size in row.shape)), row.dtype))
    node = _add_host_node(
        graph,
        "loop",
        [*(first.position for first in firsts), *_captured(graph, [region], start)],
        condition=running,
        body=region,
        carried=tuple(value.position for value in given),
        sizes=(count, running, *changing.values(), *settled.values()),
        values=(
            (0, starts, *_lengths(firsts, changing), *[0] * len(settled)),
            (count + 1, iteration.goes_on, *_lengths(lasts, changing), *settled),
        ),
        results=tuple(types),
    )
    results = _results(node)
    return _with_updates(graph, results[: len(firsts)], updated), results[len(firsts) :]


def _row_sizes(rows: Sequence[Tensor], count: Dim, inner: Iterable[Dim]) -> dict[Size, Dim]:
    """What stands for each size of the rows that is set within the loop. It must not change."""
    within, found = set(symbols_in(inner)), dict[Size, Dim]()
    for row in rows:
        for size in row.shape:
            if size not in found and not within.isdisjoint(symbols_in([size])):
                found[size] = new_size(row.graph, "row", bound(size), usual=typical(size))
                change = minimum(count, 1) * (size - found[size])
                require_equal(row, change, 0, "the rows that a loop stacks need one shape")
    return found


def _lengths(values: Sequence[Tensor], axes: Iterable[tuple[int, int]]) -> list[Size]:
    return [values[number].shape[axis] for number, axis in axes]


def _carried(
    graph: Graph, number: int, first: Tensor, changing: dict[tuple[int, int], Dim]
) -> Tensor:
    shape = tuple(changing.get((number, axis), size) for axis, size in enumerate(first.shape))
    return graph.add(Node("carried", (), shape, first.dtype))


def _changed_axes(
    given: Sequence[Tensor], lasts: Sequence[Tensor], known: dict[tuple[int, int], Dim]
) -> dict[tuple[int, int], Dim]:
    found = {}
    for number, (old, new) in enumerate(zip(given, lasts, strict=True)):
        _check_alike(old, new, "an iteration takes and gives")
        for axis, (size, after) in enumerate(zip(old.shape, new.shape, strict=True)):
            if size != after and (number, axis) not in known:
                most, usual = max(bound(size), _GROWN), max(typical(size), _TYPICALLY_GROWN)
                found[number, axis] = new_size(old.graph, "carried", most, usual=usual)
    return found


def _check_alike(first: Tensor, second: Tensor, who: str) -> None:
    if (first.ndim, first.dtype) != (second.ndim, second.dtype):
        raise Error(f"{who} {first.type} and {second.type}, which differ in rank or type")


def _captured(graph: Graph, regions: Sequence[Region], start: int) -> list[int]:
    """The nodes ahead of `start` that the regions read."""
    roots = (position for region in regions for position in (*region.results, *region.host_nodes))
    return [at for at in ancestors(graph.nodes, roots, range(start)) if at < start]


def _add_host_node(graph: Graph, kind: str, operands: Sequence[int], **settings: Any) -> Tensor:
    node = Node(kind, tuple(operands), (), dtypes.FLOAT32, settings, current_label.get())
    return graph.add_host_node(node)


def _results(node: Tensor) -> list[Tensor]:
    types: Sequence[tuple[Shape, DType]] = node.node.settings["results"]
    return [emit("result", [node], *own, number=number) for number, own in enumerate(types)]


def _with_updates(graph: Graph, values: list[Tensor], updated: Sequence[str]) -> list[Tensor]:
    """The last values are those of parameters, such as the state of the random numbers."""
    count = len(values) - len(updated)
    for name, value in zip(updated, values[count:], strict=True):
        graph.update(graph.parameters[name], value)
    return values[:count]
