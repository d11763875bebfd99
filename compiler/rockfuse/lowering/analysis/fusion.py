"""Decides which values are stored, and which kernel computes each.

A GEMM, an rnn or a reduction starts a group. Elementwise work joins the latest group that it
depends on, if it reads that group's values only at its own place: that is an epilogue. A value that
is needed elsewhere is stored, or computed again there if that moves fewer bytes: a prologue.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from mlir import ir

from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import nbytes_of, shape_of
from rockfuse_dialects.sizes import volume
from rockfuse_dialects.transforms import View

# These bound a kernel's code and registers, and keep the analysis linear in the size of the graph.
_MAX_GROUP_OPS = 160
_MAX_INLINED_OPS = 96
_MAX_INLINED_BUFFERS = 12
_MAX_REDUCTIONS = 4
_MAX_COPIES = 8
_MAX_COUNTED_READERS = 4
# Storing a value also takes memory, so it must move this many times fewer bytes.
_STORING_MARGIN = 1.05
# A broadcast or a window repeats the work under it; more ops than this are stored first.
_MAX_REPEATED_OPS = 2
# Spread over this many elements, even a sum of two biases is worth a launch of its own.
_WIDELY_SPREAD, _MIN_SPREAD_FACTOR = 1 << 26, 64


@dataclass(eq=False)
class Group:
    """One kernel, begun by `first`. `stores` gives each stored value as a view of its space."""

    number: int
    first: ir.Value
    ops: int = 0
    stores: dict[ir.Value, View] = field(default_factory=dict)


@dataclass(frozen=True)
class _Home:
    """`anchor` is the result that an rnn's epilogue follows: each has a space of its own."""

    group: Group
    frame: View
    anchor: ir.Value | None = None


@dataclass(frozen=True)
class _Recipe:
    """What computing a value again takes. It cannot be done if `rooted` in a product or a sum."""

    buffers: frozenset[ir.Value] = frozenset()
    steps: frozenset[object] = frozenset()
    rooted: bool = False


def fuse(block: ir.Block) -> list[Group]:
    return [group for group in _Fusion(block).groups if group.stores]


def is_root(op: ir.OpView) -> bool:
    return rock.name_of(op) in ("rock.gemm", "rock.reduce", "rock.rnn")


def computes(op: ir.OpView) -> bool:
    return is_root(op) or rock.is_elementwise(op) or rock.name_of(op) == "rock.gather"


def _too_dear_to_repeat(value: ir.Value, recipe: _Recipe, elements: int) -> bool:
    wide = elements >= max(_WIDELY_SPREAD, _MIN_SPREAD_FACTOR * volume(shape_of(value)))
    return len(recipe.steps) > _MAX_REPEATED_OPS or (wide and len(recipe.buffers) > 1)


