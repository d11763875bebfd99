"""A persistent kernel's loop over the steps, and when in it the sequences are loaded."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from rockfuse.lowering.emit.tensors import LEAST_PREFETCHED_BYTES
from rockfuse.lowering.kernels.rnn.block import Block
from rockfuse.lowering.kernels.rnn.cell import flattened, unflattened
from rockfuse.tiling.recurrence import Share, loads_a_step_ahead
from rockfuse_dialects import index
from rockfuse_dialects.attributes import typical_bytes


def all_steps(*blocks: Block) -> None:
    group = blocks[0].group
    if not loads_a_step_ahead(group.problem, group.config):
        _just_in_time(*blocks)
    elif (depth := _steps_in_flight(blocks[0])) > 1 or len(blocks) > 1:
        _reloading(blocks, depth)
    else:
        _a_step_ahead(*blocks)


def _steps_in_flight(block: Block) -> int:
    """A chip that cannot prefetch loads two steps ahead, which doubles the kernel's code.

    A load whose result is thrown away would not do: loads return in order, so the next real one
    would wait for it.
    """
    is_large = typical_bytes(block.cell.rnn.sequences[0]) >= LEAST_PREFETCHED_BYTES
    return 2 if is_large and not block.group.kernel.intrinsics.prefetches else 1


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
            is_late = prefetches and not shares[number].polls_whole_vector
            known = waiting if is_late else waiting | block.fetch(number, step)
            block.multiply(number, step)
            known = known | block.fetch(number, step) if is_late else known
            kernel.barrier()
            waiting = block.finish(number, step, block.with_sums(number, step, known))
        loop.carried = flattened(waiting)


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


def _reloading(blocks: Sequence[Block], depth: int) -> None:
    """Each block has registers for `depth` steps, and loads a set again as soon as it has used it.

    So none is copied, which would wait for its load. Steps past the last one write nothing.
    """
    kernel, interleaved = blocks[0].group.kernel, len(blocks) > 1
    waiting = [block.start() for block in blocks]
    turns = list(itertools.product(range(depth), range(len(blocks))))
    ahead = [blocks[half].fetch(0, index.constant(turn)) for turn, half in turns]
    if interleaved:
        blocks[0].multiply(0, index.ZERO)
        kernel.barrier()
    kernel.intrinsics.await_loads()
    count = (blocks[0].sequences.steps + (depth - 1)) // depth
    with kernel.loop(count, flattened(*waiting, *ahead)) as loop:
        carried = unflattened(loop.carried, *waiting, *ahead)
        waiting, ahead = carried[: len(blocks)], carried[len(blocks) :]
        for number, (turn, half) in enumerate(turns):
            block, step = blocks[half], loop.step * depth + turn
            if not interleaved:
                block.multiply(0, step)
                kernel.barrier()
                kernel.intrinsics.keep_order()  # or the cell's waits move ahead of the product
            known = block.with_sums(0, step, waiting[half] | ahead[number])
            if interleaved:  # it lies between the same two barriers as this block's cell
                blocks[1 - half].multiply(0, step + half)
            if depth == 1:  # the other block's phase is all that can hide these loads
                ahead[number] = block.fetch(0, step + depth)
            waiting[half] = block.finish(0, step, known)
            if depth > 1:
                ahead[number] = block.fetch(0, step + depth)
            block.prefetch(step)
            kernel.intrinsics.keep_order()
        loop.carried = flattened(*waiting, *ahead)
