"""Lets other readers of an output's value read the output, so that it is stored only once.

A forward pass that saves its activations has such an output in every layer.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.analysis.fusion import is_root
from rockfuse.lowering.rewriting import drop_unused, main_of, move_to_copy, ops_named
from rockfuse_dialects import rock


def reuse_outputs(module: ir.Operation) -> None:
    main = main_of(module)
    for output in ops_named(main, "rock.output"):
        copy = output.operands[0].owner
        base, view = rock.split_view(copy.operands[0])
        if view.keeps_order and _is_worth_reading_back(base):
            with copy.location:
                output.operands[0] = move_to_copy(base, view)
    drop_unused(main)


def _is_worth_reading_back(base: ir.Value) -> bool:
    """A widening cast is cheaper to repeat."""
    if rock.producer(base) in ("", "arith.extf") or rock.is_output(base):
        return False
    return len(list(base.uses)) > 1 and (is_root(base.owner) or rock.is_elementwise(base.owner))
