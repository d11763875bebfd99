"""What passes share: finding their way around a module, and replacing ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mlir import ir

from rockfuse.build.options import Options
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.transforms import View

MAIN = "main"
OPTIONS = "rock.options"
CONDITIONS = "rock.conditions"
_EFFECTS = ("rock.input", "rock.parameter", *rock.SINKS, "rock.store", "func.call", "func.return")


def options_of(module: ir.Operation) -> Options:
    return Options(**attributes.get(module, OPTIONS))


def top_level(module: ir.Operation) -> ir.Block:
    return module.regions[0].blocks[0]


def body_of(function: ir.OpView) -> ir.Block:
    return function.regions[0].blocks[0]


def main_of(module: ir.Operation) -> ir.Block:
    return body_of(ir.SymbolTable(module)[MAIN])


def ops_named(block: ir.Block, *names: str) -> list[ir.OpView]:
    return [op for op in block if rock.name_of(op) in names]


def find_all(root: ir.Operation, wanted: Callable[[str], bool]) -> list[ir.Operation]:
    """The ops at any depth whose names are `wanted`."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if wanted(op.name):
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return found


def label_of(op: ir.OpView) -> str:
    """The user's op that `op` comes from."""
    return op.location.name_str if op.location.is_a_name() else ""


@contextmanager
def before(op: ir.OpView) -> Iterator[None]:
    """New ops go ahead of `op`, and take its label."""
    with ir.InsertionPoint(op), op.location:
        yield


def replace(op: ir.OpView, value: ir.Value) -> None:
    replace_results(op, [value])


def replace_results(op: ir.OpView, values: Iterable[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def move_to_copy(base: ir.Value, view: View) -> ir.Value:
    """A copy of a view that only reshapes, which all that read `base` now read instead."""
    uses, undo = [(use.owner, use.operand_number) for use in base.uses], view.inverse()
    assert undo is not None
    with ir.InsertionPoint.after(base.owner):
        copy = rock.copy(rock.transform(base, *view.chain))
        moved = rock.transform(copy, *undo.chain)
    for user, number in uses:
        user.operands[number] = moved
    return copy


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def canonicalize(block: ir.Block) -> None:
    """Joins views of views, merges equal ops (CSE), and drops unused ones (DCE).

    Upstream's `cse` cannot: IRDL has no way to say that an op is pure.
    """
    seen: dict[tuple[object, ...], ir.Value] = {}
    for op in list(block):
        if rock.name_of(op) in (*_EFFECTS, "rock.alloc", "rock.rnn", "rock.attention"):
            continue
        if (
            rock.name_of(op) == "rock.transform"
            and rock.producer(op.operands[0]) == "rock.transform"
        ):
            with before(op):
                joined = rock.transform(op.operands[0], *attributes.get(op, "chain"))
            replace(op, joined)
            if rock.producer(joined) != "rock.transform":
                continue
            op = joined.owner
        if rock.name_of(op) == "rock.copy" and _has_its_own_place(op.result):
            continue
        settings = tuple((name, op.attributes[name]) for name in op.attributes)
        twin = seen.setdefault(
            (rock.name_of(op), op.result.type, settings, *op.operands), op.result
        )
        if twin != op.result:
            replace(op, twin)
    drop_unused(block)


def _has_its_own_place(copy: ir.Value) -> bool:
    """Each output needs memory of its own, and so does each part of a concat."""
    return rock.is_output(copy) or any(rock.name_of(it.owner) == "rock.concat" for it in copy.uses)


def drop_unused(block: ir.Block) -> None:
    for op in reversed(list(block)):
        if rock.name_of(op) not in _EFFECTS and not any(map(is_used, op.results)):
            op.erase()
