"""A barrier among workgroups that are all resident, which gives up rather than hang.

Its counter only ever grows, by `members` a barrier, so no launch has to reset it. A workgroup that
has waited too long raises it to `GAVE_UP`. That releases all others, and the runtime reports it.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm, scf

from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import load_coherent
from rockfuse.lowering.emit.values import Value, constant, type_of
from rockfuse_dialects.index import Index
from rockfuse_runtime.program import GAVE_UP

# A poll takes about half a microsecond, and a step a few.
_MAX_POLLS = 1 << 22
# A wave that polls something else looks at the counter only this often, since all share its line.
_POLLS_PER_LOOK = 16
# It waits for workgroups that are known to have started, and so for less long.
_MAX_WAVE_POLLS = _MAX_POLLS // 4


class GridBarrier:
    """Arriving and waiting are apart, so that work which nobody waits for can lie between."""

    def __init__(self, kernel: KernelBuilder, counter: ir.Value, members: int) -> None:
        self._kernel, self._counter, self._members = kernel, counter, members
        self._start: Value | None = None

    def arrive(self) -> None:
        self._kernel.barrier(lds_only=False)
        zero = constant(0, "i64")
        before = self._kernel.choose(self._leads(), self._count_in, zero)
        if self._start is None:  # the others cannot have passed a barrier without this workgroup
            self._start = before.divide_unsigned(self._members) * self._members

    def wait(self, arrivals: Index) -> Value:
        """For all members' so-manieth arrival. In thread 0, gives whether any has given up."""
        assert self._start is not None
        target = self._start + self._kernel.emit(arrivals, "i64") * self._members
        failed = self._kernel.choose(self._leads(), lambda: self._poll(target), constant(0, "i1"))
        self._kernel.barrier(lds_only=False)
        return failed

    def is_given_up(self, polls: Value) -> Value:
        """For a whole wave that has polled something else so often. It may give up itself."""
        kernel = self._kernel

        def look() -> Value:
            with kernel.when(polls >= _MAX_WAVE_POLLS):
                self._change("umax", GAVE_UP)
            seen = load_coherent(self._counter, "i64", kernel.intrinsics.device_scope)
            return kernel.intrinsics.in_any_lane(seen >= GAVE_UP)

        return kernel.choose((polls & _POLLS_PER_LOOK - 1).equals(0), look, constant(0, "i1"))

    def _leads(self) -> Value:
        return self._kernel.emit(self._kernel.thread).equals(0)

    def _count_in(self) -> Value:
        """The fence stands alone, since LLVM 22 drops an atomic's own ordering for NVIDIA."""
        llvm.FenceOp(llvm.AtomicOrdering.release, syncscope=self._kernel.intrinsics.device_scope)
        return self._change("add", 1)

    def _poll(self, target: Value) -> Value:
        types = [type_of("i32"), type_of("i64")]
        loop = scf.WhileOp(types, [constant(0, "i32").raw])
        with ir.InsertionPoint(test := loop.before.blocks.append(types[0])):
            ordering, scope = llvm.AtomicOrdering.acquire, self._kernel.intrinsics.device_scope
            seen = Value.of(
                llvm.load(types[1], self._counter, alignment=8, ordering=ordering, syncscope=scope)
            )
            polls = Value.of(test.arguments[0])
            scf.condition(((seen < target) & (polls < _MAX_POLLS)).raw, [(polls + 1).raw, seen.raw])
        with ir.InsertionPoint(again := loop.after.blocks.append(*types)):
            self._kernel.intrinsics.sleep()
            scf.yield_([again.arguments[0]])
        seen = Value.of(loop.results[1])
        with self._kernel.when(seen < target):
            self._change("umax", GAVE_UP)
        return (seen < target) | (seen >= GAVE_UP)

    def _change(self, operation: str, operand: int) -> Value:
        arguments = (llvm.AtomicBinOp[operation], self._counter, constant(operand, "i64").raw)
        scope = self._kernel.intrinsics.device_scope
        return Value.of(llvm.atomicrmw(*arguments, llvm.AtomicOrdering.monotonic, syncscope=scope))
