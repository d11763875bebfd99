"""The ops of `torch/attention.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rockfuse.graph.attention.gradient import delta_of, gradients
from rockfuse.graph.attention.heads import Heads, arrange
from rockfuse.graph.attention.primitive import attend
from rockfuse.graph.operation import fixed
from rockfuse.graph.ops.attention import with_scale
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.attention import Attention, Operands
from rockfuse_dialects.sizes import Size


def _forward(*arguments: Any) -> list[Tensor]:
    attention, heads, operands = _arranged(*arguments[:-1])
    return list(map(heads.from_rows, attend("forward", attention, operands)))


def _backward(
    dy: Tensor, y: Tensor, logsumexp: Tensor, remainder: Tensor | None, *arguments: Any
) -> list[Tensor]:
    attention, heads, operands = _arranged(*arguments[:-1])
    operands = operands._replace(
        output_gradient=heads.rows(dy),
        logsumexp=heads.rows(logsumexp),
        remainder=None if remainder is None else heads.rows(remainder),
        delta=heads.rows(delta_of(y, dy)),
    )
    d_query, d_key, d_value, *d_scores = gradients(attention, operands).given
    found = [heads.from_rows(d_query), *map(heads.from_shared, (d_key, d_value))]
    return found + list(map(heads.from_rows, d_scores if arguments[-1] else []))


def _arranged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    dropout: float,
    causal: bool,
    diagonal: Size,
    scale: float | None,
    safe: bool,
) -> tuple[Attention, Heads, Operands[Tensor]]:
    for x in (query, key, value):
        fixed(x.shape[-1], "the width of a head")
    attention = Attention(with_scale(query, scale)[1], causal, diagonal, float(dropout), safe)
    heads, operands = arrange(attention, query, key, value, mask, grouped=True)
    return attention, heads, operands._replace(seeds=None if seeds is None else heads.rows(seeds))


OPS: dict[str, Callable[..., Any]] = {"attention": _forward, "attention_backward": _backward}
