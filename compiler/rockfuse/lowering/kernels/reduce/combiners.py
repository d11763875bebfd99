"""Each kind of reduction, as a partial result that takes more terms and merges with another."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from rockfuse.graph.pointwise import neutral
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Guards, ThreadTile
from rockfuse.lowering.emit.tensors import Tensors, contract
from rockfuse.lowering.emit.tiles.reduction import State
from rockfuse.lowering.emit.values import Value, apply, constant, where
from rockfuse.lowering.kernels.reduce.moments import Moments, ShiftedSums
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import accumulator_of, is_float
from rockfuse_dialects.transforms import Coordinates
from rockfuse_runtime.dtypes import BY_MLIR_NAME


@dataclass(frozen=True)
class Terms:
    """One step's: some terms, each for all of a thread's results.

    A term past a guard in `outside` does not count. A result past one in `unused` is never stored.
    """

    tensors: Tensors
    at: Coordinates
    outside: Guards
    unused: Guards

    def read(self, source: ir.Value, fill: float) -> Value:
        return self.tensors.read(source, self.at, fill, self.outside, self.unused)


class Combiner(ABC):
    """Of the terms in `source`. Those that do not count are `neutral`."""

    source: ir.Value
    neutral: float
    counts_terms: bool

    def read(self, terms: Terms) -> Value:
        return terms.read(self.source, self.neutral)

    def of_terms(self, terms: Sequence[Value], count: Callable[[int], Value]) -> State:
        """A state that is ready to merge. `count` gives 0 or 1 for a term, by its number."""
        return functools.reduce(self.merge, ([term] for term in terms))

    @abstractmethod
    def start(self, width: int) -> list[Value]:
        """The state of so many results, before any term."""

    @abstractmethod
    def add(self, state: State, terms: Terms) -> State: ...

    def mergeable(self, state: State) -> State:
        """The state after a thread's last term, in the form that `merge` takes."""
        return state

    @abstractmethod
    def merge(self, first: State, second: State) -> State: ...

    @abstractmethod
    def results(self, state: State) -> dict[ir.Value, Value]: ...


def combiners_of(
    reductions: Sequence[ir.OpView], has_one_count: Callable[[ir.OpView], bool]
) -> list[Combiner]:
    """The moments of the same operands share a combiner."""
    moments = defaultdict(list)
    for op in filter(rock.is_moment, reductions):
        moments[tuple(op.operands)].append(op)
    return [
        *(_Total(op) for op in reductions if not rock.is_moment(op)),
        *(_Moments(ops, has_one_count(ops[0])) for ops in moments.values()),
    ]


class _Total(Combiner):
    """A sum, a product, a maximum or a minimum."""

    counts_terms = False

    def __init__(self, op: ir.OpView) -> None:
        self._op, self.source, self._kind = op, op.operands[0], attributes.get(op, "kind")
        self.neutral = neutral(self._kind, BY_MLIR_NAME[element_of(op.result)])
        self._element = accumulator_of(element_of(op.result))
        selects = rock.producer(rock.split_view(self.source)[0]) == "arith.select"
        self._sparse = selects and attributes.get(op, "sparse")

    def start(self, width: int) -> list[Value]:
        return [constant(self.neutral, self._element, width)]

    def add(self, state: State, terms: Terms) -> State:
        (total,), tensors = state, terms.tensors

        def added(terms: Terms) -> Value:
            values = self.read(terms).astype(self._element)
            return functools.reduce(self._combine, values.split(total.width), total)

        if not self._sparse:
            return [added(terms)]
        needed = tensors.any_chosen(self.source, terms.at, terms.outside + terms.unused)
        scoped = replace(terms, tensors=tensors.anew())
        return [tensors.kernel.choose(needed, lambda: added(scoped), total)]

    def merge(self, first: State, second: State) -> State:
        return [self._combine(first[0], second[0])]

    def results(self, state: State) -> dict[ir.Value, Value]:
        (total,), element = state, element_of(self._op.result)
        if not is_float(element):  # a later sweep of this kernel takes it in its own type
            total = total.differs(0) if element == "i1" else total.astype(element)
        return {self._op.result: total}

    def _combine(self, total: Value, part: Value) -> Value:
        if self._kind == "sum" and is_float(self._element):
            return apply("arith.addf", total, part, fastmath=contract())
        methods = {"sum": "__add__", "prod": "__mul__", "max": "maximum", "min": "minimum"}
        return getattr(total, methods[self._kind])(part)


class _Moments(Combiner):
    """Of terms, or of the partial moments of a split."""

    neutral, counts_terms = 0, True

    def __init__(self, ops: Sequence[ir.OpView], has_one_count: bool) -> None:
        self._ops, self.source, self._shares_count = ops, ops[0].operands[0], has_one_count
        self._takes_moments = len(ops[0].operands) == len(rock.MOMENTS)

    def start(self, width: int) -> list[Value]:
        zero = constant(0, "f32", width)
        return [zero[0] if self._shares_count else zero, zero, zero, zero]

    def add(self, state: State, terms: Terms) -> State:
        earlier, tensors = Moments(*state), terms.tensors
        values, *partial = (
            terms.read(operand, 0).astype("f32") for operand in self._ops[0].operands
        )
        if not partial:
            partial = [where(tensors.mask(terms.outside), values.like(1), 0)]
        pivots, counts, *rest = (whole.split(earlier.pivot.width) for whole in (values, *partial))
        counts = [count[: earlier.count.width] for count in counts]
        if not self._takes_moments:
            return ShiftedSums(*state).added(pivots, counts).state
        return functools.reduce(Moments.merged, map(Moments, counts, pivots, *rest), earlier).state

    def of_terms(self, terms: Sequence[Value], count: Callable[[int], Value]) -> State:
        counts = list(map(count, range(len(terms))))
        return ShiftedSums(*self.start(terms[0].width)).added(terms, counts).moments.state

    def mergeable(self, state: State) -> State:
        return state if self._takes_moments else ShiftedSums(*state).moments.state

    def merge(self, first: State, second: State) -> State:
        return Moments(*first).merged(Moments(*second)).state

    def results(self, state: State) -> dict[ir.Value, Value]:
        moments = Moments(*state).finished()
        return {op.result: getattr(moments, attributes.get(op, "kind")) for op in self._ops}


def shares_count(op: ir.OpView, results: Coordinates, thread_tile: ThreadTile) -> bool:
    """Whether all of a thread's results have the same terms, so that one division serves them."""
    if len(op.operands) == 1:
        return True
    base, view = rock.split_view(op.operands[1])
    terms = access.axes(shape_of(op.operands[1])[len(results) :])
    _, guards = access.locate(view, results + terms, ())
    alike = all(guard.variables.isdisjoint(thread_tile.variables) for guard in guards)
    return alike and rock.producer(base) == "arith.constant"
