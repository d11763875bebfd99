"""A network's inputs, outputs and sizes, as the runtime describes them."""

from __future__ import annotations

from collections.abc import Iterable

from rockfuse.graph.nodes import Network, Terminal
from rockfuse_dialects import size_text
from rockfuse_dialects.sizes import Condition, Size, at_typical, symbols_in
from rockfuse_runtime import Error
from rockfuse_runtime.program import Port
from rockfuse_runtime.sizes import Extent, OpenSize, Requirement, solve


def extent_of(size: Size) -> int | Extent:
    return size if isinstance(size, int) else Extent(size_text.formula(size))


def requirement_of(condition: Condition) -> Requirement:
    left, right = extent_of(condition.left), extent_of(condition.right)
    return Requirement(left, condition.relation, right, condition.reason)


def open_sizes_in(sizes: Iterable[Size]) -> tuple[OpenSize, ...]:
    """In the order in which they come up."""
    symbols = dict.fromkeys(symbol for size in sizes for symbol in symbols_in([size]))
    return tuple(OpenSize(s.name, s.min, s.max, s.multiple_of, s.typical) for s in symbols)


def port_of(network: Network, terminal: Terminal) -> Port:
    node = network.nodes[terminal.node]
    return Port(terminal.name, node.dtype.name, tuple(map(extent_of, node.shape)), terminal.layout)


def input_sizes(network: Network) -> list[Size]:
    return [size for terminal in network.inputs for size in network.nodes[terminal.node].shape]


def untold(sizes: Iterable[Size], names: Iterable[str]) -> list[str]:
    """Those of the symbols that axes of these sizes do not let a call work out."""
    pairs = ((extent_of(size), at_typical(size)) for size in sizes)
    told = solve([(extent, length) for extent, length in pairs if isinstance(extent, Extent)])
    return [name for name in names if name not in told]


def check_sizes_are_told(network: Network, names: Iterable[str]) -> None:
    for name in untold(input_sizes(network), names):
        raise Error(
            f"the graph uses the size {name}, which no input has: make it the size of an input's "
            f"axis, alone or as in 2 * {name} + 1"
        )
