"""Finds attention that is written out: a product, a scale and masks, a softmax, and a product.

Casts and reshapes may lie between any two of them. The scale may also be on the query or the key,
and exporters follow the softmax with `where(isnan(weights), 0, weights)`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from rockfuse.graph.attention import logits
from rockfuse.graph.attention.heads import arrange
from rockfuse.graph.attention.logits import Edit
from rockfuse.graph.attention.primitive import attend, can_fuse
from rockfuse.graph.operation import labelled
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.shapes import reshape
from rockfuse.graph.primitives import as_element, is_real, view
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import index
from rockfuse_dialects.attention import Attention
from rockfuse_dialects.sizes import Shape, product
from rockfuse_dialects.transforms import Pad, Transform, View, linearize

# More ops than this between a product and its softmax are no scale and mask.
_MAX_EDITS = 6


@dataclass(frozen=True)
class _Scaled:
    """A product's operand is a view of `base`, times `factor`."""

    base: Tensor
    chain: tuple[Transform, ...] = ()
    factor: float = 1.0


@dataclass(frozen=True)
class Pattern:
    """`front` is the axes of the scores ahead of the queries. `inner` is the nodes in it."""

    query: _Scaled
    key: _Scaled
    value: Tensor
    edits: tuple[Edit, ...]
    safe: bool
    front: Shape
    inner: frozenset[int]

    def fused(self, given: Callable[[Tensor], Tensor] = lambda operand: operand) -> Tensor:
        """The last product's result, from what is `given` for each tensor that it reads."""
        query, key = (view(given(it.base), *it.chain) for it in (self.query, self.key))
        value, shape = given(self.value).transpose(1, 2), (*query.shape[:2], self.value.shape[1])
        query, key, value = (reshape(x, (*self.front, *x.shape[1:])) for x in (query, key, value))

        def operand(edit: Edit) -> Tensor | float:
            if isinstance(edit.operand, float):
                return edit.operand
            scores = (*query.shape[:-1], key.shape[-2])
            return reshape(given(edit.operand), scores if edit.is_mask else ())

        edits = [edit._replace(operand=operand(edit)) for edit in self.edits]
        query, scale, mask = logits.fold(query, edits, where)
        attention = Attention(scale, safe=self.safe)
        heads, operands = arrange(attention, query, key, value, mask)
        return reshape(heads.from_rows(attend("forward", attention, operands)[0]), shape)


def rewritten(y: Tensor) -> Tensor | None:
    if (pattern := ending_in(y)) is None:
        return None
    with labelled("attention"):
        return pattern.fused()


def ending_in(y: Tensor) -> Pattern | None:
    if not _is_product(y):
        return None
    weights, value = _operands(y)
    walk = _Walk(weights.shape[-1])
    weights = walk.under(weights)
    unguarded = walk.without_nan_guard(weights)
    safe = unguarded is not None
    scores = walk.softmax_of(weights if unguarded is None else unguarded)
    found = None if scores is None else walk.edits_of(scores, _MAX_EDITS)
    if scores is None or found is None:
        return None
    first, edits = found
    query, key = _operands(first)
    if first.shape[:2] != y.shape[:2] or query.dtype != value.dtype:
        return None
    scaled = [walk.without_scale(operand) for operand in (query, key)]
    edits = [Edit("scale", operand.factor) for operand in scaled] + edits
    if not logits.can_fold(edits) or not can_fuse(query, value.transpose(1, 2)):
        return None
    front = scores.shape[:-2] if scores.shape[-2:] == first.shape[1:] else first.shape[:1]
    return Pattern(scaled[0], scaled[1], value, tuple(edits), safe, front, frozenset(walk.seen))


