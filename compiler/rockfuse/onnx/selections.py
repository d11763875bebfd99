"""`y[mask] = f(x[mask])` as a select, which needs no size from the device.

Exporters write it as NonZero, GatherND and ScatterND. Here `f` is computed for all the mask's
places, and the scatter leaves out those that were not selected. That is the same only if each row
goes its own way and nothing uses the count of rows as a number, which is proven node by node.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

import rockfuse as rf
from rockfuse.graph.operation import axis_of
from rockfuse.graph.primitives import agree, expand, positions, view
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import folding
from rockfuse.onnx.formulas import Formula
from rockfuse.onnx.values import Known, NeedsValueError, Node, Sizes, Unsigned, Value, of_elements
from rockfuse_dialects.sizes import Expression, Shape, Size, product, symbols_in
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import DType

_ELEMENTWISE = """Abs Acos Add And Asin Atan Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp
    Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow Reciprocal Relu Round Selu Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor""".split()
# Ops along one axis, and its default. Before opset 13 a softmax's was 1, which is as good.
_ALONG = {"ArgMax": 0, "ArgMin": 0, "Gather": 0, "LayerNormalization": -1, "LogSoftmax": -1}
_ALONG |= {"Softmax": -1, "Split": 0, "TopK": -1}
_RESHAPING = ("Expand", "Reshape", "Squeeze", "Unsqueeze")

# What the rows hold. NonZero's result has the `places` of the mask down its columns, and
# transposed as `indices`. A row's number is not the same among all rows as among the selected:
# `numbers` are those, `keys` have them in the first column, and the `unknown` follow from them.
Content = Literal["data", "places", "indices", "numbers", "keys", "unknown"]


@dataclass(frozen=True, eq=False)
class Selection:
    """`count` stands for how many places the mask selects. It never reaches the graph.

    `names` are the outputs of the NonZero nodes that take this mask.
    """

    mask: Tensor
    count: Size
    names: list[str] = field(default_factory=list)


class NoSelectError(Exception):
    """The import has to start again, and read back the count of these NonZero outputs."""

    def __init__(self, *selections: Selection) -> None:
        self.names = [name for selection in selections for name in selection.names]


@dataclass(frozen=True)
class Selected:
    """The selected rows of `whole`, which has a row for each place of the mask."""

    whole: Value
    selection: Selection
    content: Content = "data"

    @property
    def shape(self) -> Shape:
        if self.content == "places":
            return (self.whole.shape[0], self.selection.count)
        return (self.selection.count, *self.whole.shape[1:])

    @property
    def dtype(self) -> DType:
        return self.whole.dtype


Operand = Value | Selected | None


class Selections:
    """The masks of one import. `convert` gives a node's results as if nothing were selected."""

    def __init__(self, convert: Callable[[Node], Sequence[Value]]) -> None:
        self._convert = convert
        self._by_mask: dict[int, Selection] = {}

    def select(self, mask: Tensor, name: str) -> Selected:
        """NonZero."""
        count = rf.Dim(f"selected{mask.position}", 2**31 - 1, min=0)
        selection = self._by_mask.setdefault(mask.position, Selection(mask.to("bool"), count))
        selection.names.append(name)
        along = (positions(mask, axis, dtypes.INT64) for axis in range(mask.ndim))
        places = rf.stack([expand(it, mask.shape).flatten() for it in along])
        return Selected(places, selection, "places")

    def behind(self, operands: Sequence[Operand]) -> Selection | None:
        """The selection that the operands' rows or sizes follow."""
        found = {it.selection for it in operands if isinstance(it, Selected)}
        for value in operands if self._by_mask else ():
            if isinstance(value, Sizes):
                used = set(symbols_in(it for it in value.array.flat if isinstance(it, Expression)))
                found |= {it for it in self._by_mask.values() if used & {*symbols_in([it.count])}}
        if len(found) > 1:
            raise NoSelectError(*found)
        return found.pop() if found else None

    def plain(self, value: Value | Selected) -> Value:
        if selection := self.behind([value]):
            raise NoSelectError(selection)
        assert not isinstance(value, Selected)
        return value

    def results(
        self, node: Node, operands: Sequence[Operand], selection: Selection
    ) -> Sequence[Value | Selected]:
        """`node` has the operands as `whole` gives them."""
        kind, first = node.proto.op_type, operands[0]
        rows = [it for it in operands if isinstance(it, Selected)]
        if kind == "Shape" and first is not None:
            shape = first.shape[node.get("start") : node.get("end")]
            return [of_elements(np.array(shape, object), dtypes.INT64)]
        if not rows and (folded := _on_sizes(node)):
            return folded
        takes_places = rows and rows[0].content in ("places", "indices")
        if takes_places and (moved := _moved(node, operands)) is not None:
            return [moved]
        content = _content(node, operands)
        try:
            is_sound = _keeps_rows_apart(node, operands, selection.count)
        except NeedsValueError:
            is_sound = False
        if content is None or not is_sound:
            raise NoSelectError(selection)
        node = replace(node, inputs=[_for_all(value, selection) for value in node.inputs])
        if kind == "ScatterND" and not isinstance(first, Selected):
            return self._convert(_skipping(node, selection))
        return [Selected(result, selection, content) for result in self._convert(node)]


