"""The forward algorithm over a row of states. A workgroup has one sample, and a thread one state.

Paths move only to higher states, so a workgroup takes the states in chunks, each through all steps.
Neighbours meet in LDS. A chunk's first threads are a halo: they read what the chunk before wrote.
"""

from __future__ import annotations

import math
from functools import partial

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, ThreadTile
from rockfuse.lowering.analysis.body import Body, mark_aliased
from rockfuse.lowering.emit.functions import quick
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.values import Value, apply, where
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse_dialects import index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import bound, ceil_div, round_up, typical
from rockfuse_dialects.transforms import linearize

# The farthest that a path moves in a step.
_HALO = 2
# A step is far shorter than a load, so those of so many steps are in flight. It must be even.
_STEPS_AHEAD = 4
_THREADS_PER_BLOCK, _MAX_THREADS = 64, 512
# A second chunk doubles the time, so an open row gets room to be this much longer than is typical.
_HEADROOM = 2


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    """There is nothing to choose."""


def launch(body: Body, chip: Chip) -> Launch:
    result, destination = body.stores[0].operands
    batch, _, states = shape_of(result)
    expected = min(_HEADROOM * typical(states), bound(states))
    threads = min(round_up(expected + _HALO, _THREADS_PER_BLOCK), _MAX_THREADS)
    mark_aliased(body.function, [ir.BlockArgument(destination).arg_number])
    return Launch(threads, [batch], {}, partial(_emit, result.owner, destination))


def _emit(op: ir.OpView, destination: ir.Value, kernel: KernelBuilder, buffers: Buffers) -> None:
    width = kernel.threads - _HALO
    # Steps take turns at two rows, so that one barrier a step is enough.
    rows = [kernel.lds.allocate(4 * kernel.threads) for _ in range(2)]
    with kernel.loop(ceil_div(shape_of(op.result)[2], width)) as chunks:
        state = chunks.step * width + kernel.thread - _HALO
        _sweep(op, destination, kernel, buffers, state, rows)
        kernel.barrier(lds_only=False)


def _sweep(
    op: ir.OpView,
    destination: ir.Value,
    kernel: KernelBuilder,
    buffers: Buffers,
    state: Index,
    rows: list[int],
) -> None:
    (emissions, skips, start), shape = op.operands, shape_of(op.result)
    sample, thread, results = kernel.workgroup, kernel.thread, buffers[destination]
    exists = index.undecided([state]) + access.inside([state], shape[2:])
    is_halo = kernel.emit(thread) < _HALO
    before_first = kernel.emit(state) < 0

    def read(tensor: ir.Value, at: tuple[Index, ...], guards: access.Guards) -> Value:
        return Tensors(kernel, buffers, ThreadTile(())).read(tensor, at, 0, guards)

    def place(step: Index, role: Index) -> Access:
        guards = exists + access.inside([step], shape[1:2]) + index.undecided([role])
        return Access(linearize((sample, step, state), shape), guards, "f32")

    def fetch(block: Index) -> list[Value]:
        """For each step its emission, and for the halo its arrival."""
        loaded = []
        for step in (block * _STEPS_AHEAD + ahead for ahead in range(_STEPS_AHEAD)):
            guards = exists + access.inside([step], shape[1:2])
            loaded.append(read(emissions, (sample, step, state), guards))
            loaded.append(kernel.load(results, place(step, thread * -1 + (_HALO - 1)), 1))
        return loaded

    def arrive(row: int, own: Value) -> Value:
        kernel.lds.store(where(before_first, -math.inf, own), thread * 4 + row)
        kernel.barrier()
        near, far = (kernel.lds.load(it * 4 + row, "f32", 1) for it in neighbours)
        return _log_sum(kernel, own, near, where(may_skip, far, -math.inf))

    neighbours = [(thread + (kernel.threads - it)) % kernel.threads for it in (1, 2)]
    may_skip = read(skips, (sample, state), exists)
    first = [read(start, (sample, state), exists), *fetch(index.ZERO)]
    with kernel.loop(ceil_div(shape[1], _STEPS_AHEAD), first) as blocks:
        (own, *loaded), following = blocks.carried, fetch(blocks.step + 1)
        for ahead in range(_STEPS_AHEAD):
            emission, known = loaded[2 * ahead : 2 * ahead + 2]
            arrival = where(is_halo, known, arrive(rows[ahead % 2], own))
            step = blocks.step * _STEPS_AHEAD + ahead
            kernel.store(results, place(step, thread - _HALO), arrival)
            own = arrival + emission
        blocks.carried = [own, *following]


def _log_sum(kernel: KernelBuilder, first: Value, second: Value, third: Value) -> Value:
    peak = first.maximum(second).maximum(third)
    level = where(peak.equals(-math.inf), 0.0, peak)
    a, b, c = (quick.exp(kernel.intrinsics, it - level) for it in (first, second, third))
    return level + apply("math.log", a + b + c)
