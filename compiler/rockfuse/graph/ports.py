"""A network's inputs and outputs, as the runtime describes them."""

from __future__ import annotations

from rockfuse.graph.nodes import Network, Terminal
from rockfuse_dialects.sizes import Size, Symbol
from rockfuse_runtime.program import Extent, Port


def extent_of(size: Size, divisor: int = 1) -> int | Extent:
    """`size / divisor`, rounded up."""
    return (
        Extent(size.name, size.scale, divisor) if isinstance(size, Symbol) else -(-size // divisor)
    )


def port_of(network: Network, terminal: Terminal) -> Port:
    node = network.nodes[terminal.node]
    return Port(terminal.name, node.dtype.name, tuple(map(extent_of, node.shape)), terminal.layout)


def symbols_of(network: Network) -> dict[str, int]:
    """The bound of each symbolic size."""
    sizes = (size for terminal in network.inputs for size in network.nodes[terminal.node].shape)
    return {size.name: size.max for size in sizes if isinstance(size, Symbol)}
