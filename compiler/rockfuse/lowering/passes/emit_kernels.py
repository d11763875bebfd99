"""Turns a scheduled kernel into a `gpu.func` of thread-level code."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import gpu, llvm

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import ALIASED, Body, kernels_in
from rockfuse.lowering.emit import lds
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import GLOBAL, LDS, Buffer, pointer_type
from rockfuse.lowering.emit.values import Value, type_of
from rockfuse.lowering.kernels import trellis
from rockfuse.lowering.kernels.attention import kernel as attention
from rockfuse.lowering.kernels.early_start import early_start
from rockfuse.lowering.kernels.gemm import chain
from rockfuse.lowering.kernels.gemm import kernel as gemm
from rockfuse.lowering.kernels.launch import Launch
from rockfuse.lowering.kernels.reduce import kernel as reduce
from rockfuse.lowering.kernels.rnn import kernel as rnn
from rockfuse.lowering.kernels.scatter import kernel as scatter
from rockfuse.lowering.rewriting import body_of, ops_named, options_of, replace, top_level
from rockfuse.lowering.targets import target_for
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import element_of, nbytes_of, shape_of
from rockfuse_dialects.sizes import Size, bound, ceil_div, lowest, product
from rockfuse_runtime.program import GRID_ROW, MAX_WORKGROUPS

# The attribute of a `gpu.module` that says how to launch its kernel.
LAUNCH = "rock.launch"
# wgmma's swizzle repeats every 1024 bytes of the address.
_LDS_ALIGNMENT = 1024
_LAUNCHES = {
    "gemm": gemm.launch,
    "chain": chain.launch,
    "rnn": rnn.launch,
    "reduce": reduce.launch,
    "scatter": scatter.launch,
    "trellis": trellis.launch,
    "attention": attention.launch,
}


def emit_kernels(module: ir.Operation) -> None:
    chip = options_of(module).chip
    for function in kernels_in(module):
        with ir.InsertionPoint(function):
            container = gpu.GPUModuleOp("device")
        with ir.InsertionPoint(container.regions[0].blocks.append()):
            attributes.put(container, **{LAUNCH: _emit(Body.of(function), chip)})
    for function in ops_named(top_level(module), "func.func"):
        function.erase()


def _emit(body: Body, chip: Chip) -> dict[str, object]:
    """Emits the kernel, and returns what a launch needs to know."""
    function, launch = body.function, _LAUNCHES[body.kind](body, chip)
    device_function = _declare(body, chip, launch)
    entry = device_function.add_entry_block()
    kernel = KernelBuilder(entry, chip, launch.threads)
    with ir.InsertionPoint(entry):
        buffers = {
            it: Buffer(
                pointer,
                "i8" if element_of(it) == "i1" else element_of(it),
                nbytes_of(it),
                may_be_empty=any(lowest(size) < 1 for size in shape_of(it)),
            )
            for it, pointer in zip(body.arguments, entry.arguments, strict=True)
        }
        if launch.rounds:  # it is the last argument, and the others are not known yet
            stand_in = llvm.PoisonOp(type_of("i32"))
            kernel.round = kernel.as_index(Value.of(stand_in.result), launch.rounds + 1)
        count = product(launch.grid)
        has_work = _identify(kernel, count, descends=body.descends)
        with kernel.when(has_work), early_start(kernel, body, buffers, launch):
            launch.emit(kernel, buffers)
        gpu.ReturnOp([])
    if launch.rounds:
        replace(stand_in, entry.add_argument(type_of("i32"), ir.Location.current))
    _finish_signature(device_function, body, entry)
    _declare_lds(kernel)
    first = body.links[0].body if body.links else body
    solvers = (attributes.get(op, "solver") for op in body_of(first.function))
    return {
        "name": attributes.get(function, "sym_name"),
        "threads": launch.threads,
        "grid": launch.grid,
        "cooperative": launch.cooperative,
        "rounds": launch.rounds,
        "scalars": kernel.scalars.listed(),
        "narrowed": kernel.narrowed,
        "lds_bytes": kernel.lds.nbytes,
        "fused": attributes.get(function, "fused"),
        "solver": next(filter(None, solvers), ""),
        "config": launch.shown,
    }


def _declare(body: Body, chip: Chip, launch: Launch) -> gpu.GPUFuncOp:
    pointers = [pointer_type(GLOBAL)] * len(body.arguments)
    function = gpu.GPUFuncOp(
        ir.FunctionType.get(pointers, []),
        attributes.get(body.function, "sym_name"),
        kernel=True,
        known_block_size=[launch.threads, 1, 1],
    )
    target_for(chip).annotate(function, launch.occupancy)
    return function


def _finish_signature(function: gpu.GPUFuncOp, body: Body, entry: ir.Block) -> None:
    """Adds the scalars that came up, and says which buffers are apart and only read."""
    types = [argument.type for argument in entry.arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    written, unit = body.written, ir.UnitAttr.get()
    traits: list[dict[str, ir.Attribute]] = [{} for _ in types]
    for place, argument in enumerate(body.arguments):
        if place not in attributes.get(body.function, ALIASED, ()):
            traits[place]["llvm.noalias"] = unit
            traits[place] |= {} if argument in written else {"llvm.readonly": unit}
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, traits)))


def _identify(kernel: KernelBuilder, count: Size, *, descends: bool) -> Value | None:
    """Binds the thread's and the workgroup's number. Returns the test for spare workgroups."""

    def read(
        op: type[ir.OpView], axis: gpu.Dimension, extent: int, per_lane: bool = False
    ) -> index.Index:
        raw = op(axis, upper_bound=extent).result
        value = Value(
            ir.Operation.create("arith.index_cast", [type_of("i32")], [raw]).result, "i32"
        )
        return kernel.as_index(value, extent, per_lane=per_lane)

    most = min(bound(count), MAX_WORKGROUPS)
    kernel.thread = read(gpu.ThreadIdOp, gpu.Dimension.x, kernel.threads, per_lane=True)
    number = read(gpu.BlockIdOp, gpu.Dimension.x, min(most, GRID_ROW))
    if most > GRID_ROW:
        number += read(gpu.BlockIdOp, gpu.Dimension.y, ceil_div(most, GRID_ROW)) * GRID_ROW
    kernel.workgroup = kernel.as_index(
        kernel.emit(count - 1 - number if descends else number), count
    )
    return kernel.test([count - 1 - number]) if most > GRID_ROW else None


def _declare_lds(kernel: KernelBuilder) -> None:
    if not kernel.lds.nbytes:
        return
    dynamic = target_for(kernel.chip).dynamic_lds
    array = ir.Type.parse(f"!llvm.array<{0 if dynamic else kernel.lds.nbytes} x i8>")
    linkage = ir.Attribute.parse(f"#llvm.linkage<{'external' if dynamic else 'internal'}>")
    llvm.GlobalOp(array, lds.SYMBOL, linkage, addr_space=LDS, alignment=_LDS_ALIGNMENT)
