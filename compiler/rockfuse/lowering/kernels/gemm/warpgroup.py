"""wgmma's operands in LDS, and the warpgroup that multiplies them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import llvm, nvvm

from rockfuse.hardware.instructions import ROW, Instruction, K, M, N
from rockfuse.hardware.layouts import Digits, Layout
from rockfuse.hardware.memory import LINE_BYTES, Swizzle
from rockfuse.hardware.tiled_mma import ColumnOrder
from rockfuse.lowering.analysis import access, prologues
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.intrinsics import nvidia
from rockfuse.lowering.emit.intrinsics.portable import address
from rockfuse.lowering.emit.tiles import GlobalTile, SharedTile, Tile, as_operand, places, to_layout
from rockfuse.lowering.emit.values import Value, concat, type_of
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.gemm.staging import RegisterCopy
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse_dialects import index, rock
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import typical_volume
from rockfuse_dialects.transforms import View

# The 128-byte swizzle, which the instruction's descriptors name.
_SWIZZLE = Swizzle(LINE_BYTES, key=(0, 1, 2))
_NARROWEST_COPY_BYTES = 4
_PTX_TYPES = {"i8": "s8", "f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
# Columns of one row that a pass of the epilogue takes.
_EPILOGUE_COLUMNS = 16
# A shorter run is not worth the shuffles that make it.
_MIN_SHUFFLED_RUN = 8


def has_whole_lines(problem: GemmProblem, config: GemmConfig, instruction: Instruction) -> bool:
    """A b that is read transposed needs them."""
    transposed = not problem.b_k_contiguous and _can_transpose(instruction)
    return not transposed or config.block_n // config.waves_n % config.block_k == 0


def _can_transpose(instruction: Instruction) -> bool:
    return instruction.element_bytes == 2


def _overlaps(view: View) -> bool:
    return typical_volume(view.shape) > typical_volume(view.source)


def operands(product: BlockProduct, start_a: int, start_b: int) -> tuple[Operand, Operand]:
    config, order = product.config, ColumnOrder(product.tiled, product.run_length)
    columns = config.block_n // config.waves_n
    return (
        Operand(product, product.a, config.block_m, product.instruction.m, start_a),
        Operand(product, product.b, config.block_n, columns, start_b, order.position),
    )


class Operand:
    """An operand's place in each stage. A line holds a row, or if `transposed` one K of 64 rows."""

    def __init__(
        self,
        product: BlockProduct,
        source: GlobalTile,
        rows: int,
        instruction_rows: int,
        start: int,
        position: Callable[[Index], Index] = lambda row: row,
    ) -> None:
        self._kernel, self._source, self._instruction = product.kernel, source, product.instruction
        self._rows, self._start, self._position = rows, start, position
        self._block_k = block_k = product.config.block_k
        loads = contiguity(source.tensor)
        # The argument that is copied, and its view. A prologue may follow once it has landed.
        base, view = rock.split_view(source.tensor)
        self._is_plain = source.buffer is not None
        self._copied = (base, view) if self._is_plain else prologues.streamed(base, view)
        self._width = loads.vector_width
        whole_lines = _can_transpose(self._instruction) and instruction_rows % block_k == 0
        is_asynchronous = (
            self._width * self._instruction.element_bytes >= _NARROWEST_COPY_BYTES
            and (loads.k_contiguous or whole_lines)
            and self._copied is not None
        )
        self.transposed = is_asynchronous and not loads.k_contiguous
        # Whether neighbouring windows lie one vector apart, as those of a stem do.
        self._slides = loads.pitch == self._width and _overlaps(view)
        self._through_registers = (
            None if is_asynchronous else RegisterCopy(source, rows, block_k, self._instruction)
        )

    @property
    def lands_ready(self) -> bool:
        """Whether its copies need no more of the thread that started them."""
        return self._is_plain and not self._through_registers

    def copy(self, step: Index, stage: Index) -> None:
        kernel, shared = self._kernel, self._in_stage(stage)
        if copy := self._through_registers:
            copy.stage(copy.fetch(step), shared)
            return
        assert self._copied is not None
        source, (argument, view) = self._source.window(step * self._block_k), self._copied
        buffer, copies = source.buffers[argument], []
        # All addresses come first, so that a kernel's first ones are ready when it may read.
        for place in places(kernel, self._copy_layout()):
            at, zeros, unused = source.locate(place.first)
            read = access.through(view, at, buffer.element)
            valid = kernel.test(read.guards + zeros + unused)
            target = kernel.lds.pointer(shared.address(*place.first))
            copies.append((kernel.test(place.owned), target, address(kernel, buffer, read), valid))
        nbytes = self._width * element_bytes(buffer.element)
        for is_owned, target, pointer, valid in copies:
            with kernel.when(is_owned):
                nvidia.copy_async(target, pointer, nbytes, valid, again=self._slides)

    def run_prologue(self, step: Index, stage: Index) -> None:
        """In place. Each thread takes what it has copied itself, so it needs no barrier."""
        if self._is_plain or self._through_registers or self._copied is None:
            return
        source, shared = self._source.window(step * self._block_k), self._in_stage(stage)
        landed = shared.load(self._copy_layout())
        done = [source.fragment(place, {self._copied[0]: raw}) for place, raw in landed.pieces()]
        shared.store(landed.holding([as_operand(values, self._instruction) for values in done]))

    def descriptors(self, stage: Index, row: Index) -> list[Value]:
        """What tells wgmma where `row` on lies, for each instruction along K."""
        k, size = self._instruction.k, self._instruction.element_bytes
        pointer = self._kernel.lds.pointer(stage + self._start + row * LINE_BYTES)
        start = Value(llvm.ptrtoint(type_of("i32"), pointer), "i32").shift_right_unsigned(4)
        # In units of 16 bytes: between transposed blocks of 64 rows, and between 8 lines.
        leading, stride = self._block_k * LINE_BYTES // 16 if self.transposed else 1, 64
        step = k * (LINE_BYTES if self.transposed else size) // 16
        return [
            (start + (number * step + (leading << 16))).astype("i64", unsigned=True)
            | (stride << 32 | 1 << 62)
            for number in range(self._block_k // k)
        ]

    def _copy_layout(self) -> Layout:
        rows, line, width = self._rows, self._block_k, self._width
        threads = self._kernel.threads
        # Where windows slide, lanes follow them, so that a wave's addresses lie in few cache lines.
        runs: Digits
        if self.transposed:
            runs = (ROW(rows // line, line), K(line), ROW(line // width, width))
            runs = (ROW(rows // width, width), K(line)) if self._slides else runs
            return Layout((rows, line), runs, (ROW(width),), dealt_to=threads)
        runs = (ROW(rows), K(line // width, width))[:: -1 if self._slides else 1]
        return Layout((rows, line), runs, (K(width),), dealt_to=threads)

    def _in_stage(self, stage: Index) -> SharedTile:
        size, line = self._instruction.element_bytes, self._block_k

        def byte(row: Index, k: Index) -> Index:
            if self.transposed:
                within = _SWIZZLE.address(row // line * line + k, row % line * size)
            else:
                within = _SWIZZLE.address(self._position(row), k * size)
            return within + stage + self._start

        return SharedTile(self._kernel, self._instruction.element, byte)


class Warpgroup:
    """Four waves that multiply some blocks of 64 rows by the same columns, a struct for each."""

    def __init__(self, product: BlockProduct, a: Operand, b: Operand) -> None:
        kernel, tiled = product.kernel, product.tiled
        self._product, self._a, self._b, self._instruction = product, a, b, product.instruction
        self._blocks, self._columns = tiled.tiles_m, tiled.n // tiled.waves_n
        self._registers = tiled.tiles_n * self._instruction.c.width
        groups, number = tiled.waves_m * tiled.waves_n, index.ZERO
        if groups > 1:  # descriptors must be known to be uniform
            own = kernel.emit(kernel.thread // self._instruction.c.thread_count)
            number = kernel.as_index(nvidia.from_first_lane(own), groups)
        self._first_row = number // tiled.waves_n * (tiled.m // tiled.waves_m)
        self._first_column = number % tiled.waves_n * self._columns

    def zeros(self) -> list[Value]:
        members = [type_of(self._instruction.accumulator)] * self._registers
        return [Value.of(llvm.ZeroOp(llvm.StructType.get_literal(members)).result)] * self._blocks

    def multiply(self, stage_a: Index, stage_b: Index, structs: Sequence[Value]) -> list[Value]:
        one, types = self._instruction, nvvm.WGMMATypes
        operand = types[_PTX_TYPES.get(one.operand, one.operand)]
        shape = f"#nvvm.shape<m = {one.m}, n = {self._columns}, k = {one.k}>"
        settings = {
            "shape": ir.Attribute.parse(shape),
            "typeA": operand,
            "typeB": operand,
            "typeD": types.f32 if one.accumulator == "f32" else types.s32,
            "scaleD": nvvm.WGMMAScaleOut.one,
            "scaleA": nvvm.WGMMAScaleIn.one,
            "scaleB": nvvm.WGMMAScaleIn.one,
            "layoutA": nvvm.MMALayout.col if self._a.transposed else nvvm.MMALayout.row,
            "layoutB": nvvm.MMALayout.row if self._b.transposed else nvvm.MMALayout.col,
        }
        rows = (self._first_row + block * one.m for block in range(self._blocks))
        left = [self._a.descriptors(stage_a, row) for row in rows]
        right = self._b.descriptors(stage_b, self._first_column)
        raws = [struct.raw for struct in structs]
        nvvm.WgmmaFenceAlignedOp()
        for k, i in itertools.product(range(len(right)), range(self._blocks)):
            operands = (raws[i], left[i][k].raw, right[k].raw)
            raws[i] = nvvm.WgmmaMmaAsyncOp(raws[i].type, *operands, **settings).result
        nvvm.WgmmaGroupSyncAlignedOp()
        return [Value.of(raw) for raw in raws]

    def for_epilogue(self, structs: Sequence[Value]) -> Tile:
        """A transposed b keeps its order in LDS, so lanes trade columns afterwards."""
        product, transposed = self._product, self._b.transposed
        tiled, is_short = product.tiled, product.run_length < _MIN_SHUFFLED_RUN
        order = ColumnOrder(tiled, 1 if transposed and is_short else product.run_length)
        runs = math.gcd(self._columns // order.span, _EPILOGUE_COLUMNS // order.run_length)
        layout = order.c.with_vector(M(2, 8), N(runs, order.span), N(order.run_length))
        held = Tile(product.kernel, tiled.c if transposed else order.c, self._fragments(structs))
        return to_layout(held, layout)

    def _fragments(self, structs: Sequence[Value]) -> list[Value]:
        element, width = self._instruction.accumulator, self._instruction.c.width
        registers = [
            Value(llvm.extractvalue(type_of(element), struct.raw, [number]), element)
            for struct in structs
            for number in range(self._registers)
        ]
        return [concat(registers[at : at + width]) for at in range(0, len(registers), width)]
