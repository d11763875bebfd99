"""What a kernel does while the one ahead of it still runs, on a chip that starts kernels early."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import llvm

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.values import Value, type_of
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse_dialects import index, rock
from rockfuse_dialects.attributes import shape_of, typical_bytes
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Size, ceil_div, is_open, product, typical, volume

_ARITHMETIC = tuple(
    """arith. vector. gpu.thread_id gpu.block_id llvm.getelementptr llvm.bitcast llvm.mlir.
    llvm.ptrtoint nvvm.shfl.sync""".split()
)
# A kernel that touches no more than this takes a few microseconds, of which its start is much.
_SHORT_KERNEL_BYTES = 12 << 20
_LINE_BYTES, _MAX_LINES_PER_THREAD = 128, 12


@contextmanager
def early_start(
    kernel: KernelBuilder, body: Body, buffers: Buffers, launch: Launch
) -> Iterator[None]:
    """Around the emission of the kernel's work.

    A short kernel lets the next one start at once. It works out its first addresses, and has its
    weights brought into the cache, which is safe since all writes go through that cache.
    """
    if not kernel.intrinsics.starts_early:
        yield
        return
    nbytes = sum(map(typical_bytes, buffers))
    is_short = nbytes <= _SHORT_KERNEL_BYTES and body.kind in ("gemm", "reduce")
    if is_short and body.gemm is not None:
        for argument in _weights(body):
            _prefetch(kernel, buffers, argument, product(launch.grid))
    end = ir.InsertionPoint.current
    ahead = len(end.block.operations)
    yield
    later = itertools.islice(end.block, ahead, None)
    arithmetic = list(itertools.takewhile(_is_arithmetic, later))
    accesses = itertools.islice(end.block, ahead + len(arithmetic), None)
    with next(map(ir.InsertionPoint, accesses), end):
        if is_short:
            kernel.intrinsics.compute_now(list(_words_left_by(arithmetic)))
        kernel.intrinsics.await_earlier_kernel(starts_next=is_short or launch.starts_next)


def _is_arithmetic(op: ir.OpView) -> bool:
    return rock.name_of(op).startswith(_ARITHMETIC)


def _words_left_by(ops: list[ir.OpView]) -> Iterator[Value]:
    """The addresses, indices and masks that later ops use."""
    own = {op.operation for op in ops}
    for raw in (raw for op in ops for raw in op.results):
        if any(use.owner.operation not in own for use in raw.uses):
            if str(raw.type).startswith("!llvm.ptr"):
                yield Value.of(llvm.ptrtoint(type_of("i32"), raw))
            elif isinstance(raw.type, ir.IntegerType):
                yield Value.of(raw).astype("i32", unsigned=True)


def _weights(body: Body) -> Iterator[ir.Value]:
    """The arguments of which all rows read the same: b, and a bias or a scale."""
    assert body.gemm is not None
    b, at = body.gemm.operands[1], access.axes(body.space)
    for argument in (one for one in body.arguments if not is_open(*shape_of(one))):
        reads = body.epilogue_reads(at, argument)
        by_columns = reads and all(read.variables.isdisjoint(at[1].variables) for read in reads)
        if by_columns or rock.split_view(b)[0] == argument:
            yield argument


def _prefetch(
    kernel: KernelBuilder, buffers: Buffers, argument: ir.Value, workgroups: Size
) -> None:
    buffer, threads = buffers[argument], workgroups * kernel.threads
    line = _LINE_BYTES // element_bytes(buffer.element)
    lines = ceil_div(volume(shape_of(argument)), line)
    for turn in range(min(ceil_div(lines, max(typical(threads), 1)), _MAX_LINES_PER_THREAD)):
        number = kernel.workgroup * kernel.threads + kernel.thread + turn * threads
        start = Access(number * line, index.undecided([lines - 1 - number]), buffer.element)
        kernel.intrinsics.prefetch(kernel, buffer, start)
