"""AMD: buffer instructions, MFMA, WMMA, dot products and cross-lane moves."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import amdgpu, llvm, rocdl

from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.emit import memory
from rockfuse.lowering.emit.builder import Builder
from rockfuse.lowering.emit.intrinsics.portable import Intrinsics, address, anchor_for
from rockfuse.lowering.emit.memory import Buffer, advance, pointer_type
from rockfuse.lowering.emit.values import Value, concat, constant, intrinsic, type_of, where
from rockfuse_dialects import index
from rockfuse_dialects.elements import element_bytes, is_float8
from rockfuse_dialects.expressions import constant_part
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import lowest

_DESCRIPTOR_SPACE = 8
# Offsets from here on are past the end of every buffer that gets a descriptor.
_OUT_OF_RANGE = 1 << 31
_RUN_BYTES = 1 << 16
# A descriptor's last word: 32-bit data. RDNA also needs its resource level and a raw range check.
_DESCRIPTOR_FLAGS = {64: 7 << 12 | 4 << 15, 32: 7 << 12 | 4 << 15 | 1 << 24 | 3 << 28}
# v_perm_b32's selectors for the same half of each of two registers.
_LOW_AND_HIGH_HALVES = (0x05040100, 0x07060302)
# DPP moves data within rows of 16 lanes. These XOR a lane's number: two quad_perms, and row_ror:8.
_DPP_ROW, _DPP_ROW_XMASK, _DPP_CONTROLS = 16, 0x160, {1: 0xB1, 2: 0x4E, 8: 0x128}
_SWIZZLE_LANES = 32
# gfx9's s_waitcnt vmcnt(0): the other counters' fields hold their maximum.
ALL_LOADS_DONE = 0x0F70
# The elements that a lane reads in ds_read_b64_tr_b16.
TRANSPOSED_READ = 4


class AmdIntrinsics(Intrinsics):
    device_scope = "agent"
    has_scalar_offsets = True

    def load(self, builder: Builder, buffer: Buffer, access: Access, width: int) -> Value:
        """A buffer instruction gives zeros past the end, so a mask costs one select."""
        if (anchor := anchor_for(builder, buffer, access)) is None:
            return super().load(builder, buffer, access, width)
        element, count = _as_words(buffer.element, width)
        policy = self.chip.coherent_policies[0] if buffer.coherent else 0
        operands = self._addressing(builder, buffer, access, anchor, policy)
        loaded = rocdl.RawPtrBufferLoadOp(type_of(element, count), *operands).result
        return Value(loaded, element, count).bitcast(buffer.element)

    def store(self, builder: Builder, buffer: Buffer, access: Access, value: Value) -> None:
        if (anchor := anchor_for(builder, buffer, access)) is None:
            return super().store(builder, buffer, access, value)
        words = value.bitcast(_as_words(value.element, value.width)[0])
        policy = self.chip.coherent_policies[1] if buffer.coherent else 0
        operands = self._addressing(builder, buffer, access, anchor, policy)
        rocdl.RawPtrBufferStoreOp(words.raw, *operands)
        return None

    def atomic(self, operation: str, pointer: ir.Value, value: Value) -> ir.OpView:
        """Without these promises about the workspace, LLVM emits a compare-and-swap loop."""
        op = super().atomic(operation, pointer, value)
        for promise in ("no_fine_grained_memory", "no_remote_memory", "ignore_denormal_mode"):
            op.attributes[f"rocdl.{promise}"] = ir.UnitAttr.get()
        return op

    def load_to_lds(
        self, builder: Builder, buffer: Buffer, access: Access, wave_start: ir.Value, lane: Index
    ) -> None:
        """Each lane's 16 bytes, or zeros, follow the last lane's. See `await_lds_loads`."""
        if (anchor := anchor_for(builder, buffer, access)) is None:
            loaded = self.load(
                builder, buffer, access, ACCESS_BYTES // element_bytes(buffer.element)
            )
            memory.store(loaded, advance(wave_start, builder.emit(lane * ACCESS_BYTES)))
            return
        descriptor, *offsets, policy = self._addressing(builder, buffer, access, anchor)
        size, immediate = (constant(number, "i32").raw for number in (ACCESS_BYTES, 0))
        operands = (descriptor, wave_start, size, *offsets, immediate, policy)
        rocdl.RawPtrBufferLoadLdsOp(*operands, alias_scopes=_scopes("arriving"))

    def await_lds_loads(self) -> None:
        """The wave's own. A barrier then shows them to the others."""
        rocdl.SWaitcntOp(ALL_LOADS_DONE)

    def read_landed(self, pointer: ir.Value, element: str) -> Value:
        """16 bytes of LDS that no load in flight writes."""
        return _landed(memory.load(pointer, element, ACCESS_BYTES // element_bytes(element)))

    def read_transposed(self, pointer: ir.Value, element: str) -> Value:
        """Likewise, four 16-bit elements. Each 16 lanes then hold a matrix with four rows of 16, in
        row-major order, and each lane receives one of its columns.
        """
        read = rocdl.ds_read_tr16_b64(type_of(element, TRANSPOSED_READ), pointer)
        return _landed(Value(read.result, element, TRANSPOSED_READ))

    def load_transposed(self, builder: Builder, buffer: Buffer, access: Access) -> Value:
        """Of eight lanes' rows of eight 16-bit elements, each lane receives a column.

        It is no buffer instruction, so a lane whose guard fails supplies the buffer's start.
        """
        pointer = address(builder, buffer, access, builder.test(access.guards))
        raw = rocdl.GlobalLoadTr8_B128(type_of("i16", 8), pointer).result
        return Value(raw, "i16", 8).bitcast(buffer.element)

    def from_first_lane(self, value: Value) -> Value:
        return intrinsic("llvm.amdgcn.readfirstlane", value, value)

    def _addressing(
        self, builder: Builder, buffer: Buffer, access: Access, anchor: Index, policy: int = 0
    ) -> list[ir.Value]:
        """The descriptor, the lane's offset, the wave's offset, and the cache policy."""
        offset = access.offset * element_bytes(buffer.element) - anchor
        # What a loop moves alike for all lanes goes in a scalar register. The hardware adds the two
        # as unsigned numbers, and only some chips check the scalar one against the range.
        lane, wave = offset.partition(
            lambda atom, _: builder.variation(atom).per_lane or not builder.variation(atom).depth
        )
        if not wave.terms or min(lane.low, wave.low) < 0 or wave.high >= _OUT_OF_RANGE:
            lane, wave = offset, index.ZERO
        # A mask for the whole wave empties the buffer instead, which leaves lanes nothing to do.
        own = [guard for guard in access.guards if builder.variation(guard).per_lane]
        valid = builder.test(own)
        all_valid = builder.test([it for it in access.guards if it not in own])
        if valid is None and lowest(wave.constant) >= 0 and (wave - wave.constant).low >= 0:
            # Then the lane's offset is worked out only once.
            lane, wave = lane + wave.constant, wave - wave.constant
        elif anchor != index.ZERO and not wave.terms:
            # The base has taken what moves, so a run of masked loads can share one register.
            step = constant_part(lane.constant) % _RUN_BYTES
            lane, wave = (lane - step, wave + step) if lane.low >= step else (lane, wave)
        lane_offset, base = builder.emit(lane, "i32"), buffer.pointer
        records = constant(min(buffer.nbytes, _OUT_OF_RANGE - 1), "i64")
        if anchor != index.ZERO:
            base = advance(base, builder.emit(anchor, "i64"))
        if valid is not None:
            lane_offset = where(valid, lane_offset, _OUT_OF_RANGE)
        if all_valid is not None:
            records = where(all_valid, records, 0)
        descriptor = rocdl.MakeBufferRsrcOp(
            pointer_type(_DESCRIPTOR_SPACE),
            base,
            stride=constant(0, "i16").raw,
            numRecords=records.raw,
            flags=constant(_DESCRIPTOR_FLAGS[self.chip.wave_size], "i32").raw,
        )
        return [
            descriptor.result,
            lane_offset.raw,
            builder.emit(wave, "i32").raw,
            constant(policy, "i32").raw,
        ]

    def barrier(self, lds_only: bool) -> None:
        """`gpu.barrier` would always wait for loads too, which are meant to overlap.

        `amdgpu.lds_barrier` does not, but lowers to inline assembly on gfx908.
        """

        def fence(ordering: llvm.AtomicOrdering) -> None:
            op = llvm.FenceOp(ordering, syncscope="workgroup")
            if lds_only:
                tag = '#llvm.mmra_tag<"amdgpu-synchronize-as":"local">'
                op.attributes["llvm.mmra"] = ir.Attribute.parse(tag)

        fence(llvm.AtomicOrdering.release)
        rocdl.SBarrierOp()
        fence(llvm.AtomicOrdering.acquire)

    def await_loads(self) -> None:
        """LLVM would otherwise wait at each turn of the loop as it has to at the first.

        The fence is the one form of that wait which all chips share.
        """
        self.fence_coherent()

    def fence_coherent(self) -> None:
        """With several L2 caches, LLVM's fence would also write one back and invalidate it.

        Coherent accesses go past that cache, so only the fence's wait concerns them.
        """
        if self.chip.chiplets == 1:
            super().fence_coherent()
            return
        _fence_for_compiler()
        rocdl.SWaitcntOp(ALL_LOADS_DONE)  # gfx9 counts stores along with loads
        _fence_for_compiler()

    def in_any_lane(self, condition: Value) -> Value:
        lanes = rocdl.BallotOp(type_of(f"i{self.chip.wave_size}"), condition.raw)
        return Value.of(lanes.result).differs(0)

    def sleep(self) -> None:
        rocdl.SSleepOp(1)
        _fence_for_compiler()

    def quick_exp2(self, x: Value) -> Value:
        return intrinsic("llvm.amdgcn.exp2", x, x)

    def quick_reciprocal(self, x: Value) -> Value:
        return intrinsic("llvm.amdgcn.rcp", x, x)

    def keep_order(self) -> None:
        rocdl.SchedBarrier(0)

    def transpose(self, matrix: Value, columns: int) -> Value:
        """One byte permutation makes a register. For gfx11, LLVM would move each half apart."""
        rows = matrix.width // columns
        if element_bytes(matrix.element) != 2 or rows % 2 or columns % 2:
            return super().transpose(matrix, columns)
        words = [it.split(1) for it in matrix.bitcast("i32").split(columns // 2)]
        picks = [constant(it, "i32") for it in _LOW_AND_HIGH_HALVES]
        pairs = [
            intrinsic(
                "llvm.amdgcn.perm", picks[0], odd[column // 2], even[column // 2], picks[column % 2]
            )
            for column in range(columns)
            for even, odd in zip(words[::2], words[1::2], strict=True)
        ]
        return concat(pairs).bitcast(matrix.element)

    def multiply(self, instruction: Instruction, a: Value, b: Value, accumulator: Value) -> Value:
        """b goes in as the first operand, which makes a lane's results run along n."""
        if instruction.is_matrix and is_float8(instruction.operand):
            return _multiply_float8(instruction, b, a, accumulator)
        operands = (instruction.n, instruction.m, instruction.k, b.raw, a.raw, accumulator.raw)
        match instruction.family:
            case "mfma":
                op = amdgpu.MFMAOp(*operands, reducePrecision=instruction.operand == "tf32")
            case "wmma":
                op = amdgpu.WMMAOp(*operands)
            case "dot":
                name, pair = "llvm.amdgcn.fdot2", [a, b]
                if a.element == "i8":
                    name, pair = "llvm.amdgcn.sdot4", [a.bitcast("i32"), b.bitcast("i32")]
                clamps = constant(0, "i1")
                return intrinsic(name, accumulator, *pair, accumulator, clamps)
            case _:
                return super().multiply(instruction, a, b, accumulator)
        return Value(op.result, accumulator.element, accumulator.width)

    def _shuffle_word(self, word: Value, mask: int) -> Value:
        """DPP and permlane stay in the vector unit. The other two go through LDS's crossbar."""
        like, yes, no = word.like, constant(1, "i1"), constant(0, "i1")
        control = _DPP_CONTROLS.get(mask)
        if self.chip.has_lane_xor and mask < _DPP_ROW:
            control = _DPP_ROW_XMASK + mask
        if control is not None:
            all_rows = all_banks = like(0xF)
            operands = (like(0), word, like(control), all_rows, all_banks, yes)
            return intrinsic("llvm.amdgcn.update.dpp", word, *operands)
        if self.chip.has_lane_xor and mask == _DPP_ROW:
            same_lanes = (like(0x76543210), like(0xFEDCBA98))
            return intrinsic("llvm.amdgcn.permlanex16", word, word, word, *same_lanes, no, no)
        if mask < _SWIZZLE_LANES:  # its offset holds the masks for XOR, OR and AND, of 5 bits each
            return intrinsic("llvm.amdgcn.ds.swizzle", word, word, like(mask << 10 | 0x1F))
        thread = Value.of(rocdl.ThreadIdXOp(type_of("i32")).result)
        return intrinsic("llvm.amdgcn.ds.bpermute", word, (thread ^ mask) << 2, word)


def _multiply_float8(instruction: Instruction, a: Value, b: Value, accumulator: Value) -> Value:
    """The chip decides whether fp8 and bf8 are the OCP or the FNUZ forms."""
    kind = "fp8" if "E4M3" in instruction.operand else "bf8"
    name = f"rocdl.{instruction.family}.f32.{instruction.m}x{instruction.n}x{instruction.k}.{kind}"
    if instruction.family == "mfma":
        no_broadcast = [constant(0, "i32")] * 3
        name, operands = (
            f"{name}.{kind}",
            [a.bitcast("i64"), b.bitcast("i64"), accumulator, *no_broadcast],
        )
    else:
        name, operands = f"{name}_{kind}", [a.bitcast("i32"), b.bitcast("i32"), accumulator]
    op = ir.Operation.create(name, [accumulator.raw.type], [operand.raw for operand in operands])
    return Value(op.result, accumulator.element, accumulator.width)


def _fence_for_compiler() -> None:
    """It takes no instruction. To LLVM a coherent buffer access is a plain one, free to move."""
    llvm.FenceOp(llvm.AtomicOrdering.acq_rel, syncscope="wavefront")


def _landed(read: Value) -> Value:
    """Unless it is told so, LLVM waits for every load to LDS before any read."""
    read.raw.owner.attributes["alias_scopes"] = _scopes("landed")
    read.raw.owner.attributes["noalias_scopes"] = _scopes("arriving")
    return read


def _scopes(name: str) -> ir.Attribute:
    domain = '#llvm.alias_scope_domain<id = "lds">'
    return ir.Attribute.parse(f'[#llvm.alias_scope<id = "{name}", domain = {domain}>]')


def _as_words(element: str, width: int) -> tuple[str, int]:
    """The integer type, and the count of it, that a buffer instruction moves these bytes as."""
    nbytes = element_bytes(element) * width
    return ("i32", nbytes // 4) if nbytes >= 4 else (f"i{8 * nbytes}", 1)
