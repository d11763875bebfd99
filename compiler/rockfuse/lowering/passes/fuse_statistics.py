"""Moves the parts that `split_statistics` has made into the epilogue of their GEMM.

It comes once the GEMM's alternatives are known. One whose tile does not hold whole parts, or that
splits K, is followed by the reduction's own kernel instead.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis import access, rows
from rockfuse.lowering.analysis.body import ALIASED, Body, write_of
from rockfuse.lowering.analysis.gemm_problems import problem_of
from rockfuse.lowering.joining import Call, Kernels, join, links
from rockfuse.lowering.kernels.gemm import statistics
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.plan import plan_of
from rockfuse.lowering.kernels.gemm.schedule import tuned_config
from rockfuse.lowering.rewriting import main_of, options_of
from rockfuse_dialects import alternatives, attributes
from rockfuse_dialects.alternatives import Step
from rockfuse_dialects.sizes import ceil_div


def fuse_statistics(module: ir.Operation) -> None:
    fuser, steps = _Fuser(module), alternatives.steps(main_of(module))
    writers: dict[ir.Value, int] = {}
    for number, step in enumerate(steps):
        call = Call.of(step.call, fuser.kernels)
        last = max((writers.get(buffer, -1) for buffer in call.reads), default=-1)
        if last >= 0 and _is_partial(call.body) and (fused := fuser.move(call, steps[last])):
            step.call.erase()
            steps[last], number = fused, last
        writers |= dict.fromkeys(call.writes, number)
    fuser.kernels.drop_uncalled()


class _Fuser:
    def __init__(self, module: ir.Operation) -> None:
        self.kernels, self._options = Kernels(module), options_of(module)
        self._pays: dict[tuple[object, ...], bool] = {}

    def move(self, partial: Call, step: Step) -> Step | None:
        """The step with the reduction in it, unless its own kernel cannot take that."""
        ends = [step.call, *(alternatives.steps_of(one)[-1].call for one in step.alternatives)]
        joined = [self._joined(Call.of(end, self.kernels), partial) for end in ends]
        if joined[0] is None:
            return None
        for number, (end, call) in enumerate(zip(ends, joined, strict=True)):
            with ir.InsertionPoint.after(end):
                built = (call or partial).build()
            if call:
                end.erase()
                ends[number] = built
        return Step(ends[0], step.alternatives)

    def _joined(self, first: Call, second: Call) -> Call | None:
        buffers = (*first.reads, *first.writes, *second.reads)
        key = (first.name, second.name, *map(buffers.index, buffers))
        if key not in self._pays:
            self._pays[key] = _takes_results(first, second) and _has_a_tile(
                join(first, second, self.kernels).body, self._options
            )
        return join(first, second, self.kernels) if self._pays[key] else None


def _is_partial(body: Body) -> bool:
    """Whether it stores parts, and nothing else."""
    parts = {op.result for op in body.reductions if "regroups" in op.attributes}
    whole = (
        store.operands[0] in parts and not attributes.get(store, "space") for store in body.stores
    )
    return body.kind == "reduce" and all(whole)


def _takes_results(first: Call, second: Call) -> bool:
    """Whether each term needs of the GEMM's results only that in its own row and column."""
    a, b, linked = first.body, second.body, links(first, second)
    if a.kind != "gemm" or a.reductions or not linked or plan_of(a).swapped:
        return False
    if any(attributes.get(body.function, ALIASED) for body in (a, b)):
        return False
    (batches, m, n), (chunk,) = a.space, b.reduced
    if b.space != (batches, ceil_div(m, chunk), n):
        return False
    at = g, part, column, row = access.axes(b.space + b.reduced)
    return all(
        rows.reads_in_place(
            op.operands[0], at, argument, write_of(store, (g, part * chunk + row, column))
        )
        for op in b.reductions
        for argument, store in linked.items()
    )


def _has_a_tile(joined: Body, options: Options) -> bool:
    def suits(block_m: int) -> bool:
        return statistics.holds_whole_parts(block_m, joined.reductions)

    if tuned := tuned_config(joined.gemm, options):
        return suits(tuned.block_m)
    return bool(statistics.best_config(config_space(options.chip), problem_of(joined.gemm), suits))
