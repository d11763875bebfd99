"""Chooses an attention's config."""

from __future__ import annotations

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis.body import Body
from rockfuse.tiling import attention as tiling
from rockfuse.tiling.attention import AttentionConfig, AttentionProblem
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import Point, ceil_div, typical, typical_shape, volume

_REGISTERS_PER_RETRY = 0.9


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    attributes.put(
        body.function, config=_config(problem_of(body.attention), options, spill_retries)
    )


def problem_of(op: ir.OpView, at: Point | None = None) -> AttentionProblem:
    (attention, operands), direction = rock.attention_of(op), attributes.get(op, "direction")
    batch, heads, group, queries, width = typical_shape(shape_of(operands.query), at)
    keys, value_width = typical_shape(shape_of(operands.value)[-2:], at)
    parts = typical(attributes.get(op, "parts", 1), at)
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
        causal=attention.causal and typical(attention.diagonal, at) < queries,
        masked=operands.mask is not None or operands.seeds is not None,
    )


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