class _Fusion:
    def __init__(self, block: ir.Block) -> None:
        self.groups: list[Group] = []
        self._values = [value for op in block if computes(op) for value in op.results]
        self._operands = {it: list(map(rock.split_view, it.owner.operands)) for it in self._values}
        self._demanded = {
            rock.split_view(operand)[0]
            for op in block
            if rock.name_of(op) in ("rock.gemm", "rock.rnn", "rock.gather", *rock.SINKS)
            for operand in op.operands
        }
        self._homes: dict[ir.Value, _Home] = {}
        self._latest: dict[ir.Value, int] = {}
        self._siblings: dict[tuple[object, ...], Group] = {}
        for value in self._values:
            self._place(value)
        self._choose_stores(*self._find_sharing())

    def _start(self, value: ir.Value, group: Group | None = None) -> None:
        if group is None:
            self.groups.append(group := Group(len(self.groups), value))
        self._homes[value] = _Home(group, View(shape_of(value)))
        self._latest[value] = group.number

    def _start_among_siblings(self, value: ir.Value, key: tuple[object, ...], limit: int) -> None:
        sibling = self._siblings.get(key)
        self._start(value, sibling if sibling and sibling.ops < limit else None)
        self._siblings[key] = self._homes[value].group

    def _place(self, value: ir.Value) -> None:
        op, operands = value.owner, self._operands[value]
        latest = self._latest[value] = max(self._latest.get(base, -1) for base, _ in operands)
        if rock.name_of(op) == "rock.reduce":
            # Reductions of one shape that are ready together, such as two moments, share a pass.
            key = (shape_of(op.operands[0]), attributes.get(op, "axes"), latest)
            self._start_among_siblings(value, key, _MAX_REDUCTIONS)
        elif rock.name_of(op) == "rock.rnn":
            first = self._homes.get(op.results[0])
            self._start(value, first.group if first else None)
            self._homes[value] = replace(self._homes[value], anchor=value)
        elif is_root(op):
            self._start(value)
        elif rock.is_elementwise(op) and (home := self._joinable(operands, latest)):
            self._homes[value] = home
        elif value in self._demanded or rock.name_of(op) == "rock.copy":
            # So do copies of one shape, such as the updates of an optimizer.
            self._demanded.add(value)
            self._start_among_siblings(value, (shape_of(value), latest), _MAX_COPIES)
        if value in self._homes:
            self._homes[value].group.ops += 1

    def _joinable(self, operands: list[tuple[ir.Value, View]], latest: int) -> _Home | None:
        if latest < 0 or self.groups[latest].ops >= _MAX_GROUP_OPS:
            return None
        homes = set()
        for base, view in operands:
            if self._latest.get(base) == latest:
                if base not in self._homes or view.inverse() is None:
                    return None
                home = self._homes[base]
                homes.add(replace(home, frame=home.frame.then(*view.chain)))
        return homes.pop() if len(homes) == 1 else None

    def _find_sharing(self) -> tuple[dict[ir.Value, int], dict[ir.Value, int]]:
        """How many other places read each shared value, and to what size a view repeats one."""
        readers: defaultdict[ir.Value, set[object]] = defaultdict(set)
        shared: dict[ir.Value, int] = {}
        repeated: dict[ir.Value, int] = {}
        for value in reversed(self._values):
            op, home = value.owner, self._homes.get(value)
            own = readers.pop(value, set())
            others = len(own - {home.group}) if home else len(own)
            if others > (0 if home else 1):
                # A widening cast is cheaper to repeat than to store.
                widens = home and rock.name_of(op) == "arith.extf"
                sharer = self._operands[value][0][0] if widens else value
                shared[sharer] = min(shared.get(sharer, 0) + others, _MAX_COUNTED_READERS)
            place = home.group if home else value if len(own) > 1 else next(iter(own), None)
            for base, view in self._operands[value]:
                source = self._homes.get(base)
                epilogue = source and home and source.group is home.group
                readers[base].add((place, view.chain) if view.chain and not epilogue else place)
                if volume(view.shape) > 1.5 * volume(view.source):
                    repeated[base] = max(repeated.get(base, 0), volume(view.shape))
        return shared, repeated

    def _choose_stores(self, shared: dict[ir.Value, int], repeated: dict[ir.Value, int]) -> None:
        recipes: dict[ir.Value, _Recipe] = {}
        for value in self._values:
            recipe = _Recipe(rooted=True) if is_root(value.owner) else self._recipe(value, recipes)
            large = (
                len(recipe.steps) > _MAX_INLINED_OPS or len(recipe.buffers) > _MAX_INLINED_BUFFERS
            )
            # Storing takes one write, and a kernel of its own unless the value has a home.
            readers, inputs = shared.get(value, 0), sum(map(nbytes_of, recipe.buffers))
            stored = (readers + 1) * nbytes_of(value) + (0 if value in self._homes else inputs)
            costly = readers * inputs > _STORING_MARGIN * stored
            if (
                value in self._demanded
                or (value in shared and (recipe.rooted or costly))
                or (value in repeated and _too_dear_to_repeat(value, recipe, repeated[value]))
                or (large and (value in shared or value not in self._homes))
            ):
                if value not in self._homes:
                    self._start_late(value, recipe)
                self._homes[value].group.stores[value] = self._homes[value].frame
                recipe = _Recipe(frozenset([value]))
            recipes[value] = recipe

    def _start_late(self, value: ir.Value, recipe: _Recipe) -> None:
        """Values of one shape that need only inputs, such as batch norms' scales, go together."""
        if recipe.rooted or any(rock.producer(it) not in rock.SOURCES for it in recipe.buffers):
            self._start(value)
        else:
            self._start_among_siblings(value, (shape_of(value), "of inputs"), _MAX_COPIES)
            self._homes[value].group.ops += 1

    def _recipe(self, value: ir.Value, recipes: dict[ir.Value, _Recipe]) -> _Recipe:
        buffers: set[ir.Value] = set()
        steps: set[object] = {value}
        rooted = False
        for base, view in self._operands[value]:
            if rock.producer(base) in rock.SOURCES:
                buffers.add(base)
            elif base in recipes:
                buffers |= recipes[base].buffers
                # Under another view, the same op is other work.
                steps |= {
                    hash((it, view.chain)) if view.chain else it for it in recipes[base].steps
                }
                rooted |= recipes[base].rooted
        return _Recipe(frozenset(buffers), frozenset(steps), rooted)
