"""Chooses an attention's config."""

from __future__ import annotations

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis.body import Body
from rockfuse.tiling import attention as tiling
from rockfuse.tiling.attention import AttentionConfig, AttentionProblem
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import Size, bound, ceil_div, typical, typical_shape, volume

_REGISTERS_PER_RETRY = 0.9
_DECODED, _LEAST_OPEN = 8, 512


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    attributes.put(
        body.function, config=_config(problem_of(body.attention), options, spill_retries)
    )


def problem_of(op: ir.OpView) -> AttentionProblem:
    (attention, operands), direction = rock.attention_of(op), attributes.get(op, "direction")
    batch, heads, group, _, width = typical_shape(shape_of(operands.query))
    queries, keys = (_length(shape_of(matrix)[-2]) for matrix in (operands.query, operands.key))
    value_width, parts = map(
        typical, (shape_of(operands.value)[-1], attributes.get(op, "parts", 1))
    )
    heads, rows, streamed = (
        (batch * heads, keys, group * queries)
        if direction == "key_value"
        else (batch * heads * group, queries, keys)
    )
    longest = volume(
        shape_of(operands.query)[2:4] if direction == "key_value" else shape_of(operands.key)[3:4]
    )
    return AttentionProblem(
        direction,
        attributes.get(op, "precision"),
        heads * parts,
        rows,
        ceil_div(streamed, parts),
        width,
        value_width,
        longest=max(longest, 1),
        causal=attention.causal and typical(attention.diagonal) < queries,
        masked=operands.mask is not None or operands.seeds is not None,
    )


def _length(size: Size) -> int:
    """Any tiles are quick on short rows, so open ones get those for longer, unless very few."""
    usual = typical(size)
    return usual if usual <= _DECODED else min(max(usual, _LEAST_OPEN), bound(size))


def _config(problem: AttentionProblem, options: Options, spill_retries: int) -> AttentionConfig:
    if options.attention_config:
        return AttentionConfig(*options.attention_config)

    def registers(config: AttentionConfig) -> int:
        return tiling.usage(problem, config, options.chip).registers

    configs = tiling.ranked(problem, options.chip)
    for _ in range(spill_retries):
        limit = registers(configs[0]) * _REGISTERS_PER_RETRY
        configs = [config for config in configs if registers(config) <= limit] or configs
    return configs[0]
