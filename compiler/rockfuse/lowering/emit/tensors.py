"""Reads and writes a kernel's tensors by coordinates. This is where fusion becomes code.

Reading a value evaluates whatever defines it: a view moves the coordinates, an elementwise op
reads its operands, and an argument is loaded. Floats are computed in f32, whatever their type.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Mapping, Sequence

from mlir import ir

from rockfuse.graph.pointwise import neutral
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, Guards, ThreadTile
from rockfuse.lowering.emit import lookups
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.values import Value, apply, concat, constant, where
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.index import Index, Variable
from rockfuse_dialects.sizes import Size, known_divisor, maximum, product
from rockfuse_dialects.transforms import Coordinates, Padding, linearize
from rockfuse_runtime.dtypes import BY_MLIR_NAME

LEAST_PREFETCHED_BYTES = 1 << 20
_CONTRACTIBLE = ("arith.addf", "arith.subf", "arith.mulf")


class Tensors:
    """The tensors of a kernel, as seen by one thread for one thread tile.

    `computed` gives the thread tile of each product or sum. Fusion has made sure that an epilogue
    reads those only at its own place. The `rounded` values have no more digits than in memory.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        buffers: Mapping[ir.Value, Buffer],
        thread_tile: ThreadTile,
        computed: Mapping[ir.Value, Value] | None = None,
        rounded: Collection[ir.Value] = (),
    ) -> None:
        self.kernel, self.buffers, self.thread_tile = kernel, buffers, thread_tile
        self._computed, self._rounded = dict(computed or {}), rounded
        self._loaded: dict[tuple[Buffer, Index, frozenset[Index]], Value] = {}
        self._known: dict[tuple[ir.Value, Coordinates, Guards], Value] = {}

    def provide(self, computed: Mapping[ir.Value, Value]) -> None:
        self._computed |= computed

    def anew(self) -> Tensors:
        """The same with nothing read yet, for a branch or a loop, whose values stay inside it."""
        return Tensors(self.kernel, self.buffers, self.thread_tile, self._computed, self._rounded)

    def read(
        self, value: ir.Value, at: Coordinates, fill: float, outside: Guards, unused: Guards = ()
    ) -> Value:
        """The elements at `at`: `fill` where a guard in `outside` fails, anything if `unused`."""
        return self._through_views(value, at, unused, [Padding(outside, fill)] if outside else [])

    def any_chosen(self, selection: ir.Value, at: Coordinates, unused: Guards) -> Value:
        """Whether the condition of an `arith.select` holds anywhere in the thread tile."""
        base, view = rock.split_view(selection)
        lower, guards = access.locate(view, at, unused)
        holds = self._through_views(base.owner.operands[0], lower, guards, [])
        return functools.reduce(operator.or_, holds.split(1))

    def results(self, stores: Sequence[ir.OpView], at: Coordinates, guards: Guards) -> list[Write]:
        """Evaluates an epilogue at coordinates of the kernel's space. Nothing is written yet."""
        writes = []
        for store in stores:
            (value, destination), space = store.operands, rock.space_of(store)
            coordinates, masks = access.locate(space, at, guards)
            buffer = self.buffers[destination]
            result = self._through_views(value, coordinates, masks, []).astype(buffer.element)
            target = Access(linearize(coordinates, space.source), masks, buffer.element)
            writes.append(Write(self.kernel, buffer, target, self.thread_tile, result))
        return writes

    def _through_views(
        self, value: ir.Value, coordinates: Coordinates, guards: Guards, paddings: list[Padding]
    ) -> Value:
        base, view = rock.split_view(value)
        coordinates, passed = view.locate(coordinates)
        paddings = paddings + passed
        if base in self.buffers:
            guards = access.needed(guards, coordinates, shape_of(base))
        guards += tuple(guard for padding in paddings for guard in padding.guards)
        if (base, coordinates, guards) not in self._known:
            result = self._evaluate(base, coordinates, guards)
            rounds = base in self._rounded
            self._known[base, coordinates, guards] = (
                result.astype(element_of(base)) if rounds else result
            )
        result = self._known[base, coordinates, guards]
        # A masked load gives zeros already. A prologue's f(0) need not be zero.
        zeroed = base in self.buffers and base not in self._computed
        for padding in reversed(paddings):
            zeroed &= padding.fill == 0 and math.copysign(1, padding.fill) > 0
            if not zeroed:
                result = where(self.mask(padding.guards), result, padding.fill)
        return result

    def _evaluate(self, value: ir.Value, coordinates: Coordinates, guards: Guards) -> Value:
        if value in self._computed:
            return self._computed[value]
        if value in self.buffers:
            buffer = self.buffers[value]
            offset, length = linearize(coordinates, shape_of(value)), product(shape_of(value))
            if (key := (buffer, offset, frozenset(guards))) not in self._loaded:
                whole = Access(offset, guards, buffer.element)
                self._loaded[key] = self._load(buffer, whole, length)
            return self._loaded[key].differs(0) if element_of(value) == "i1" else self._loaded[key]
        op = value.owner
        if rock.name_of(op) == "arith.constant":
            number = op.attributes["value"].get_splat_value().value
            return constant(number, working_type(element_of(value)), self.thread_tile.size)
        if rock.name_of(op) == "rock.iota":
            return self._numbers(coordinates[0], element_of(value))
        if rock.name_of(op) == "rock.size":
            return self._numbers(index.constant(attributes.get(op, "size")), "i64")
        if rock.name_of(op) in rock.LOOKUPS:
            return self._look_up(op, coordinates, guards)
        operands = [self._through_views(it, coordinates, guards, []) for it in op.operands]
        if rock.name_of(op) == "arith.sitofp" and operands[0].element == "i8":
            return self.kernel.intrinsics.float_of_bytes(operands[0])
        return evaluate(op, operands)

    def _numbers(self, number: Index, element: str) -> Value:
        points = (self.thread_tile.at(point) for point in self.thread_tile.points())
        return concat([self.kernel.emit(number.substitute(it)).astype(element) for it in points])

    def _look_up(self, op: ir.OpView, coordinates: Coordinates, guards: Guards) -> Value:
        (source, *others), at = op.operands, coordinates[:2]
        # One index serves a whole row, so a guard that fails for a part of it must not mask that.
        own = index.undecided(at) + access.inside(at, shape_of(others[0]))
        picks = [self._through_views(it, at, own, []) for it in others[:2]]

        def take(rows: Value) -> Value:
            for order in others[2:]:
                rows = self._take(order, rows, at, own, 0)
            return self._take(source, rows, coordinates, guards, attributes.get(op, "fill", 0))

        if rock.name_of(op) == "rock.gather":
            return take(picks[0])
        if rock.name_of(op) == "rock.search":
            return lookups.search(self.kernel, take, shape_of(source)[1], picks[0])
        kind, element = attributes.get(op, "kind"), element_of(op.result)
        nothing = neutral(kind, BY_MLIR_NAME[element_of(source)])
        start = constant(nothing, element, self.thread_tile.size)
        return lookups.reduce_segments(self.kernel, take, picks[0], picks[1], kind, start)

    def _take(
        self,
        source: ir.Value,
        indices: Value,
        coordinates: Coordinates,
        guards: Guards,
        fill: float,
    ) -> Value:
        """Reads the thread tile one row of the source at a time. `indices` replace axis 1."""
        batch, number, *column = coordinates
        count = shape_of(source)[1]
        picking = batch.variables | number.variables
        row_tile = ThreadTile(
            tuple(1 if it.variables & picking else it.high + 1 for it in self.thread_tile.offsets)
        )
        members: dict[tuple[tuple[Variable, Index], ...], list[int]] = {}
        for position, point in enumerate(self.thread_tile.points()):
            fixed = tuple(pair for pair in self.thread_tile.at(point).items() if pair[0] in picking)
            members.setdefault(fixed, []).append(position)
        parts, has_rows = [], index.undecided([index.constant(count - 1)])
        for fixed, positions in members.items():
            row, limit = indices[positions[0]], self.kernel.emit(index.constant(maximum(count, 0)))
            wider = max(row.element, limit.element)
            inside = row.astype(wider).less_unsigned(limit.astype(wider))
            narrow = where(inside, row, 0).astype(limit.element)
            at = (batch, self.kernel.as_index(narrow, count, per_lane=True), *column)
            values = Tensors(self.kernel, self.buffers, row_tile)._through_views(
                source,
                tuple(it.substitute(dict(fixed)) for it in at),
                tuple(it.substitute(dict(fixed)) for it in guards) + has_rows,
                [],
            )
            parts.append(where(inside, values, fill))
        order = [position for positions in members.values() for position in positions]
        return concat(parts)[sorted(range(len(order)), key=order.__getitem__)]

    def _load(self, buffer: Buffer, whole: Access, length: Size) -> Value:
        runs, places = access.loaded_runs(whole, self.thread_tile, known_divisor(length))
        parts = [
            constant(0, buffer.element, width)
            if any(guard.high < 0 for guard in run.guards)
            else self.kernel.load(buffer, run, width)
            for run, width in runs
        ]
        return concat(parts)[places]

    def mask(self, guards: Guards) -> Value:
        """For each element, whether it passes the guards."""
        runs, _, places = access.runs(Access(index.ZERO, guards, "i8"), self.thread_tile)
        return concat([self.kernel.test(run.guards) or constant(1, "i1") for run in runs])[places]


