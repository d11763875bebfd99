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
from rockfuse.tiling import cost
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.elements import accumulator_of
from rockfuse_dialects.sizes import bound

# How many times as fast a split must be. It takes the epilogue out of the GEMM's kernel, and a
# layer with its activation is meant to stay one kernel.
_MIN_GAIN = 1.05
_MIN_GAIN_WITH_EPILOGUE = 2.5


def split_k(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    for op in ops_named(main, "rock.gemm"):
        if options.helper_kernels and not attributes.get(op, "k_limits"):
            config = _choose(op, options)
            if config.split_k > 1:
                with before(op):
                    k = bound(shape_of(op.operands[0])[2])
                    replace(op, _in_parts(op, Split.of(k, config.split_k, config.block_k)))
    canonicalize(main)


def _choose(op: ir.OpView, options: Options) -> GemmConfig:
    if tuned := tuned_config(op, options):
        return tuned
    problem, space = problem_of(op), config_space(options.chip)
    gain = space.best_seconds(problem) + cost.LAUNCH_SECONDS
    gain /= space.best_seconds(problem, split=True) + cost.LAUNCH_SECONDS
    keeps_epilogue = _has_epilogue(op.result) and not attributes.get(op, "gradient")
    needed = _MIN_GAIN_WITH_EPILOGUE if keeps_epilogue else _MIN_GAIN
    return space.ranked(problem, split=gain >= needed)[0]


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
    """Each part is one more GEMM of the batch."""
    (batches, m, n), element = shape_of(op.result), element_of(op.result)
    operands = [
        split.cut(Named.of(operand, ["g", "row", "k"]).filled("g"), "k")
        .group(g=["part", "g"], row=["row"], k=["k"])
        .value
        for operand in op.operands
    ]
    partial = tensor_type((shape_of(operands[0])[0], m, n), accumulator_of(element))
    sums = Named.of(rock.like(op, operands, partial), ["g", "m", "n"])
    sums = sums.split("g", part=split.parts, g=bound(batches)).crop("g", batches)
    return merge(sums, ["g", "m", "n"], "sum", element).value
