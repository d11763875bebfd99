"""Gives each grid rnn whose strategy was left open a `step` kernel, for devices that lack room.

It reads the weights as they were laid out for the grid, so they take no more memory.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.rnn.cell import Cell
from rockfuse.lowering.passes.plan_recurrences import MAY_STEP, by_gate, by_slice, scratch_for
from rockfuse.lowering.rewriting import before, body_of, is_used, main_of, options_of, top_level
from rockfuse.tiling import recurrence_cost
from rockfuse.tiling.recurrence import RnnConfig, Share
from rockfuse_dialects import alternatives, attributes, rock
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.rnn import Rnn
from rockfuse_runtime.program import NoRoom


def add_step_kernels(module: ir.Operation) -> None:
    functions, chip = ir.SymbolTable(module), options_of(module).chip
    for step in alternatives.steps(main_of(module)):
        name = attributes.get(step.call, "callee")
        if (op := Body.of(functions[name]).rnn) is None or not attributes.get(op, MAY_STEP):
            continue
        rnn, buffers = Rnn.of(op), list(step.call.operands)
        cell = Cell(rnn)
        ranked = recurrence_cost.ranked(cell.problem, config_space(chip))
        config = next(it for it in ranked if it.strategy == "step" and it.split_k == 1)
        with before(step.call):
            scratch = scratch_for(cell, config, element_of(rnn.weights[0]), chip)
        # Only the grid needs the ring for split-K's sums.
        replaced = [*rnn.scratch[: len(scratch) - 1], rnn.scratch[-1]]
        for argument, buffer in zip(replaced, scratch, strict=True):
            buffers[ir.BlockArgument(argument).arg_number] = buffer
        if f"{name}_step" not in functions:
            twin = functions[name].operation.clone(ir.InsertionPoint(top_level(module)))
            attributes.put(twin, sym_name=f"{name}_step")
            functions.insert(twin)
            _retype(twin, [buffer.type for buffer in buffers])
            _replan(Rnn.of(Body.of(twin).rnn), config, chip)
        with step.add_alternative(NoRoom()):
            func.CallOp([], f"{name}_step", buffers)


def _retype(function: ir.OpView, types: list[ir.Type]) -> None:
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    for argument, new in zip(body_of(function).arguments, types, strict=True):
        argument.set_type(new)


def _replan(rnn: Rnn, config: RnnConfig, chip: Chip) -> None:
    problem, grid = Cell(rnn).problem, RnnConfig(**attributes.get(rnn.op, "config"))
    shares = (Share.all_of(problem, either, chip) for either in (grid, config))
    for product, old, new in zip(rnn.products, *shares, strict=True):
        weights = rnn.weights_of(product)
        with before(rnn.op):
            view = by_slice(by_gate(weights, old), new).value
        rnn.op.operands[attributes.get(product, "weights")] = view
        if rock.producer(weights) and not is_used(weights):
            weights.owner.erase()
    del rnn.op.attributes[MAY_STEP]
    attributes.put(rnn.op, config=config, solver=f"rnn_{config.strategy}")
