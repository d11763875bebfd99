"""Notes where an rnn may write an output over a sequence that it reads, element for element."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body, mark_aliased
from rockfuse.lowering.rewriting import ops_named, top_level
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import exact_bytes, shape_of
from rockfuse_dialects.rnn import Rnn
from rockfuse_dialects.transforms import linearize

# The attribute of a kernel that pairs an argument that it reads with one that it writes.
REUSES = "reuses"


def mark_reuse(module: ir.Operation) -> None:
    for function in ops_named(top_level(module), "func.func"):
        body = Body.of(function)
        if body.rnn is not None and (pairs := list(_pairs(Rnn.of(body.rnn), body.stores))):
            attributes.put(function, **{REUSES: pairs})
            mark_aliased(function, (place for pair in pairs for place in pair))


def _pairs(rnn: Rnn, stores: list[ir.OpView]) -> Iterator[tuple[int, int]]:
    for read, written in attributes.get(rnn.op, "reuses"):
        sequence, output = rnn.sequences[read], rnn.outputs[written]
        base, at = rock.split_view(sequence)[0], access.axes(shape_of(sequence))
        if sequence.type != output.type or rock.producer(base) or len(list(base.uses)) > 1:
            continue
        in_order = access.stored_access(sequence, at).offset == linearize(at, shape_of(sequence))
        for store in stores:
            if (
                in_order
                and store.operands[0] == output
                and exact_bytes(base) == exact_bytes(output)
            ):
                yield tuple(ir.BlockArgument(it).arg_number for it in (base, store.operands[1]))
