"""Recurrent networks over whole sequences. Each gives `(y, state)`, shaped as torch.nn's do.

`weights` maps torch.nn's names to tensors, which tells the layers, directions, bias and projection.
`lengths` gives each sample's steps, in any order: past them, y is zero and the state stands still.
With `batch_sizes`, x and y are packed: (tokens, width), step after step, the batch never growing.
`skip_input` adds x to every gate of the first layer, with no product.
`recompute` frees the gates after the forward pass, and forms them again for the backward one.
`wide_states` keeps an LSTM's past cell states in float32, even where they would fit x's type.
`strategy` is "auto", or "batch", "grid" or "step" to force one kind of kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from rockfuse.graph.operation import (
    is_integer,
    operation,
    require_at_most,
    require_equal,
    tensor,
)
from rockfuse.graph.ops import dropout as dropping
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.indexing import integers
from rockfuse.graph.ops.shapes import cat
from rockfuse.graph.primitives import (
    agree,
    agree_along,
    convert,
    expand,
    iota,
    is_real,
    move_rows,
    splat,
    view,
)
from rockfuse.graph.recurrence import weights as layer_weights
from rockfuse.graph.recurrence.cells import Cell, Gru, Lstm, Plain
from rockfuse.graph.recurrence.primitive import Layer, run_layer
from rockfuse.graph.tensor import Tensor
from rockfuse.tiling.recurrence import STRATEGIES
from rockfuse_dialects.sizes import Size, bound
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown

Weights = Mapping[str, Tensor]


@operation
def lstm(
    input: Tensor, weights: Weights, state: Sequence[Tensor] | None = None, **options: Any
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """`state` is the pair (h, c)."""
    if state is not None and (not isinstance(state, tuple | list) or len(state) != 2):
        raise Error("the state must be the pair (h, c)")
    y, (h, c) = network(Lstm(), input, weights, state, None, **options)
    return y, (h, c)


@operation
def gru(
    input: Tensor,
    weights: Weights,
    state: Tensor | None = None,
    *,
    linear_before_reset: bool = True,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Unless `linear_before_reset`, which is PyTorch's form, the reset gate scales h itself."""
    cell = Gru(reset_first=not linear_before_reset)
    y, (h,) = network(cell, input, weights, None if state is None else [state], None, **options)
    return y, h


