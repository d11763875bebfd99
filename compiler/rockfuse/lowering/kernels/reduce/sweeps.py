"""The passes that a reduction kernel makes over its terms."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.rewriting import body_of
from rockfuse_dialects import rock


@dataclass(frozen=True)
class Sweep:
    """The reductions, and the stores at each term, that need only the totals of earlier sweeps."""

    reductions: list[ir.OpView]
    stores: list[ir.OpView]
    is_followed: bool


def sweeps_of(body: Body) -> list[Sweep]:
    # How many sweeps must have ended before a value is known.
    waits: dict[ir.Value, int] = {}

    def number(op: ir.OpView) -> int:
        return max((waits.get(operand, 0) for operand in op.operands), default=0)

    for op in body_of(body.function) if body.reductions else ():
        waits |= dict.fromkeys(op.results, number(op) + (rock.name_of(op) == "rock.reduce"))
    last = max(map(number, body.reductions + body.term_stores), default=-1)
    return [
        Sweep(
            [op for op in body.reductions if number(op) == sweep],
            [store for store in body.term_stores if number(store) == sweep],
            is_followed=sweep < last,
        )
        for sweep in range(last + 1)
    ]
