"""Lets a persistent rnn sum an output over time, as the gradient of a bias needs.

The running sum is one more state, in f32. What remains of the reduction is a sum over the batch,
so the sequence is not read again, and the order of the terms stays fixed.
"""

from __future__ import annotations

from dataclasses import replace

from mlir import ir
from mlir.dialects import gpu

from rockfuse.build.options import Options
from rockfuse.lowering import rewriting
from rockfuse.lowering.analysis import access
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.rnn.cell import Cell, gates_of
from rockfuse.lowering.passes.plan_recurrences import configs_to_compare, fitting_configs
from rockfuse.lowering.rewriting import before, canonicalize, main_of, ops_named, options_of
from rockfuse.tiling import recurrence_cost
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type, typical_bytes
from rockfuse_dialects.rnn import MAX_STATES, Rnn
from rockfuse_dialects.transforms import Broadcast, Merge, Slice


def sum_in_recurrences(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    for op in ops_named(main, "rock.rnn") if options.sum_in_recurrences != "never" else ():
        rnn = Rnn.of(op)
        for number in range(len(rnn.outputs)) if "config" not in op.attributes else ():
            sums = _sums_over_time(rnn.outputs[number])
            if sums and _has_room(rnn, number) and _is_wanted(rnn, number, options):
                rnn = _with_total(rnn, number)
                for reduction, axis in sums.items():
                    _read_total(reduction, axis, rnn.finals[-1])
    canonicalize(main)


def _sums_over_time(output: ir.Value) -> dict[ir.OpView, int]:
    """Each sum of a view of `output` that takes in all steps, with its axis of time."""
    views = [use.owner.result for use in output.uses if rock.name_of(use.owner) == "rock.transform"]
    return {
        use.owner: axis
        for value in (output, *views)
        for use in value.uses
        if rock.name_of(use.owner) == "rock.reduce"
        and attributes.get(use.owner, "kind") == "sum"
        and (axis := _axis_of_time(use.owner)) is not None
    }


def _axis_of_time(reduction: ir.OpView) -> int | None:
    view = rock.split_view(reduction.operands[0])[1]
    at = access.axes(view.shape)
    (time, *others), paddings = view.locate(at)
    for axis in range(len(shape_of(reduction.result)), len(at)) if not paddings else ():
        if time == at[axis] and view.shape[axis] == view.source[0] != 1:
            at_first = view.locate((*at[:axis], index.ZERO, *at[axis + 1 :]))[0]
            return axis if list(at_first[1:]) == others else None
    return None


def _has_room(rnn: Rnn, number: int) -> bool:
    is_computed = rock.producer(rnn.yielded[len(rnn.states) + number])
    return bool(is_computed) and len(rnn.states) < MAX_STATES


def _is_wanted(rnn: Rnn, number: int, options: Options) -> bool:
    problem, gates = Cell(rnn).problem, gates_of(rnn.outputs[number])
    summing = replace(
        problem,
        cell_instructions=problem.cell_instructions + gates,
        held_bytes=problem.held_bytes + 4 * gates,
    )
    if options.sum_in_recurrences == "always":
        return bool(fitting_configs(rnn.op, summing, options))
    configs = configs_to_compare(rnn.op, summing, problem, options)
    if not configs or configs[0].strategy == "step":  # it would park the sums at every step
        return False
    added = recurrence_cost.added_seconds(
        summing, configs[0], problem, configs[1], config_space(options.chip)
    )
    return added < typical_bytes(rnn.outputs[number]) / (options.chip.memory_gb_per_second * 1e9)


def _with_total(rnn: Rnn, number: int) -> Rnn:
    count, shape = len(rnn.states), shape_of(rnn.outputs[number])[1:]
    with before(rnn.op):
        states = [*rnn.states, rock.splat(0, shape, "f32")]
        summing = rnn.rebuilt(states=states)
    rewriting.replace_results(rnn.op, [*summing.finals[:-1], *summing.outputs])

    cell, yielded = summing.cell, summing.yielded
    term, ops = yielded[count + number], list(cell)
    total = _insert_argument(cell, count, tensor_type(shape[2:], "f32"), summing.op.location)
    # Right behind its term, which then need not wait for a product.
    with before(ops[ops.index(term.owner) + 1]):
        yielded.insert(count, rock.create("arith.addf", [total, term], shape[2:], "f32"))
    with before(ops[-1]):
        gpu.YieldOp(yielded)
    ops[-1].erase()
    return summing


def _insert_argument(block: ir.Block, place: int, type: ir.Type, at: ir.Location) -> ir.Value:
    """The bindings can only append, so the later arguments move behind it."""
    later, new = list(block.arguments)[place:], block.add_argument(type, at)
    for old in later:
        old.replace_all_uses_with(block.add_argument(old.type, at))
        block.erase_argument(place)
    return new


def _read_total(reduction: ir.OpView, axis: int, total: ir.Value) -> None:
    view, axes = rock.split_view(reduction.operands[0])[1], attributes.get(reduction, "axes")
    as_sequence = (Merge(0, 0), Broadcast(0, view.source[0]))
    with before(reduction):
        terms = rock.transform(total, *as_sequence, *view.chain, Slice(axis, 0, 1))
        rewriting.replace(reduction, rock.reduce(terms, "sum", axes, element_of(reduction.result)))
