"""ONNX's Einsum, as views and matrix products from left to right."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rockfuse.graph.primitives import (
    agree_along,
    broadcast_shapes,
    convert,
    expand,
    is_real,
    reduce,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node
from rockfuse_dialects.sizes import Shape
from rockfuse_dialects.transforms import Embed, Merge, Unmerge, regroup
from rockfuse_runtime import Error

_ELLIPSIS = "..."


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. Those under an ellipsis count back from "-1"."""

    tensor: Tensor
    labels: list[str]

    def axes(self, labels: Sequence[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def sizes(self, labels: Sequence[str]) -> Shape:
        return tuple(self.tensor.shape[axis] for axis in self.axes(labels))

    def summed(self, kept: Collection[str]) -> _Term:
        dropped = self.axes([label for label in self.labels if label not in kept])
        labels = [label for label in self.labels if label in kept]
        return _Term(reduce(self.tensor, "sum", dropped), labels)


def _einsum(n: Node) -> Tensor:
    equation = n.get("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    if len(texts := left.split(",")) != len(n.inputs):
        raise Error(f"{equation!r} is not for {len(n.inputs)} operands")
    terms = [_Term(x, _labels(text, x.ndim)) for text, x in zip(texts, n.tensors, strict=True)]
    given = [label for term in terms for label in term.labels]
    spanned = len({label for label in given if not label.isalpha()})
    if not arrow:
        once = (label for label in given if label.isalpha() and given.count(label) == 1)
        right = _ELLIPSIS + "".join(sorted(once))
    wanted = _labels(right, len(right.replace(_ELLIPSIS, "")) + spanned * (_ELLIPSIS in right))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(given):
        raise Error(f"each label of the result of {equation!r} must be an operand's, and once")
    total, *later = map(_diagonal, terms)
    while later:
        term = later.pop(0)
        total = _contracted(total, term, {*wanted, *(it for own in later for it in own.labels)})
    total = total.summed(wanted)
    return total.tensor.permute(total.axes(wanted))


def _labels(text: str, rank: int) -> list[str]:
    before, dots, after = text.partition(_ELLIPSIS)
    spanned = rank - len(before + after)
    if spanned < 0 or (spanned and not dots) or not all(map(str.isalpha, before + after)):
        raise Error(f"{text!r} does not label {rank} axes")
    return [*before, *map(str, range(-spanned, 0)), *after]


def _diagonal(term: _Term) -> _Term:
    """Where a label repeats."""
    repeated = next((it for it in term.labels if term.labels.count(it) > 1), None)
    if repeated is None:
        return term
    pair = [axis for axis, label in enumerate(term.labels) if label == repeated][:2]
    others = [axis for axis in range(len(term.labels)) if axis not in pair]
    size, reason = term.tensor.shape[pair[0]], f"the axes {repeated!r} must have one size"
    square = agree_along(term.tensor, {pair[1]: size}, reason).permute(*pair, *others)
    taken = view(square, Merge(0, 2), Embed(0, (size,), (size + 1,)))
    return _diagonal(_Term(taken, [repeated, *(term.labels[axis] for axis in others)]))


def _contracted(a: _Term, b: _Term, kept: set[str]) -> _Term:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [it for it in shared if it in kept], [it for it in shared if it not in kept]
    rows, columns = ([it for it in term.labels if it not in shared] for term in (a, b))
    sizes = dict(zip(shared, broadcast_shapes(a.sizes(shared), b.sizes(shared)), strict=True))

    def matrices(term: _Term, own: list[str]) -> Tensor:
        pairs = zip(term.labels, term.tensor.shape, strict=True)
        whole = expand(term.tensor, tuple(sizes.get(label, size) for label, size in pairs))
        return view(whole, *regroup([term.axes(batch), term.axes(own), term.axes(inner)]))

    left, right = matrices(a, rows), matrices(b, columns)
    if inner and is_real(left):
        flat = left @ right.transpose(1, 2)
    else:
        flat = reduce(left[:, :, None] * right[:, None], "sum", [3])
    shapes = (tuple(sizes[label] for label in batch), a.sizes(rows), b.sizes(columns))
    result = view(flat, *(Unmerge(axis, shapes[axis]) for axis in (2, 1, 0)))
    return _Term(convert(result, left.dtype), [*batch, *rows, *columns])


OPS: dict[str, Converter] = {"Einsum": _einsum}
