"""Lets a kernel take its tiles from the last to the first, where the one before it ended there.

A tensor that is larger than the cache has left only its end in it. A reader that starts at the
front finds nothing, and has evicted that end by the time it gets there.
"""

from __future__ import annotations

import itertools

import networkx
from mlir import ir

from rockfuse.lowering.analysis.body import DESCENDS, Body
from rockfuse.lowering.rewriting import main_of, options_of
from rockfuse_dialects import alternatives, attributes
from rockfuse_dialects.attributes import typical_bytes

# The workgroups of others have an order that matters, or none that follows memory.
_KINDS = {"gemm", "chain", "reduce"}


def alternate_directions(module: ir.Operation) -> None:
    functions, steps = ir.SymbolTable(module), alternatives.steps(main_of(module))
    neighbours, cache_bytes = networkx.Graph(), options_of(module).chip.cache_mb << 20
    for first, second in itertools.pairwise(step.call for step in steps):
        names = [attributes.get(call, "callee") for call in (first, second)]
        touched = sum(map(typical_bytes, set(first.operands)))
        shared = sum(map(typical_bytes, set(first.operands) & set(second.operands)))
        kinds = {Body.of(functions[name]).kind for name in names}
        if touched > cache_bytes and shared and kinds <= _KINDS:
            known = neighbours.get_edge_data(*names, {"weight": 0})["weight"]
            neighbours.add_edge(*names, weight=known + shared / touched)
    # Layers share kernels, so there are cycles. Each loses the edge that would gain the least.
    descends = networkx.bipartite.color(networkx.maximum_spanning_tree(neighbours))
    for step in steps:
        if descends.get(attributes.get(step.call, "callee")):
            for call in step.calls():
                attributes.put(functions[attributes.get(call, "callee")], **{DESCENDS: True})
