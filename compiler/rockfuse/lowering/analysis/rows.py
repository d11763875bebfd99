"""When a reduction kernel can take in the kernel ahead of it, or the one behind it.

A workgroup of a reduction has whole rows: all the terms of some results. So it can also do what
elementwise kernels do at those terms, and further reductions of the same rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import ceil_div, typical_volume
from rockfuse_dialects.transforms import Coordinates, Merge, Pad, Permute, Unmerge, View

# Results that lie side by side in the source are shared out by this many to a workgroup.
COLUMNS_PER_WORKGROUP = 64
# One workgroup gets through so many terms in about the time of another launch.
_FEW_TERMS = 1 << 14
# Reductions with these attributes have kernels of their own kind.
_SPECIAL = ("sparse", "untiled", "solver", "regroups")
RESHAPES = (Permute, Merge, Unmerge)

# For each argument of a kernel that another has written, the other's store.
Links = Mapping[ir.Value, ir.OpView]
# By its destination, the space of each store that comes to lie at the terms.
Spaces = dict[ir.Value, View]


def runs_along_rows(op: ir.OpView) -> bool:
    """Whether the terms of a reduction lie side by side in memory."""
    return rock.split_view(op.operands[0])[1].strides[-1:] == (1,)


def is_plain(op: ir.OpView) -> bool:
    return not any(name in op.attributes for name in _SPECIAL)


def can_take_more(body: Body, chip: Chip) -> bool:
    """Whether it is a plain reduction that fills the chip, or is too short for that to matter."""
    if body.kind != "reduce" or not body.reductions or typical_volume(body.reduced) <= 1:
        return False
    if not all(map(is_plain, body.reductions)):
        return False
    results = max(typical_volume(body.space), 1)
    each = 1 if runs_along_rows(body.reductions[0]) else min(results, COLUMNS_PER_WORKGROUP)
    fills = ceil_div(results, each) >= chip.compute_units
    return fills or each * typical_volume(body.reduced) <= _FEW_TERMS


def ahead_of_terms(first: Body, second: Body, links: Links) -> Spaces | None:
    """For elementwise work whose every result is one term of the reduction behind it."""
    for argument, onto_terms in paths(_term_views(second)):
        if argument in links and (back := rock.space_of(links[argument]).inverse()):
            mapping = back.then(*onto_terms.chain)
            if all(isinstance(link, (*RESHAPES, Pad)) for link in mapping.chain):
                spaces = _spaces(first.stores, mapping)
                return spaces if _agree(second, links, spaces, {}) else None
    return None


def behind_totals(
    first: Body, second: Body, links: Links, shared: Mapping[ir.Value, ir.Value]
) -> Spaces | None:
    """For a kernel that reads a reduction's results only in their own rows.

    `shared` pairs the arguments that both read, the second's with the first's.
    """
    if second.reductions:
        alike = (first.space, first.reduced) == (second.space, second.reduced)
        return {} if alike and _agree(second, links, {}, {}) else None
    onto_terms = dict(paths(_term_views(first)))
    for argument, onto_space in paths([_view_of(store) for store in second.stores]):
        if argument in links and attributes.get(links[argument], "terms"):
            known: View | None = rock.space_of(links[argument])
        else:
            known = onto_terms.get(shared[argument]) if argument in shared else None
        if known and (back := onto_space.inverse()):
            mapping = back.then(*known.chain)
            if all(isinstance(link, RESHAPES) for link in mapping.chain):
                spaces = _spaces(second.stores, mapping)
                if _agree(second, links, {}, spaces):
                    return spaces
    return None


def reads_in_place(
    value: ir.Value, at: Coordinates, argument: ir.Value, write: access.Access
) -> bool:
    """Whether `value` takes nothing of an argument but what that write has put there."""
    return all(
        read.offset == write.offset and set(write.guards) <= set(read.guards)
        for read in access.loads(value, at, argument)
    )


def paths(starts: Sequence[tuple[ir.Value, View]]) -> Iterator[tuple[ir.Value, View]]:
    """What lies under elementwise work, each with the first view that leads from it to the top."""
    pending, seen = list(starts), set()
    while pending:
        value, above = pending.pop()
        base, view = rock.split_view(value)
        if base not in seen:
            seen.add(base)
            view = view.then(*above.chain)
            if rock.producer(base) and rock.is_elementwise(base.owner):
                pending += [(operand, view) for operand in base.owner.operands]
            else:
                yield base, view


def _view_of(store: ir.OpView) -> tuple[ir.Value, View]:
    return store.operands[0], rock.space_of(store)


def _term_views(body: Body) -> list[tuple[ir.Value, View]]:
    terms = [(op.operands[0], View(shape_of(op.operands[0]))) for op in body.reductions]
    return [*map(_view_of, body.term_stores), *terms]


def _spaces(stores: Sequence[ir.OpView], mapping: View) -> Spaces:
    return {store.operands[1]: rock.space_of(store).then(*mapping.chain) for store in stores}


def _agree(second: Body, links: Links, of_first: Spaces, of_second: Spaces) -> bool:
    """Whether each thread would read just what it has computed itself, given the new spaces."""
    spaces = [of_second.get(store.operands[1], rock.space_of(store)) for store in second.stores]
    shape = second.space + second.reduced if second.reductions else spaces[0].shape
    at = access.axes(shape)
    places: list[tuple[ir.Value, Coordinates, access.Guards]]
    places = [(operand, at, ()) for op in second.reductions for operand in op.operands]
    for store, space in zip(second.stores, spaces, strict=True):
        places.append((store.operands[0], *access.locate(space, at[: len(space.shape)], ())))
    for argument, store in links.items():
        space = of_first.get(store.operands[1], rock.space_of(store))
        write = access.through(space, at[: len(space.shape)], "i8")
        for value, own, guards in places:
            unproven = tuple(guard for guard in write.guards if guard not in guards)
            if not reads_in_place(
                value, own, argument, access.Access(write.offset, unproven, "i8")
            ):
                return False
    return True
