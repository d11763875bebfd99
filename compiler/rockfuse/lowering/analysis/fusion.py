"""Decides which values are stored, and which kernel computes each.

A GEMM, an rnn or a reduction starts a group. Elementwise work joins the latest group that it
depends on, if it reads that group's values only at its own place: that is an epilogue. A value that
is needed elsewhere is stored, or rematerialized there if that moves fewer bytes: a prologue.

It takes three walks: forwards to form the groups, backwards to find who reads each value, and
forwards again to choose between storing and rematerializing.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from mlir import ir

from rockfuse.lowering.analysis import widening
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import shape_of, typical_bytes
from rockfuse_dialects.sizes import is_open, typical_volume, volume
from rockfuse_dialects.transforms import Slice, Unmerge, View

# These bound a kernel's code and registers, and keep the analysis linear in the size of the graph.
_MAX_GROUP_OPS = 160
_MAX_INLINED_OPS = 96
_MAX_INLINED_BUFFERS = 12
_MAX_REDUCTIONS = 4
_MAX_COPIES = 8
# Small values that need only inputs, as packed weights do, share a launch whatever their shapes.
# A thread evaluates each under a mask, so they go by classes of up to so many elements.
_SMALL_CLASSES, _MAX_SMALL_VALUES = (1 << 12, 1 << 18), 16
_MAX_COUNTED_READERS = 4
# Storing a value also takes memory, so it must move this many times fewer bytes.
_STORING_MARGIN = 1.05
# A broadcast or a window repeats the work under it; more ops than this are stored first.
_MAX_REPEATED_OPS = 2
# A view that shows fewer times its source's elements, as padding does, repeats nothing.
_MIN_REPEATS = 1.5
# Spread over this many elements, even a sum of two biases is worth a launch of its own.
_WIDELY_SPREAD, _MIN_SPREAD_FACTOR = 1 << 26, 64
# The kernels of a concat's parts compute it, as they store those side by side.
_ALSO_COMPUTING = ("rock.gather", "rock.concat")
# Roots with several results, each with a space of its own.
_BUNDLES = ("rock.rnn", "rock.attention")


@dataclass(eq=False)
class Group:
    """One kernel, begun by `first`. `stores` gives each stored value as a view of its space."""

    number: int
    first: ir.Value
    ops: int = 0
    stores: dict[ir.Value, View] = field(default_factory=dict)


@dataclass(frozen=True)
class _Membership:
    """A value that `group` computes, as a `frame` over the space that its kernel iterates over.

    `anchor` is the result that an rnn's epilogue follows: each has a space of its own.
    """

    group: Group
    frame: View
    anchor: ir.Value | None = None


@dataclass(frozen=True)
class _Rematerialization:
    """The buffers to read and the ops to run, to compute a value again where it is needed."""

    buffers: frozenset[ir.Value] = frozenset()
    ops: frozenset[object] = frozenset()
    # A product or a sum lies under it, which only its own kernel can compute.
    impossible: bool = False

    @property
    def is_large(self) -> bool:
        return len(self.ops) > _MAX_INLINED_OPS or len(self.buffers) > _MAX_INLINED_BUFFERS


@dataclass
class _Demand:
    """What other kernels ask of a value."""

    # The places that read it, other than where it is computed.
    readers: int = 0
    # The elements of the largest view that repeats it, as a broadcast or a window does.
    repeated_to: int = 0


def fuse(block: ir.Block) -> list[Group]:
    groups = [group for group in _Fusion(block).groups if group.stores]
    for group in groups:
        if not is_root(group.first.owner):
            _overlay_spaces(group)
    return groups


def _overlay_spaces(group: Group) -> None:
    """Values of several shapes each take the start of one flat space."""
    spaces = {frame.source for frame in group.stores.values()}
    if len(spaces) > 1:
        flat = View((max(map(volume, spaces)),))
        for value, frame in group.stores.items():
            start = (Slice(0, 0, volume(frame.source)), Unmerge(0, frame.source))
            group.stores[value] = flat.then(*start, *frame.chain)


def small_class(value: ir.Value) -> int | None:
    shape = shape_of(value)
    fitting = (most for most in _SMALL_CLASSES if 0 < volume(shape) <= most)
    return None if is_open(*shape) else next(fitting, None)


def is_root(op: ir.OpView) -> bool:
    return rock.name_of(op) in (*rock.SELF_STORING, "rock.gemm", "rock.reduce", *_BUNDLES)


def computes(op: ir.OpView) -> bool:
    reads_apart = rock.name_of(op) in (*_ALSO_COMPUTING, *rock.LOOKUPS)
    return is_root(op) or rock.is_elementwise(op) or reads_apart


class _Fusion:
    def __init__(self, block: ir.Block) -> None:
        self.groups: list[Group] = []
        self._values = [value for op in block if computes(op) for value in op.results]
        self._operands = {
            value: list(map(rock.split_view, value.owner.operands)) for value in self._values
        }
        self._must_store = {
            rock.split_view(operand)[0]
            for op in block
            if rock.name_of(op) in ("rock.gemm", "rock.rnn", *_ALSO_COMPUTING, *rock.SINKS)
            for operand in op.operands
            if not _is_widened_as_read(op, operand)
        }
        # An attention evaluates its mask and its rows' numbers as it reads them.
        for op in (op for op in block if rock.name_of(op) == "rock.attention"):
            operands = rock.attention_of(op)[1]
            matrices = filter(None, (*operands[:3], operands.output_gradient))
            self._must_store |= {rock.split_view(matrix)[0] for matrix in matrices}
        self._members: dict[ir.Value, _Membership] = {}
        # The number of the latest group that each value depends on.
        self._latest: dict[ir.Value, int] = {}
        self._siblings: dict[tuple[object, ...], Group] = {}
        self._of_inputs: set[ir.Value] = set()
        self._moments: dict[tuple[object, ...], Group] = {}
        for value in self._values:
            self._place(value)
        self._choose_stores(self._find_demands())

    # Forming groups

    def _place(self, value: ir.Value) -> None:
        op, operands = value.owner, self._operands[value]
        latest = self._latest[value] = max(self._latest.get(base, -1) for base, _ in operands)
        if rock.name_of(op) == "rock.concat":
            return
        if rock.name_of(op) == "rock.reduce":
            self._place_reduction(value, latest)
        elif rock.name_of(op) in _BUNDLES:
            first = self._members.get(op.results[0])
            self._start(value, first.group if first else None)
            self._members[value] = replace(self._members[value], anchor=value)
        elif is_root(op):
            self._start(value)
        elif rock.is_elementwise(op) and (membership := self._as_epilogue(operands, latest)):
            self._members[value] = membership
        elif value in self._must_store or rock.name_of(op) == "rock.copy":
            # So do copies of one shape, such as the updates of an optimizer.
            self._must_store.add(value)
            self._start_among_copies(value, latest, is_preparation=latest < 0)
        if value in self._members:
            self._members[value].group.ops += 1

    def _place_reduction(self, value: ir.Value, latest: int) -> None:
        """Reductions of one shape share a pass if they are ready together, or read one tensor."""
        op, source = value.owner, self._operands[value][0][0]
        space = (shape_of(op.operands[0]), attributes.get(op, "axes"))
        if rock.is_moment(op) and (group := self._moments.get((space, *op.operands))):
            self._start(value, group)  # an offset fits only the pivot of its own kernel
            return
        # As the sum of dy * x joins that of dy, though it alone waits for a norm's moments.
        earlier = (self._siblings.get((space, base)) for base, _ in self._operands.get(source, ()))
        for sibling in filter(None, earlier):
            if sibling.number > latest:
                self._siblings.setdefault((space, latest), sibling)
        self._start_among_siblings(value, (space, latest), _MAX_REDUCTIONS)
        self._siblings[space, source] = self._members[value].group
        if rock.is_moment(op):
            self._moments[space, *op.operands] = self._members[value].group

    def _start(self, value: ir.Value, group: Group | None = None) -> None:
        if group is None:
            self.groups.append(group := Group(len(self.groups), value))
        self._members[value] = _Membership(group, View(shape_of(value)))
        self._latest[value] = group.number

    def _start_among_siblings(self, value: ir.Value, key: tuple[object, ...], limit: int) -> None:
        sibling = self._siblings.get(key)
        self._start(value, sibling if sibling and sibling.ops < limit else None)
        self._siblings[key] = self._members[value].group

    def _start_among_copies(self, value: ir.Value, ready: object, *, is_preparation: bool) -> None:
        shape, small = shape_of(value), small_class(value)
        # A parameter is updated in place only by a store without a mask.
        if is_preparation and small and not rock.is_output(value):
            self._start_among_siblings(value, (small, ready), _MAX_SMALL_VALUES)
        else:
            self._start_among_siblings(value, (shape, ready), _MAX_COPIES)

    def _as_epilogue(
        self, operands: list[tuple[ir.Value, View]], latest: int
    ) -> _Membership | None:
        """In the latest group, if all that comes from there is read at one and the same place."""
        if latest < 0 or self.groups[latest].ops >= _MAX_GROUP_OPS:
            return None
        if rock.producer(self.groups[latest].first) in rock.SELF_STORING:
            return None  # no thread holds a result
        found = set()
        for base, view in operands:
            if self._latest.get(base) != latest:
                continue
            if base not in self._members or view.inverse() is None:
                return None
            membership = self._members[base]
            found.add(replace(membership, frame=membership.frame.then(*view.chain)))
        return found.pop() if len(found) == 1 else None

    def _group_of(self, value: ir.Value) -> Group | None:
        return self._members[value].group if value in self._members else None

    # Finding readers

    def _find_demands(self) -> defaultdict[ir.Value, _Demand]:
        """A place is a group or a shared value, with the view through which it reads."""
        demands: defaultdict[ir.Value, _Demand] = defaultdict(_Demand)
        read_at: defaultdict[ir.Value, set[object]] = defaultdict(set)
        for value in reversed(self._values):
            group, places = self._group_of(value), read_at.pop(value, set())
            if group:
                readers = len(places - {group})
                computed_at: object = group
            elif len(places) > 1:
                readers, computed_at = len(places), value
            else:  # its one reader computes it
                readers, computed_at = 0, next(iter(places), None)

            # A widening cast is cheaper to repeat than to store, so its readers read its operand.
            widens = group and rock.producer(value) == "arith.extf"
            demand = demands[self._operands[value][0][0] if widens else value]
            # So is a whole dequantization, which keeps tensors in 8 bits between kernels.
            narrower = widening.narrower(value) if group and value not in self._must_store else None
            if narrower is not None:
                own, demand = demands.pop(value, _Demand()), demands[narrower]
                readers += own.readers
                demand.repeated_to = max(demand.repeated_to, own.repeated_to)
            demand.readers = min(demand.readers + readers, _MAX_COUNTED_READERS)

            for base, view in self._operands[value]:
                in_place = not view.chain or (group and self._group_of(base) is group)
                read_at[base].add(computed_at if in_place else (computed_at, view.chain))
                if (elements := typical_volume(view.shape)) > _MIN_REPEATS * typical_volume(
                    view.source
                ):
                    demands[base].repeated_to = max(demands[base].repeated_to, elements)
        return demands

    # Storing or rematerializing

    def _choose_stores(self, demands: defaultdict[ir.Value, _Demand]) -> None:
        known: dict[ir.Value, _Rematerialization] = {}
        for value in self._values:
            if rock.producer(value) == "rock.concat":
                known[value] = _Rematerialization(buffers=frozenset([value]))
                continue
            again = self._rematerialization(value, known)
            if value in self._must_store or self._is_worth_storing(value, again, demands[value]):
                if value not in self._members:
                    self._start_late(value, again)
                membership = self._members[value]
                membership.group.stores[value] = membership.frame
                again = _Rematerialization(buffers=frozenset([value]))
            known[value] = again

    def _is_worth_storing(
        self, value: ir.Value, again: _Rematerialization, demand: _Demand
    ) -> bool:
        has_kernel = value in self._members
        if again.is_large and (demand.readers or not has_kernel):
            return True
        if demand.repeated_to and _too_dear_to_repeat(value, again, demand.repeated_to):
            return True
        if not demand.readers:
            return False
        source_bytes = sum(map(typical_bytes, again.buffers))
        # Storing takes one write, and a kernel that reads the sources unless one does already.
        storing = (demand.readers + 1) * typical_bytes(value) + (0 if has_kernel else source_bytes)
        return again.impossible or demand.readers * source_bytes > _STORING_MARGIN * storing

    def _start_late(self, value: ir.Value, again: _Rematerialization) -> None:
        """Values that need only inputs, such as batch norms' scales, go together.

        So does one that needs one of them too, as the shift needs the scale.
        """
        made = [buffer for buffer in again.buffers if rock.producer(buffer) not in rock.SOURCES]
        if not made and not again.impossible:
            self._start_among_copies(value, "of inputs", is_preparation=True)
            self._members[value].group.ops += 1
            self._of_inputs.add(value)
        elif len(made) == 1 and made[0] in self._of_inputs and not again.impossible:
            self._start(value, self._group_of(made[0]) if made[0].type == value.type else None)
        else:
            self._start(value)

    def _rematerialization(
        self, value: ir.Value, known: dict[ir.Value, _Rematerialization]
    ) -> _Rematerialization:
        if is_root(value.owner):
            return _Rematerialization(impossible=True)
        buffers: set[ir.Value] = set()
        ops: set[object] = {value}
        impossible = False
        for base, view in self._operands[value]:
            if rock.producer(base) in rock.SOURCES:
                buffers.add(base)
            elif operand := known.get(base):
                buffers |= operand.buffers
                # Under another view, the same op is other work.
                ops |= {hash((op, view.chain)) for op in operand.ops} if view.chain else operand.ops
                impossible |= operand.impossible
        if not buffers and not impossible and volume(shape_of(value)) == 1:
            return _Rematerialization()  # arithmetic on sizes, which a thread does once
        return _Rematerialization(frozenset(buffers), frozenset(ops), impossible)


def _is_widened_as_read(op: ir.OpView, operand: ir.Value) -> bool:
    """Weights that are stored in 8 bits become a GEMM's prologue."""
    is_gemm = rock.name_of(op) == "rock.gemm"
    return is_gemm and widening.stored_bytes(rock.split_view(operand)[0]) is not None


def _too_dear_to_repeat(value: ir.Value, again: _Rematerialization, elements: int) -> bool:
    wide = elements >= max(_WIDELY_SPREAD, _MIN_SPREAD_FACTOR * typical_volume(shape_of(value)))
    return len(again.ops) > _MAX_REPEATED_OPS or (wide and len(again.buffers) > 1)
