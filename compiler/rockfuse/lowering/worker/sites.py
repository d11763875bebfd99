"""The places that tuning has a say in: each convolution, GEMM and rnn, with its epilogue."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func

from rockfuse.build.options import Options
from rockfuse.build.workers.protocol import Key, Site
from rockfuse.lowering.kernels.rnn.cell import Cell
from rockfuse.lowering.passes.apply_choices import TUNABLE, epilogue_of, key_of
from rockfuse.lowering.rewriting import MAIN, is_used, main_of, ops_named, options_of
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.rnn import Rnn
from rockfuse_dialects.sizes import bounds, symbols_in, typical, typical_volume
from rockfuse_runtime.layout import Layout


def sites_of(module: ir.Operation) -> list[Site]:
    options = options_of(module)
    distinct = {key_of(op, options): op for op in ops_named(main_of(module), *TUNABLE)}
    return [_isolated(key, op) for key, op in distinct.items()]


def _isolated(key: Key, root: ir.OpView) -> Site:
    """A program of the site alone. All that it reads becomes an input, or a constant again."""
    module, constants = ir.Module.create(), {}
    local: dict[ir.Value, ir.Value] = {}
    with ir.InsertionPoint(module.body):
        main = func.FuncOp(MAIN, ([], []))

    def interface(value: ir.Value) -> dict[str, object]:
        return {"shape": shape_of(value), "layout": Layout.row_major(len(shape_of(value)))}

    def imported(value: ir.Value) -> ir.Value:
        if value not in local:
            kind = rock.producer(value)
            name = f"v{len(local)}"
            signature = (shape_of(value), element_of(value))
            if kind in ("rock.transform", "arith.constant"):
                local[value] = rock.clone(
                    value.owner, list(map(imported, value.owner.operands))
                ).result
            elif kind == "rock.constant":
                local[value] = rock.create(kind, [], *signature, name=name, packing=())
                constants[name] = (bounds(signature[0]), signature[1])
            else:
                local[value] = rock.create(
                    "rock.input", [], *signature, name=name, interface=interface(value)
                )
        return local[value]

    with ir.InsertionPoint(main.add_entry_block()):
        for op in (root, *epilogue_of(root)):
            local.update(
                zip(
                    op.results,
                    rock.clone(op, list(map(imported, op.operands))).results,
                    strict=True,
                )
            )
        for number, result in enumerate(filter(is_used, op.results)):
            rock.output(rock.copy(local[result]), f"y{number}", interface(result))
        # The shapes that are left may not tell the sizes, so an empty input tells each.
        views = (rock.split_view(value)[1] for value in local)
        for number, symbol in enumerate(symbols_in(size for view in views for size in view.sizes)):
            shape = (symbol.size, 0)
            told = {"shape": shape, "layout": Layout.row_major(2)}
            rock.create("rock.input", [], shape, "i8", name=f"size{number}", interface=told)
        func.ReturnOp([])
    work, sum_length = _size(root)
    return Site(key, str(module), constants, work, sum_length)


def _size(op: ir.OpView) -> tuple[int, int]:
    """The multiply-adds in all, and about how many go into one sum."""
    if rock.name_of(op) == "rock.rnn":
        problem = Cell(Rnn.of(op)).problem
        weights = sum(it.gates * it.units * it.k for it in problem.products)
        work = problem.steps * problem.batch * problem.directions * weights
        return work, problem.products[0].k
    if rock.name_of(op) == "rock.gemm":
        work = typical_volume(shape_of(op.result)) * typical(shape_of(op.operands[0])[2])
    else:
        work = Convolution.of(op, Options("")).multiply_adds
    return work, max(work // typical_volume(shape_of(op.result)), 1)
