"""Attaches tuning results to each convolution, GEMM and rnn, by a key of it and its epilogue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.build.workers.protocol import Choice, Key
from rockfuse.lowering.rewriting import is_used, main_of, ops_named, options_of
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.rnn import Rnn

TUNABLE = (*rock.CONVOLUTIONS, "rock.gemm", "rock.rnn")
_MAX_EPILOGUE = 24


def apply_choices(module: ir.Operation, choices: Mapping[Key, Choice]) -> None:
    for op in ops_named(main_of(module), *TUNABLE) if choices else ():
        if choice := choices.get(key_of(op, options_of(module))):
            attributes.put(
                op, tiles=choice.config, **{"solver": choice.solver} if choice.solver else {}
            )


def key_of(op: ir.OpView, options: Options) -> Key:
    """Tuning databases store this text, so it must not change."""
    name, fused = rock.name_of(op), [it for it in epilogue_of(op) if rock.is_elementwise(it)]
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


def epilogue_of(op: ir.OpView) -> list[ir.OpView]:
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
