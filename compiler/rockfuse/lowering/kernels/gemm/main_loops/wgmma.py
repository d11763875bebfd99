"""Hopper's main loop: asynchronous copies into a ring of LDS stages, and wgmma out of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

from mlir import ir
from mlir.dialects import llvm, nvvm

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import ThreadTile
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.intrinsics.portable import address
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.values import Value, concat, constant, type_of, where
from rockfuse.lowering.kernels.gemm.product import BlockProduct, Operand, Sums
from rockfuse.lowering.kernels.gemm.tiles import ColumnOrder, RegisterCopy, Swizzled
from rockfuse.tiling.configs import ACCESS_BYTES, PRECISION_BYTES, SWIZZLE_BYTES
from rockfuse_dialects import index, rock
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.elements import accumulator_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div

_WARPGROUP = 128
_ROWS = 64
_LAYOUT = Swizzled(SWIZZLE_BYTES)
_NARROWEST_COPY = 4


def multiply_block(product: BlockProduct) -> Iterator[Sums]:
    kernel, config, steps = product.kernel, product.config, product.steps
    columns, lanes = config.block_n // config.waves_n, product.instruction.lanes
    order = ColumnOrder.for_runs(lanes, product.run_length, columns // lanes.columns)
    a = _Tile(product, product.a, 0, _ROWS)
    b = _Tile(product, product.b, config.block_m * SWIZZLE_BYTES, columns, order.position)
    stages, stage_bytes = (
        min(config.stages, max(steps.high, 1)),
        config.stage_bytes(product.precision),
    )
    kernel.lds.allocate(stages * stage_bytes)
    # With stages to spare, one step's products may still run while the next step begins.
    lag = int(stages > 3)
    ahead = stages if stages >= steps.high else stages - 1 - lag

    def copy(step: Index) -> None:
        with kernel.when(kernel.test([steps - 1 - step])):
            a.copy(step, step % stages * stage_bytes)
            b.copy(step, step % stages * stage_bytes)
        nvvm.CpAsyncCommitGroupOp()

    warpgroup = _Warpgroup(product, a, b)
    for step in range(ahead):
        copy(index.constant(step))
    with kernel.loop(steps, warpgroup.zeros()) as loop:
        nvvm.CpAsyncWaitGroupOp(ahead - 1)
        nvvm.FenceProxyOp(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
        kernel.barrier()
        loop.carried = warpgroup.multiply(loop.step % stages * stage_bytes, loop.carried)
        if ahead < steps.high:
            copy(loop.step + ahead)
        else:
            nvvm.CpAsyncCommitGroupOp()
        nvvm.WgmmaWaitGroupSyncOp(lag)
    nvvm.WgmmaWaitGroupSyncOp(0)
    return warpgroup.results(loop.carried, order)


class _Tile:
    """An operand's place in each stage. wgmma reads 16-bit tiles that lie across as they are."""

    def __init__(
        self,
        product: BlockProduct,
        operand: Operand,
        start: int,
        instruction_rows: int,
        position: Callable[[Index], Index] = lambda row: row,
    ) -> None:
        self.operand, self.start, self.block_k = operand, start, product.config.block_k
        self.size, self._position = PRECISION_BYTES[product.precision], position
        lie = contiguity(operand.value)
        self._width = lie.vector_width
        self.across = (
            (not lie.k_contiguous) and self.size == 2 and instruction_rows % self.block_k == 0
        )
        self._source = operand.buffers.get(rock.split_view(operand.value)[0])
        self._fallback = None
        if (
            lie.vector_width * self.size < _NARROWEST_COPY
            or (not lie.k_contiguous) != self.across
            or not self._plain()
        ):
            self.across = False
            self._fallback = RegisterCopy(operand, self.block_k, self.size, position)

    def _plain(self) -> bool:
        """Whether the operand is an argument seen through views that pad with zeros."""
        view = rock.split_view(self.operand.value)[1]
        paddings = view.locate(access.axes(view.shape))[1]
        return self._source is not None and not any(padding.fill for padding in paddings)

    def copy(self, step: Index, stage: Index) -> None:
        if self._fallback is not None:
            self._fallback.stage(self._fallback.fetch(step), _LAYOUT, stage + self.start)
            return
        kernel, per_line = self.operand.kernel, self.block_k // self._width
        count = self.operand.rows * per_line
        for turn in range(ceil_div(count, kernel.threads)):
            number = kernel.thread + turn * kernel.threads
            line, along = number // per_line, number % per_line * self._width
            if self.across:  # a line holds one k of 64 rows
                row, k = line // self.block_k * self.block_k + along, line % self.block_k
            else:
                row, k, line = line, along, self._position(line)
            with kernel.when(kernel.test([count - 1 - number])):
                target = _LAYOUT.address(line, along * self.size) + stage + self.start
                self._copy_run(row, step * self.block_k + k, target)

    def _copy_run(self, row: Index, k: Index, target: Index) -> None:
        kernel, nbytes = self.operand.kernel, self._width * self.size
        assert self._source is not None
        at, ended, unused = self.operand.place(row, k)
        read = access.stored_access(self.operand.value, at)
        valid = kernel.test(read.guards + ended + unused)
        cache = (
            nvvm.LoadCacheModifierKind.CG
            if nbytes == ACCESS_BYTES
            else nvvm.LoadCacheModifierKind.CA
        )
        # A source size of zero reads nothing and writes zeros.
        taken = None if valid is None else where(valid, constant(nbytes, "i32"), 0).raw
        source = address(kernel, self._source, read)
        nvvm.CpAsyncOp(kernel.lds.pointer(target), source, nbytes, cache, cpSize=taken)

    def descriptors(self, stage: Index, row: Index, depth: int) -> list[Value]:
        """What tells wgmma where `row` on lies, for each `depth` values of k."""
        kernel = self.operand.kernel
        pointer = kernel.lds.pointer(stage + self.start + row * SWIZZLE_BYTES)
        start = Value(llvm.ptrtoint(type_of("i32"), pointer), "i32").shift_right_unsigned(4)
        # In units of 16 bytes: between blocks of 64 rows that lie across, and between 8 lines.
        leading, stride = self.block_k * SWIZZLE_BYTES // 16 if self.across else 1, 64
        step = depth * (SWIZZLE_BYTES if self.across else self.size) // 16
        return [
            (start + (number * step + (leading << 16))).astype("i64", unsigned=True)
            | (stride << 32 | 1 << 62)
            for number in range(self.block_k // depth)
        ]


class _Warpgroup:
    """Four waves that multiply `tiles` blocks of 64 rows by the same columns."""

    def __init__(self, product: BlockProduct, a: _Tile, b: _Tile) -> None:
        self.kernel, self.product, self.a, self.b = product.kernel, product, a, b
        config = product.config
        self.tiles = config.block_m // config.waves_m // _ROWS
        self.columns = config.block_n // config.waves_n
        self.element = accumulator_of(element_of(product.a.value))
        groups = config.waves_m * config.waves_n
        number = index.ZERO
        if groups > 1:  # a value read from one lane is known to be uniform, as descriptors must be
            own = _shuffle(self.kernel.emit(self.kernel.thread // _WARPGROUP), nvvm.ShflKind.idx, 0)
            number = self.kernel.as_index(own, groups)
        self.first_row = number // config.waves_n * (self.tiles * _ROWS)
        self.first_column = number % config.waves_n * self.columns

    def zeros(self) -> list[Value]:
        zero = constant(0, self.element).raw
        struct = llvm.StructType.get_literal([zero.type] * (self.columns // 2))
        return [Value.of(llvm.ZeroOp(struct).result)] * self.tiles

    def multiply(self, stage: Index, sums: list[Value]) -> list[Value]:
        depth, types = self.product.instruction.depth, nvvm.WGMMATypes
        operand = types["s8" if self.product.precision == "i8" else self.product.precision]
        settings = {
            "shape": ir.Attribute.parse(
                f"#nvvm.shape<m = {_ROWS}, n = {self.columns}, k = {depth}>"
            ),
            "typeA": operand,
            "typeB": operand,
            "typeD": types.f32 if self.element == "f32" else types.s32,
            "scaleD": nvvm.WGMMAScaleOut.one,
            "scaleA": nvvm.WGMMAScaleIn.one,
            "scaleB": nvvm.WGMMAScaleIn.one,
            "layoutA": nvvm.MMALayout.col if self.a.across else nvvm.MMALayout.row,
            "layoutB": nvvm.MMALayout.row if self.b.across else nvvm.MMALayout.col,
        }
        left = [
            self.a.descriptors(stage, self.first_row + i * _ROWS, depth) for i in range(self.tiles)
        ]
        right = self.b.descriptors(stage, self.first_column, depth)
        raws = [value.raw for value in sums]
        nvvm.WgmmaFenceAlignedOp()
        for k, i in itertools.product(range(len(right)), range(self.tiles)):
            operands = (raws[i], left[i][k].raw, right[k].raw)
            raws[i] = nvvm.WgmmaMmaAsyncOp(raws[i].type, *operands, **settings).result
        nvvm.WgmmaGroupSyncAlignedOp()
        return [Value.of(raw) for raw in raws]

    def results(self, sums: list[Value], order: ColumnOrder) -> Iterator[Sums]:
        """Of every eight columns, a lane holds two, in two rows that are eight apart."""
        thread = self.kernel.thread
        if self.b.across and self.product.run_length < 8:
            order = ColumnOrder(order.lanes, 1)
        runs = math.gcd(self.columns // order.span, 16 // order.run_length)
        thread_tile = ThreadTile((2, runs, order.run_length))
        half, run, along = thread_tile.offsets
        row = self.first_row + thread // 32 % 4 * 16 + thread % 32 // 4 + half * 8
        for tile, struct in enumerate(sums):
            for first in range(0, self.columns, runs * order.span):
                parts = []
                for lower, number in itertools.product(range(2), range(runs)):
                    blocks = range(first // 8 + number * order.joined, self.columns)[: order.joined]
                    pairs = [self._pair(struct, 4 * block + 2 * lower) for block in blocks]
                    parts += _transposed(self.kernel, pairs) if self.b.across else pairs
                n = self.first_column + first + run * order.span + thread % 4 * order.run_length
                yield Sums(thread_tile, row + tile * _ROWS, n + along, concat(parts))

    def _pair(self, struct: Value, first: int) -> Value:
        raws = [llvm.extractvalue(type_of(self.element), struct.raw, [first + i]) for i in range(2)]
        return concat([Value(raw, self.element) for raw in raws])


def _transposed(kernel: KernelBuilder, pairs: list[Value]) -> list[Value]:
    """Among four lanes, lane q gets every lane's pair q. LDS order does this for tiles along k."""
    for bit in (1, 2)[: len(pairs) // 2]:
        upper = kernel.emit(kernel.thread // bit % 2).differs(0)
        for low in (place for place in range(len(pairs)) if not place & bit):
            given = where(upper, pairs[low], pairs[low + bit])
            taken = concat([_shuffle(value, nvvm.ShflKind.bfly, bit) for value in given.split(1)])
            pairs[low] = where(upper, taken, pairs[low])
            pairs[low + bit] = where(upper, pairs[low + bit], taken)
    return pairs


def _shuffle(value: Value, kind: nvvm.ShflKind, lane: int) -> Value:
    everyone, offset, last = (constant(number, "i32").raw for number in (-1, lane, 31))
    return Value.of(nvvm.ShflOp(value.raw.type, everyone, value.raw, offset, last, kind).result)
