"""NVIDIA: predicated accesses, approximate functions and mma, mostly as inline PTX."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm, nvvm

from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.emit.builder import Builder
from rockfuse.lowering.emit.intrinsics.portable import Intrinsics, address
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.values import Value, concat, constant, intrinsic, type_of, where
from rockfuse_dialects.elements import element_bytes

# A loop that is never entered. It ends a basic block, within which ptxas moves a wait to the front.
_END_OF_BLOCK = (
    "{ .reg .pred p; .reg .u32 n; mov.u32 n, %nsmid; setp.lt.u32 p, n, 4096; @p bra.uni done; "
    "again: nanosleep.u32 0; sub.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra.uni again; done: }"
)


class NvidiaIntrinsics(Intrinsics):
    device_scope, prefetches, starts_early = "device", True, True

    def load(self, builder: Builder, buffer: Buffer, access: Access, width: int) -> Value:
        """Predicates the load. A selection after it would wait for it, where it should overlap."""
        valid, nbytes = builder.test(access.guards), width * element_bytes(buffer.element)
        if (valid is None or nbytes == 1) and not buffer.coherent:
            return super().load(builder, buffer, access, width)
        word, constraint, count, suffix = _words(nbytes)
        zeros = "".join(f"mov.b{word[1:]} ${number}, 0; " for number in range(count))
        text = f"{zeros}@${count} ld{_space(buffer)}{suffix} {_slots(0, count)}, [${count + 1}];"
        constraints = [f"=&{constraint}"] * count + ["b", "l"]
        operands = [(valid or constant(1, "i1")).raw, address(builder, buffer, access)]
        return _inline_ptx(text, constraints, operands, word, count).bitcast(buffer.element)

    def store(self, builder: Builder, buffer: Buffer, access: Access, value: Value) -> None:
        """Predicates the store. LLVM would sink the epilogue's loads into a branch."""
        valid, nbytes = builder.test(access.guards), value.width * element_bytes(value.element)
        if (valid is None or nbytes == 1) and not buffer.coherent:
            super().store(builder, buffer, access, value)
            return
        word, constraint, count, suffix = _words(nbytes)
        operands = [(valid or constant(1, "i1")).raw, address(builder, buffer, access)]
        operands += [it.raw for it in value.bitcast(word).split(1)]
        text = f"@$0 st{_space(buffer)}{suffix} [$1], {_slots(2, count)};"
        constraints = ["b", "l", *constraint * count]
        llvm.InlineAsmOp(None, operands, text, ",".join(constraints), has_side_effects=True)

    def await_earlier_kernel(self, *, starts_next: bool) -> None:
        """A kernel is started as the one ahead of it ends, and waits here for that one's results.

        If it `starts_next`, the one behind it need not wait for its end to get this far.
        The exit is never taken. It keeps ptxas from moving a read-only load ahead of the wait.
        """
        never = "{ .reg .pred p; .reg .u32 n; mov.u32 n, %nsmid; setp.eq.u32 p, n, 0; @p exit; }"
        text = f"griddepcontrol.wait; {never}"
        text += " griddepcontrol.launch_dependents;" * starts_next
        llvm.InlineAsmOp(None, [], text, "~{memory}", has_side_effects=True)

    def compute_now(self, words: Sequence[Value]) -> None:
        """The exit is never taken, but ptxas must have them all to know."""
        text = (
            "{ .reg .pred p; .reg .u32 n; mov.u32 n, %nsmid; setp.eq.u32 p, n, 0; "
            "setp.eq.and.u32 p, $0, 1, p; @p exit; }"
        )
        mixed = functools.reduce(operator.xor, words, constant(0, "i32"))
        llvm.InlineAsmOp(None, [mixed.raw], text, "r", has_side_effects=True)

    def prefetch(self, builder: Builder, buffer: Buffer, access: Access) -> None:
        """Predicated, since masked lanes that all asked for the buffer's start would queue up."""
        valid = builder.test(access.guards) or constant(1, "i1")
        operands = [valid.raw, address(builder, buffer, access)]
        text = "@$0 prefetch.global.L2 [$1];"
        llvm.InlineAsmOp(None, operands, text, "b,l", has_side_effects=True)

    def in_any_lane(self, condition: Value) -> Value:
        everyone = constant(-1, "i32").raw
        vote = nvvm.VoteSyncOp(condition.raw.type, everyone, condition.raw, nvvm.VoteSyncKind.any)
        return Value.of(vote.result)

    def team_barrier(self, team: Value, threads: int) -> None:
        """The first named barrier is the whole workgroup's."""
        nvvm.BarrierOp(None, barrierId=(team + 1).raw, numberOfThreads=constant(threads, "i32").raw)

    def keep_order(self) -> None:
        llvm.InlineAsmOp(None, [], "", "~{memory}", has_side_effects=True)

    def float_of_bytes(self, x: Value) -> Value:
        """A byte goes under the exponent of 2**23. Its conversion has an eighth of a sum's rate."""
        if x.width % 4:
            return super().float_of_bytes(x)
        unsigned = (x.bitcast("i32") ^ 0x80808080).split(1)
        exponent = constant(0x4B000000, "i32")
        words = [
            intrinsic("llvm.nvvm.prmt", word, word, exponent, word.like(0x7440 + byte))
            for word in unsigned
            for byte in range(4)
        ]
        return concat(words).bitcast("f32") - float(2**23 + 128)

    def coarse_tanh(self, x: Value) -> Value | None:
        return concat([_unary_ptx("tanh.approx.f32", it) for it in x.split(1)])

    def quick_exp2(self, x: Value) -> Value:
        return _unary_ptx("ex2.approx.ftz.f32", x)

    def quick_reciprocal(self, x: Value) -> Value:
        return _unary_ptx("rcp.approx.ftz.f32", x)

    def multiply(self, instruction: Instruction, a: Value, b: Value, accumulator: Value) -> Value:
        if not instruction.is_matrix:
            return super().multiply(instruction, a, b, accumulator)
        if instruction.m < instruction.n:  # the transposed form
            a, b = b, a
        operands = [*a.bitcast("i32").split(1), *b.bitcast("i32").split(1), *accumulator.split(1)]
        shape, operand = f"m16n8k{instruction.k}", instruction.operand
        text = f"mma.sync.aligned.{shape}.row.col.f32.{operand}.{operand}.f32 "
        text += f"{_slots(0, 4)}, {_slots(4, 4)}, {_slots(8, 2)}, {_slots(10, 4)};"
        constraints = ["=f"] * 4 + [*"rrrrrrffff"]
        return _inline_ptx(text, constraints, [value.raw for value in operands], "f32", 4)

    def _shuffle_word(self, word: Value, mask: int) -> Value:
        return _shuffle(word, nvvm.ShflKind.bfly, mask)


