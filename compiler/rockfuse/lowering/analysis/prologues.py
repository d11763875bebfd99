"""When elementwise work is better done as a GEMM reads its operand than by a kernel of its own."""

from __future__ import annotations

from collections.abc import Mapping

from mlir import ir

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import access, rows
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.rewriting import body_of
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import typical, typical_volume
from rockfuse_dialects.transforms import View

# Each column of tiles repeats the prologue, so there should be only one or two.
_MAX_COLUMNS = 256
# A norm with its activation.
_MAX_OPS = 12
_CHEAP = tuple(f"arith.{name}" for name in "ext trunc add sub mul max min cmp select".split())


def pays(first: Body, second: Body, links: Mapping[ir.Value, ir.OpView]) -> bool:
    """For light work on one tensor, such as a norm's, that a GEMM reads once along K."""
    if second.gemm is None or len(first.stores) != 1 or not _is_light(first):
        return False
    value, (operand, weights) = first.stores[0].operands[0], second.gemm.operands
    argument, view = rock.split_view(operand)
    if argument not in links or len(list(argument.uses)) > 1 or rock.split_view(value)[1].chain:
        return False
    if rock.split_view(weights)[0] == argument or typical(shape_of(weights)[1]) > _MAX_COLUMNS:
        return False
    return typical_volume(view.shape) == typical_volume(view.source) and bool(streamed(value, view))


def streamed(value: ir.Value, above: View) -> tuple[ir.Value, View] | None:
    """The argument under a GEMM's operand that could be copied in its place, and its view.

    It alone changes from row to row. It has the operand's type, and whole vectors along K.
    """
    at = access.axes(above.shape)
    under, element = above.locate(at)[0], element_of(value)
    changing = [
        (argument, view, reads)
        for argument, view in rows.paths([(value, above)])
        if (reads := access.loads(value, under, argument))
        if any(not read.offset.variables.isdisjoint(at[1].variables) for read in reads)
    ]
    match changing:
        case [(argument, view, [_])] if element_of(argument) == element and not rock.producer(
            argument
        ):
            widths = {access.through(one, at, element).width(at[2]) for one in (view, above)}
            return (argument, view) if widths == {ACCESS_BYTES // element_bytes(element)} else None
    return None


def _is_light(body: Body) -> bool:
    plumbing = ("rock.transform", "rock.copy", "rock.store", "arith.constant", "func.return")
    names = [name for op in body_of(body.function) if (name := rock.name_of(op)) not in plumbing]
    return 0 < len(names) <= _MAX_OPS and all(name.startswith(_CHEAP) for name in names)
