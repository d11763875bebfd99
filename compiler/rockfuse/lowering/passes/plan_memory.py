"""Places every intermediate buffer in one arena. Buffers whose lifetimes are apart share memory."""

from __future__ import annotations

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
    occupied: dict[int, list[tuple[int, int]]] = {}
    arena = 0
    for buffer in sorted(lifetimes, key=nbytes_of, reverse=True):
        size, (first, last) = round_up(nbytes_of(buffer), _ALIGNMENT), lifetimes[buffer]
        spans = [occupied.setdefault(time, []) for time in range(first, last + 1)]
        offset = 0
        for start, end in sorted(set().union(*spans)):
            if start >= offset + size:
                break
            offset = max(offset, end)
        for taken in spans:
            taken.append((offset, offset + size))
        attributes.put(buffer.owner, offset=offset)
        arena = max(arena, offset + size)
    attributes.put(module, **{"rock.workspace_bytes": arena})