def from_first_lane(value: Value) -> Value:
    """Which ptxas then knows to be uniform."""
    return _shuffle(value, nvvm.ShflKind.idx, 0)


def copy_async(
    to: ir.Value, source: ir.Value, nbytes: int, valid: Value | None, *, again: bool = False
) -> None:
    """From global memory to LDS. Unless `valid`, it reads nothing and writes zeros.

    What is soon read `again` goes through the L1 cache.
    """
    caches = nvvm.LoadCacheModifierKind
    cache = caches.CG if nbytes == ACCESS_BYTES and not again else caches.CA
    taken = None if valid is None else where(valid, constant(nbytes, "i32"), 0).raw
    nvvm.CpAsyncOp(to, source, nbytes, cache, cpSize=taken)


def wgmma(
    instruction: Instruction,
    columns: int,
    a: Sequence[Value],
    b: Sequence[Value],
    sums: Value | None,
    *,
    transposed: bool,
) -> Value:
    """Starts a group of instructions along K, which add to `sums` if there are any.

    `b` is descriptors, of a tile that may be `transposed`. `a` is descriptors or fragments, which
    upstream's op cannot take. The result must go through `wait_for_wgmma`.
    """
    count, operand = columns * instruction.m // instruction.c.thread_count, instruction.operand
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{instruction.k}.f32.{operand}.{operand}"
    lines, inputs = ["wgmma.fence.sync.aligned;"], list[Value]()
    for number, (left, right) in enumerate(zip(a, b, strict=True)):
        in_lds, first = left.element == "i64", count + len(inputs)
        words = [left] if in_lds else left.bitcast("i32").split(1)
        sources = f"${first}" if in_lds else _slots(first, len(words))
        adds, layouts = int(number > 0 or sums is not None), "0, " * in_lds + str(int(transposed))
        lines.append(
            f"{name} {_slots(0, count)}, {sources}, ${first + len(words)}, {adds}, 1, 1, {layouts};"
        )
        inputs += [*words, right]
    lines.append("wgmma.commit_group.sync.aligned;")
    tied = [] if sums is None else sums.split(1)
    constraints = ["=f"] * count + ["l" if value.element == "i64" else "r" for value in inputs]
    constraints += [*map(str, range(len(tied))), "~{memory}"]
    operands = [value.raw for value in inputs + tied]
    return _inline_ptx("\n".join(lines), constraints, operands, "f32", count)


def wait_for_wgmma(vectors: Sequence[Value], pending: int) -> list[Value]:
    """The same f32 vectors, computed before the wait and used only after it."""
    words = [word.raw for vector in vectors for word in vector.split(1)]
    constraints = ["=f"] * len(words) + [*map(str, range(len(words))), "~{memory}"]
    text = _END_OF_BLOCK * (len(vectors) > 1) + f"wgmma.wait_group.sync.aligned {pending};"
    ready = _inline_ptx(text, constraints, words, "f32", len(words))
    ends = itertools.accumulate(vector.width for vector in vectors)
    return [ready[end - vector.width : end] for vector, end in zip(vectors, ends, strict=True)]


def _shuffle(value: Value, kind: nvvm.ShflKind, lane: int) -> Value:
    everyone, offset, last = (constant(number, "i32").raw for number in (-1, lane, 31))
    return Value.of(nvvm.ShflOp(value.raw.type, everyone, value.raw, offset, last, kind).result)


def _space(buffer: Buffer) -> str:
    return ".relaxed.gpu.global" if buffer.coherent else ".global"


def _words(nbytes: int) -> tuple[str, str, int, str]:
    """The registers that hold so many bytes: their type, constraint and count, and PTX's suffix."""
    bits, constraint = (32, "r") if nbytes >= 4 else (16, "h")
    count = nbytes * 8 // bits
    return f"i{bits}", constraint, count, f".v{count}" * (count > 1) + f".b{bits}"


def _slots(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


def _inline_ptx(
    text: str, constraints: list[str], operands: Sequence[ir.Value], element: str, count: int
) -> Value:
    word = type_of(element)
    result = word if count == 1 else llvm.StructType.get_literal([word] * count)
    raw = llvm.InlineAsmOp(
        result, operands, text, ",".join(constraints), has_side_effects=True
    ).result
    return (
        Value.of(raw)
        if count == 1
        else concat([Value.of(llvm.extractvalue(word, raw, [i])) for i in range(count)])
    )


def _unary_ptx(instruction: str, x: Value) -> Value:
    return Value.of(llvm.InlineAsmOp(x.raw.type, [x.raw], f"{instruction} $0, $1;", "=f,f").result)
