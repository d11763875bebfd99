"""The gradient of an `attention` node: two more of them, which form the weights again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from rockfuse.graph.attention import unfused
from rockfuse.graph.attention.pattern import Pattern
from rockfuse.graph.attention.primitive import attend
from rockfuse.graph.primitives import emit, is_real, splat, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.attention import Attention, Operands, in_slots

Backward = Callable[[Sequence[tuple[Tensor, Tensor]], Iterable[Tensor]], Mapping[int, Tensor]]


def gradient(
    backward: Backward, seeds: Mapping[int, Tensor], node: Tensor, *given: Tensor
) -> list[Tensor | None]:
    """`seeds` has the gradients of the node's results, by their numbers."""
    settings = node.node.settings
    if settings["direction"] != "forward":
        return _of_a_gradient(backward, seeds, node, given)
    attention, operands = settings["attention"], in_slots(given, settings["slots"])
    output, logsumexp, remainder = attend("forward", attention, operands)
    dy = seeds.get(0, splat(output, 0, output.shape, output.dtype))
    # In exact arithmetic the remainder is zero, so its own gradient goes nowhere.
    delta = delta_of(output, dy) - seeds[1] if 1 in seeds else delta_of(output, dy)
    operands = operands._replace(output_gradient=dy, logsumexp=logsumexp, delta=delta)
    if is_real(operands.mask):
        operands = operands._replace(remainder=remainder)
    found = gradients(attention, operands)
    return [part for part, filled in zip(found, settings["slots"], strict=True) if filled]


def delta_of(output: Tensor, output_gradient: Tensor) -> Tensor:
    return (widen(output) * widen(output_gradient)).sum(-1, keepdim=True)


def gradients(attention: Attention, operands: Operands[Tensor]) -> Operands[Tensor]:
    """Those of the query, the key, the value and an additive mask."""
    d_query, *d_mask = attend("query", attention, operands)
    return Operands(d_query, *attend("key_value", attention, operands), *d_mask)


def of_pattern(
    backward: Backward, found: Pattern, dy: Tensor
) -> list[tuple[Tensor, Tensor | None]]:
    """Each tensor that written-out attention reads, and its gradient by the fused kernels."""
    pairs: list[tuple[Tensor, Tensor]] = []

    def given(operand: Tensor) -> Tensor:
        pairs.append((operand, _alias(operand)))
        return pairs[-1][1]

    parts = backward([(found.fused(given), dy)], [alias for _, alias in pairs if is_real(alias)])
    return [(operand, parts.get(alias.position)) for operand, alias in pairs]


def _alias(x: Tensor) -> Tensor:
    """A node of its own for one use of `x`, at which a walk finds the partial derivative."""
    return emit("recall", [x, x], x.shape, x.dtype)


def _of_a_gradient(
    backward: Backward, seeds: Mapping[int, Tensor], node: Tensor, given: Sequence[Tensor]
) -> list[Tensor | None]:
    settings = node.node.settings
    own = list(map(_alias, given))
    operands = in_slots(own, settings["slots"])
    results = unfused.attend(settings["direction"], settings["attention"], operands)
    found = backward([(results[number], dy) for number, dy in seeds.items()], filter(is_real, own))
    return [found.get(operand.position) for operand in own]
