"""Turns a scheduled kernel into a `gpu.func` of thread-level code."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import gpu, llvm

from rockfuse.lowering.kernels import gemm, loops
from rockfuse.lowering.kernels.body import ALIASED, Body
from rockfuse.lowering.kernels.builder import (
    GLOBAL,
    LDS,
    LDS_SYMBOL,
    Buffer,
    KernelBuilder,
    pointer_type,
)
from rockfuse.lowering.kernels.values import Value, type_of
from rockfuse.lowering.rewriting import body_of, ops_named, options_of, top_level
from rockfuse.lowering.targets import backend_for
from rockfuse.lowering.targets.backend import Backend
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, nbytes_of, shape_of
from rockfuse_dialects.sizes import Size, Symbol, bound, ceil_div
from rockfuse_dialects.transforms import size_index
from rockfuse_runtime.program import GRID_ROW

# The attribute of a `gpu.module` that says how to launch its kernel.
LAUNCH = "rock.launch"
# wgmma's swizzle repeats every 1024 bytes of the address.
_LDS_ALIGNMENT = 1024


def emit_kernels(module: ir.Operation) -> None:
    backend = backend_for(options_of(module).chip)
    for function in ops_named(top_level(module), "func.func"):
        with ir.InsertionPoint(function):
            container = gpu.GPUModuleOp("device")
        with ir.InsertionPoint(container.regions[0].blocks.append()):
            attributes.put(container, **{LAUNCH: _emit(Body.of(function), backend)})
        function.erase()


def _emit(body: Body, backend: Backend) -> dict[str, object]:
    """Emits the kernel, and returns what a launch needs to know."""
    function = body.function
    if body.gemm is None:
        config = loops.LoopConfig(**attributes.get(function, "loops"))
        kept = loops.tilings(config, body.space, body.reduced)[0]
        threads, grid = loops.THREADS, [(kept.count, loops.THREADS // config.reducers)]
        shown = {"tile": math.prod(config.kept_tile), "reducers": config.reducers}
    else:
        tiles = GemmConfig(**attributes.get(function, "config"))
        plan = gemm.GemmPlan(**attributes.get(function, "plan"))
        threads = tiles.threads(backend.chip, attributes.get(body.gemm, "precision"))
        space, blocks = plan.oriented(body.space), (1, tiles.block_m, tiles.block_n)
        grid = [
            (space[axis] if axis == plan.order[0] else bound(space[axis]), blocks[axis])
            for axis in plan.order
        ]
        shown = {key: size for key, size in vars(tiles).items() if key != "split_k"}

    symbols = _symbols(function)
    kernel = KernelBuilder(backend, threads)
    entry = _declare(body, kernel, len(symbols))
    with ir.InsertionPoint(entry):
        arguments = list(body_of(function).arguments)
        buffers = {
            tensor: Buffer(
                pointer,
                "i8" if element_of(tensor) == "i1" else element_of(tensor),
                nbytes_of(tensor),
            )
            for tensor, pointer in zip(arguments, entry.arguments, strict=False)
        }
        for symbol, raw in zip(symbols, list(entry.arguments)[len(arguments) :], strict=True):
            kernel.bind(size_index(symbol), Value(raw, "i32"))
        with kernel.when(_identify(kernel, grid)):
            if body.gemm is None:
                loops.emit(kernel, body, buffers, config)
            else:
                gemm.emit(kernel, body, buffers, tiles, plan)
        gpu.ReturnOp([])
    _declare_lds(kernel)
    return {
        "name": attributes.get(function, "sym_name"),
        "threads": threads,
        "grid": grid,
        "symbols": [symbol.name for symbol in symbols],
        "lds_bytes": kernel.lds_bytes,
        "fused": attributes.get(function, "fused"),
        "solver": next(
            filter(None, (attributes.get(op, "solver") for op in body_of(function))), ""
        ),
        "config": shown,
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
    kernel.backend.annotate(function)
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
    if not kernel.lds_bytes:
        return
    dynamic = kernel.backend.dynamic_lds
    array = ir.Type.parse(f"!llvm.array<{0 if dynamic else kernel.lds_bytes} x i8>")
    linkage = ir.Attribute.parse(f"#llvm.linkage<{'external' if dynamic else 'internal'}>")
    llvm.GlobalOp(array, LDS_SYMBOL, linkage, addr_space=LDS, alignment=_LDS_ALIGNMENT)
