"""Index expressions and control flow, as thread-level code."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from rockfuse.lowering.emit.scalars import Scalars, integer_type
from rockfuse.lowering.emit.values import Value, apply, constant, where
from rockfuse_dialects import index
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.expressions import constant_part
from rockfuse_dialects.index import Atom, Clamp, Index, Lookup, Quotient, Remainder, Variable, Xor
from rockfuse_dialects.sizes import Size, at_typical, highest, is_open, lowest, maximum


@dataclass(frozen=True, order=True)
class Variation:
    """Where a value changes: in how deep a loop, and whether from lane to lane."""

    depth: int = 0
    per_lane: bool = False


@dataclass
class Loop:
    """Set `carried` to the next iteration's values. After the loop, it holds the results."""

    step: Index
    carried: Sequence[Value]


class Builder:
    """Each index is computed once, in the innermost block that was open when it was first asked.

    A kernel that sets `narrows` computes every open index but an offset in 32 bits. Where the
    bounds do not prove that right, `narrowed` lists the sizes that each call must keep under 2**31.
    """

    def __init__(self, entry: ir.Block) -> None:
        self.scalars, self.narrows = Scalars(entry), False
        self._narrowed: dict[Size, int] = {}
        self._emitted: ChainMap[object, Value] = ChainMap()
        self._variations: dict[Variable, Variation] = {}
        self._settled: list[frozenset[Index]] = []
        self._names = itertools.count()
        # The depth of the blocks around the outermost loop that is open.
        self._outside_loops = math.inf

    @property
    def narrowed(self) -> list[Size]:
        return [varying + fixed for varying, fixed in self._narrowed.items()]

    def bind(self, unknown: Index, value: Value, *, per_lane: bool = False) -> Index:
        """Gives the variable in `unknown` its run-time value."""
        for variable in unknown.variables:
            self._emitted[variable] = value
            self._variations[variable] = Variation(len(self._emitted.maps) - 1, per_lane)
        return unknown

    def as_index(self, value: Value, extent: Size, *, per_lane: bool = False) -> Index:
        """A run-time integer in `range(extent)`, for use in index expressions."""
        return self.bind(index.variable(f"v{next(self._names)}", extent), value, per_lane=per_lane)

    def uniform(self, expression: Index, *, in_loops: bool) -> frozenset[Variable]:
        """Its variables that a whole wave shares, with or without those that loops change."""
        return frozenset(
            variable
            for variable in expression.variables
            if not self._variations[variable].per_lane
            and (in_loops or self._variations[variable].depth <= self._outside_loops)
        )

    def variation(self, atom: Atom | Index) -> Variation:
        found = [self._variations[variable] for variable in atom.variables] or [Variation()]
        return Variation(max(it.depth for it in found), any(it.per_lane for it in found))

    def emit(self, expression: Index, element: str | None = None) -> Value:
        """Computes an index in 32 bits where its range proves that it fits.

        Terms are added from the least to the most variable, so that LLVM hoists the first out of
        loops and keeps uniform ones in scalar registers. The constant comes last, for an
        instruction's immediate field.
        """
        element = element or self._type_of(expression)
        if (expression, element) not in self._emitted:
            self._emitted[expression, element] = self._sum(expression, element)
        return self._emitted[expression, element]

    def test(self, guards: Sequence[Index]) -> Value | None:
        """Whether every guard is non-negative; None if that is certain."""
        pending = sorted({guard for guard in guards if guard.low < 0}, key=self._guard_order)
        key, tests = tuple(pending), []
        if not pending or key in self._emitted:
            return self._emitted.get(key)
        for group in self._settled:
            if group in self._emitted and group <= set(pending):
                tests.append(self._emitted[group])
                pending = [guard for guard in pending if guard not in group]
        while pending:
            guard = pending.pop(0)
            # Both ends of a range take one unsigned comparison.
            other = next((it for it in pending if not (it + guard).terms), None)
            if other is None or (guard + other).high < 0:
                tests.append(self._holds(guard))
                continue
            pending.remove(other)
            rising = max(guard, other, key=lambda it: sum(map(at_typical, it.terms.values())))
            tests.append(self.is_below(rising, (guard + other).constant + 1))
        self._emitted[key] = functools.reduce(operator.and_, tests)
        return self._emitted[key]

    def settle(self, guards: Sequence[Index], outcome: Value) -> None:
        """Gives `test` the outcome of these guards together, which was found in a cheaper way."""
        if guards:
            self._settled.append(frozenset(guards))
            self._emitted[self._settled[-1]] = outcome

    def is_below(self, position: Index, extent: Size) -> Value:
        """Whether it lies in `range(extent)`."""
        limit = index.constant(maximum(extent, 0))
        element = max(self._type_of(position), self._type_of(limit))
        return self.emit(position, element).less_unsigned(self.emit(limit, element))

    @contextmanager
    def loop(self, count: Index | Size, carried: Sequence[Value] = ()) -> Iterator[Loop]:
        count = count if isinstance(count, Index) else index.constant(count)
        if not count.terms and count.constant == 1:
            yield Loop(index.ZERO, list(carried))
            return
        end = self.emit(count)
        op = scf.ForOp(end.like(0).raw, end.raw, end.like(1).raw, [it.raw for it in carried])
        around, most = self._outside_loops, index.ends(count)[1]
        self._outside_loops = min(around, len(self._emitted.maps) - 1)
        with self._scope(op.body):
            step = self.as_index(Value.of(op.induction_variable), most if count.high > 1 else 1)
            loop = Loop(step, _like(carried, op.inner_iter_args))
            yield loop
            scf.yield_([value.raw for value in loop.carried])
        self._outside_loops = around
        loop.carried = _like(carried, op.results)

    def repeat(
        self,
        start: Sequence[Value],
        goes_on: Callable[..., Value],
        step: Callable[..., Sequence[Value]],
    ) -> list[Value]:
        """A `while` loop. Both functions take the carried values, and the last ones are given."""
        types = [value.raw.type for value in start]
        op = scf.WhileOp(types, [value.raw for value in start])
        around = self._outside_loops
        self._outside_loops = min(around, len(self._emitted.maps) - 1)
        with self._scope(test := op.before.blocks.append(*types)):
            scf.condition(goes_on(*map(Value.of, test.arguments)).raw, list(test.arguments))
        with self._scope(body := op.after.blocks.append(*types)):
            scf.yield_([value.raw for value in step(*map(Value.of, body.arguments))])
        self._outside_loops = around
        return [Value.of(raw) for raw in op.results]

    @contextmanager
    def when(self, condition: Value | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        with self._scope(scf.IfOp(condition.raw).then_block):
            yield
            scf.yield_([])

    def branch(
        self, condition: Value, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        op = scf.IfOp(condition.raw, has_else=True)
        for block, emit in ((op.then_block, then), (op.else_block, otherwise)):
            with self._scope(block):
                emit()
                scf.yield_([])

    def choose(self, condition: Value, compute: Callable[[], Value], otherwise: Value) -> Value:
        """Unlike `where`, this skips the computation where the condition fails."""
        return self.choose_all(condition, lambda: [compute()], [otherwise])[0]

    def choose_all(
        self, condition: Value, compute: Callable[[], Sequence[Value]], otherwise: Sequence[Value]
    ) -> list[Value]:
        op = scf.IfOp(condition.raw, [value.raw.type for value in otherwise], has_else=True)
        with self._scope(op.then_block):
            scf.yield_([value.raw for value in compute()])
        with self._scope(op.else_block):
            scf.yield_([value.raw for value in otherwise])
        return [Value.of(raw) for raw in op.results]

    @contextmanager
    def _scope(self, block: ir.Block) -> Iterator[None]:
        self._emitted = self._emitted.new_child()
        with ir.InsertionPoint(block):
            yield
        self._emitted = self._emitted.parents

    def _holds(self, guard: Index) -> Value:
        """Open guards that differ in a number share their sum. LLVM does that for fixed ones."""
        number = constant_part(guard.constant) if guard.is_open else 0
        element = max(self._type_of(guard - number), integer_type(number, number))
        return self.emit(guard - number, element) >= -number

    def _guard_order(self, guard: Index) -> tuple[Variation, str]:
        return self.variation(guard), guard.key

    def _sum(self, expression: Index, element: str) -> Value:
        if not expression.terms:
            return self.scalars.size(expression.constant, element)
        if number := constant_part(expression.constant):
            return self.emit(expression - number, element) + number
        last = max(map(self.variation, expression.terms))
        top, rest = expression.partition(lambda atom, _: self.variation(atom) == last)
        if rest != index.ZERO:
            return self.emit(rest, element) + self.emit(top, element)
        terms = []
        for atom, weight in top.terms.items():
            value = self._atom(atom).astype(element)
            terms.append(value if weight == 1 else value * self.scalars.size(weight, element))
        return functools.reduce(operator.add, terms)

    def _type_of(self, expression: Index) -> str:
        element = integer_type(expression.low, expression.high)
        if element == "i32" or not expression.is_open:
            return element
        least, most = index.ends(expression)
        too_wide = [end for end in (-least, most) if integer_type(0, highest(end)) != "i32"]
        if too_wide and not (self.narrows and all(map(is_open, too_wide))):
            return element
        for end in too_wide:
            varying = end - (fixed := constant_part(end))
            self._narrowed[varying] = max(fixed, self._narrowed.get(varying, fixed))
        return "i32"

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._emitted:
            self._emitted[atom] = self._compute(atom)
        return self._emitted[atom]

    def _compute(self, atom: Atom) -> Value:
        match atom:
            case Quotient(operand=operand, divisor=int(divisor)) if not operand.is_open:
                lift = max(-(operand.low // divisor), 0)  # unsigned division is the cheaper one
                quotient = self.emit(operand + lift * divisor).divide_unsigned(divisor)
                return quotient - lift if lift else quotient
            case Quotient(operand=operand, divisor=divisor):
                return self._floor_divide(operand, divisor)
            case Remainder(operand=operand, divisor=divisor):
                # It is under the divisor, and under a dividend that is not negative.
                element = integer_type(0, atom.high)
                element = min(element, self._type_of(operand)) if operand.low >= 0 else element
                value = self.emit(operand, element)
                if isinstance(divisor, int) and divisor.bit_count() == 1:
                    return value & (divisor - 1)
                quotient = self.emit(operand // divisor, element)
                return value - quotient * self.scalars.size(divisor, element)
            case Xor():
                return self.emit(atom.left, "i32") ^ self.emit(atom.right, "i32")
            case Clamp(operand=operand):
                element = max(self._type_of(operand), self._type_of(index.constant(atom.last)))
                value, last = self.emit(operand, element), self.scalars.size(atom.last, element)
                return apply("arith.maxsi", apply("arith.minsi", value, last), value.like(0))
            case Lookup():
                return self._look_up(atom)
        raise AssertionError(f"{atom} has no value here")

    def _floor_divide(self, operand: Index, divisor: Size) -> Value:
        """For a negative x, `x // d` is `~(~x // d)`."""
        value = self.emit(operand)
        if isinstance(divisor, int):
            if divisor >= 1 << 31:
                value = value.astype("i64")
            if divisor.bit_count() == 1:
                return value >> divisor.bit_length() - 1
        sign = None
        if operand.low < 0 and lowest(index.ends(operand)[0]) < 0:
            sign = value >> 8 * element_bytes(value.element) - 1
            value ^= sign
        if isinstance(divisor, int):
            quotient = value.divide_unsigned(divisor)
        else:
            quotient = self.scalars.divide(value, divisor)
        return quotient if sign is None else quotient ^ sign

    def _look_up(self, atom: Lookup) -> Value:
        """Packs the table into 64-bit literals, so that it needs no memory."""
        bits = 1 << ((atom.high - atom.low).bit_length() - 1).bit_length()
        entries, per_word = [entry - atom.low for entry in atom.table], 64 // bits
        words = [
            sum(entry << (bits * place) for place, entry in enumerate(entries[start:][:per_word]))
            for start in range(0, len(entries), per_word)
        ]
        word = constant(words[0], "i64")
        for number, literal in enumerate(words[1:], 1):
            word = where(self.emit(atom.operand) >= number * per_word, literal, word)
        shifted = word.shift_right_unsigned(self.emit(atom.operand % per_word * bits, "i64"))
        return (shifted & ((1 << bits) - 1)).astype(integer_type(atom.low, atom.high)) + atom.low


def _like(models: Sequence[Value], raws: Sequence[ir.Value]) -> list[Value]:
    """A register's type does not tell an 8-bit float from a byte."""
    return [Value(raw, model.element, model.width) for model, raw in zip(models, raws, strict=True)]
