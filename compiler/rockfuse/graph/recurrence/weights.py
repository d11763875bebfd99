"""A layer's weights, from torch.nn's names to the operands of the primitive."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rockfuse.graph.operation import (
    fixed,
    require_equal,
    tensor,
)
from rockfuse.graph.ops.products import linear
from rockfuse.graph.ops.shapes import stack
from rockfuse.graph.primitives import (
    agree,
    expand,
    plainest,
    splat,
    view,
)
from rockfuse.graph.recurrence.cells import Cell, Gru, Lstm
from rockfuse.graph.recurrence.primitive import as_tokens, from_tokens
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Shape, Size, is_open
from rockfuse_dialects.transforms import Merge, Take, Unmerge
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType

_NAME = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh))_l(0|[1-9]\d*)(_reverse)?")


@dataclass(frozen=True)
class Stack:
    """What the names and shapes say. Each weight of a layer has its directions as a first axis."""

    layers: list[dict[str, Tensor]]
    reverse: tuple[bool, ...]
    hidden: int
    output: int
    width: Size

    @property
    def projected(self) -> bool:
        return "weight_hr" in self.layers[0]


def read(
    cell: Cell, weights: Mapping[str, Tensor], width: Size, dtype: DType, skip_input: bool
) -> Stack:
    if not isinstance(weights, Mapping) or not weights:
        raise Error("weights must map torch.nn's names, such as 'weight_hh_l0', to tensors")
    matches = [_NAME.fullmatch(str(name)) for name in weights]
    if None in matches:
        raise Error(
            f"{list(weights)[matches.index(None)]!r} is no name "
            "like 'weight_hh_l0' or 'bias_ih_l1_reverse'"
        )
    parts = [match.groups("") for match in matches if match]
    suffixes, roles = sorted({it[2] for it in parts}), {it[0] for it in parts}
    if "weight_hr" in roles and not isinstance(cell, Lstm):
        raise Error("only an LSTM has a projection, weight_hr")
    gates, first = cell.gates, _named(weights, f"weight_hh_l0{suffixes[0]}")
    sizes = [fixed(size, "weight_hh, which a kernel is built around,") for size in first.shape]
    if len(sizes) != 2 or sizes[0] % gates or 0 in sizes:
        raise Error(
            f"weight_hh_l0 must be ({gates} * hidden, width of the state), not {first.shape}"
        )
    hidden = sizes[0] // gates
    output = sizes[1] if "weight_hr" in roles else hidden
    first_fed = weights.get(f"weight_ih_l0{suffixes[0]}")
    if skip_input:
        complaint = f"skip_input needs no weight_ih_l0, and an input {hidden} wide: it is {width}"
        if first_fed is not None:
            raise Error(complaint)
        require_equal(first, width, hidden, complaint)
        width = hidden
    elif isinstance(first_fed, Tensor) and is_open(width):
        width = plainest(width, *first_fed.shape[1:])

    layers = []
    for number in range(max(int(it[1]) for it in parts) + 1):
        shapes: dict[str, Shape] = {"weight_hh": (gates * hidden, output)}
        if number or not skip_input:
            shapes["weight_ih"] = (gates * hidden, len(suffixes) * output if number else width)
        optional = {
            "weight_hr": (output, hidden),
            "bias_ih": (gates * hidden,),
            "bias_hh": (gates * hidden,),
        }
        shapes |= {role: shape for role, shape in optional.items() if role in roles}
        layers.append(
            {
                role: stack(
                    [_checked(weights, f"{role}_l{number}{it}", shape, dtype) for it in suffixes]
                )
                for role, shape in shapes.items()
            }
        )
    return Stack(layers, tuple(map(bool, suffixes)), hidden, output, width)


def operands(
    cell: Cell, layer: dict[str, Tensor], x: Tensor, hidden: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The recurrent weights, and the sequences that are fed to the cell."""
    by_gate = {
        role: view(it, Unmerge(1, (it.shape[1] // hidden, hidden)))
        for role, it in layer.items()
        if role != "weight_hr"
    }
    recurrent, matrix = view(by_gate["weight_hh"], Merge(3, 0)), by_gate.get("weight_ih")
    biases = [by_gate[role] for role in ("bias_ih", "bias_hh") if role in layer]
    weights, extra = [recurrent], []
    if "weight_hr" in layer:
        weights.append(layer["weight_hr"][:, None, :, None])
    elif isinstance(cell, Gru) and cell.reset_first:
        weights = [recurrent[:, :2], recurrent[:, 2:]]
    elif isinstance(cell, Gru):  # the reset gate scales the last third of bias_hh
        late = splat(x, 0, (recurrent.shape[0], 1, hidden), x.dtype)
        if "bias_hh" in layer:
            biases[-1], late = biases[-1][:, :2].pad((0, 0, 0, 1)), biases[-1][:, 2:]
        extra = [expand(late, x.shape[:2] + late.shape)]
        matrix = matrix if matrix is None else _new_gate_first(matrix)
        biases = list(map(_new_gate_first, biases))

    if matrix is None:
        fed = x[:, :, None, None]
    else:
        tokens = linear(as_tokens(x), view(matrix, Merge(0, 3)))
        fed = from_tokens(view(tokens, Unmerge(1, matrix.shape[:3])), x.shape[:2])
    fed = fed + sum(biases[1:], biases[0]) if biases else fed
    return weights, [expand(fed, x.shape[:2] + recurrent.shape[:3]), *extra]


def _new_gate_first(gates: Tensor) -> Tensor:
    """(r, z, n) as (n, r, z)."""
    return view(gates, Take(1, (2, 0, 1)))


def _named(weights: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in weights:
        raise Error(f"{name} is missing from the weights")
    return tensor(name, weights[name])


def _checked(weights: Mapping[str, Tensor], name: str, shape: Shape, dtype: DType) -> Tensor:
    found = _named(weights, name)
    complaint = f"{name} is {found.type}, but must be {dtype}{list(shape)}"
    if found.dtype != dtype:
        raise Error(complaint)
    return agree(found, shape, complaint)