class Prefetcher(Tensors):
    """Reading only brings the memory into the cache, and gives values that mean nothing."""

    def _load(self, buffer: Buffer, whole: Access, length: Size) -> Value:
        # A small buffer is there already, and all threads asking for one line would queue up.
        if buffer.nbytes >= LEAST_PREFETCHED_BYTES:
            self.kernel.intrinsics.prefetch(
                self.kernel, buffer, access.runs(whole, self.thread_tile)[0][0]
            )
        return constant(0, buffer.element, self.thread_tile.size)


class Write:
    """A thread tile of results on its way to memory."""

    def __init__(
        self,
        kernel: KernelBuilder,
        buffer: Buffer,
        target: Access,
        thread_tile: ThreadTile,
        values: Value,
    ) -> None:
        self._kernel, self._buffer, self._values = kernel, buffer, values
        self._runs = list(access.stored_runs(target, thread_tile))

    def commit(self) -> None:
        for run, elements in self._runs:
            self._kernel.store(self._buffer, run, self._values[elements])


def working_type(element: str) -> str:
    return "f32" if is_float(element) else element


def evaluate(op: ir.OpView, operands: list[Value]) -> Value:
    """An elementwise op on tensors, applied to a thread's vectors."""
    name, element = rock.name_of(op), element_of(op.result)
    settings = {key: op.attributes[key] for key in op.attributes}
    if name in ("rock.copy", "arith.extf"):
        return operands[0]
    operands = [operand.astype(working_type(operand.element)) for operand in operands]
    if name == "arith.truncf":
        may_keep_precision = "contract" in str(settings.get("fastmath"))
        return operands[0] if may_keep_precision else operands[0].astype(element)
    if name in _CONTRACTIBLE:
        settings["fastmath"] = contract()
    return apply(name, *operands, element=working_type(element), **settings)


def contract() -> ir.Attribute:
    """Lets a multiplication and an addition become one instruction."""
    return ir.Attribute.parse("#arith.fastmath<contract>")