def whole(operand: Operand) -> Value | None:
    return operand.whole if isinstance(operand, Selected) else operand


def _on_sizes(node: Node) -> list[Value] | None:
    """Arithmetic on shapes, unless a kernel would have to do it."""
    if not all(isinstance(value, Known | Sizes | None) for value in node.inputs):
        return None
    found = folding.on_sizes(node) or []
    if any(it is None or isinstance(it, Formula) for array, _ in found for it in array.flat):
        return None
    return [of_elements(*result) for result in found]


def _moved(node: Node, operands: Sequence[Operand]) -> Value | Selected | None:
    """The nodes that take NonZero's own result, which need no gather and no scatter."""
    kind, (x, indices, updates, *_) = node.proto.op_type, [*operands, None, None]
    if isinstance(x, Selected):
        if kind == "Transpose" and x.content == "places" and node.get("perm", [1, 0]) == [1, 0]:
            return Selected(node[0].T, x.selection, "indices")
        return None
    if not isinstance(indices, Selected) or indices.content != "indices" or isinstance(x, Unsigned):
        return None
    mask, data = indices.selection.mask, node[0]
    if data.shape[: mask.ndim] != mask.shape:
        return None
    if kind == "GatherND" and not node.get("batch_dims"):
        return Selected(view(data, Merge(0, mask.ndim)), indices.selection)
    if kind != "ScatterND" or node.get("reduction", "none") != "none":
        return None
    if not isinstance(updates, Selected) or updates.content != "data":
        return None
    values = agree(view(node[2], Unmerge(0, mask.shape)), data.shape)
    return rf.where(view(mask, *[Merge(mask.ndim, 0)] * (data.ndim - mask.ndim)), values, data)


def _content(node: Node, operands: Sequence[Operand]) -> Content | None:
    """None if it takes NonZero's own result, or writes to rows other than their own."""
    kind = node.proto.op_type
    first, *others = (it.content if isinstance(it, Selected) else "data" for it in operands)
    given = {first, *others} - {"data", "indices"}
    if "places" in given:
        return None
    if kind == "Range" or (kind in _RESHAPING and first == "numbers"):
        return "numbers"
    if kind == "Concat" and first == "numbers" and set(others) <= {"data"}:
        is_column = node[0].shape[-1] == 1 and node.get("axis") in (-1, node[0].ndim - 1)
        return "keys" if is_column else "unknown"
    if kind == "ScatterND":
        wanted = ("keys",) if isinstance(operands[0], Selected) else ("data", "indices")
        if others[0] not in wanted or not {first, others[1]} <= {"data", "indices"}:
            return None
        return "data"
    return "unknown" if given else "data"


