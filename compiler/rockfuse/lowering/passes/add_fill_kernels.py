"""Fills the result of each atomic scatter with the neutral element, in a launch ahead of it."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func

from rockfuse.graph.pointwise import neutral
from rockfuse.lowering.rewriting import before, body_of, main_of, ops_named, top_level
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_runtime.dtypes import BY_MLIR_NAME


def add_fill_kernels(module: ir.Operation) -> None:
    functions = ir.SymbolTable(module)
    for call in ops_named(main_of(module), "func.call"):
        name = attributes.get(call, "callee")
        for op in ops_named(body_of(functions[name]), "rock.scatter"):
            if f"{name}_fill" not in functions:
                with ir.InsertionPoint(top_level(module)):
                    fill = _fill_kernel(f"{name}_fill", op)
                attributes.put(fill, fused=attributes.get(functions[name], "fused"))
                functions.insert(fill)
            with before(call):
                func.CallOp([], f"{name}_fill", [call.operands[-1]])


def _fill_kernel(name: str, scatter: ir.OpView) -> ir.OpView:
    shape, element = shape_of(scatter.result), element_of(scatter.result)
    number = neutral(attributes.get(scatter, "kind"), BY_MLIR_NAME[element])
    function = func.FuncOp(name, ([scatter.result.type], []), visibility="private")
    with ir.InsertionPoint(entry := function.add_entry_block()):
        rock.store(rock.copy(rock.splat(number, shape, element)), entry.arguments[0], ())
        func.ReturnOp([])
    return function
