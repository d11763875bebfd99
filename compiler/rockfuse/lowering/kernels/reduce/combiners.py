"""Each kind of reduction, as a partial result that takes more terms and merges with another."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlir import ir

from rockfuse.graph.pointwise import neutral
from rockfuse.lowering.analysis.access import Guards
from rockfuse.lowering.emit.tensors import Tensors, contract
from rockfuse.lowering.emit.tiles.reduction import State
from rockfuse.lowering.emit.values import Value, apply, constant
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of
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
    @abstractmethod
    def start(self, width: int) -> list[Value]:
        """The state of so many results, before any term."""

    @abstractmethod
    def add(self, state: State, terms: Terms) -> State: ...

    @abstractmethod
    def merge(self, first: State, second: State) -> State: ...

    @abstractmethod
    def results(self, state: State) -> dict[ir.Value, Value]: ...


def combiners_of(reductions: Sequence[ir.OpView]) -> list[Combiner]:
    return [_Total(op) for op in reductions]


class _Total(Combiner):
    """A sum, a product, a maximum or a minimum."""

    def __init__(self, op: ir.OpView) -> None:
        self._op, self._source, self._kind = op, op.operands[0], attributes.get(op, "kind")
        self._neutral = neutral(self._kind, BY_MLIR_NAME[element_of(op.result)])
        self._element = accumulator_of(element_of(op.result))
        selects = rock.producer(rock.split_view(self._source)[0]) == "arith.select"
        self._sparse = selects and attributes.get(op, "sparse")

    def start(self, width: int) -> list[Value]:
        return [constant(self._neutral, self._element, width)]

    def add(self, state: State, terms: Terms) -> State:
        (total,), tensors = state, terms.tensors

        def added(terms: Terms) -> Value:
            values = terms.read(self._source, self._neutral).astype(self._element)
            return functools.reduce(self._combine, values.split(total.width), total)

        if not self._sparse:
            return [added(terms)]
        needed = tensors.any_chosen(self._source, terms.at, terms.outside + terms.unused)
        # What is read in the branch must not be remembered outside it.
        scoped = replace(
            terms, tensors=Tensors(tensors.kernel, tensors.buffers, tensors.thread_tile)
        )
        return [tensors.kernel.choose(needed, lambda: added(scoped), total)]

    def merge(self, first: State, second: State) -> State:
        return [self._combine(first[0], second[0])]

    def results(self, state: State) -> dict[ir.Value, Value]:
        return {self._op.result: state[0]}

    def _combine(self, total: Value, part: Value) -> Value:
        if self._kind == "sum" and is_float(self._element):
            return apply("arith.addf", total, part, fastmath=contract())
        methods = {"sum": "__add__", "prod": "__mul__", "max": "maximum", "min": "minimum"}
        return getattr(total, methods[self._kind])(part)
