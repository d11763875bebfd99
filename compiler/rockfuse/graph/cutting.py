"""Cuts a graph of a forward and a backward pass in two, for a caller that runs them apart."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from rockfuse.graph.nodes import Network, Node, Terminal, ancestors
from rockfuse.graph.ports import input_sizes, untold
from rockfuse_dialects.sizes import symbols_in
from rockfuse_runtime.layout import Layout

# What is worth keeping for the backward pass. The rest is computed again.
_COSTLY = ("result", "gemm", "conv", "reduce")


def cut(network: Network, forward_outputs: Collection[str]) -> tuple[Network, Network]:
    """What the first keeps are further outputs of it, and inputs of the second by those names.

    Each has only the inputs that it reads, and those that it needs to learn an open size from.
    """
    early = tuple(it for it in network.outputs if it.name in forward_outputs)
    late = tuple(it for it in network.outputs if it.name not in forward_outputs)
    forward, nodes = set(ancestors(network.nodes, (it.node for it in early))), list(network.nodes)
    for position, node in enumerate(network.nodes):
        taken_later = node.kind == "result" and node.operands[0] in forward
        if taken_later or (position in forward and node.kind in _COSTLY):
            nodes[position] = Node("input", (), node.shape, node.dtype, {"name": f"kept{position}"})
    kept = tuple(
        Terminal(nodes[it].settings["name"], it, Layout.row_major(len(nodes[it].shape)))
        for it in ancestors(nodes, (it.node for it in late))
        if nodes[it] is not network.nodes[it]
    )
    first = replace(network, outputs=early + kept)
    second = replace(network, nodes=tuple(nodes), inputs=network.inputs + kept, outputs=late)
    return _without_unread_inputs(first), _without_unread_inputs(second)


def _without_unread_inputs(network: Network) -> Network:
    read = set(ancestors(network.nodes, (it.node for it in network.outputs)))
    names = [symbol.name for symbol in symbols_in(input_sizes(network))]
    for terminal in reversed(network.inputs):
        if terminal.node not in read:
            others = tuple(other for other in network.inputs if other is not terminal)
            fewer = replace(network, inputs=others)
            network = network if untold(input_sizes(fewer), names) else fewer
    return network
