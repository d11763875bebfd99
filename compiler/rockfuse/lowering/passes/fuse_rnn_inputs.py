"""Moves a layer's input product into its recurrence, where one workgroup can hold both weights.

The GEMM writes every gate of every step, only for the recurrence to read them back. Fused, the
recurrence reads the input itself, and what remains of the sequence is the bias.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.gemm_problems import problem_of
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.rnn.cell import Cell
from rockfuse.lowering.named import Named
from rockfuse.lowering.passes.plan_recurrences import configs_to_compare, fitting_configs
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace_results,
)
from rockfuse.tiling import recurrence_cost
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.rnn import INPUT_ADDED_TO, Rnn
from rockfuse_dialects.sizes import Size, bound, is_open
from rockfuse_dialects.transforms import linearize


@dataclass(frozen=True)
class _Fed:
    """An rnn's first sequence, as a GEMM's result plus a bias."""

    gemm: ir.OpView
    bias: ir.Value | None


def fuse_rnn_inputs(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    for op in ops_named(main, "rock.rnn") if options.fuse_rnn_inputs != "never" else ():
        rnn = Rnn.of(op)
        if _can_take_input(rnn) and (fed := _match(rnn)) and _is_wanted(rnn, fed.gemm, options):
            _fuse(rnn, fed)
    canonicalize(main)


def _can_take_input(rnn: Rnn) -> bool:
    if "config" in rnn.op.attributes or len(rnn.weights) > 1:
        return False
    cell = Cell(rnn)
    return cell.segment_of(cell.sequences[0]) == 1  # the input's sums arrive with the state's


def _match(rnn: Rnn) -> _Fed | None:
    sequence = product = rnn.sequences[0]
    bias = None
    if rock.producer(sequence) == "arith.addf":
        product, bias = sequence.owner.operands
    result = rock.split_view(product)[0]
    if rock.producer(result) != "rock.gemm":
        return None
    if any(len(list(value.uses)) > 1 for value in (sequence, product, result)):
        return None
    gemm, shape = result.owner, shape_of(sequence)
    at = access.axes(shape)
    read = access.stored_access(product, at)
    by_token = (1, shape[0] * shape[1], shape[2] * shape[3] * shape[4])
    if shape_of(result) != by_token or read.guards or read.offset != linearize(at, shape):
        return None
    elements = {element_of(value) for value in (*gemm.operands, result, *rnn.weights)}
    alts = {bool(attributes.get(op, "fp16_alt")) for op in (gemm, rnn.op)}
    is_plain = "k_limits" not in gemm.attributes and not is_open(_width(gemm))
    return _Fed(gemm, bias) if is_plain and len(elements) == len(alts) == 1 else None


def _is_wanted(rnn: Rnn, gemm: ir.OpView, options: Options) -> bool:
    cell, space = Cell(rnn), config_space(options.chip)
    fused = cell.problem_with_input(0, bound(_width(gemm)))
    if options.fuse_rnn_inputs == "always":
        return bool(fitting_configs(rnn.op, fused, options))
    if attributes.get(gemm, "tiles"):
        return False  # tuning has measured the product apart, and the fused form is only modelled
    configs = configs_to_compare(rnn.op, fused, cell.problem, options)
    return configs is not None and recurrence_cost.input_pays(
        fused, configs[0], cell.problem, configs[1], problem_of(gemm), space
    )


def _fuse(rnn: Rnn, fed: _Fed) -> None:
    sequence, op = rnn.sequences[0], rnn.op
    steps, batch, directions, gates, units = shape = shape_of(sequence)
    tokens, matrix = (Named.of(value, ["one", "row", "k"]) for value in fed.gemm.operands)
    x = tokens.split("row", step=steps, sample=batch).spread(
        {"step": steps, "sample": batch, "direction": directions, "one": 1, "k": _width(fed.gemm)}
    )
    weights = matrix.split("row", direction=directions, gate=gates, unit=units)
    with before(op):
        bias = rock.splat(0, shape, element_of(sequence)) if fed.bias is None else fed.bias
        fused = rnn.rebuilt(
            weights=[*rnn.weights, weights.order("direction", "gate", "unit", "one", "k").value],
            sequences=[bias, *rnn.sequences[1:], x.value],
        )
    fused.cell.add_argument(tensor_type((1, _width(fed.gemm)), "f32"), op.location)
    reuses = [pair for pair in attributes.get(op, "reuses", ()) if pair[0] != 0]
    attributes.put(fused.op, reuses=reuses, **{INPUT_ADDED_TO: 0})
    replace_results(op, fused.op.results)


def _width(gemm: ir.OpView) -> Size:
    return shape_of(gemm.operands[0])[2]
