"""Makes one kernel of back-to-back GEMMs, such as two 1x1 convolutions.

A workgroup takes some rows through all of them, so each reads the results of the one before from
the cache, and not from memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func

from rockfuse.build.options import Options
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.analysis.body import ALIASED, LINK, Body, write_of
from rockfuse.lowering.joining import Call, Kernels, labels_of
from rockfuse.lowering.kernels.gemm import chain
from rockfuse.lowering.kernels.gemm.plan import plan_of
from rockfuse.lowering.rewriting import body_of, main_of, options_of, top_level
from rockfuse_dialects import alternatives, attributes, index
from rockfuse_dialects.alternatives import Step
from rockfuse_dialects.attributes import shape_of, typical_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Size, lowest

# They bound a kernel's code, and how many launches a GEMM may move ahead of.
_MAX_LINKS, _MAX_DISTANCE = 4, 3


@dataclass
class _Chain:
    """The steps that become one. Most are alone."""

    steps: list[Step]
    calls: list[Call]

    @property
    def is_open_ended(self) -> bool:
        return len(self.calls) < _MAX_LINKS and _may_link(self.steps[0], self.calls[0])


def chain_gemms(module: ir.Operation) -> None:
    kernels, options = Kernels(module), options_of(module)
    if options.chain_gemms == "never":
        return
    chains: list[_Chain] = []
    for step in alternatives.steps(main_of(module)):
        call = Call.of(step.call, kernels)
        awaited = (one for one in chains[: -_MAX_DISTANCE - 1 : -1] if _must_precede(one, call))
        last = next(awaited, None) if _may_link(step, call) else None
        if last and last.is_open_ended and _extends(last.calls, call, options):
            last.steps.append(step)
            last.calls.append(call)
        else:
            chains.append(_Chain([step], [call]))
    for one in (one for one in chains if len(one.calls) > 1):
        (name, buffers), first = _kernel(module, kernels, one.calls), one.steps[0].call
        for op in (buffer.owner for buffer in buffers if first.is_before_in_block(buffer.owner)):
            op.move_before(first)
        with ir.InsertionPoint(first):
            func.CallOp([], name, buffers)
        for step in one.steps:
            step.call.erase()
    kernels.drop_uncalled()


def _must_precede(earlier: _Chain, call: Call) -> bool:
    feeds = any(not set(own.writes).isdisjoint(call.reads) for own in earlier.calls)
    return feeds or _overwrites(call, earlier.calls)


def _overwrites(call: Call, earlier: list[Call]) -> bool:
    return any(not set(call.writes).isdisjoint(own.reads + own.writes) for own in earlier)


def _may_link(step: Step, call: Call) -> bool:
    body = call.body
    if step.alternatives or body.kind != "gemm" or body.reductions:
        return False
    return body.space[0] == 1 and not (
        attributes.get(body.function, ALIASED) or plan_of(body).swapped
    )


def _extends(calls: list[Call], second: Call, options: Options) -> bool:
    first, written = calls[0].body, {buffer for call in calls for buffer in call.writes}
    if first.space[1] != second.body.space[1] or written.isdisjoint(second.reads):
        return False
    if _overwrites(second, calls):
        return False
    links = [*calls, second]
    passed = written & {buffer for call in links[1:] for buffer in call.reads}
    bodies, nbytes = [call.body for call in links], sum(map(typical_bytes, passed))
    if options.chain_gemms != "always" and not chain.pays(bodies, nbytes, options):
        return False
    return chain.is_possible(bodies, options) and all(
        _stays_in_rows(call.body, store, second.arguments[buffer], second.body)
        for call in calls
        for buffer, store in zip(call.writes, call.body.stores, strict=True)
        if buffer in second.reads
    )


def _stays_in_rows(first: Body, store: ir.OpView, argument: ir.Value, second: Body) -> bool:
    """Whether each row of the second reads of the argument only what that row has stored."""
    assert second.gemm is not None
    a, b = second.gemm.operands
    if access.loads(b, access.axes(shape_of(b)), argument):
        return False
    at = access.axes(first.space)
    write, row = write_of(store, at), at[1]
    pitch = write.stride(row)
    reads = access.loads(a, access.axes(shape_of(a)), argument)
    reads += second.epilogue_reads(access.axes(second.space), argument)
    return all(_is_in_row(one, row, pitch) for one in (write, *reads))


def _is_in_row(touched: Access, row: Index, pitch: Size) -> bool:
    column = touched.offset - row * pitch
    least, most = index.ends(column)
    return (
        column.variables.isdisjoint(row.variables)
        and lowest(least) >= 0
        and lowest(pitch - 1 - most) >= 0
    )


def _kernel(
    module: ir.Operation, kernels: Kernels, calls: list[Call]
) -> tuple[str, list[ir.Value]]:
    """Its name, and its arguments: what it only reads, and then what it writes."""
    writes = [buffer for call in calls for buffer in call.writes]
    reads = (buffer for call in calls for buffer in call.reads if buffer not in writes)
    buffers = [*dict.fromkeys(reads), *writes]
    function = kernels.begin([buffer.type for buffer in buffers])
    own = dict(zip(buffers, body_of(function).arguments, strict=True))
    for call in calls:
        if (name := f"{call.name}_link") not in ir.SymbolTable(module):
            twin = call.body.function.operation.clone(ir.InsertionPoint(top_level(module)))
            attributes.put(twin, sym_name=name, **{LINK: True})
        with ir.InsertionPoint(body_of(function)):
            func.CallOp([], name, [own[buffer] for buffer in (*call.reads, *call.writes)])
    with ir.InsertionPoint(body_of(function)):
        func.ReturnOp([])
    return kernels.finish(function, labels_of(*calls)), buffers
