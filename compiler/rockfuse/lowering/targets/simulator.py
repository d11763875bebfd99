"""Rewrites an AMD kernel's LLVM-dialect IR so that it runs on the CPU, one lane a call.

Only what is the GPU's own changes. Ids, LDS, barriers, and buffer, cross-lane and matrix
instructions become calls into simulator/machine.c, which also checks every access to memory.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.emit.intrinsics.amd import ALL_LOADS_DONE
from rockfuse.lowering.emit.memory import GLOBAL, LDS, advance, load, pointer_type, store
from rockfuse.lowering.emit.values import Value, type_of
from rockfuse.lowering.rewriting import before, find_all, ops_named, options_of, replace, top_level
from rockfuse.simulator import abi
from rockfuse_dialects import attributes
from rockfuse_dialects.elements import element_bytes

_IGNORED = ("llvm.fence", "rocdl.sched.barrier")
_IDS = {"rocdl.workitem.id.x": 0, "rocdl.workgroup.id.x": 1, "rocdl.workgroup.id.y": 2}
_REWRITTEN = (
    "llvm.load",
    "llvm.store",
    "llvm.atomicrmw",
    "llvm.mlir.addressof",
    "llvm.call_intrinsic",
    *_IGNORED,
)
_DOTS = {"llvm.amdgcn.fdot2": "dot2", "llvm.amdgcn.sdot4": "dot4"}
_MODELS = {
    "llvm.amdgcn.exp2": "exp2",
    "llvm.amdgcn.rcp": "reciprocal",
    "llvm.amdgcn.perm": "permute",
}
# Each cross-lane move's model, and the operands that it takes.
_EXCHANGES = {
    "llvm.amdgcn.update.dpp": ("dpp", (1, 2)),
    "llvm.amdgcn.permlanex16": ("permlanex16", (1, 2, 3)),
    "llvm.amdgcn.ds.swizzle": ("swizzle", (0, 1)),
    "llvm.amdgcn.ds.bpermute": ("bpermute", (1, 0)),
    "llvm.amdgcn.readfirstlane": ("first_lane", (0,)),
}
_TRANSPOSING = ("rocdl.ds.read.tr16.b64", "rocdl.global.load.tr.b128")
_MATRIX = re.compile(
    r"rocdl\.(mfma|wmma)\.[fi]32\.(16|32)x\2x(\d+)\.?(xf32|f32|f16|bf16|iu?8|fp8|bf8)"
)
# What fp8 and bf8 mean, by AMD's manuals: the FNUZ forms on gfx942, and OCP's on later chips.
_FLOAT8, _FNUZ_CHIP = {"fp8": "f8E4M3FN", "bf8": "f8E5M2"}, "gfx942"
_FNUZ = {"fp8": "f8E4M3FNUZ", "bf8": "f8E5M2FNUZ"}


def simulate(module: ir.Operation) -> None:
    (container,) = ops_named(top_level(module), "gpu.module")
    block = top_level(container)
    (kernel,) = ops_named(block, "llvm.func")
    rewriter = _Rewriter(block, options_of(module).target)
    for op in find_all(
        kernel.operation, lambda name: name in _REWRITTEN or name.startswith("rocdl.")
    ):
        with before(op):
            rewriter.rewrite(op)
    for descriptor in find_all(kernel.operation, lambda name: name == "rocdl.make.buffer.rsrc"):
        descriptor.erase()
    for variable in ops_named(block, "llvm.mlir.global"):
        variable.erase()
    for name in [name for name in kernel.attributes if name.startswith(("rocdl.", "gpu."))]:
        del kernel.attributes[name]
    del container.attributes["llvm.data_layout"]
    with ir.InsertionPoint(block):
        _add_entry(kernel)


class _Rewriter:
    def __init__(self, block: ir.Block, target: str) -> None:
        self._block = block
        self._operand_types = {"iu8": "i8", **(_FNUZ if target == _FNUZ_CHIP else _FLOAT8)}
        self._declared: set[str] = set()
        self._sites = 0

    def rewrite(self, op: ir.Operation) -> None:
        name, operands = op.name, list(op.operands)
        if name in _IGNORED:
            op.erase()
        elif name in _IDS:
            replace(op, self._call("id", op.result.type, _IDS[name]))
        elif name == "llvm.mlir.addressof":
            replace(op, self._call("lds", op.result.type))
        elif name == "llvm.load":
            self._check(operands[0], op.result, is_write=False)
        elif name == "llvm.store":
            self._check(operands[1], operands[0], is_write=True)
        elif name == "rocdl.raw.ptr.buffer.load":
            loaded = Value.of(op.result)
            replace(
                op,
                load(
                    self._buffer(operands, _nbytes(loaded), False), loaded.element, loaded.width
                ).raw,
            )
        elif name == "rocdl.raw.ptr.buffer.store":
            stored = Value.of(operands[0])
            store(stored, self._buffer(operands[1:], _nbytes(stored), True))
            op.erase()
        elif name == "rocdl.raw.ptr.buffer.load.lds":
            descriptor, target, _, lane_offset, wave_offset, _, policy = operands
            source = self._buffer(
                [descriptor, lane_offset, wave_offset, policy], ACCESS_BYTES, False
            )
            self._call("load_to_lds", None, source, target)
            op.erase()
        elif name == "rocdl.s.waitcnt" and attributes.get(op, "bitfield") == ALL_LOADS_DONE:
            self._call("await_loads", None)
            op.erase()
        elif name in _TRANSPOSING:
            self._check(operands[0], op.result, is_write=False)
            replace(op, self._transposed(operands[0], Value.of(op.result)))
        elif name == "rocdl.s.barrier":
            self._call("barrier", None, self._site())
            op.erase()
        elif name == "llvm.call_intrinsic":
            if model := _DOTS.get(attributes.get(op, "intrin")):
                replace(op, self._dot(model, *map(Value.of, operands[:3])))
            elif model := _MODELS.get(attributes.get(op, "intrin")):
                replace(op, self._call(model, op.result.type, *operands))
            elif exchange := _EXCHANGES.get(attributes.get(op, "intrin")):
                model, taken = exchange
                arguments = (operands[number] for number in taken)
                replace(op, self._call(model, op.result.type, self._site(), *arguments))
        elif name == "llvm.atomicrmw":
            self._check(operands[0], op.result, is_write=True)
        elif name == "rocdl.ballot":
            vote = llvm.zext(type_of("i32"), operands[0])
            replace(op, self._call("ballot", op.result.type, self._site(), vote))
        elif name == "rocdl.s.sleep":
            self._call("sleep", None)
            op.erase()
        elif match := _MATRIX.match(name):
            replace(op, self._matrix(match, *map(Value.of, operands[:3])))
        elif name != "rocdl.make.buffer.rsrc":
            raise NotImplementedError(f"the simulator has no model of {name}")

    def _check(self, pointer: ir.Value, value: ir.Value, *, is_write: bool) -> None:
        space = {GLOBAL: "global", LDS: "lds"}[llvm.PointerType(pointer.type).address_space]
        self._call(f"check_{space}", None, pointer, _nbytes(Value.of(value)), is_write)

    def _buffer(self, operands: Sequence[ir.Value], nbytes: int, is_write: bool) -> ir.Value:
        descriptor, lane_offset, wave_offset, _ = operands
        base, _, records, _ = descriptor.owner.operands
        arguments = (base, records, lane_offset, wave_offset, nbytes, is_write)
        return self._call("buffer", base.type, *arguments)

    def _matrix(self, name: re.Match[str], a: Value, b: Value, c: Value) -> ir.Value:
        family, side, k, operand = name.groups()
        slot = self._call("matrix_slot", pointer_type())
        places = [_advance(slot, number * abi.FRAGMENT_BYTES) for number in range(3)]
        for value, place in zip((a, b, c), places, strict=True):
            store(value, place)
        kind = abi.OPERAND_TYPES.index(self._operand_types.get(operand, operand))
        model = "matrix32" if side == "32" else "matrix"
        self._call(model, None, self._site(), family == "wmma", kind, int(k), _nbytes(a))
        return load(places[2], c.element, c.width).raw

    def _transposed(self, pointer: ir.Value, like: Value) -> ir.Value:
        slot = self._call("matrix_slot", pointer_type())
        store(load(pointer, like.element, like.width), slot)
        self._call("transpose", None, self._site(), like.width)
        return load(_advance(slot, 2 * abi.FRAGMENT_BYTES), like.element, like.width).raw

    def _dot(self, name: str, a: Value, b: Value, c: Value) -> ir.Value:
        return self._call(name, c.raw.type, a.bitcast("i32").raw, b.bitcast("i32").raw, c.raw)

    def _site(self) -> int:
        """A number for this place in the kernel: lanes that wait must all wait at the same one."""
        self._sites += 1
        return self._sites

    def _call(self, name: str, result: ir.Type | None, *arguments: ir.Value | int) -> ir.Value:
        values = [_i32(it) if isinstance(it, int) else it for it in arguments]
        if name not in self._declared:
            self._declared.add(name)
            with ir.InsertionPoint.at_block_begin(self._block):
                _function(abi.PREFIX + name, result, [value.type for value in values])
        return _call(abi.PREFIX + name, result, values)


def _add_entry(kernel: ir.OpView) -> None:
    """The machine passes every kernel its arguments alike: as an array of 8-byte slots."""
    entry = _function(abi.ENTRY, None, [pointer_type()]).regions[0].blocks.append(pointer_type())
    with ir.InsertionPoint(entry):
        parameters = enumerate(kernel.regions[0].blocks[0].arguments)
        arguments = [
            llvm.load(it.type, _advance(entry.arguments[0], 8 * i)) for i, it in parameters
        ]
        _call(attributes.get(kernel, "sym_name"), None, arguments)
        llvm.ReturnOp()


def _function(name: str, result: ir.Type | None, parameters: Sequence[ir.Type]) -> ir.OpView:
    signature = f"!llvm.func<{result or 'void'} ({', '.join(map(str, parameters))})>"
    return llvm.LLVMFuncOp(name, ir.TypeAttr.get(ir.Type.parse(signature)))


def _call(name: str, result: ir.Type | None, arguments: Sequence[ir.Value]) -> ir.Value:
    op = llvm.CallOp(result, arguments, [], ir.DenseI32ArrayAttr.get([]), callee=name)
    return op.results[0] if result is not None else None


def _i32(number: int) -> ir.Value:
    return llvm.mlir_constant(ir.IntegerAttr.get(type_of("i32"), int(number)))


def _advance(pointer: ir.Value, nbytes: int) -> ir.Value:
    return advance(pointer, Value(_i32(nbytes), "i32"))


def _nbytes(value: Value) -> int:
    return value.width * element_bytes(value.element)
