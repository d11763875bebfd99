"""Where the value of each of a graph's symbols comes from: an input, or a node's result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from rockfuse.torch import counts, fakes
from rockfuse.torch.symbols import Term, term_of

# The axis that shows each symbol, or None where the value is that number itself.
Axes = dict[Term, int | None]
_START = (-1,)


class Origins:
    def __init__(self, inputs: Sequence[fx.Node], calls: Sequence[fx.Node]) -> None:
        # For each symbol of the inputs: the input's position, and the axis.
        self.of_inputs = {
            symbol: (at, axis)
            for at, node in enumerate(inputs)
            for symbol, axis in _shown_by(node).items()
        }
        # The calls that are the first to show a symbol. They run on the host.
        self.revealed: dict[fx.Node, Axes] = {}
        # The calls whose symbols all have values by then; and of those, the mere numbers.
        self.known: set[fx.Node] = set()
        self.sizes: list[fx.Node] = []
        # A rank that extends another sorts directly behind it.
        ranks: dict[object, tuple[int, ...]] = dict.fromkeys([*self.of_inputs, *inputs], _START)
        for at, node in enumerate(calls):
            ranks[node] = (at,)
            if node.target in counts.ON_NUMBERS:
                ranks[node] = (*max([_START, *map(ranks.__getitem__, node.all_input_nodes)]), at)
            if new := {key: axis for key, axis in _shown_by(node).items() if key not in ranks}:
                self.revealed[node] = new
                ranks |= dict.fromkeys(new, ranks[node])
            elif fakes.symbols_of(node) <= ranks.keys() and not counts.is_learned(node):
                self.known.add(node)
                if fakes.is_size(node):
                    self.sizes.append(node)
                    ranks[node] = max([_START, *map(ranks.__getitem__, symbols_in(node))])
        # The other calls, in the order to run them.
        self.calls = sorted(set(calls) - set(self.sizes), key=ranks.__getitem__)


def symbols_in(size: fx.Node) -> set[Term]:
    return term_of(size.meta["val"]).free_symbols


def read(value: Any, axis: int | None) -> int:
    return value if axis is None else value.shape[axis]


def _shown_by(node: fx.Node) -> Axes:
    value = node.meta.get("val")
    sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    return {
        size.node.expr: axis
        for axis, size in sizes
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    }
