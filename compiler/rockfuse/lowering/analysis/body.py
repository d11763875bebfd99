"""The parts of an outlined kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.rewriting import ops_named, top_level
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.sizes import Shape
from rockfuse_dialects.transforms import Coordinates

# The attribute of a kernel that lists the arguments whose memory may change in other ways.
ALIASED = "aliased"
# That of a kernel whose workgroups take its tiles in reverse.
DESCENDS = "descends"
# That of a function which is no kernel, but a part of those that call it.
LINK = "link"


@dataclass(frozen=True)
class Body:
    """One GEMM, rnn or attention, or any reductions of one shape, and the stores that follow.

    Reductions may build on one another's totals. Beside a GEMM, they take its results.
    A chain has none of these, but calls of GEMMs.
    """

    function: ir.OpView
    gemm: ir.OpView | None
    rnn: ir.OpView | None
    reductions: list[ir.OpView]
    stores: list[ir.OpView]
    attention: ir.OpView | None = None

    @staticmethod
    def of(function: ir.OpView) -> Body:
        def named(name: str) -> list[ir.OpView]:
            return [op for op in function.regions[0].blocks[0] if rock.name_of(op) == name]

        gemm, rnn = (next(iter(named(name)), None) for name in ("rock.gemm", "rock.rnn"))
        attention = next(iter(named("rock.attention")), None)
        return Body(function, gemm, rnn, named("rock.reduce"), named("rock.store"), attention)

    @property
    def kind(self) -> str:
        """Which of the kernels emits it. Elementwise work is a reduction of no axes."""
        if self.links:
            return "chain"
        if rock.producer(self.stores[0].operands[0]) in rock.SCATTERS:
            return "scatter"
        if rock.producer(self.stores[0].operands[0]) == "rock.trellis":
            return "trellis"
        if self.attention is not None:
            return "attention"
        return "rnn" if self.rnn is not None else "reduce" if self.gemm is None else "gemm"

    @cached_property
    def links(self) -> list[Link]:
        """The GEMMs that a chain calls."""
        calls = [op for op in self.function.regions[0].blocks[0] if rock.name_of(op) == "func.call"]
        functions = ir.SymbolTable(self.function.parent) if calls else {}
        bodies = (Body.of(functions[attributes.get(call, "callee")]) for call in calls)
        return [
            Link(body, dict(zip(body.arguments, call.operands, strict=True)))
            for body, call in zip(bodies, calls, strict=True)
        ]

    @property
    def arguments(self) -> list[ir.Value]:
        return list(self.function.regions[0].blocks[0].arguments)

    @property
    def written(self) -> set[ir.Value]:
        """The arguments that it stores to."""
        linked = {link.given[own] for link in self.links for own in link.body.written}
        return linked | {store.operands[1] for store in self.stores}

    @property
    def descends(self) -> bool:
        return attributes.get(self.function, DESCENDS, False)

    @property
    def scatter(self) -> ir.OpView:
        """The root of a kernel whose data decides where it writes."""
        return self.stores[0].operands[0].owner

    @property
    def multiplier(self) -> ir.OpView | None:
        """The op that uses the chip's multiply instruction, and has a `precision`."""
        return next((op for op in (self.gemm, self.rnn, self.attention) if op is not None), None)

    @cached_property
    def term_stores(self) -> list[ir.OpView]:
        """Those of a reduction kernel that write a value for each term."""
        return [store for store in self.stores if attributes.get(store, "terms")]

    @cached_property
    def statistics(self) -> list[ir.OpView]:
        """The stores of a GEMM's kernel that write what it has reduced of its results."""
        reduced = {op.result for op in self.reductions if self.gemm is not None}
        return [store for store in self.stores if store.operands[0] in reduced]

    @cached_property
    def result_stores(self) -> list[ir.OpView]:
        """The others, which write a value for each place in `space`."""
        return [it for it in self.stores if it not in self.term_stores + self.statistics]

    @property
    def space(self) -> Shape:
        """The shape of the results that the kernel iterates over."""
        if not self.result_stores:
            return shape_of(self.reductions[0].result)
        return rock.space_of(self.result_stores[0]).shape

    @property
    def reduced(self) -> Shape:
        return (
            shape_of(self.reductions[0].operands[0])[len(self.space) :] if self.reductions else ()
        )

    def writes(self, at: Coordinates) -> list[Access]:
        return [write_of(store, at) for store in self.result_stores]

    def epilogue_reads(self, at: Coordinates, only: ir.Value | None = None) -> list[Access]:
        reads = (read for store in self.result_stores for read in reads_of(store, at, only))
        return list(dict.fromkeys(reads))

    def reads_only_where_it_writes(self, source: ir.Value, destination: ir.Value) -> bool:
        if self.rnn is not None or self.attention is not None or self.term_stores:
            return False
        for root in filter(None, [self.gemm, *self.reductions]):
            if any(access.loads(it, access.axes(shape_of(it)), source) for it in root.operands):
                return False
        at = access.axes(self.space)
        write = self.writes(at)[[store.operands[1] for store in self.stores].index(destination)]
        return not write.guards and all(
            read.offset == write.offset for read in self.epilogue_reads(at, source)
        )


@dataclass(frozen=True)
class Link:
    """`given` has the chain's argument for each of the function's own."""

    body: Body
    given: dict[ir.Value, ir.Value]


def kernels_in(module: ir.Operation) -> list[ir.OpView]:
    """And @main, if it has one."""
    return [one for one in ops_named(top_level(module), "func.func") if LINK not in one.attributes]


def stored_values(stores: Iterable[ir.OpView]) -> set[ir.Value]:
    return {rock.split_view(store.operands[0])[0] for store in stores}


def write_of(store: ir.OpView, at: Coordinates) -> Access:
    return access.through(rock.space_of(store), at, element_of(store.operands[0]))


def reads_of(store: ir.OpView, at: Coordinates, only: ir.Value | None = None) -> list[Access]:
    return access.loads(store.operands[0], rock.space_of(store).locate(at)[0], only)


def mark_aliased(function: ir.OpView, places: Iterable[int]) -> None:
    attributes.put(function, **{ALIASED: sorted({*attributes.get(function, ALIASED, ()), *places})})
