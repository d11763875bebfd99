"""A convolution's tensors with named axes: n batch, g group, c channel, k filter.

Spatial axes are i0, i1, ... in x, o0, o1, ... in y, and t0, t1, ... in w.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.solvers.problem import Convolution


def input_of(conv: Convolution, x: ir.Value) -> Named:
    return Named.of(x, ["n", "gc", *spatial("i", conv.rank)]).split(
        "gc", g=conv.groups, c=conv.channels
    )


def weights_of(conv: Convolution, w: ir.Value) -> Named:
    return Named.of(w, ["gk", "c", *spatial("t", conv.rank)]).split(
        "gk", g=conv.groups, k=conv.filters
    )


def output_of(conv: Convolution, y: ir.Value) -> Named:
    return Named.of(y, ["n", "gk", *spatial("o", conv.rank)]).split(
        "gk", g=conv.groups, k=conv.filters
    )


def as_output(conv: Convolution, y: Named) -> ir.Value:
    return y.group(n=["n"], gk=["g", "k"], **{it: [it] for it in spatial("o", conv.rank)}).value


def as_weights(conv: Convolution, w: Named) -> ir.Value:
    return w.group(gk=["g", "k"], c=["c"], **{it: [it] for it in spatial("t", conv.rank)}).value
