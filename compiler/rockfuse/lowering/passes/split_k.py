"""Splits a GEMM with too few tiles along k, and adds the parts up in a second kernel.

The parts are f32 (or i32) and are added in a fixed order, so results repeat bit for bit.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis.gemm_problems import problem_of
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.schedule import tuned_config
from rockfuse.lowering.named import Named
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace,
)
from rockfuse.lowering.splitting import Split, merge
from rockfuse.tiling.configs import GemmConfig
from rockfuse.tiling.space import MIN_STEPS
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.elements import accumulator_of
from rockfuse_dialects.sizes import Point, Size, is_open, maximum, minimum, stretched

# How many times as fast a split must be. It takes the epilogue out of the GEMM's kernel, and a
# layer with its activation is meant to stay one kernel.
_MIN_GAIN = 1.05
_MIN_GAIN_WITH_EPILOGUE = 2.5


def split_k(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    for op in ops_named(main, "rock.gemm"):
        # Whether to split one with an open number of tiles is left to `add_size_alternatives`.
        if may_split(op, options) and not is_open(*shape_of(op.result)):
            k = shape_of(op.operands[0])[2]
            config = _choose(op, options, stretched(k))
            if config.split_k > 1:
                with before(op):
                    replace(op, _in_parts(op, split_of(k, config.split_k, config)))
    canonicalize(main)


def may_split(op: ir.OpView, options: Options) -> bool:
    counts_k = any(attributes.get(op, name) for name in ("k_limits", "blocks"))
    return options.helper_kernels and not counts_k


def split_of(k: Size, parts: Size, config: GemmConfig) -> Split:
    """An open K that turns out short has fewer parts, so that each still has some steps."""
    if is_open(k):
        parts = maximum(minimum(parts, k // (MIN_STEPS * config.block_k)), 1)
    return Split.of(k, parts, config.block_k)


def needed_gain(op: ir.OpView) -> float:
    keeps_epilogue = _has_epilogue(op.result) and not attributes.get(op, "gradient")
    return _MIN_GAIN_WITH_EPILOGUE if keeps_epilogue else _MIN_GAIN


def _choose(op: ir.OpView, options: Options, longest: Point) -> GemmConfig:
    if tuned := tuned_config(op, options):
        return tuned
    space = config_space(options.chip)
    for problem in (problem_of(op), problem_of(op, at=longest)):
        gain = space.best_seconds(problem) + options.chip.launch_seconds
        gain /= space.best_seconds(problem, split=True) + options.chip.launch_seconds
        if gain >= needed_gain(op):
            return space.ranked(problem, split=True)[0]
    return space.ranked(problem)[0]


def _has_epilogue(value: ir.Value) -> bool:
    """Whether the result meets another tensor in elementwise work, as a bias is added."""
    for user in (use.owner for use in value.uses):
        if rock.name_of(user) in ("rock.transform", "rock.copy"):
            if _has_epilogue(user.result):
                return True
        elif rock.is_elementwise(user):
            return True
    return False


def _in_parts(op: ir.OpView, split: Split) -> ir.Value:
    return merged(partial_sums(op, split), split, op.result)


def partial_sums(op: ir.OpView, split: Split) -> ir.Value:
    """Each part is one more GEMM of the batch."""
    operands = [
        split.cut(Named.of(operand, ["g", "row", "k"]), "k")
        .group(g=["part", "g"], row=["row"], k=["k"])
        .value
        for operand in op.operands
    ]
    batches, m, n = shape_of(op.result)
    partial = tensor_type((split.parts * batches, m, n), accumulator_of(element_of(op.result)))
    sums = rock.like(op, operands, partial)
    attributes.put(sums.owner, partial=True)
    return sums


def merged(partials: ir.Value, split: Split, like: ir.Value) -> ir.Value:
    sums = Named.of(partials, ["g", "m", "n"]).split("g", part=split.parts, g=shape_of(like)[0])
    follows = is_open(split.parts) or None
    return merge(sums, ["g", "m", "n"], "sum", element_of(like), is_split=follows).value
