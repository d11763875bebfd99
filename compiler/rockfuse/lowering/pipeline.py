"""The passes, in order. Those of a program run once; those of a kernel run in parallel workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from mlir import ir

from rockfuse.build.workers.protocol import Choice, Key
from rockfuse.lowering.passes import apply_choices as tuned
from rockfuse.lowering.passes.add_alt_kernels import add_alt_kernels
from rockfuse.lowering.passes.add_fill_kernels import add_fill_kernels
from rockfuse.lowering.passes.add_size_alternatives import add_size_alternatives
from rockfuse.lowering.passes.add_step_kernels import add_step_kernels
from rockfuse.lowering.passes.alternate_directions import alternate_directions
from rockfuse.lowering.passes.apply_solvers import apply_solvers
from rockfuse.lowering.passes.chain_gemms import chain_gemms
from rockfuse.lowering.passes.choose_layouts import choose_layouts
from rockfuse.lowering.passes.emit_kernels import emit_kernels
from rockfuse.lowering.passes.expand_math import expand_math
from rockfuse.lowering.passes.expand_scatters import expand_scatters
from rockfuse.lowering.passes.fuse_rnn_inputs import fuse_rnn_inputs
from rockfuse.lowering.passes.fuse_statistics import fuse_statistics
from rockfuse.lowering.passes.lower_to_llvm import lower_to_llvm
from rockfuse.lowering.passes.mark_reuse import mark_reuse
from rockfuse.lowering.passes.merge_kernels import merge_kernels
from rockfuse.lowering.passes.order_launches import order_launches
from rockfuse.lowering.passes.outline_kernels import outline_kernels
from rockfuse.lowering.passes.pack_weights import pack_weights
from rockfuse.lowering.passes.place_concats import place_concats
from rockfuse.lowering.passes.plan_attention import plan_attention
from rockfuse.lowering.passes.plan_memory import plan_memory
from rockfuse.lowering.passes.plan_recurrences import plan_recurrences
from rockfuse.lowering.passes.reuse_outputs import reuse_outputs
from rockfuse.lowering.passes.schedule import schedule
from rockfuse.lowering.passes.split_attention import split_attention
from rockfuse.lowering.passes.split_k import split_k
from rockfuse.lowering.passes.split_reductions import split_reductions
from rockfuse.lowering.passes.split_statistics import split_statistics
from rockfuse.lowering.passes.sum_in_recurrences import sum_in_recurrences
from rockfuse.lowering.passes.widen_float8 import widen_float8
from rockfuse.lowering.verification import verify

Pass = Callable[[ir.Operation], None]
Stages = dict[str, list[Pass]]


def program_stages(choices: Mapping[Key, Choice]) -> Stages:
    def apply_choices(module: ir.Operation) -> None:
        tuned.apply_choices(module, choices)

    return {
        "rock": [],
        "arranged": [widen_float8, choose_layouts, apply_choices],
        "solved": [
            apply_solvers,
            expand_scatters,
            fuse_rnn_inputs,
            sum_in_recurrences,
            plan_recurrences,
            plan_attention,
            pack_weights,
        ],
        "split": [
            split_k,
            split_attention,
            split_statistics,
            split_reductions,
            reuse_outputs,
            place_concats,
        ],
        "fused": [
            outline_kernels,
            merge_kernels,
            order_launches,
            add_fill_kernels,
            mark_reuse,
            add_size_alternatives,
            fuse_statistics,
            add_step_kernels,
            add_alt_kernels,
            chain_gemms,
            alternate_directions,
            plan_memory,
        ],
    }


KERNEL_STAGES: Stages = {
    "scheduled": [schedule],
    "gpu": [emit_kernels, expand_math],
    "llvm": [lower_to_llvm],
}


def by_name(stages: Stages) -> dict[str, Pass]:
    return {step.__name__: step for passes in stages.values() for step in passes}


def run_stages(module: ir.Operation, stages: Stages) -> Iterator[str]:
    """Yields the name of each stage once the module has reached it, and verifies."""
    for name, passes in stages.items():
        for step in passes:
            step(module)
        verify(module)
        yield name
