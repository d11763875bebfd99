"""The places that tuning has a say in: each convolution, GEMM and rnn, with its epilogue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from mlir import ir
from mlir.dialects import func

from rockfuse.lowering.kernels.recurrent.cell import Cell
from rockfuse.lowering.rewriting import MAIN, is_used, main_of, ops_named, options_of
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse.options import Options
from rockfuse.workers.protocol import Choice, Key, Site
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.rnn import Rnn
from rockfuse_dialects.sizes import bound, bounds, volume
from rockfuse_runtime.layout import Layout

TUNABLE = (*rock.CONVOLUTIONS, "rock.gemm", "rock.rnn")
_MAX_EPILOGUE = 24


def apply_choices(module: ir.Operation, choices: Mapping[Key, Choice]) -> None:
    for op in ops_named(main_of(module), *TUNABLE) if choices else ():
        if choice := choices.get(key_of(op, options_of(module))):
            attributes.put(
                op, tiles=choice.config, **{"solver": choice.solver} if choice.solver else {}
            )


def sites_of(module: ir.Operation) -> list[Site]:
    options = options_of(module)
    distinct = {key_of(op, options): op for op in ops_named(main_of(module), *TUNABLE)}
    return [_isolated(key, op) for key, op in distinct.items()]


def key_of(op: ir.OpView, options: Options) -> Key:
    """Tuning databases store this text, so it must not change."""
    name, fused = rock.name_of(op), [it for it in _epilogue(op) if rock.is_elementwise(it)]
    if name == "rock.rnn":
        rnn = Rnn.of(op)
        fused = [it for it in rnn.cell if rock.is_elementwise(it)]
        problem = (
            f"rnn {element_of(rnn.weights[0])} steps,batch={list(shape_of(rnn.sequences[0])[:2])} "
            f"w={[list(shape_of(it)) for it in rnn.weights]} "
            f"outputs={sum(map(is_used, rnn.outputs))} "
            f"strategy={attributes.get(op, 'strategy')}"
        )
    else:
        shapes = " ".join(
            f"{it}={list(shape_of(value))}" for it, value in zip("ab", op.operands, strict=True)
        )
        problem = (
            f"gemm {element_of(op.operands[0])} {shapes}"
            if name == "rock.gemm"
            else str(Convolution.of(op, options))
        )
        problem += f" strides={[_placement(it) for it in op.operands]}"
        problem += " tf32" * (options.precision(element_of(op.operands[0])) == "tf32")
    counts = Counter(
        rock.name_of(it).partition(".")[2] for it in fused if rock.name_of(it) != "rock.copy"
    )
    fusion = " ".join(f"{count}*{it}" for it, count in sorted(counts.items()))
    return Key(problem, fusion, options.solver if name in rock.CONVOLUTIONS else "")


def _placement(operand: ir.Value) -> object:
    base, view = rock.split_view(operand)
    return "constant" if rock.producer(base) == "rock.constant" else list(view.strides)


def _epilogue(op: ir.OpView) -> list[ir.OpView]:
    """The ops that follow one another from the result, for as long as nothing else reads it."""
    found: list[ir.OpView] = []
    while len(op.results) == 1 and len(found) < _MAX_EPILOGUE:
        users = [use.owner for use in op.result.uses]
        if len({it.operation for it in users}) != 1:
            break
        op = users[0]
        is_view = rock.name_of(op) == "rock.transform" and rock.split_view(op.result)[1].inverse()
        if not is_view and not rock.is_elementwise(op):
            break
        found.append(op)
    while found and rock.name_of(found[-1]) == "rock.transform":
        found.pop()
    return found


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
        for op in (root, *_epilogue(root)):
            local.update(
                zip(
                    op.results,
                    rock.clone(op, list(map(imported, op.operands))).results,
                    strict=True,
                )
            )
        for number, result in enumerate(filter(is_used, op.results)):
            rock.output(rock.copy(local[result]), f"y{number}", interface(result))
        func.ReturnOp([])
    work, depth = _size(root)
    return Site(key, str(module), constants, work, depth)


def _size(op: ir.OpView) -> tuple[int, int]:
    """The multiply-adds in all, and about how many go into one sum."""
    if rock.name_of(op) == "rock.rnn":
        problem = Cell(Rnn.of(op)).problem
        weights = sum(it.gates * it.units * it.depth for it in problem.products)
        work = problem.steps * problem.batch * problem.directions * weights
        return work, problem.products[0].depth
    if rock.name_of(op) == "rock.gemm":
        work = volume(shape_of(op.result)) * bound(shape_of(op.operands[0])[2])
    else:
        work = Convolution.of(op, Options("")).multiply_adds
    return work, max(work // volume(shape_of(op.result)), 1)
