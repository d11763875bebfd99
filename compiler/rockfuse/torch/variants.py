"""The programs of one segment. As a rule there is one, in which every symbol is a `Dim`.

Another is built for a call that passes a bound or fails a condition, and for each value of a symbol
that some op needs as a number.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import fx

from rockfuse.build.compilation import Source
from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Network
from rockfuse.graph.ports import requirement_of, untold
from rockfuse.torch import conversion, fakes, sharing
from rockfuse.torch.bounds import Bounds, Range
from rockfuse.torch.placement import Group
from rockfuse.torch.runner import Runner, Settings, requirements_of
from rockfuse.torch.symbols import Term, Translation, evaluator
from rockfuse_dialects.sizes import Size
from rockfuse_runtime import Error, Program, binding
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.sizes import Requirement, Sizes

# The value of each of a schedule's symbols in one call.
Numbers = tuple[int, ...]
# It has the tensor of each frozen input.
Weights = Mapping[fx.Node, Any]
T = TypeVar("T")


class Refusal(Error):
    """A node that cannot be converted at these sizes."""

    def __init__(self, node: fx.Node, error: Error) -> None:
        super().__init__(f"{node.target} ({error})")
        self.node = node


@dataclass(eq=False)
class Variant:
    """It takes the segment's tensors, the random state if it draws, and then its `scalars`."""

    # The value of each symbol that is not open, by its place in the `Numbers`.
    fixed: Mapping[int, int]
    # The open sizes in the order of their names, and what gives their values in a call.
    ranges: Mapping[Term, Range]
    evaluate: Callable[..., Numbers]
    scalars: Callable[..., tuple[Any, ...]]
    requirements: Sequence[Requirement]
    runner: Runner = field(init=False)

    def sizes(self, numbers: Numbers) -> Sizes:
        values = zip(self.evaluate(*numbers), self.ranges.values(), strict=True)
        return {_name(at): value + span.shift for at, (value, span) in enumerate(values)}

    def outlier(self, numbers: Numbers) -> tuple[Term, int] | None:
        values = zip(self.ranges.items(), self.evaluate(*numbers), strict=True)
        return next(((term, value) for (term, span), value in values if value not in span), None)

    def unmet(self, numbers: Numbers) -> Requirement | None:
        sizes = self.sizes(numbers)
        for requirement in self.requirements:
            try:
                requirement.check(sizes)
            except Error:
                return requirement
        return None