class _Walk:
    """From the weights back to the first product. All on the way have rows of so many `keys`."""

    def __init__(self, keys: object) -> None:
        self.seen: set[int] = set()
        self._keys = keys

    def under(self, x: Tensor) -> Tensor:
        """What lies under casts, and under reshapes that keep the rows."""
        while True:
            self.seen.add(x.position)
            source = next(iter(_operands(x)), x)
            keeps_rows = x.node.kind == "view" and source.shape[-1:] == (self._keys,)
            if not (_is_cast(x) or (keeps_rows and _only_reshapes(_view_of(x)))):
                return x
            x = source

    def without_nan_guard(self, x: Tensor) -> Tensor | None:
        if _function(x) == "where":
            condition, zero, weights = _operands(x)
            tested = {self.under(it).position for it in _operands(condition)}
            is_guard = _function(condition) == "ne" and _number(zero) == 0
            if is_guard and tested == {self.under(weights).position}:
                return self.under(weights)
        return None

    def softmax_of(self, weights: Tensor) -> Tensor | None:
        """The scores of `exp(scores - max(scores))`, times one over its sum or divided by that."""
        if _function(weights) not in ("mul", "div"):
            return None
        powers, divisor = _operands(weights)
        total, chain = self._through_views(divisor)
        if _function(weights) == "mul":
            if _function(total) != "div" or _number(_operands(total)[0]) != 1:
                return None
            total, below = self._through_views(_operands(total)[1])
            chain = below + chain
        if _function(powers) != "exp" or not _spreads(total, chain, "sum", powers):
            return None
        (shifted,) = _operands(powers)
        if _function(shifted) != "sub":
            return None
        scores, peak = _operands(shifted)
        self.seen |= {powers.position, shifted.position}
        return scores if _spreads(*self._through_views(peak), "max", scores) else None

    def edits_of(self, scores: Tensor, most: int) -> tuple[Tensor, list[Edit]] | None:
        """The product that the scores come from, and what was done to it."""
        scores = self.under(scores)
        if _is_product(scores):
            return (scores, []) if scores.shape[-1] == self._keys else None
        for source, edit in _readings(scores) if most else ():
            if found := self.edits_of(source, most - 1):
                return found[0], [*found[1], edit]
        return None

    def without_scale(self, operand: Tensor) -> _Scaled:
        top, chain = self._through_views(operand, passes_detach=False)
        walk = _Walk(None)
        for source, (kind, factor, _) in _readings(walk.under(top)):
            is_plain = kind == "scale" and isinstance(factor, float) and factor > 0
            if is_plain and not any(isinstance(link, Pad) for link in chain):
                base = walk.under(source)
                if base.dtype == operand.dtype:
                    self.seen |= walk.seen - {base.position}
                    return _Scaled(base, chain, factor)
        return _Scaled(operand)

    def _through_views(
        self, x: Tensor, passes_detach: bool = True
    ) -> tuple[Tensor, tuple[Transform, ...]]:
        chain: tuple[Transform, ...] = ()
        while x.node.kind == "view" or (passes_detach and x.node.kind == "detach"):
            self.seen.add(x.position)
            x, chain = _operands(x)[0], x.node.settings.get("chain", ()) + chain
        return x, chain


def _readings(x: Tensor) -> list[tuple[Tensor, Edit]]:
    """Each way to see `x` as an edit of one of its operands."""
    function, operands = _function(x), _operands(x)
    if function == "add":
        return [(a, Edit("add", b)) for a, b in (operands, operands[::-1])]
    if function == "mul":
        pairs = [(a, _factor(b)) for a, b in (operands, operands[::-1])]
        return [(a, Edit("scale", factor)) for a, factor in pairs if factor is not None]
    if function == "div" and (divisor := _number(operands[1])):
        return [(operands[0], Edit("scale", 1 / divisor))]
    if function == "div" and isinstance(scalar := _factor(operands[1]), Tensor):
        return [(operands[0], Edit("divide", scalar))]
    if function == "where":
        condition, chosen, otherwise = operands
        if (fill := _number(otherwise)) is not None:
            return [(chosen, Edit("keep", condition, fill))]
        if (fill := _number(chosen)) is not None:
            return [(otherwise, Edit("hide", condition, fill))]
    return []


def _spreads(reduced: Tensor, chain: tuple[Transform, ...], combine: str, source: Tensor) -> bool:
    """Whether the chain gives each element of `source` this reduction of its own row."""
    node = reduced.node
    if node.kind != "reduce" or (node.settings["combine"], node.settings["axes"]) != (combine, 1):
        return False
    seen, at = View(reduced.shape, chain), _axes(source.shape)
    return (
        node.operands == (source.position,)
        and seen.shape == source.shape
        and not seen.locate(at)[1]
        and seen.offset(at) == linearize(at[:-1], reduced.shape)
    )


def _only_reshapes(seen: View) -> bool:
    at = _axes(seen.shape)
    is_whole = product(seen.shape) == product(seen.source) and not seen.locate(at)[1]
    return seen.keeps_order or (is_whole and seen.offset(at) == linearize(at, seen.shape))


def _factor(x: Tensor) -> Tensor | float | None:
    """The one number, or the tensor of one element, that it repeats."""
    if (number := _number(x)) is not None:
        return number
    while x.node.kind == "view" and not any(isinstance(it, Pad) for it in _view_of(x).chain):
        x = _operands(x)[0]
    return x if product(x.shape) == 1 else None


def _number(x: Tensor) -> float | None:
    """What it holds everywhere, if that is known."""
    node = x.node
    if node.kind == "splat":
        return float(node.settings["number"])
    if node.kind == "constant" and product(x.shape) == 1:
        return float(x.graph.weights[node.settings["name"]].item())
    if _is_cast(x) and (number := _number(_operands(x)[0])) is not None:
        return float(as_element(number, x.dtype))
    is_repeat = node.kind == "view" and not any(isinstance(it, Pad) for it in _view_of(x).chain)
    return _number(_operands(x)[0]) if is_repeat else None


def _is_product(x: Tensor) -> bool:
    return x.node.kind == "gemm" and is_real(x) and x.node.settings["fp16_alt"] == -1


def _is_cast(x: Tensor) -> bool:
    return x.node.kind == "convert" and is_real(x) and is_real(_operands(x)[0])


def _function(x: Tensor) -> str:
    return str(x.node.settings["function"]) if x.node.kind == "elementwise" else ""


def _operands(x: Tensor) -> list[Tensor]:
    return [Tensor(x.graph, position) for position in x.node.operands]


def _view_of(x: Tensor) -> View:
    return View(_operands(x)[0].shape, x.node.settings["chain"])


def _axes(shape: Shape) -> tuple[index.Index, ...]:
    return tuple(index.variable(f"axis{axis}", size) for axis, size in enumerate(shape))