@operation
def rnn(
    input: Tensor,
    weights: Weights,
    state: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    if nonlinearity not in ("tanh", "relu"):
        raise unknown("nonlinearity", nonlinearity, ["tanh", "relu"])
    cell = Plain(((nonlinearity, 0.0, 0.0),))
    y, (h,) = network(cell, input, weights, None if state is None else [state], None, **options)
    return y, h


def network(
    cell: Cell,
    x: Tensor,
    weights: Weights,
    state: Sequence[Tensor] | None,
    peepholes: Tensor | None,
    /,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    batch_sizes: Sequence[int] | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    skip_input: bool = False,
    recompute: bool = False,
    wide_states: bool = False,
    strategy: str = "auto",
    **others: Any,
) -> tuple[Tensor, list[Tensor]]:
    if others:
        raise unknown("option", next(iter(others)), network.__kwdefaults__ or ())
    if strategy not in ("auto", *STRATEGIES):
        raise unknown("strategy", strategy, ["auto", *STRATEGIES])
    if not is_real(tensor("the input", x)) or x.ndim not in (2, 3):
        raise Error(f"the input must be floats of shape (steps, batch, width), not {x.type}")
    packing, unbatched = None, x.ndim == 2 and batch_sizes is None
    if batch_sizes is not None:
        if lengths is not None:
            raise Error("give lengths or batch_sizes, not both")
        packing = _Packing(x, batch_sizes)
        x, lengths = packing.unpack(x), packing.lengths
    elif unbatched:
        x, state = x[:, None], state and [tensor("the state", it)[:, None] for it in state]
    elif batch_first:
        x = x.transpose(0, 1)
    for size in x.shape:
        require_at_most(x, 1, size, f"the input must not be empty, but its shape is {x.shape}")

    stack = layer_weights.read(cell, weights, x.shape[2], x.dtype, skip_input)
    x = agree_along(x, {2: stack.width}, f"the weights need an input {stack.width} wide")
    cell = replace(cell, projected=stack.projected) if isinstance(cell, Lstm) else cell
    layer = Layer(cell, stack.reverse, bool(recompute), strategy)
    count, widths = len(stack.reverse), [stack.output, stack.hidden][: 1 + isinstance(cell, Lstm)]
    starts = _starts(x, state, widths, len(stack.layers), count)
    active = None if lengths is None else _active(x, lengths)
    if active is not None:  # what lies past a length may be anything, NaN too
        x, active = (
            where(active, x, 0),
            expand(active[..., None], (*x.shape[:2], count, 1))[..., None],
        )
    is_narrow = not wide_states and state is None and _cell_states_fit(cell, x)
    past_type = x.dtype if is_narrow else dtypes.FLOAT32
    finals = []
    for number, own in enumerate(stack.layers):
        x = dropping.dropout(x, dropout, training and number > 0)
        recurrent, fed = layer_weights.operands(layer.cell, own, x, stack.hidden)
        fed += [] if peepholes is None else [expand(peepholes, x.shape[:2] + peepholes.shape)]
        y, final = run_layer(layer, recurrent, starts[number], fed, active, past_type)
        x = view(y, Merge(2, 3))
        finals.append([convert(it, x.dtype)[:, :, 0].transpose(0, 1) for it in final])

    ends = [cat(list(parts)) for parts in zip(*finals, strict=True)]
    if unbatched:
        return x[:, 0], [it[:, 0] for it in ends]
    return packing.pack(x) if packing else x.transpose(0, int(batch_first)), ends


def _cell_states_fit(cell: Cell, x: Tensor) -> bool:
    """From zero, a sigmoid times a tanh adds at most 1 a step. The 2 leaves room for rounding."""
    largest = float(ml_dtypes.finfo(x.dtype).max)
    return cell.activations == Lstm().activations and 2 * bound(x.shape[0]) <= largest


def _starts(
    x: Tensor, state: Sequence[Tensor] | None, widths: list[int], layers: int, directions: int
) -> list[list[Tensor]]:
    """Each layer's first states."""
    batch = x.shape[1]
    if state is None:
        return [[splat(x, 0, (batch, directions, 1, it), dtypes.FLOAT32) for it in widths]] * layers
    parts = []
    for name, given, width in zip("hc", state, widths, strict=False):
        shape = (layers * directions, batch, width)
        complaint = (
            f"the state {name} is {getattr(given, 'type', given)}, but must be floats of shape "
            f"{shape}: layers times directions, batch, width"
        )
        if not is_real(given):
            raise Error(complaint)
        by_layer = view(agree(given, shape, complaint), Unmerge(0, (layers, directions)))
        parts.append(by_layer.transpose(1, 2))
    return [[it[number, :, :, None] for it in parts] for number in range(layers)]


def _active(x: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """Whether a sample still runs at a step, as (steps, batch, 1)."""
    steps, batch = x.shape[:2]
    lengths = integers(
        "lengths", lengths if isinstance(lengths, Tensor) else x.graph.constant(lengths)
    )
    complaint = f"a batch of {batch} needs as many lengths, but their shape is {lengths.shape}"
    each = agree(lengths, (batch,), complaint)
    x.graph.limit(lengths, steps)
    return (iota(x, steps)[:, None] < each)[..., None]


class _Packing:
    """Moves tokens between their packed order and (steps, batch)."""

    def __init__(self, x: Tensor, batch_sizes: Sequence[int]) -> None:
        if isinstance(batch_sizes, Tensor) and batch_sizes.node.kind == "constant":
            batch_sizes = x.graph.weights[batch_sizes.node.settings["name"]].tolist()
        if not isinstance(batch_sizes, tuple | list) or not all(
            is_integer(it) and it > 0 for it in batch_sizes
        ):
            raise Error("batch_sizes must list a positive integer for each step")
        for step, (before, after) in enumerate(itertools.pairwise(batch_sizes), 1):
            if after > before:
                raise Error(
                    f"the batch must never grow, but goes from {before} to {after} at step {step}"
                )
        complaint = f"batch_sizes add up to {sum(batch_sizes)} tokens, but the input is {x.shape}"
        if x.ndim != 2 or not batch_sizes:
            raise Error(complaint)
        require_equal(x, x.shape[0], int(sum(batch_sizes)), complaint)
        present = np.arange(batch_sizes[0]) < np.array(batch_sizes)[:, None]
        self.shape: tuple[Size, ...] = present.shape
        self.lengths = x.graph.constant(present.sum(0), "int32")
        tokens = np.where(present.ravel(), present.cumsum() - 1, -1)
        self._tokens, self._places = (
            x.graph.constant(it[None], "int32") for it in (tokens, np.flatnonzero(present))
        )

    def unpack(self, x: Tensor) -> Tensor:
        x = agree_along(x, {0: self._places.shape[1]}, "")
        return view(move_rows(x[None], self._tokens, self._places)[0], Unmerge(0, self.shape))

    def pack(self, y: Tensor) -> Tensor:
        return move_rows(view(y, Merge(0, 2))[None], self._places, self._tokens)[0]
