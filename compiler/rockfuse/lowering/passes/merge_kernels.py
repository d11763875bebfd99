"""Merges a kernel with one that it reads from: across a reduction, or into a GEMM's operand.

A softmax or a layer norm becomes one kernel that reduces each row and then uses the totals, with
the elementwise work before and after. A norm ahead of a narrow GEMM becomes its prologue.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import prologues, rows
from rockfuse.lowering.joining import Call, Changes, Kernels, join, links
from rockfuse.lowering.rewriting import body_of, is_used, main_of, ops_named, options_of
from rockfuse_dialects import rock

# These bound a kernel's code, and keep the pass linear in the number of launches.
_MAX_OPS, _MAX_BUFFERS, _MAX_DISTANCE = 320, 24, 24


def merge_kernels(module: ir.Operation) -> None:
    main, kernels = main_of(module), Kernels(module)
    ops = ops_named(main, "func.call")
    calls = [Call.of(op, kernels) for op in ops]
    kept = {op.operands[0] for op in ops_named(main, *rock.SINKS)}
    merger = _Merger(kernels, options_of(module).chip, calls, kept)
    for call in calls:
        merger.add(call)
    if len(merger.order) == len(calls):
        return
    with ir.InsertionPoint(ops[0]):
        for call in merger.order:
            call.build()
    for op in ops:
        op.erase()
    for op in ops_named(main, "rock.alloc"):
        if not is_used(op.result):
            op.erase()
    kernels.drop_uncalled()


class _Merger:
    def __init__(
        self, kernels: Kernels, chip: Chip, calls: list[Call], kept: set[ir.Value]
    ) -> None:
        self.order: list[Call] = []
        self._kernels, self._chip, self._kept = kernels, chip, kept
        self._users = Counter(buffer for call in calls for buffer in _buffers(call))
        self._plans: dict[object, tuple[Changes, Changes] | None] = {}

    def add(self, second: Call) -> None:
        for place in reversed(range(len(self.order))[-_MAX_DISTANCE:]):
            first, between = self.order[place], self.order[place + 1 :]
            if set(first.writes).isdisjoint(second.reads):
                continue
            behind = _depending_on(first, between)
            if any(not set(call.writes).isdisjoint(second.reads) for call in behind):
                continue
            if merged := self._merged(first, second):
                self.order[place:] = [call for call in between if call not in behind]
                self.add(merged)
                self.order += behind
                return
        self.order.append(second)

    def _merged(self, first: Call, second: Call) -> Call | None:
        buffers = _buffers(first) + _buffers(second)
        private = {b for b in first.writes if b not in self._kept and self._users[b] == 2}
        private &= set(second.reads)
        # Layers repeat, and so do the answers.
        key = (first.name, second.name, *((buffers.index(b), b in private) for b in buffers))
        if key not in self._plans:
            self._plans[key] = self._plan(first, second, private)
        if (changes := self._plans[key]) is None:
            return None
        merged = join(first, second, self._kernels, changes, private)
        self._users.subtract(buffers)
        self._users.update(_buffers(merged))
        return merged

    def _plan(
        self, first: Call, second: Call, private: set[ir.Value]
    ) -> tuple[Changes, Changes] | None:
        a, b, linked = first.body, second.body, links(first, second)
        ops = sum(len(body_of(body.function).operations) for body in (a, b))
        if a.kind != "reduce" or not linked or ops > _MAX_OPS:
            return None
        if len({*_buffers(first), *_buffers(second)}) > _MAX_BUFFERS:
            return None
        if b.kind == "gemm":
            alone = not a.reductions and private == set(first.writes)
            return ({}, {}) if alone and prologues.pays(a, b, linked) else None
        if b.kind != "reduce" or (b.reductions and not rows.can_take_more(b, self._chip)):
            return None
        if not a.reductions:
            spaces = rows.ahead_of_terms(a, b, linked) if b.reductions else None
            return None if spaces is None else (_at_terms(spaces), {})
        if not rows.can_take_more(a, self._chip):
            return None
        theirs = first.arguments
        shared = {
            own: theirs[buffer] for buffer, own in second.arguments.items() if buffer in theirs
        }
        spaces = rows.behind_totals(a, b, linked, shared)
        return None if spaces is None else ({}, _at_terms(spaces))


def _buffers(call: Call) -> tuple[ir.Value, ...]:
    return call.reads + call.writes


def _depending_on(first: Call, calls: Sequence[Call]) -> list[Call]:
    written, found = set(first.writes), []
    for call in calls:
        if not written.isdisjoint(call.reads):
            written.update(call.writes)
            found.append(call)
    return found


def _at_terms(spaces: rows.Spaces) -> Changes:
    return {to: {"space": space.chain, "terms": True} for to, space in spaces.items()}
