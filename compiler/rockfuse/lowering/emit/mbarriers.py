"""Hopper's barriers in LDS, at which some threads arrive and others wait."""

from __future__ import annotations

from mlir.dialects import llvm

from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.values import Value, type_of
from rockfuse_dialects import index
from rockfuse_dialects.index import Index

_BYTES = 8
_WAIT = (
    "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again; }"
)


class Mbarriers:
    """A ring of them. Use u takes one after the other, and ends with its last arrival."""

    def __init__(self, kernel: KernelBuilder, count: int, arrivals: int) -> None:
        """A barrier of the whole workgroup must follow."""
        self._kernel, self._lds, self._count = kernel, kernel.lds, count
        self._start = kernel.lds.allocate(count * _BYTES)
        with kernel.when(kernel.test([count - 1 - kernel.thread])):
            self._run(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", kernel.thread)

    def arrive(self, use: Index) -> None:
        self._run("mbarrier.arrive.shared::cta.b64 _, [$0];", use)

    def arrive_as_wave(self, use: Index, condition: Index = index.ZERO) -> None:
        """Once for each wave, if the condition is not negative."""
        kernel = self._kernel
        elected = kernel.test([0 - kernel.thread % kernel.chip.wave_size, condition])
        assert elected is not None
        self._run("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", use, elected)

    def arrive_after_copies(self, use: Index) -> None:
        """Once the asynchronous copies that the thread has started so far have landed."""
        self._run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", use)

    def wait(self, use: Index) -> None:
        """Only parity tells uses apart, so the one a lap earlier must be known to have ended.

        Those of lap -1 have.
        """
        parity = (use + 2 * self._count) // self._count % 2
        self._run(_WAIT, use, self._kernel.emit(parity, "i32"))

    def _run(self, text: str, use: Index, *others: Value) -> None:
        pointer = self._lds.pointer((use + self._count) % self._count * _BYTES + self._start)
        operands = [llvm.ptrtoint(type_of("i32"), pointer), *(value.raw for value in others)]
        kinds = ["r", *("b" if value.element == "i1" else "r" for value in others), "~{memory}"]
        llvm.InlineAsmOp(None, operands, text, ",".join(kinds), has_side_effects=True)
