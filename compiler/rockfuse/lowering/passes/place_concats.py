"""Decides for each concat whether its parts are written in place, or its readers pick among them.

In place, each part is a `rock.copy`, which as a rule joins the epilogue of the kernel that computes
it, and the concats that are left form trees that each get one buffer. One that extends earlier ones
takes those as its branches, so the growing prefixes of a dense block share their memory.

Any other becomes a sum of padded parts, which fuses into its readers as elementwise work does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis.fusion import is_root
from rockfuse.lowering.rewriting import (
    before,
    drop_unused,
    main_of,
    move_to_copy,
    ops_named,
    options_of,
    replace,
)
from rockfuse.tiling import cost
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of, typical_bytes
from rockfuse_dialects.elements import element_bytes, is_float
from rockfuse_dialects.sizes import known_divisor, product, typical_volume
from rockfuse_dialects.transforms import Pad, Permute, Slice, View

# A reader that picks evaluates every part under a mask. Each further one is taken to cost this
# share of a copy of the whole.
_PICKING_COST = 0.1


@dataclass(frozen=True)
class _Part:
    base: ir.Value
    view: View

    @property
    def value(self) -> ir.Value:
        return rock.transform(self.base, *self.view.chain)

    @property
    def nbytes(self) -> int:
        return typical_volume(self.view.shape) * element_bytes(element_of(self.base))


@dataclass(frozen=True)
class _Tree:
    """A concat whose `parts` have their places."""

    value: ir.Value
    axis: int
    parts: list[_Part]


def place_concats(module: ir.Operation) -> None:
    main = main_of(module)
    if not (concats := ops_named(main, "rock.concat")):
        return
    forest, picked = _Forest(main, options_of(module).chip), []
    for op in concats:
        if not _is_only_a_link(op):
            with before(op):
                placed = forest.place(op)
            replace(op, placed) if placed else picked.append(op)
    for op in reversed(picked):
        with before(op):
            replace(op, _sum_of_padded(_parts_of(op), attributes.get(op, "axis")))
    drop_unused(main)
    for output in ops_named(main, "rock.output"):
        copy = output.operands[0].owner
        if forest.is_whole(copy.operands[0]) and not rock.is_output(copy.operands[0]):
            replace(copy, copy.operands[0])


class _Forest:
    def __init__(self, main: ir.Block, chip: Chip) -> None:
        self._chip, self._in_epilogues = chip, _epilogue_values(main)
        # For each copy that is a part, the largest tree that holds it, and its number there.
        self._places: dict[ir.Value, tuple[_Tree, int]] = {}
        self._wholes: set[ir.Value] = set()

    def is_whole(self, value: ir.Value) -> bool:
        return value in self._wholes

    def place(self, op: ir.OpView) -> ir.Value | None:
        """What takes the op's place, unless its readers had better pick."""
        parts, axis = _parts_of(op), attributes.get(op, "axis")
        if found := self._holding(parts, axis):
            tree, number = found
            start = sum(part.view.shape[axis] for part in tree.parts[:number])
            return rock.transform(tree.value, Slice(axis, start, shape_of(op.result)[axis]))
        branches = self._branches(parts, axis)
        new = [branch for branch in branches if isinstance(branch, _Part)]
        if not all(_keeps_alignment(part, axis) for part in parts):
            return None
        if sum(map(self._placing_seconds, new)) > self._picking_seconds(op.result, len(parts)):
            return None

        trees = [it if isinstance(it, _Tree) else self._leaf(it, axis) for it in branches]
        join = functools.partial(rock.concat, axis=axis)
        whole = functools.reduce(join, (tree.value for tree in trees))
        grown = _Tree(whole, axis, [part for tree in trees for part in tree.parts])
        self._places |= {part.base: (grown, number) for number, part in enumerate(grown.parts)}
        self._wholes -= {tree.value for tree in trees}
        self._wholes.add(whole)
        return whole

    def _holding(self, parts: list[_Part], axis: int) -> tuple[_Tree, int] | None:
        """The tree in which they lie side by side already, and the number of the first."""
        if found := self._places.get(parts[0].base):
            tree, number = found
            if tree.axis == axis and tree.parts[number : number + len(parts)] == parts:
                return found
        return None

    def _branches(self, parts: list[_Part], axis: int) -> list[_Tree | _Part]:
        """The parts, with each run that is a whole tree replaced by that, once."""
        branches: list[_Tree | _Part] = []
        at = 0
        while at < len(parts):
            tree, _ = self._places.get(parts[at].base, (None, 0))
            fits = tree and tree.axis == axis and parts[at : at + len(tree.parts)] == tree.parts
            if tree and fits and tree not in branches:
                branches.append(tree)
                at += len(tree.parts)
            else:
                branches.append(parts[at])
                at += 1
        return branches

    def _leaf(self, part: _Part, axis: int) -> _Tree:
        """A copy of the part. Other readers of the part read that, if it can stand for it."""
        copy = move_to_copy(part.base, part.view) if self._may_move(part) else rock.copy(part.value)
        self._places[copy] = (tree := _Tree(copy, axis, [_Part(*rock.split_view(copy))])), 0
        if part.base in self._in_epilogues:
            self._in_epilogues.add(copy)
        return tree

    def _may_move(self, part: _Part) -> bool:
        base = part.base
        if not rock.producer(base) or base in self._places or rock.is_output(base):
            return False
        return part.view.keeps_order and (is_root(base.owner) or rock.is_elementwise(base.owner))

    def _placing_seconds(self, part: _Part) -> float:
        is_computed_anyway = part.base in self._in_epilogues and _follows(part.view)
        if self._may_move(part) and (is_computed_anyway or _needs_memory(part.base)):
            return 0
        if is_computed_anyway:  # one more store, unless nothing else reads the base
            is_shared = len(list(part.base.uses)) > 1
            return cost.memory_seconds(part.nbytes * is_shared, self._chip)
        return self._chip.launch_seconds + cost.memory_seconds(2 * part.nbytes, self._chip)

    def _picking_seconds(self, joined: ir.Value, parts: int) -> float:
        copying = cost.memory_seconds(2 * typical_bytes(joined), self._chip)
        is_output = any(_is_output_copy(use.owner) for use in joined.uses)
        stored = is_output or _needs_memory(joined)
        return (
            stored * (self._chip.launch_seconds + copying) + _PICKING_COST * (parts - 1) * copying
        )


