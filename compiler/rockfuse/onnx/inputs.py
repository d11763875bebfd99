"""The shapes of a model's inputs: which sizes are open, and which of those are the same."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from rockfuse.graph.operation import as_size, is_size
from rockfuse.onnx import axes, fitting
from rockfuse.onnx.axes import OpenAxis, Role
from rockfuse.onnx.reading import Step
from rockfuse_dialects.sizes import Condition, Expression, Shape, Size, Symbol, symbols_in
from rockfuse_runtime import Error
from rockfuse_runtime.errors import unknown

# What tools write for a size that has no name.
_NO_NAME = ("?", "-1", "None")
_MULTIPLE = re.compile(r"([1-9]\d*) *\* *([^\W\d]\w*)")
_PAST = re.compile("past|cache", re.IGNORECASE)
_STEPS = re.compile("seq|step|time|len|frame|token", re.IGNORECASE)
_SAMPLES = re.compile("sample|audio|wav", re.IGNORECASE)
_PIXELS = re.compile("height|width|^[hw]$", re.IGNORECASE)
_BATCH = re.compile("batch", re.IGNORECASE)
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)

Given = Size | OpenAxis


@dataclass(frozen=True, eq=False)
class _Axis:
    """`declared` is the file's size or name. `given` is the caller's, if any."""

    info: onnx.ValueInfoProto
    number: int
    rank: int
    declared: int | str
    given: Given | None

    @property
    def name(self) -> str:
        """That of its symbol in the file, or nothing."""
        if isinstance(self.declared, int) or self.declared in _NO_NAME:
            return ""
        return multiple[2] if (multiple := self._multiple) else self.declared

    @property
    def factor(self) -> int:
        return int(multiple[1]) if (multiple := self._multiple) else 1

    @property
    def _multiple(self) -> re.Match[str] | None:
        """No other formula in a name is trusted: "past + 1" is often any length."""
        return None if self.given is not None else _MULTIPLE.fullmatch(str(self.declared))

    @property
    def is_real(self) -> bool:
        return self.info.type.tensor_type.elem_type not in _INTEGERS


@dataclass(frozen=True)
class InputShapes:
    """`own` are the open sizes that are no `Dim` of the caller's, and `unnamed` are among them."""

    shapes: Mapping[str, Shape]
    own: Sequence[Symbol]
    unnamed: Sequence[Symbol]
    # The names of those whose typical value the caller chose.
    settled: frozenset[str]

    @staticmethod
    def of(
        inputs: Sequence[onnx.ValueInfoProto],
        given: Mapping[str, Sequence[Size | str]],
        steps: Sequence[Step],
    ) -> InputShapes:
        found = [axis for info in inputs for axis in _axes(info, given.get(info.name))]
        names = [info.name for info in inputs]
        found = _shared(found, {name: given[name] for name in given if name not in names}, names)
        opened = [axis for axis in found if not isinstance(axis.given, int | Expression)]
        dims = symbols_in(axis.given for axis in found if isinstance(axis.given, Expression))
        groups: defaultdict[object, list[_Axis]] = defaultdict(list)
        for axis in opened:
            groups[(axis.name, axis.given or OpenAxis()) if axis.name else axis].append(axis)

        sizes: dict[_Axis, Any] = {axis: axis.given for axis in found}
        roles, taken = _roles(opened, steps), {symbol.name for symbol in dims}
        own, unnamed, settled = [], [], set()
        # The file's names go first, so that no unnamed size takes one.
        for group in sorted(groups.values(), key=lambda group: not group[0].name):
            role = min((roles[axis] for axis in group), key=lambda role: (role.least, -role.bound))
            first = group[0]
            wish = first.given if isinstance(first.given, OpenAxis) else OpenAxis()
            name = _free(first.name or role.name, taken)
            if len(groups) == 1 and not dims and wish.max and wish == OpenAxis(max=wish.max):
                name = f"up to {wish.max}"  # the first release's name, which scripts may hold
            (symbol,) = symbols_in([wish.dim(name, role)])
            sizes |= {axis: symbol.size * axis.factor for axis in group}
            taken.add(name)
            own.append(symbol)
            if not first.name:
                unnamed.append(symbol)
            if wish.typical is not None:
                settled.add(name)
        shapes = {
            info.name: tuple(sizes[axis] for axis in found if axis.info is info) for info in inputs
        }
        return InputShapes(shapes, own, unnamed, frozenset(settled))

    def fitted(self, conditions: Sequence[Condition]) -> InputShapes:
        """With the sizes that the model leaves possible, and typical ones at which it can run."""
        shapes = self
        while tied := next(shapes._ties(conditions), None):
            conditions = [fitting.rewritten(condition, tied) for condition in conditions]
            shapes = shapes._with(tied)
        ranges: dict[Symbol, Size] = {
            symbol: fitting.narrowed(symbol, conditions).size for symbol in shapes.own
        }
        conditions = [fitting.rewritten(condition, ranges) for condition in conditions]
        shapes = shapes._with(ranges)
        movable = [symbol for symbol in shapes.own if symbol.name not in self.settled]
        values = fitting.typical_values(movable, conditions)
        return shapes._with(
            {symbol: replace(symbol, typical=values[symbol.name]).size for symbol in movable}
        )

    def _ties(self, conditions: Sequence[Condition]) -> Iterator[dict[Symbol, Size]]:
        """A size that must be a number becomes it, and an unnamed one what it must equal."""
        for first, second in fitting.equalities(conditions):
            if isinstance(second, int):
                if first in self.own and first.min <= second <= first.max:
                    yield {first: second}
                continue
            for symbol in reversed(self.unnamed):
                other = second if symbol == first else first
                is_as_wide = other.min <= symbol.min and symbol.max <= other.max
                if symbol in (first, second) and (other not in self.own or is_as_wide):
                    yield {symbol: other.size}

    def _with(self, replacements: Mapping[Symbol, Size]) -> InputShapes:
        shapes = {
            name: tuple(fitting.substituted(size, replacements) for size in shape)
            for name, shape in self.shapes.items()
        }
        left = symbols_in(size for shape in shapes.values() for size in shape)
        own, unnamed = (
            [new for old in group for new in left if new.name == old.name]
            for group in (self.own, self.unnamed)
        )
        return replace(self, shapes=shapes, own=own, unnamed=unnamed)