class Variants:
    def __init__(
        self,
        group: Group,
        outputs: Sequence[fx.Node],
        symbols: Sequence[Term],
        settings: Settings,
        bounds: Bounds,
        frozen: Collection[fx.Node],
    ) -> None:
        self._nodes, self._outputs, self._place = group.nodes, outputs, group.place
        self._symbols, self._settings, self._bounds = symbols, settings, bounds
        operands = list(filter(fakes.tensors_of, group.operands))
        self.inputs = [node for node in operands if node not in frozen]
        self._frozen = [node for node in operands if node in frozen]
        self.draws = any(map(conversion.draws, self._nodes))
        self._used = sorted(set().union(*map(fakes.symbols_of, self._nodes)), key=symbols.index)
        self._built: list[Variant] = []
        self._ranges: dict[Term, Range] = {}
        # The symbols that cannot stay open, and why.
        self._pinned: dict[Term, str] = {}

    def find(self, numbers: Numbers) -> Variant | None:
        for variant in self._candidates(numbers):
            if not variant.outlier(numbers) and not variant.unmet(numbers):
                return variant
        return None

    def build(self, numbers: Numbers, weights: Weights) -> Variant:
        def load(source: Source) -> tuple[Program, Runner]:
            runner = Runner(source, self._place, self._settings)
            return runner.program, runner

        outgrown = self._explain(numbers)
        variant, runner = self._compile(numbers, weights, load)
        variant.runner = runner
        if outgrown is not None and outgrown.fixed == variant.fixed:
            self._built.remove(outgrown)
        self._built.append(variant)
        return variant

    def preview(self, numbers: Numbers, weights: Weights) -> tuple[Program, int]:
        """The program for a first call, and that call's workspace. Nothing is loaded."""
        options = self._settings.options(self._settings.device_for(self._place))

        def make(source: Source) -> tuple[Program, Program]:
            program = sharing.program_for(source, options, None)
            return program, program

        variant, program = self._compile(numbers, weights, make)
        return program, program.arena(variant.sizes(numbers))[1]

    def _compile(
        self, numbers: Numbers, weights: Weights, make: Callable[[Source], tuple[Program, T]]
    ) -> tuple[Variant, T]:
        values = dict(zip(self._symbols, numbers, strict=True))
        variant, source = self._open_graph(values, weights)
        if unmet := variant.unmet(numbers):
            self._explain_condition(unmet)
            variant, source = self._graph(values, weights, self._used)
        try:
            program, made = make(source)
        except Error as error:  # a cause other than the open sizes shows again
            if not variant.ranges:
                raise
            self._pinned = dict.fromkeys(self._used, str(error))
            return self._compile(numbers, weights, make)
        variant.requirements = requirements_of(program)
        if unmet := variant.unmet(numbers):  # a limit of some kernel
            self._explain_condition(unmet)
            variant, source = self._graph(values, weights, self._used)
            _, made = make(source)
        return variant, made

    def _candidates(self, numbers: Numbers) -> Iterator[Variant]:
        values = dict(enumerate(numbers)).items()
        return (variant for variant in self._built if variant.fixed.items() <= values)

    def _explain(self, numbers: Numbers) -> Variant | None:
        """Says why no program serves the call. Gives the one whose bound it passes, if any."""
        bounds = self._bounds
        for variant in self._candidates(numbers):
            if outlier := variant.outlier(numbers):
                (term, value), span = outlier, variant.ranges[outlier[0]]
                taken = f"its program takes {span.low} to {span.high}"
                bounds.say_once(term, f"{bounds.name_of(term)} is {value}, and {taken}")
                return variant
            if unmet := variant.unmet(numbers):
                self._explain_condition(unmet)
                return None
        for symbol, reason in self._pinned.items():
            at = self._symbols.index(symbol)
            if any(old.fixed.get(at, numbers[at]) != numbers[at] for old in self._built):
                bounds.say_once(symbol, f"for each value of {bounds.name_of(symbol)}: {reason}")
        return None

    def _explain_condition(self, unmet: Requirement) -> None:
        self._bounds.say_once(unmet.reason, f"for each size at which this fails: {unmet.reason}")

    def _open_graph(self, values: Mapping[Term, int], weights: Weights) -> tuple[Variant, Source]:
        """Pins no more symbols than the ops refuse."""
        while True:
            try:
                return self._graph(values, weights, list(self._pinned))
            except Refusal as refusal:
                own = fakes.symbols_of(refusal.node)
                loose = [symbol for symbol in self._used if symbol not in self._pinned]
                suspects = [symbol for symbol in loose if symbol in own] or loose
                if not suspects:
                    raise
                needed = self._needed_by(refusal.node, values, suspects)
                self._pinned |= dict.fromkeys(needed or suspects, str(refusal))

    def _needed_by(
        self, node: fx.Node, values: Mapping[Term, int], suspects: list[Term]
    ) -> list[Term]:
        needed = suspects
        for suspect in suspects:
            others = [symbol for symbol in needed if symbol != suspect]
            if self._converts(node, values, [*self._pinned, *others]):
                needed = others
        return needed

    def _converts(self, node: fx.Node, values: Mapping[Term, int], fixed: Sequence[Term]) -> bool:
        sizes, _ = self._translation(values, fixed)
        try:
            conversion.convert_alone(node, sizes)
        except Error:
            return False
        return True

    def _translation(
        self, values: Mapping[Term, int], fixed: Sequence[Term]
    ) -> tuple[Translation, dict[Term, Range]]:
        """The ranges fill up as sizes come up, which names them alike in every trace."""
        ranges: dict[Term, Range] = {}

        def open_size(term: Term) -> Size:
            (value,) = evaluator(self._symbols, [term])(*values.values())
            span = self._ranges[term] = self._bounds.range_of(term, value, self._ranges.get(term))
            ranges[term] = span
            # An empty first call says nothing about which tiles suit the others.
            usual = value or min(fakes.USUAL_COUNT, span.high) // span.step * span.step
            return span.size(_name(len(ranges) - 1), usual)

        numbers = {symbol: values[symbol] for symbol in fixed}
        return Translation(Graph(), numbers, open_size), ranges

    def _graph(
        self, values: Mapping[Term, int], weights: Weights, fixed: Sequence[Term]
    ) -> tuple[Variant, Source]:
        sizes, ranges = self._translation(values, fixed)
        graph = sizes.graph
        tensors: dict[fx.Node, Any] = {
            node: graph.constant(_on_host(weights[node])) for node in self._frozen
        }
        try:
            for number, node in enumerate(self.inputs):
                shape, dtype = sizes.shape(node.meta["val"]), node.meta["val"].dtype
                tensors[node] = graph.input(f"input {number}", shape, dtype, _layout(node))
            if self.draws:
                graph.random_state = graph.input("random state", (), "int64")
            for node in self._nodes:
                tensors[node] = conversion.convert(node, tensors, sizes)
        except Error as error:
            raise Refusal(node, error) from None
        for number, node in enumerate(self._outputs):
            graph.output(f"output {number}", tensors[node], _layout(node))

        # An empty input carries each size that no tensor shows.
        shown = [size for node in self.inputs for size in tensors[node].shape]
        for number, (term, span) in enumerate(ranges.items()):
            if span.low != span.high and untold(shown, [_name(number)]):
                graph.input(_name(number), (sizes.size(term) + span.shift, 0))
        source = Source.of(graph, self._settings.solver)
        assert isinstance(source.code, Network)
        return Variant(
            {self._symbols.index(symbol): values[symbol] for symbol in fixed},
            ranges,
            evaluator(self._symbols, ranges),
            evaluator(self._symbols, (traced for traced, _ in sizes.scalars.values())),
            list(map(requirement_of, source.code.conditions)),
        ), source


def _name(number: int) -> str:
    return f"s{number}"


def _on_host(weight: torch.Tensor) -> Array:
    return binding.on_host("a weight", weight.detach().cpu().resolve_neg().contiguous())


def _layout(node: fx.Node) -> Layout:
    """The order of PyTorch's strides."""
    fake: torch.Tensor = node.meta["val"]
    strides = fakes.hints(fake.stride())
    return Layout(tuple(sorted(range(fake.ndim), key=lambda axis: -strides[axis])))