def _parts_of(op: ir.OpView) -> list[_Part]:
    """What it joins, through all concats along the same axis, whatever their layouts."""
    parts, axis = [], attributes.get(op, "axis")
    pending = [_Part(op.result, View(shape_of(op.result)))]
    while pending:
        part = pending.pop()
        if _is_concat_along(part, axis):
            for operand in reversed(list(part.base.owner.operands)):
                base, view = rock.split_view(operand)
                pending.append(_Part(base, View(view.source).then(*view.chain, *part.view.chain)))
        else:
            parts.append(part)
    return parts


def _is_concat_along(part: _Part, axis: int) -> bool:
    if rock.producer(part.base) != "rock.concat":
        return False
    match part.view.chain:
        case ():
            return attributes.get(part.base.owner, "axis") == axis
        case (Permute(order),):
            return attributes.get(part.base.owner, "axis") == order[axis]
    return False


def _is_only_a_link(op: ir.OpView) -> bool:
    """Whether all its readers are concats that take its parts as their own."""
    return all(
        rock.name_of(user) == "rock.concat"
        and _is_concat_along(_Part(*rock.split_view(seen)), attributes.get(user, "axis"))
        for user, seen in _readers(op.result)
    )


def _readers(value: ir.Value) -> Iterator[tuple[ir.OpView, ir.Value]]:
    """Each op that reads the value, with the view through which it does."""
    for user in (use.owner for use in value.uses):
        if rock.name_of(user) == "rock.transform":
            yield from _readers(user.result)
        else:
            yield user, value


def _needs_memory(value: ir.Value) -> bool:
    return any(is_root(user) and rock.name_of(user) != "rock.reduce" for user, _ in _readers(value))


def _is_output_copy(op: ir.OpView) -> bool:
    return rock.name_of(op) == "rock.copy" and rock.is_output(op.result)


def _keeps_alignment(part: _Part, axis: int) -> bool:
    """If each part's runs are whole vectors, all accesses stay as wide as they would be apart."""
    run = product(part.view.shape[axis:]) * element_bytes(element_of(part.base))
    return known_divisor(run) % ACCESS_BYTES == 0


def _follows(view: View) -> bool:
    """Whether an epilogue can write the view, and leaves out little of its source."""
    shows_most = 2 * typical_volume(view.shape) > typical_volume(view.source)
    return shows_most and view.inverse() is not None


def _epilogue_values(main: ir.Block) -> set[ir.Value]:
    """The results of products and sums, and roughly those that their kernels go on to compute."""
    found: set[ir.Value] = set()
    for op in main:
        operands = map(rock.split_view, op.operands) if rock.is_elementwise(op) else ()
        if is_root(op) or any(base in found and _follows(view) for base, view in operands):
            found.update(op.results)
    return found


def _sum_of_padded(parts: list[_Part], axis: int) -> ir.Value:
    element = element_of(parts[0].base)
    add = "arith.addf" if is_float(element) else "arith.ori"
    # Adding -0.0 changes no float, not even the sign of a zero.
    fill = -0.0 if is_float(element) else 0
    edges = list(itertools.accumulate([0, *(part.view.shape[axis] for part in parts)]))
    padded = (
        rock.transform(part.value, Pad(axis, start, edges[-1] - end, fill))
        for part, (start, end) in zip(parts, itertools.pairwise(edges), strict=True)
    )
    return functools.reduce(lambda a, b: rock.create(add, [a, b], shape_of(a), element), padded)
