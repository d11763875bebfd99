"""Places every intermediate buffer in one arena. Buffers whose lifetimes are apart share memory."""

from __future__ import annotations

import itertools

import numpy as np
from mlir import ir

from rockfuse.lowering.passes.mark_reuse import REUSES
from rockfuse.lowering.rewriting import main_of, ops_named
from rockfuse_dialects import alternatives, attributes, rock
from rockfuse_dialects.attributes import nbytes_of
from rockfuse_dialects.sizes import round_up

_ALIGNMENT = 256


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
    lifetimes: dict[ir.Value, tuple[int, int]] = {}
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
    for buffer, host in hosts.items():
        attributes.put(buffer.owner, offset=offsets[host])
    attributes.put(module, **{"rock.workspace_bytes": arena, "rock.signal_bytes": starts[-1]})


def _place(lifetimes: dict[ir.Value, tuple[int, int]]) -> tuple[dict[ir.Value, int], int]:
    """The largest go first, each into the lowest gap that is free for all of its life."""
    buffers = sorted(lifetimes, key=nbytes_of, reverse=True)
    firsts, lasts = np.array([lifetimes[it] for it in buffers], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros_like(firsts), np.zeros_like(firsts)
    for count, buffer in enumerate(buffers):
        size = round_up(nbytes_of(buffer), _ALIGNMENT)
        rivals = np.flatnonzero((firsts[:count] <= lasts[count]) & (lasts[:count] >= firsts[count]))
        rivals = rivals[np.argsort(starts[rivals])]
        gaps = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(starts[rivals] - gaps[:-1] >= size, True)
        starts[count] = offset = int(gaps[fits.argmax()])
        ends[count] = offset + size
    return dict(zip(buffers, starts.tolist(), strict=True)), int(ends.max(initial=0))
