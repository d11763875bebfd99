"""A persistent kernel's loop over the steps, and when in it the sequences are loaded."""

from __future__ import annotations

from rockfuse.lowering.kernels.rnn.block import Block
from rockfuse.lowering.kernels.rnn.cell import flattened, unflattened
from rockfuse.tiling.recurrence import Share, loads_a_step_ahead
from rockfuse_dialects import index


def all_steps(block: Block) -> None:
    group = block.group
    if loads_a_step_ahead(group.problem, group.config):
        _a_step_ahead(block)
    else:
        _just_in_time(block)


def _just_in_time(block: Block) -> None:
    """Loads return in order. So where a grid can prefetch, none waits for memory ahead of its
    vector. Behind a long product, the sequences take no registers meanwhile.
    """
    group, waiting = block.group, block.start()
    kernel, shares = group.kernel, Share.all_of(group.problem, group.config, group.kernel.chip)
    prefetches = kernel.intrinsics.prefetches and group.config.strategy == "grid"
    with kernel.loop(block.sequences.steps, flattened(waiting)) as loop:
        (waiting,), step = unflattened(loop.carried, waiting), loop.step
        if prefetches:
            block.prefetch(step)
        for number in range(len(block.products)):
            is_late = prefetches and _loads_late(shares[number])
            known = waiting if is_late else waiting | block.fetch(number, step)
            block.multiply(number, step)
            known = known | block.fetch(number, step) if is_late else known
            kernel.barrier()
            waiting = block.finish(number, step, block.with_sums(number, step, known))
        loop.carried = flattened(waiting)


def _loads_late(share: Share) -> bool:
    return not share.polls_whole_vector


def _a_step_ahead(block: Block) -> None:
    kernel, waiting = block.group.kernel, block.start()
    early = block.fetch(0, index.ZERO)
    with kernel.loop(block.sequences.steps, flattened(waiting, early)) as loop:
        (waiting, early), step = unflattened(loop.carried, waiting, early), loop.step
        block.prefetch(step)
        known, early = waiting | early, block.fetch(0, step + 1)
        block.multiply(0, step)
        kernel.barrier()
        loop.carried = flattened(block.finish(0, step, block.with_sums(0, step, known)), early)
