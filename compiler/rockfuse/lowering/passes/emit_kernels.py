"""Turns a scheduled kernel into a `gpu.func` of thread-level code."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import gpu, llvm

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import ALIASED, Body
from rockfuse.lowering.emit import lds
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import GLOBAL, LDS, Buffer, pointer_type
from rockfuse.lowering.emit.values import Value, type_of
from rockfuse.lowering.kernels.gemm import kernel as gemm
from rockfuse.lowering.kernels.reduce import kernel as reduce
from rockfuse.lowering.kernels.rnn import kernel as rnn
from rockfuse.lowering.rewriting import body_of, ops_named, options_of, top_level
from rockfuse.lowering.targets import target_for
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, nbytes_of, shape_of
from rockfuse_dialects.sizes import Size, Symbol, bound, ceil_div
from rockfuse_dialects.transforms import size_index
from rockfuse_runtime.program import GRID_ROW

# The attribute of a `gpu.module` that says how to launch its kernel.
LAUNCH = "rock.launch"
# wgmma's swizzle repeats every 1024 bytes of the address.
_LDS_ALIGNMENT = 1024
_LAUNCHES = {"gemm": gemm.launch, "rnn": rnn.launch, "reduce": reduce.launch}


def emit_kernels(module: ir.Operation) -> None:
    chip = options_of(module).chip
    for function in ops_named(top_level(module), "func.func"):
        with ir.InsertionPoint(function):
            container = gpu.GPUModuleOp("device")
        with ir.InsertionPoint(container.regions[0].blocks.append()):
            attributes.put(container, **{LAUNCH: _emit(Body.of(function), chip)})
        function.erase()


def _emit(body: Body, chip: Chip) -> dict[str, object]:
    """Emits the kernel, and returns what a launch needs to know."""
    function, symbols = body.function, _symbols(body.function)
    launch = _LAUNCHES[body.kind](body, chip)
    kernel = KernelBuilder(chip, launch.threads)
    kernel.round = index.variable("round", bound(launch.rounds) + 1)
    scalars = [*map(size_index, symbols), *[kernel.round] * bool(launch.rounds)]
    entry = _declare(body, kernel, len(scalars))
    with ir.InsertionPoint(entry):
        kernel.intrinsics.begin()
        arguments = list(body_of(function).arguments)
        buffers = {
            it: Buffer(pointer, "i8" if element_of(it) == "i1" else element_of(it), nbytes_of(it))
            for it, pointer in zip(arguments, entry.arguments, strict=False)
        }
        for scalar, raw in zip(scalars, list(entry.arguments)[len(arguments) :], strict=True):
            kernel.bind(scalar, Value(raw, "i32"))
        with kernel.when(_identify(kernel, launch.grid)):
            launch.emit(kernel, buffers)
        gpu.ReturnOp([])
    _declare_lds(kernel)
    solvers = (attributes.get(op, "solver") for op in body_of(function))
    return {
        "name": attributes.get(function, "sym_name"),
        "threads": launch.threads,
        "grid": launch.grid,
        "cooperative": launch.cooperative,
        "rounds": launch.rounds,
        "symbols": [symbol.name for symbol in symbols],
        "lds_bytes": kernel.lds.nbytes,
        "fused": attributes.get(function, "fused"),
        "solver": next(filter(None, solvers), ""),
        "config": launch.shown,
    }


def _symbols(function: ir.OpView) -> list[Symbol]:
    block = body_of(function)
    shapes = [
        shape_of(value) for value in (*block.arguments, *(it for op in block for it in op.results))
    ]
    for op in ops_named(block, "rock.transform"):
        shapes += rock.split_view(op.result)[1].shapes
    found = {Symbol(it.name, it.max) for shape in shapes for it in shape if isinstance(it, Symbol)}
    return sorted(found, key=lambda symbol: symbol.name)


def _declare(body: Body, kernel: KernelBuilder, scalars: int) -> ir.Block:
    arguments = list(body_of(body.function).arguments)
    written = {store.operands[1] for store in body.stores}
    unit = ir.UnitAttr.get()
    aliased = attributes.get(body.function, ALIASED, ())
    traits = [
        {}
        if place in aliased
        else {"llvm.noalias": unit} | ({} if it in written else {"llvm.readonly": unit})
        for place, it in enumerate(arguments)
    ]
    function = gpu.GPUFuncOp(
        ir.FunctionType.get(
            [pointer_type(GLOBAL)] * len(arguments) + [type_of("i32")] * scalars, []
        ),
        attributes.get(body.function, "sym_name"),
        arg_attrs=traits + [{}] * scalars,
        kernel=True,
        known_block_size=[kernel.threads, 1, 1],
    )
    target_for(kernel.chip).annotate(function)
    return function.add_entry_block()


def _identify(kernel: KernelBuilder, grid: list[tuple[Size, int]]) -> Value | None:
    """Binds the thread's and the workgroup's number. Returns the test for spare workgroups."""

    def read(
        op: type[ir.OpView], axis: gpu.Dimension, extent: int, per_lane: bool = False
    ) -> index.Index:
        raw = op(axis, upper_bound=extent).result
        value = Value(
            ir.Operation.create("arith.index_cast", [type_of("i32")], [raw]).result, "i32"
        )
        return kernel.as_index(value, extent, per_lane=per_lane)

    count = math.prod(ceil_div(bound(size), divisor) for size, divisor in grid)
    kernel.thread = read(gpu.ThreadIdOp, gpu.Dimension.x, kernel.threads, per_lane=True)
    number = read(gpu.BlockIdOp, gpu.Dimension.x, min(count, GRID_ROW))
    if count > GRID_ROW:
        number += read(gpu.BlockIdOp, gpu.Dimension.y, ceil_div(count, GRID_ROW)) * GRID_ROW
    kernel.workgroup = kernel.as_index(kernel.emit(number), count)
    return kernel.test([count - 1 - number])


def _declare_lds(kernel: KernelBuilder) -> None:
    if not kernel.lds.nbytes:
        return
    dynamic = target_for(kernel.chip).dynamic_lds
    array = ir.Type.parse(f"!llvm.array<{0 if dynamic else kernel.lds.nbytes} x i8>")
    linkage = ir.Attribute.parse(f"#llvm.linkage<{'external' if dynamic else 'internal'}>")
    llvm.GlobalOp(array, lds.SYMBOL, linkage, addr_space=LDS, alignment=_LDS_ALIGNMENT)