def _axes(info: onnx.ValueInfoProto, given: Sequence[Size | str] | None) -> list[_Axis]:
    if not info.type.HasField("tensor_type"):
        raise Error(f"input {info.name!r} is no tensor")
    declared = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in info.type.tensor_type.shape.dim
    ]
    if given is None and not info.type.tensor_type.HasField("shape"):
        raise Error(
            f"input {info.name!r} has no shape in the file: give it with input_shapes, "
            f"or as in --input-shape {info.name}=1x3x224x224"
        )
    sizes: Sequence[Given | None] = [size if isinstance(size, int) else None for size in declared]
    if given is not None:
        sizes = _parsed(info.name, given)
        declared = declared or ["?"] * len(sizes)
        pairs = zip(declared, sizes, strict=False)
        if len(sizes) != len(declared) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise Error(
                f"input {info.name!r} has the shape {declared}, which {list(given)} does not fit"
            )
    return [
        _Axis(info, number, len(sizes), *pair)
        for number, pair in enumerate(zip(declared, sizes, strict=True))
    ]


def _parsed(name: str, given: Sequence[Size | str]) -> list[Given]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    if not is_list or not all(isinstance(size, str) or is_size(size) for size in given):
        raise Error(f"the shape of {name!r} takes integers, rf.Dim and ranges, not {given!r:.60}")
    return [
        OpenAxis.parse(size) if isinstance(size, str) else as_size(name, size) for size in given
    ]


def _shared(
    found: Sequence[_Axis], by_name: Mapping[str, Sequence[Size | str]], inputs: Sequence[str]
) -> list[_Axis]:
    """An axis that the caller leaves alone follows `by_name`, or another with its name."""
    named = [axis for axis in found if axis.name]
    shared: dict[int | str, Given] = {}
    for axis in named:
        is_range = isinstance(axis.given, OpenAxis) and axis.given != OpenAxis()
        if axis.given is not None and (is_range or str(axis.given) == axis.declared):
            shared.setdefault(axis.declared, axis.given)
    for name, given in by_name.items():
        if all(axis.declared != name for axis in named):
            raise unknown("input", name, [*inputs, *sorted({str(axis.declared) for axis in named})])
        if len(sizes := _parsed(name, given)) != 1:
            raise Error(f"{name!r} is one size of the model, and cannot be {list(given)}")
        shared[name] = sizes[0]
    return [
        replace(axis, given=shared.get(axis.declared)) if axis.given in (None, OpenAxis()) else axis
        for axis in found
    ]


def _free(name: str, taken: set[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)


def _roles(opened: Sequence[_Axis], steps: Sequence[Step]) -> dict[_Axis, Role]:
    extended = {
        (step.proto.input[0], attribute.i)
        for step in steps
        if step.proto.op_type == "Concat" and len(step.proto.input) > 1
        for attribute in step.proto.attribute
    }
    roles = {axis: _role(axis, extended) for axis in opened}
    found = set(roles.values())
    for axis, role in roles.items():
        holds_tokens = not axis.is_real and "mask" not in axis.info.name
        if role == axes.BATCH and found != {axes.BATCH}:
            roles[axis] = axes.SMALL_BATCH
        elif role == axes.STEPS and holds_tokens and axes.PAST_STEPS in found:
            roles[axis] = axes.NEW_STEPS
    return roles


def _role(axis: _Axis, extended: set[tuple[str, int]]) -> Role:
    """By its name, or else by its place. `extended` are the axes that a Concat appends to."""
    name, port = str(axis.declared), axis.info.name
    if _BATCH.search(name):
        return axes.BATCH
    is_extended = any((port, axis.number - rank) in extended for rank in (0, axis.rank))
    in_cache = _PAST.search(name) or (axis.number and _PAST.search(port))
    if is_extended or (in_cache and "+" not in name):
        return axes.PAST_STEPS
    if _PIXELS.search(name) and axis.rank != 5:
        return axes.PIXELS
    # A waveform is (batch, samples), or has one or two channels between the two.
    channels = [dim.dim_value for dim in axis.info.type.tensor_type.shape.dim[1:-1]]
    is_signal = channels in ([], [1], [2]) and (axis.rank > 1 or _SAMPLES.search(port))
    if axis.is_real and axis.number == axis.rank - 1 and (is_signal or _SAMPLES.search(name)):
        return axes.SAMPLES
    if _STEPS.search(name):
        return axes.STEPS
    if not axis.number:
        return axes.BATCH
    return {4: axes.PIXELS, 5: axes.VOXELS}.get(axis.rank, axes.STEPS)
