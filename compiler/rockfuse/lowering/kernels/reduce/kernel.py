"""The kernel for all that is no GEMM: elementwise work, reductions, pooling, direct convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from mlir import ir

from rockfuse.graph.pointwise import neutral
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Guards, ThreadTile
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors, contract, working_type
from rockfuse.lowering.emit.values import Value, apply, concat, constant
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.elements import element_bytes, is_float
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Shape, Size, Symbol, bound, ceil_div
from rockfuse_dialects.transforms import Coordinates, Transform, View, size_index
from rockfuse_runtime.dtypes import BY_MLIR_NAME

THREADS = 256
_TREE_RADIX = 8


@dataclass(frozen=True)
class ReduceConfig:
    """`kept` and `reduced` regroup the axes; the tiles say how much of each one thread takes.

    `reducers` threads share each tile of results. They are neighbours if `lanes_reduce`.
    """

    kept: tuple[Transform, ...]
    reduced: tuple[Transform, ...]
    kept_tile: tuple[int, ...]
    reduced_tile: tuple[int, ...]
    reducers: int
    lanes_reduce: bool


@dataclass(frozen=True)
class Tiling:
    """A space cut into tiles that are numbered in row-major order."""

    view: View
    tile: tuple[int, ...]

    @cached_property
    def counts(self) -> list[int]:
        return [
            ceil_div(bound(size), n) for size, n in zip(self.view.shape, self.tile, strict=True)
        ]

    @property
    def count(self) -> Size:
        """The number of tiles, which follows a symbolic first axis."""
        first, tile = (*self.view.shape, 1)[0], (*self.tile, 1)[0]
        if isinstance(first, Symbol) and first.scale % tile == 0:
            return Symbol(first.name, first.max, first.scale // tile * math.prod(self.counts[1:]))
        return math.prod(self.counts)

    def place(self, number: Index, offsets: Coordinates) -> tuple[Coordinates, access.Guards]:
        """The coordinates of a tile's elements, and the guards for what overshoots."""
        digits = index.delinearize(number, self.counts)
        at = tuple(d * n + offset for d, n, offset in zip(digits, self.tile, offsets, strict=True))
        guards = access.inside(at, self.view.shape) if at else access.inside((number,), (1,))
        return self.view.locate(at)[0], guards


def tilings(config: ReduceConfig, space: Shape, reduced: Shape) -> tuple[Tiling, Tiling]:
    kept = Tiling(View(space, config.kept), config.kept_tile)
    return kept, Tiling(View(reduced, config.reduced), config.reduced_tile)


def emit(
    kernel: KernelBuilder, body: Body, buffers: Mapping[ir.Value, Buffer], config: ReduceConfig
) -> None:
    kept, reduced = tilings(config, body.space, body.reduced)
    owners = THREADS // config.reducers
    if config.lanes_reduce:
        owner, reducer = kernel.thread // config.reducers, kernel.thread % config.reducers
    else:
        owner, reducer = kernel.thread % owners, kernel.thread // owners
    number, thread_tile = kernel.workgroup * owners + owner, ThreadTile(kept.tile)
    combiners = [_Combiner(op) for op in body.reductions]

    totals = [constant(it.neutral, it.element, thread_tile.size) for it in combiners]
    if combiners:
        block = ThreadTile(reduced.tile + kept.tile)
        steps = _steps(reduced.count, config.reducers)
        with kernel.loop(steps, totals) as loop:
            split = len(reduced.tile)
            inner, past = reduced.place(
                loop.step * config.reducers + reducer, block.offsets[:split]
            )
            outer, beyond = kept.place(number, block.offsets[split:])
            tensors = Tensors(kernel, buffers, block)
            loop.carried = [
                it.accumulate(tensors, total, outer + inner, past, beyond)
                for it, total in zip(combiners, loop.carried, strict=True)
            ]
        totals = loop.carried
        apart = 1 if config.lanes_reduce else owners
        for i, it in enumerate(combiners):
            totals[i] = _across_threads(kernel, it, totals[i], reducer, config.reducers, apart)

    with kernel.when(kernel.test([0 - reducer])):
        computed = {op.result: total for op, total in zip(body.reductions, totals, strict=True)}
        tensors = Tensors(kernel, buffers, thread_tile, computed)
        for write in tensors.results(body.stores, *kept.place(number, thread_tile.offsets)):
            write.commit()


def _steps(count: Size, reducers: int) -> Index:
    return (size_index(count) + (reducers - 1)) // reducers


class _Combiner:
    def __init__(self, op: ir.OpView) -> None:
        self.source, self.kind = op.operands[0], attributes.get(op, "kind")
        declared = element_of(op.result)
        self.neutral = neutral(self.kind, BY_MLIR_NAME[declared])
        self.element = "i32" if declared in ("i1", "i8") else working_type(declared)

        self._sparse = (
            attributes.get(op, "sparse")
            and rock.producer(rock.split_view(self.source)[0]) == "arith.select"
        )

    def accumulate(
        self, tensors: Tensors, total: Value, at: Coordinates, past: Guards, beyond: Guards
    ) -> Value:
        def add(tensors: Tensors) -> Value:
            terms = tensors.read(self.source, at, self.neutral, past, beyond)
            return functools.reduce(
                self.combine, terms.astype(self.element).split(total.width), total
            )

        if not self._sparse:
            return add(tensors)
        needed = tensors.any_chosen(self.source, at, past + beyond)
        scoped = Tensors(tensors.kernel, tensors.buffers, tensors.thread_tile)
        return tensors.kernel.choose(needed, lambda: add(scoped), total)

    def combine(self, total: Value, part: Value) -> Value:
        if self.kind == "sum" and is_float(self.element):
            return apply("arith.addf", total, part, fastmath=contract())
        methods = {"sum": "__add__", "prod": "__mul__", "max": "maximum", "min": "minimum"}
        return getattr(total, methods[self.kind])(part)


def _across_threads(
    kernel: KernelBuilder,
    combiner: _Combiner,
    total: Value,
    reducer: Index,
    reducers: int,
    apart: int,
) -> Value:
    """Combines the totals of threads that are `apart`, in a fixed tree, into reducer 0."""
    size = element_bytes(total.element)
    width = math.gcd(total.width, 16 // size)
    with kernel.lds.scope():
        kernel.lds.allocate(THREADS * total.width * size if reducers > 1 else 0)

    def slots(thread: Index) -> list[Index]:
        return [(thread + part * THREADS) * (width * size) for part in range(total.width // width)]

    while reducers > 1:
        ways = min(reducers, _TREE_RADIX)
        reducers //= ways
        for part, slot in zip(total.split(width), slots(kernel.thread), strict=True):
            kernel.lds.store(part, slot)
        kernel.barrier()
        first = kernel.thread + (reducer % reducers - reducer) * apart
        others = [
            concat(
                [
                    kernel.lds.load(at, total.element, width)
                    for at in slots(first + way * reducers * apart)
                ]
            )
            for way in range(ways)
        ]
        total = functools.reduce(combiner.combine, others)
        kernel.barrier()
    return total
