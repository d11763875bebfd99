"""Places every intermediate buffer in one arena. Buffers whose lifetimes are apart share memory.

With open sizes, only their order in the arena is planned. Each call works the offsets out.
"""

from __future__ import annotations

import itertools

import numpy as np
from mlir import ir

from rockfuse.lowering.passes.mark_reuse import REUSES
from rockfuse.lowering.rewriting import main_of, ops_named
from rockfuse_dialects import alternatives, attributes, rock
from rockfuse_dialects.attributes import exact_bytes, nbytes_of, typical_bytes
from rockfuse_dialects.sizes import Size, is_open, maximum, minimum, round_up
from rockfuse_runtime.program import BLOCK_ALIGNMENT
from rockfuse_runtime.soundness import MAX_ELEMENTS

# Open sizes may each be huge, but no call makes a tensor larger than this.
_MAX_BYTES = 8 * MAX_ELEMENTS
# The first and the last step that use a buffer.
Lifetimes = dict[ir.Value, tuple[int, int]]


def plan_memory(module: ir.Operation) -> None:
    main, functions = main_of(module), ir.SymbolTable(module)
    signals = [op for op in ops_named(main, "rock.alloc") if attributes.get(op, "signals")]
    starts = list(itertools.accumulate((nbytes_of(op.result) for op in signals), initial=0))
    for op, offset in zip(signals, starts, strict=False):
        attributes.put(op, offset=offset)

    apart = {op.operands[0] for op in ops_named(main, "rock.output")} | {
        op.result for op in signals
    }
    steps = alternatives.steps(main)
    lifetimes: Lifetimes = {}
    for time, step in enumerate(steps):
        for buffer in (buffer for call in step.calls() for buffer in call.operands):
            if rock.producer(buffer) == "rock.alloc" and buffer not in apart:
                lifetimes[buffer] = (lifetimes.get(buffer, (time, time))[0], time)

    # A buffer that is written over one that dies takes its place, and prolongs its life.
    hosts = {buffer: buffer for buffer in lifetimes}
    for time, call in enumerate(step.call for step in steps):
        for places in attributes.get(functions[attributes.get(call, "callee")], REUSES, ()):
            old, new = (call.operands[place] for place in places)
            if old in hosts and new in hosts and lifetimes[hosts[old]][1] == time:
                hosts[new] = hosts[old]
                lifetimes[hosts[old]] = (lifetimes[hosts[old]][0], lifetimes.pop(new)[1])

    offsets, arena = _place(lifetimes)
    attributes.put(module, **{"rock.signal_bytes": starts[-1]})
    if is_open(*map(_needed_bytes, lifetimes)):
        numbers = {buffer: n for n, buffer in enumerate(sorted(offsets, key=offsets.__getitem__))}
        for buffer, host in hosts.items():
            attributes.put(buffer.owner, block=numbers[host])
        attributes.put(module, **{"rock.blocks": _blocks(list(numbers), lifetimes)})
    else:
        for buffer, host in hosts.items():
            attributes.put(buffer.owner, offset=offsets[host])
        attributes.put(module, **{"rock.workspace_bytes": arena})


def _needed_bytes(buffer: ir.Value) -> Size:
    if (condition := attributes.get(buffer.owner, "only_if")) is None:
        return exact_bytes(buffer)
    holds = minimum(maximum(condition["right"] - condition["left"] + 1, 0), 1)
    return exact_bytes(buffer) * holds


def _blocks(buffers: list[ir.Value], lifetimes: Lifetimes) -> list[dict[str, object]]:
    """Each lies above the earlier ones that live when it does. It names only the topmost."""
    blocks: list[dict[str, object]] = []
    # For each block, a bit for each that lies under it, at any depth.
    covered: list[int] = []
    for number, buffer in enumerate(buffers):
        (first, last), below, under = lifetimes[buffer], [], 0
        for other in reversed(range(number)):
            start, end = lifetimes[buffers[other]]
            if start <= last and end >= first and not under >> other & 1:
                below.append(other)
                under |= covered[other] | 1 << other
        covered.append(under)
        blocks.append({"nbytes": _needed_bytes(buffer), "below": below})
    return blocks


def _place(lifetimes: Lifetimes) -> tuple[dict[ir.Value, int], int]:
    """The largest go first, each into the lowest gap that is free for all of its life."""
    buffers = sorted(lifetimes, key=typical_bytes, reverse=True)
    firsts, lasts = np.array([lifetimes[it] for it in buffers], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros_like(firsts), np.zeros_like(firsts)
    for count, buffer in enumerate(buffers):
        size = round_up(min(typical_bytes(buffer), _MAX_BYTES), BLOCK_ALIGNMENT)
        rivals = np.flatnonzero((firsts[:count] <= lasts[count]) & (lasts[:count] >= firsts[count]))
        rivals = rivals[np.argsort(starts[rivals])]
        gaps = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(starts[rivals] - gaps[:-1] >= size, True)
        starts[count] = offset = int(gaps[fits.argmax()])
        ends[count] = offset + size
    return dict(zip(buffers, starts.tolist(), strict=True)), int(ends.max(initial=0))