def _keeps_rows_apart(node: Node, operands: Sequence[Operand], count: Size) -> bool:
    """Whether each row of the results follows from that row of the selected operands alone."""
    kind, first = node.proto.op_type, operands[0]
    selected = [isinstance(it, Selected) for it in operands]
    counted = [number for number, it in enumerate(operands) if _mentions(it, count)]
    rank = 0 if first is None else len(first.shape)

    def spares_rows(axes: Sequence[int] | None, rank: int = rank) -> bool:
        return bool(axes) and all(axis_of(axis, rank) for axis in axes or ())

    if kind in ("ConstantOfShape", "Expand", "Reshape"):
        return _keeps_first_axis(node, operands, counted, count)
    if kind == "Range":
        return counted == [1] and [node.sizes(it) for it in range(3)] == [[0], [count], [1]]
    if kind == "Slice" and counted:
        limits = [node.sizes(1), node.sizes(2), node.sizes(3, default=[0])]
        return selected[0] and limits == [[0], [count], [0]] and node.sizes(4) in (None, [1])
    if counted:
        return False
    if kind in _ELEMENTWISE:
        rank = max(len(it.shape) for it in operands if it is not None)
        return all(_lines_up(it, rank) for it in operands if it is not None)
    if kind == "ScatterND":
        return all(selected[1:]) and node[1].ndim > 1
    if kind in ("Concat", "GatherElements"):
        return all(selected) and spares_rows([node.get("axis", 0)])
    if selected == [False, True]:  # a table, at selected indices
        takes_rows = kind == "Gather" and not spares_rows([node.get("axis", 0)])
        return takes_rows or (
            kind == "GatherND" and not node.get("batch_dims") and node[1].ndim > 1
        )
    if any(selected[1:]):
        return False
    if kind in _ALONG:
        return spares_rows([node.get("axis", _ALONG[kind])])
    if kind.startswith("Reduce") or kind in ("CumSum", "Squeeze"):
        return spares_rows(node.numbers(1, "axes"))
    if kind == "Unsqueeze":
        return spares_rows(axes := node.numbers(1, "axes"), rank + len(axes))
    if kind == "Slice":
        return spares_rows(node.numbers(3, "axes"))
    if kind == "Pad":
        return node.value(3) is None and node.sizes(1, "pads")[::rank] == [0, 0]
    if kind == "Transpose":
        return node.get("perm", [rank - 1])[0] == 0
    return kind == "MatMul" and rank > 1 and node[1].ndim <= 2


def _keeps_first_axis(
    node: Node, operands: Sequence[Operand], counted: Sequence[int], count: Size
) -> bool:
    """For an op whose last operand is the shape of its result."""
    last, x = len(operands) - 1, operands[0]
    if x is None or isinstance(operands[last], Selected) or counted not in ([], [last]):
        return False
    lead, *rest = node.sizes(last, "shape") or [None]
    if lead is None or _mentions(Sizes(np.array(rest, object), dtypes.INT64), count):
        return False
    if node.proto.op_type == "Reshape":
        keeps = lead == count or (lead == 0 and not node.get("allowzero"))
        fits = lead == -1 and product(rest) == product(x.shape[1:])
        return isinstance(x, Selected) and (keeps or fits)
    if node.proto.op_type == "Expand" and not _lines_up(x, 1 + len(rest)):
        return False
    return bool(lead == count or (lead == 1 and isinstance(x, Selected)))


def _lines_up(operand: Value | Selected, rank: int) -> bool:
    """Broadcast to `rank` axes, it has the rows in the first, or is the same for all rows."""
    if isinstance(operand, Selected):
        return len(operand.shape) == rank
    return len(operand.shape) < rank or (len(operand.shape) == rank and operand.shape[0] == 1)


def _mentions(operand: Operand, count: Size) -> bool:
    elements = operand.array.flat if isinstance(operand, Sizes) else ()
    used = symbols_in(it for it in elements if isinstance(it, Expression))
    return not set(used).isdisjoint(symbols_in([count]))


def _for_all(value: Value | None, selection: Selection) -> Value | None:
    """With the count of all the mask's places for that of the selected ones."""
    if not isinstance(value, Sizes) or not _mentions(value, selection.count):
        return value
    total = product(selection.mask.shape)
    elements = [total if it == selection.count else it for it in value.array.flat]
    return of_elements(np.array(elements, object).reshape(value.array.shape), value.dtype)


def _skipping(scatter: Node, selection: Selection) -> Node:
    """The indices of the other rows are out of range, and write nothing."""
    data, _, updates = scatter.inputs
    kept = view(selection.mask.flatten(), *[Merge(1, 0)] * (scatter[1].ndim - 1))
    return replace(scatter, inputs=[data, rf.where(kept, scatter[1], 2**62), updates])
