"""Places every intermediate buffer in one arena. Buffers whose lifetimes are apart share memory."""

from __future__ import annotations

import numpy as np
from mlir import ir

from rockfuse.lowering.rewriting import main_of, ops_named
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import nbytes_of
from rockfuse_dialects.sizes import round_up

_ALIGNMENT = 256


def plan_memory(module: ir.Operation) -> None:
    main = main_of(module)
    outputs = {op.operands[0] for op in ops_named(main, "rock.output")}
    lifetimes: dict[ir.Value, tuple[int, int]] = {}
    for time, call in enumerate(ops_named(main, "func.call")):
        for buffer in call.operands:
            if rock.producer(buffer) == "rock.alloc" and buffer not in outputs:
                lifetimes[buffer] = (lifetimes.get(buffer, (time, time))[0], time)

    # The largest go first, each into the lowest gap that is free for all of its life.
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
        attributes.put(buffer.owner, offset=offset)
    attributes.put(module, **{"rock.workspace_bytes": int(ends.max(initial=0))})
