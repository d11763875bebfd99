"""Building and reading `rock.alternative`, which follows the call whose place it may take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir

from rockfuse_dialects import attributes, rock

ALTERNATIVE = "rock.alternative"


@dataclass(frozen=True)
class Step:
    """A call, and its alternatives in the order in which they are tried."""

    call: ir.OpView
    alternatives: list[ir.OpView]

    def calls(self) -> Iterator[ir.OpView]:
        """Its own, and every one that may take its place."""
        yield self.call
        for alternative in self.alternatives:
            for step in steps_of(alternative):
                yield from step.calls()

    @contextmanager
    def add_alternative(self, *when: object) -> Iterator[ir.OpView]:
        """New calls go into an alternative, which is tried ahead of those that the step has."""
        settings = {"when": attributes.encode(when)}
        with ir.InsertionPoint.after(self.call):
            alternative = ir.Operation.create(ALTERNATIVE, attributes=settings, regions=1).opview
        with ir.InsertionPoint(alternative.regions[0].blocks.append()):
            yield alternative
            ir.Operation.create("gpu.yield")


def steps(block: ir.Block) -> list[Step]:
    found: list[Step] = []
    for op in block:
        if rock.name_of(op) == "func.call":
            found.append(Step(op, []))
        elif rock.name_of(op) == ALTERNATIVE:
            found[-1].alternatives.append(op)
    return found


def steps_of(alternative: ir.OpView) -> list[Step]:
    return steps(alternative.regions[0].blocks[0])
