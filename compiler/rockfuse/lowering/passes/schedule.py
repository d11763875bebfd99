"""Decides how a kernel's work is shared among workgroups and threads, as attributes."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.analysis.body import Body, kernels_in
from rockfuse.lowering.kernels import trellis
from rockfuse.lowering.kernels.attention import schedule as attention
from rockfuse.lowering.kernels.gemm import chain
from rockfuse.lowering.kernels.gemm import schedule as gemm
from rockfuse.lowering.kernels.reduce import schedule as reduce
from rockfuse.lowering.kernels.rnn import schedule as rnn
from rockfuse.lowering.kernels.scatter import kernel as scatter
from rockfuse.lowering.rewriting import options_of
from rockfuse_dialects import attributes

# Set on a kernel's module after an attempt has spilled. Each retry asks for fewer registers.
SPILL_RETRIES = "rock.spill_retries"
_SCHEDULERS = {
    "gemm": gemm.schedule,
    "chain": chain.schedule,
    "rnn": rnn.schedule,
    "reduce": reduce.schedule,
    "scatter": scatter.schedule,
    "trellis": trellis.schedule,
    "attention": attention.schedule,
}


def schedule(module: ir.Operation) -> None:
    options, spill_retries = options_of(module), attributes.get(module, SPILL_RETRIES, 0)
    for body in map(Body.of, kernels_in(module)):
        _SCHEDULERS[body.kind](body, options, spill_retries)
