"""Finds attention that a model writes out, in Dynamo's graph, and puts our op in its place.

`graph/attention/pattern.py` finds it too, but in training autograd would have saved the weights by
then. Each step from the first product to the last must have no other reader.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

from rockfuse.graph.attention import logits
from rockfuse.graph.attention.logits import Edit
from rockfuse.graph.attention.primitive import MAX_WIDTH
from rockfuse.torch import fakes
from rockfuse.torch.tracing.attention import attend

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_RESHAPES = ("view", "reshape", "flatten", "unflatten")
# A product with its second operand as it is, and transposed. The leading letters are the same.
_EINSUMS = {
    False: re.compile(r"([\w.]*)(\w)(\w),\1\3(\w)->\1\2\4"),
    True: re.compile(r"([\w.]*)(\w)(\w),\1(\w)\3->\1\2\4"),
}
# Between a pattern's ends, these could change what its operands hold, or how it is computed.
_INTERFERING = re.compile(
    r".*[^_]_|i(add|sub|mul|truediv|and|or)|setitem|.*(grad_enabled|autocast)"
)


@dataclass
class _Chain:
    """The nodes from the last product back, and each edit with the node that made it."""

    nodes: list[fx.Node]
    edits: list[tuple[Edit, fx.Node]] = field(default_factory=list)
    dropout: float = 0.0

    def take(self, node: Any) -> str:
        """The name of the next node that computes; empty if it cannot be part of a pattern."""
        while _is_tensor(node) and len(node.users) == 1 and _keeps_matrices(node, self.nodes[-1]):
            self.nodes.append(node)
            if _name(node) not in (*_CASTS, *_RESHAPES):
                return _name(node)
            node = node.args[0]
        return ""


def fuse(module: fx.GraphModule) -> None:
    for last in list(module.graph.nodes):
        if _is_tensor(last) and _fake(last).requires_grad and (factors := _factors(last)):
            _fuse(last, *factors)
    module.recompile()


def _fuse(last: fx.Node, weights: fx.Node, value: fx.Node, transposed: bool) -> None:
    chain, graph = _Chain([last]), last.graph
    if transposed or not _find_softmax(chain, weights) or not _find_scores(chain):
        return
    first, edits = chain.nodes[-1], [edit for edit, _ in reversed(chain.edits)]
    query, key, is_transposed = _factors(first) or (*first.args[1:3], False)
    if _fake(first).dtype != _fake(last).dtype or not logits.can_fold(edits):
        return
    # Our op would fix an open width, which may be no head's: some models attend over channels.
    widths = [_fake(node).shape[-1] for node in (query, value)]
    if not all(map(is_concrete_int, widths)) or max(fakes.hints(widths)) > MAX_WIDTH:
        return
    between = itertools.takewhile(lambda node: node is not last, _after(first))
    if any(_interferes(node) for node in between if node not in chain.nodes):
        return
    # A model may split the batch into heads for its masks, and join it again.
    front, split = _fake(first).shape[:-2], None
    masked = [_fake(node).shape[:-2] for edit, node in chain.edits if edit.is_mask]
    if masked and not _are_equal(masked[0], front):
        split = fakes.hints(masked[0][1:])
        if not _are_equal(split, masked[0][1:]):
            return
    shapes = [_fake(node).shape[:-2] for node in (weights, last)]
    if not all(_are_equal(it, front) for it in shapes) or not all(
        _are_equal(it, masked[0]) for it in masked
    ):
        return

    settings = (is_transposed, _fake(last).dtype, split, list(map(tuple, edits)), chain.dropout)
    with graph.inserting_before(last):
        fused = graph.call_function(_attention, (query, key, value, *settings))
    fused.meta = last.meta
    last.replace_all_uses_with(fused)
    for node in chain.nodes:
        graph.erase_node(node)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_transposed: bool,
    dtype: torch.dtype,
    split: Sequence[int] | None,
    edits: Sequence[tuple[Any, ...]],
    dropout: float,
) -> Tensor:
    """`dtype` is that of the products, which autocast may have chosen."""
    key = key if is_transposed else key.mT
    front = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    matrices = [x.to(dtype).expand(*front, -1, -1) for x in (query, key, value)]
    if split is not None:
        matrices = [x.reshape(-1, *split, *x.shape[-2:]) for x in matrices]
    query, scale, mask = logits.fold(matrices[0], list(map(Edit._make, edits)), torch.where)
    y = attend(query, matrices[1], matrices[2], mask, dropout, False, scale, safe=False)[0]
    return y.view(*front, *y.shape[-2:])


def _find_softmax(chain: _Chain, weights: fx.Node) -> bool:
    name = chain.take(weights)
    if name == "dropout":
        node = chain.nodes[-1]
        rate = _argument(node, 1, "p", 0.5)
        drops = _argument(node, 2, "training", node.kwargs.get("train", True))
        if not isinstance(rate, int | float) or not isinstance(drops, bool):
            return False
        chain.dropout, name = float(rate * drops), chain.take(node.args[0])
    node = chain.nodes[-1]
    return name == "softmax" and _argument(node, 1, "dim") in (-1, _fake(node).ndim - 1)


def _find_scores(chain: _Chain, source: Any = None) -> bool:
    """Goes on to the first product, which then ends the chain."""
    taken, edited = len(chain.nodes), len(chain.edits)
    if name := chain.take(source or chain.nodes[-1].args[0]):
        node = chain.nodes[-1]
        if _factors(node):
            return True
        if name == "baddbmm" and len(node.args) == 3:
            alpha, beta = (node.kwargs.get(it, 1) for it in ("alpha", "beta"))
            if isinstance(alpha, int | float) and beta in (0, 1):
                added = [Edit("add", node.args[0])] * int(beta)
                chain.edits += [(edit, node) for edit in (*added, Edit("scale", float(alpha)))]
                return True
        for operand, edit in _readings(name, node):
            chain.edits[edited:] = [(edit, node)]
            is_whole = _is_tensor(operand) and _are_equal(_fake(operand).shape, _fake(node).shape)
            if is_whole and _find_scores(chain, operand):
                return True
    del chain.nodes[taken:], chain.edits[edited:]
    return False


def _readings(name: str, node: fx.Node) -> Iterator[tuple[Any, Edit]]:
    """Each way to see the node as an edit of one of its operands."""
    operands = () if node.kwargs else node.args
    name = {"iadd": "add", "imul": "mul", "itruediv": "div", "truediv": "div"}.get(name, name)
    match name.removesuffix("_"), operands:
        case "add", (a, b) if _is_tensor(a) and _is_tensor(b):
            yield from ((a, Edit("add", b)), (b, Edit("add", a)))
        case "mul", (a, b):
            for scores, factor in ((a, b), (b, a)):
                if _is_number(factor) or _is_scalar(factor):
                    yield scores, Edit("scale", float(factor) if _is_number(factor) else factor)
        case "div", (a, b) if _is_number(b) and b:
            yield a, Edit("scale", 1 / b)
        case "div", (a, b) if _is_scalar(b):
            yield a, Edit("divide", b)
        case "masked_fill", (a, hidden, fill) if _is_number(fill):
            yield a, Edit("hide", hidden, float(fill))
        case "where", (seen, a, fill) if _is_number(fill) and node.op == "call_function":
            yield a, Edit("keep", seen, float(fill))
        case "where", (hidden, fill, a) if _is_number(fill) and node.op == "call_function":
            yield a, Edit("hide", hidden, float(fill))


def _factors(node: fx.Node) -> tuple[Any, Any, bool] | None:
    """The operands of a product of float matrices, and whether it transposes the second."""
    name, operands, transposed = _name(node), node.args, False
    if name == "einsum" and isinstance(operands[0], str):
        equation, operands = operands[0].replace(" ", ""), operands[1:]
        forms = [form for form, text in _EINSUMS.items() if text.fullmatch(equation)]
        letters = equation.partition(",")[0].replace(".", "") + equation[-1]
        if not forms or len(set(letters)) < len(letters):
            return None
        transposed = forms[0]
    elif name not in ("matmul", "bmm"):
        return None
    if node.kwargs or len(operands) != 2 or not all(map(_is_tensor, operands)):
        return None
    first, second = operands
    return (first, second, transposed) if min(_fake(first).ndim, _fake(second).ndim) >= 2 else None


def _after(node: fx.Node) -> Iterator[fx.Node]:
    while True:
        yield (node := node.next)


def _interferes(node: fx.Node) -> bool:
    in_place = "out" in node.kwargs or node.kwargs.get("inplace")
    is_opaque = isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    return bool(in_place or is_opaque or _INTERFERING.fullmatch(_name(node)))


def _keeps_matrices(node: fx.Node, reader: fx.Node) -> bool:
    own, read = _fake(node), _fake(reader)
    is_weights = _factors(reader) is not None
    return own.device == read.device and (is_weights or _are_equal(own.shape[-2:], read.shape[-2:]))


def _name(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    is_pytorchs = str(getattr(node.target, "__module__", "")).startswith(("torch", "_operator"))
    return (
        getattr(node.target, "__name__", "") if node.op == "call_function" and is_pytorchs else ""
    )


def _argument(node: fx.Node, number: int, name: str, default: Any = None) -> Any:
    return node.args[number] if number < len(node.args) else node.kwargs.get(name, default)


def _fake(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_tensor(value: Any) -> bool:
    """Of a float type that we have."""
    fake = _fake(value) if isinstance(value, fx.Node) else None
    is_plain = isinstance(fake, Tensor) and not fake.is_nested and fakes.is_supported(fake)
    return is_plain and fake.is_floating_point()  # type: ignore[union-attr]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _is_scalar(value: Any) -> bool:
    """A number that only the call knows."""
    return isinstance(value, fx.Node) and (
        isinstance(_fake(value), float | torch.SymFloat)
        or (_is_tensor(value) and not _fake(value).ndim)
    )


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))
