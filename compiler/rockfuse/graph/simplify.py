"""What needs the weights' values, or no kernel at all, is done before the lowering sees it.

A batch norm's statistics fold to one scale and one shift here. Empty tensors disappear, and so do
repeated and unused nodes. Convolutions of upsampled images take their cheaper form, whose filters
then fold too. Attention that is written out is fused, and dequantized operands stay in 8 bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rockfuse.graph import pointwise, reference, upsampled
from rockfuse.graph.attention import pattern
from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Network, Node, Terminal, ancestors
from rockfuse.graph.numpy_views import apply_view
from rockfuse.graph.operation import labelled
from rockfuse.graph.quantized import rewriting as quantized
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import bounds, is_open, volume
from rockfuse_dialects.transforms import Pad, View
from rockfuse_runtime.dtypes import BOOL, Array, DType

# Folding may grow constants to this many elements; a larger broadcast is left to the kernel.
_SMALL = 4096


def simplify(
    network: Network, weights: Mapping[str, Array], *, keeps_convolutions: bool = False
) -> tuple[Network, dict[str, Array]]:
    """A user who forces a solver means it for the convolutions as they are written."""
    folded = _folded(network, weights, most_widened=1)
    if any(_is_bytes(node.dtype) for node in folded[0].nodes):
        folded = _folded(_rewritten(*folded, quantized.rewritten) or folded[0], folded[1])
    for rule in [pattern.rewritten] + [upsampled.rewritten] * (not keeps_convolutions):
        if rewritten := _rewritten(*folded, rule):
            folded = _folded(rewritten, folded[1])
    return folded


def _rewritten(
    network: Network, weights: dict[str, Array], rule: Callable[[Tensor], Tensor | None]
) -> Network | None:
    """With each node replaced by what the rule builds for it. None if the rule builds nothing."""
    graph, changed = Graph(), False
    graph.weights = weights
    moved: dict[int, int] = {}
    for position, node in enumerate(network.nodes):
        graph.nodes.append(replace(node, operands=tuple(map(moved.__getitem__, node.operands))))
        tensor = Tensor(graph, len(graph.nodes) - 1)
        with labelled(node.label):
            cheaper = rule(tensor)
        changed |= cheaper is not None
        moved[position] = (tensor if cheaper is None else cheaper).position
    return _renumber(network, graph.nodes, moved) if changed else None


def _folded(
    network: Network, weights: Mapping[str, Array], most_widened: int = _SMALL
) -> tuple[Network, dict[str, Array]]:
    """A constant in 8 bits stays so, if it has more elements than `most_widened`."""
    folder = _Folder(weights, most_widened)
    moved: dict[int, int] = {}
    for position in ancestors(network.nodes, _roots(network)):
        node = network.nodes[position]
        moved[position] = folder.add(
            replace(node, operands=tuple(map(moved.__getitem__, node.operands)))
        )
    folded = _drop_unused(_renumber(network, folder.nodes, moved))
    names = [node.settings["name"] for node in folded.nodes if node.kind == "constant"]
    names += [node.settings["start"] for node in folded.nodes if node.kind == "parameter"]
    return folded, {name: folder.weights[name] for name in names}


class _Folder:
    def __init__(self, weights: Mapping[str, Array], most_widened: int) -> None:
        self.weights, self._most_widened = dict(weights), most_widened
        self.nodes: list[Node] = []
        self._positions: dict[tuple[object, ...], int] = {}
        # For each node that is known at compile time, how many elements it is made from.
        self._known: dict[int, int] = {}

    def add(self, node: Node) -> int:
        # These differ from their last operand only in gradient.
        if node.kind in ("detach", "recall", "derived"):
            return node.operands[-1]
        node = self._fold(self._without_empty_operands(node))
        key = (node.kind, node.operands, node.shape, node.dtype, repr(node.settings))
        if key not in self._positions:
            position = self._positions[key] = len(self.nodes)
            self.nodes.append(node)
            if self._is_open(node):
                return position
            if node.kind in ("constant", "splat"):
                self._known[position] = volume(node.shape) if node.kind == "constant" else 1
            elif node.kind == "view" and node.operands[0] in self._known:
                self._known[position] = self._known[node.operands[0]]
        return self._positions[key]

    def _is_open(self, node: Node) -> bool:
        if node.kind != "view":
            return is_open(*node.shape)
        return is_open(*View(self.nodes[node.operands[0]].shape, node.settings["chain"]).sizes)

    def _without_empty_operands(self, node: Node) -> Node:
        shapes = [node.shape, *(self.nodes[operand].shape for operand in node.operands)]
        if node.kind in ("input", "parameter") or all(map(volume, shapes)):
            return node
        number: float = 0
        if node.kind == "reduce":
            number = pointwise.neutral(node.settings["combine"], node.dtype)
        elif node.kind == "scatter":
            number = pointwise.neutral(node.settings["kind"], node.dtype)
        elif node.kind == "view":
            number = next((it.fill for it in node.settings["chain"] if isinstance(it, Pad)), 0)
        return Node("splat", (), node.shape, node.dtype, {"number": number})

    def _fold(self, node: Node) -> Node:
        if node.kind not in ("elementwise", "concat", "convert"):
            return node
        if not all(operand in self._known for operand in node.operands):
            return node
        if volume(node.shape) > max(_SMALL, sum(self._known[operand] for operand in node.operands)):
            return node
        widens = _is_bytes(self.nodes[node.operands[0]].dtype) and node.dtype.itemsize > 1
        if widens and volume(node.shape) > self._most_widened:
            return node
        values = [self._value(operand) for operand in node.operands]
        if node.kind != "convert":
            wide = [value.astype(reference.working_type(value.dtype)) for value in values]
            values = [reference.evaluate(self.nodes, node, wide, {})]
        names = (f"folded{number}" for number in itertools.count(len(self.weights)))
        name = next(name for name in names if name not in self.weights)
        with np.errstate(all="ignore"):
            self.weights[name] = values[0].astype(node.dtype)
        return Node("constant", (), node.shape, node.dtype, {"name": name})

    def _value(self, position: int) -> Array:
        node = self.nodes[position]
        if node.kind == "splat":
            return np.broadcast_to(
                np.array(node.settings["number"], node.dtype), bounds(node.shape)
            )
        if node.kind == "view":
            view = View(self.nodes[node.operands[0]].shape, node.settings["chain"])
            return apply_view(self._value(node.operands[0]), view)
        return self.weights[node.settings["name"]]


def _is_bytes(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtype != BOOL


def _roots(network: Network) -> list[int]:
    return [terminal.node for group in network.terminals for terminal in group]


def _drop_unused(network: Network) -> Network:
    kept = ancestors(network.nodes, _roots(network))
    moved = {old: new for new, old in enumerate(kept)}
    nodes = [network.nodes[old] for old in kept]
    nodes = [replace(it, operands=tuple(map(moved.__getitem__, it.operands))) for it in nodes]
    return _renumber(network, nodes, moved)


def _renumber(network: Network, nodes: list[Node], moved: Mapping[int, int]) -> Network:
    def follow(terminals: tuple[Terminal, ...]) -> tuple[Terminal, ...]:
        return tuple(replace(terminal, node=moved[terminal.node]) for terminal in terminals)

    inputs, outputs, parameters, updates = map(follow, network.terminals)
    return Network(tuple(nodes), inputs, outputs, parameters, updates, network.conditions)
