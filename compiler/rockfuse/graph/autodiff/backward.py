"""Walks a graph backwards, and adds up what each node's rule gives its operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rockfuse.graph.attention import gradient as attention
from rockfuse.graph.attention import pattern
from rockfuse.graph.autodiff.rules import RULES, Rule
from rockfuse.graph.nodes import Node
from rockfuse.graph.operation import guarded, labelled, tensor, tensors_in
from rockfuse.graph.primitives import (
    agree,
    convert,
    is_real,
    splat,
)
from rockfuse.graph.recurrence import gradient as recurrence
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import volume
from rockfuse_runtime import Error, dtypes

Tensors = Tensor | Sequence[Tensor]
# The rules of nodes with several results, which may walk a graph of their own.
_OF_BUNDLES: dict[str, Rule] = {"rnn": recurrence.gradient, "attention": attention.gradient}


@guarded
def grad(y: Tensors, xs: Tensors, dy: Tensors | None = None) -> list[Tensor]:
    """The gradient of `sum(y * dy)` for each of `xs`. `dy` may be left out for a scalar `y`.

    `y` and `dy` may be lists. An `x` that `y` does not depend on gets zeros.
    """
    ys, wanted = _real_tensors("y", y), _real_tensors("x", xs)
    if len({id(it.graph) for it in tensors_in([ys, wanted, dy])}) != 1:
        raise Error("needs tensors of one graph")
    given = [None] * len(ys) if dy is None else _listed(dy)
    if len(given) != len(ys):
        raise Error(f"there are {len(ys)} tensors in y, but {len(given)} in dy")
    seeds = [(it, _seed(it, start)) for it, start in zip(ys, given, strict=True)]
    found = backward(seeds, wanted)
    return [found.get(x.position, splat(x, 0, x.shape, x.dtype)) for x in wanted]


def backward(seeds: Sequence[tuple[Tensor, Tensor]], xs: Iterable[Tensor]) -> dict[int, Tensor]:
    """The gradients that the seeds reach, by the position of their node."""
    graph, last = seeds[0][0].graph, max(y.position for y, _ in seeds)
    sources = {x.position for x in xs}
    needed = _downstream(graph.nodes[: last + 1], sources)
    gradients: dict[int, Tensor] = {}
    # For a node with several results, the gradient of each by its number.
    bundles: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)

    def add(x: Tensor, part: Tensor | None) -> None:
        if part is not None and x.position in needed and volume(x.shape):
            assert part.shape == x.shape
            part = convert(part, x.dtype)
            gradients[x.position] = (
                gradients[x.position] + part if x.position in gradients else part
            )

    with labelled("grad"):
        for y, dy in seeds:
            add(y, dy)
    for position in range(last, min(needed, default=last), -1):
        node = graph.nodes[position]
        if node.kind == "result" and position in gradients:
            bundles[node.operands[0]][node.settings["number"]] = gradients[position]
        elif (position in gradients or position in bundles) and not needed.isdisjoint(
            node.operands
        ):
            y, operands = Tensor(graph, position), [Tensor(graph, it) for it in node.operands]
            if (written := pattern.ending_in(y)) and sources.isdisjoint(written.inner):
                with labelled("attention_backward"):
                    for operand, part in attention.of_pattern(
                        backward, written, gradients[position]
                    ):
                        add(operand, part)
                continue
            if node.kind in ("branch", "loop"):
                raise Error(f"a {node.kind} that the data decides has no gradient")
            with labelled(f"{node.label.removesuffix('_backward')}_backward"):
                if node.kind in _OF_BUNDLES:
                    parts = _OF_BUNDLES[node.kind](backward, bundles[position], y, *operands)
                else:
                    parts = RULES[node.kind](gradients[position], y, *operands)
                for operand, part in zip(operands, parts, strict=True):
                    add(operand, part)
    return gradients


def _downstream(nodes: Sequence[Node], sources: set[int]) -> set[int]:
    reached = set(sources)
    for position in range(min(sources, default=0), len(nodes)):
        node = nodes[position]
        if dtypes.is_float(node.dtype) and not reached.isdisjoint(node.operands):
            reached.add(position)
    return reached


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _real_tensors(name: str, value: Tensors) -> list[Tensor]:
    items = [tensor(name, item) for item in _listed(value)]
    for item in items:
        if not is_real(item):
            raise Error(f"only floats have gradients, and {name} is {item.type}")
    return items


def _seed(y: Tensor, dy: object) -> Tensor:
    if dy is None:
        if volume(y.shape) != 1:
            raise Error(f"y is {y.type}, which is no scalar: pass dy")
        return splat(y, 1, y.shape, y.dtype)
    dy = dy if isinstance(dy, Tensor) else y.graph.constant(dy)
    return agree(dy, y.shape, f"y has shape {y.shape}, but dy has {dy.shape}")
