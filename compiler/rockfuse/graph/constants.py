"""The values of tensors that depend on no input, for rewrites that need them."""

from __future__ import annotations

from rockfuse.graph import reference
from rockfuse.graph.nodes import Node
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import is_open
from rockfuse_dialects.transforms import View
from rockfuse_runtime.dtypes import Array

_EVALUATED = "constant splat iota view elementwise convert concat reduce quantize".split()


def value_of(x: Tensor) -> Array | None:
    """None if it follows an input or an open size."""
    nodes, needed, pending = x.graph.nodes, {x.position}, [x.position]
    while pending:
        node = nodes[pending.pop()]
        if node.kind not in _EVALUATED or is_open(*node.shape):
            return None
        chain = node.settings.get("chain")
        if chain and is_open(*View(nodes[node.operands[0]].shape, chain).sizes):
            return None
        pending += set(node.operands) - needed
        needed.update(node.operands)
    values: dict[int, Array] = {}
    for position in sorted(needed):
        node = nodes[position]
        if node.kind == "constant":
            data = x.graph.weights[node.settings["name"]]
            values[position] = data.astype(reference.working_type(node.dtype), copy=False)
        else:
            values[position] = reference.evaluate(
                nodes, node, [values[n] for n in node.operands], {}
            )
    return values[x.position].astype(x.dtype)


def folded(x: Tensor) -> Tensor:
    """A constant in its place, if its value is known."""
    if x.node.kind == "constant" or (value := value_of(x)) is None:
        return x
    return x.graph.add(Node("constant", (), x.shape, x.dtype, {"name": x.graph.keep(value)}))
