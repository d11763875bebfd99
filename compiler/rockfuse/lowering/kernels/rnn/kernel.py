"""How a recurrent kernel is launched, for all cells and strategies."""

from __future__ import annotations

from dataclasses import replace

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body, mark_aliased
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.lowering.kernels.rnn.block import Block
from rockfuse.lowering.kernels.rnn.cell import Cell, width_of
from rockfuse.lowering.kernels.rnn.persistent import all_steps
from rockfuse.lowering.kernels.rnn.stepwise import one_round
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.tiling.recurrence import (
    RnnConfig,
)
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.rnn import Rnn


def launch(body: Body, chip: Chip) -> Launch:
    rnn, config = Rnn.of(body.rnn), RnnConfig(**attributes.get(body.rnn, "config"))
    cell, steps = Cell(rnn), shape_of(rnn.sequences[0])[0]
    # Other workgroups write the scratch. And LLVM would hold every weight known to be constant.
    bases = (rock.split_view(value)[0] for value in (*rnn.scratch, *rnn.weights))
    arguments = (ir.BlockArgument(base) for base in bases if not rock.producer(base))
    mark_aliased(body.function, (argument.arg_number for argument in arguments))

    def emit(kernel: KernelBuilder, buffers: Buffers) -> None:
        block = Block(Workgroup(kernel, cell.problem, config), cell, body, buffers)
        if config.strategy == "step":
            one_round(block, buffers)
        elif config.interleaved:
            all_steps(block, Block(replace(block.group, half=1), cell, body, buffers, block))
        else:
            all_steps(block)

    return Launch(
        config.threads,
        cell.grid(config),
        {"block_b": config.block_b, "slices": config.slices, "waves_k": config.waves_k[0]}
        | {flag: 1 for flag in ("polls", "interleaved") if getattr(config, flag)}
        | ({"split_k": config.split_k} if config.split_k > 1 else {})
        | ({"input_width": width_of(rnn.sequences[-1])} if rnn.has_input else {}),
        emit,
        cooperative=config.strategy == "grid",
        rounds=steps * len(rnn.weights) * config.launches_per_product
        if config.strategy == "step"
        else 0,
        # Left to itself, ptxas may spill weights to make room for a second workgroup.
        occupancy=int(config.strategy != "step"),
    )
