"""What flows through an ONNX graph, and a node as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Node as GraphNode
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.primitives import as_element, expand, splat
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.formulas import Formula, NoFormulaError
from rockfuse.onnx.read_backs import ReadBacks, sources_of
from rockfuse.onnx.refusals import CUT
from rockfuse_dialects.sizes import Expression, Shape, Size
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.errors import unknown


class NeedsValueError(Error):
    """An op needs at import what these inputs of the model give only when it runs."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


@dataclass(frozen=True)
class Known:
    """An array that is known at import."""

    array: Array

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype


@dataclass(frozen=True)
class Sizes:
    """A small array that follows open sizes, such as a shape.

    An element is a number, a size expression, a `Formula`, or None if it has none. With either of
    the last two, `at_run_time` is the whole array as kernels compute it, or why they cannot.
    """

    array: Array
    dtype: DType
    at_run_time: Tensor | Error | None = None

    @property
    def shape(self) -> Shape:
        return self.array.shape


@dataclass(frozen=True)
class Unsigned:
    """A uint8 tensor. Graphs hold it as int32, from 0 to 255."""

    tensor: Tensor
    dtype = dtypes.UINT8

    @property
    def shape(self) -> Shape:
        return self.tensor.shape


Value = Tensor | Unsigned | Known | Sizes


@dataclass(frozen=True)
class Node:
    """One ONNX node. `node[i]` is an input as a tensor, and None where it is left out."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Value | None]
    graph: Graph
    # The names that other nodes read, or that the model gives out.
    used: Collection[str]
    read_backs: ReadBacks

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return {
            attribute.name: _plain(helper.get_attribute_value(attribute))
            for attribute in self.proto.attribute
        }

    def get(self, name: str, default: Any = None) -> Any:
        return self._attributes.get(name, default)

    def choice(self, name: str, *options: str) -> str:
        """An attribute that is one of `options`, and the first of them by default."""
        chosen: str = self.get(name) or options[0]
        if chosen not in options:
            raise unknown(name, chosen, options)
        return chosen

    def value(self, number: int) -> Value | None:
        return self.inputs[number] if number < len(self.inputs) else None

    def __getitem__(self, number: int) -> Any:
        value = self.value(number)
        return None if value is None else as_tensor(value, self.graph)

    @property
    def tensors(self) -> list[Tensor]:
        return [self[number] for number in range(len(self.inputs))]

    def follows_data(self, *numbers: int) -> bool:
        """Whether only a call's data tells some element of these inputs."""
        return any(map(follows_data, map(self.value, numbers)))

    def elements(self, number: int, attribute: str = "") -> list[Size | Tensor]:
        """As `sizes`, but an element that follows data is a scalar tensor."""
        if not self.follows_data(number):
            return list(self.sizes(number, attribute))
        value, scalars = self.inputs[number], self[number].flatten().unbind()
        known = value.array.flat if isinstance(value, Sizes) else scalars
        pairs = zip(known, scalars, strict=True)
        return [own if isinstance(own, int | Expression) else scalar for own, scalar in pairs]

    def sizes(self, number: int, attribute: str = "", default: Any = None) -> Any:
        """A list that later opsets take as an input, and earlier ones as an attribute.

        From here on, each call must meet what the formulas of its open sizes need.
        """
        value = self.value(number)
        if value is None:
            return self.get(attribute, default)
        needed = f"{self.proto.input[number]!r} must be known at import"
        if isinstance(value, Tensor | Unsigned) or self.follows_data(number):
            sources = sources_of(self[number])
            names = [node.settings["name"] for node in sources if node.kind == "input"]
            cause = (
                "depends on data" if sources else "follows an open size, or is too large to fold"
            )
            way_out = f"make it a constant of the model, or {CUT}"
            raise NeedsValueError(f"{needed}, but {cause}: {way_out}", names)
        elements = value.array.ravel().tolist()
        if isinstance(value, Known):
            return elements
        for place, element in enumerate(elements):
            if element is None or (isinstance(element, Formula) and not element.is_whole):
                raise NoFormulaError(
                    f"{needed}, but follows an open size by arithmetic that has no exact formula"
                )
            if isinstance(element, Formula):
                elements[place] = element.above
                for need in element.needs:
                    self.graph.require(need)
        return elements

    def numbers(self, number: int, attribute: str = "", default: Any = None) -> Any:
        """Such a list, of plain numbers."""
        found = self.sizes(number, attribute, default)
        if isinstance(self.value(number), Sizes) and is_open(np.array(found, object)).any():
            raise NoFormulaError(f"{self.proto.input[number]!r} is {found}, and must be fixed")
        return found

    def full(self, shape: Sequence[Size], number: float, dtype: DType) -> Tensor:
        settings = {"number": as_element(number, dtype)}
        return self.graph.add(GraphNode("splat", (), tuple(shape), held_as(dtype), settings))

    def wants(self, number: int) -> bool:
        return number < len(self.proto.output) and self.proto.output[number] in self.used


Converter = Callable[[Node], Value | Sequence[Tensor | Unsigned]]


def follows_data(value: Value | None) -> bool:
    if isinstance(value, Sizes):
        return any(it is None for it in value.array.flat) and (
            isinstance(value.at_run_time, Tensor) and follows_data(value.at_run_time)
        )
    tensor = value.tensor if isinstance(value, Unsigned) else value
    return isinstance(tensor, Tensor) and bool(sources_of(tensor))


def of_elements(elements: Array, dtype: DType) -> Known | Sizes:
    """From an array of numbers and size expressions."""
    return Sizes(elements, dtype) if is_open(elements).any() else Known(elements.astype(dtype))


def as_tensor(value: Value, graph: Graph) -> Tensor:
    if isinstance(value, Known):
        return graph.constant(value.array)
    if isinstance(value, Sizes):
        return _computed(value, graph)
    return value.tensor if isinstance(value, Unsigned) else value


def _computed(sizes: Sizes, graph: Graph) -> Tensor:
    if isinstance(sizes.at_run_time, Error):
        raise sizes.at_run_time
    if sizes.at_run_time is not None:
        return sizes.at_run_time
    dtype = held_as(dtypes.as_dtype(sizes.dtype))
    result = graph.constant(np.where(is_open(sizes.array), 0, sizes.array), dtype)
    for size in dict.fromkeys(sizes.array[is_open(sizes.array)]):
        value = splat(result, size, (), dtype)
        places = np.reshape([element == size for element in sizes.array.flat], sizes.array.shape)
        if places.all():
            return expand(value, sizes.shape)
        result = where(graph.constant(places), value, result)
    return result


def is_open(elements: Array) -> Array:
    """Which elements of a `Sizes` are no plain numbers."""
    flags = [
        element is None or isinstance(element, Expression | Formula) for element in elements.flat
    ]
    return np.array(flags, bool).reshape(elements.shape)


def held_as(dtype: DType) -> DType:
    return dtypes.INT32 if dtype == dtypes.UINT8 else dtype


def element_type(code: int) -> DType:
    try:
        return dtypes.as_dtype(helper.tensor_dtype_to_np_dtype(code))
    except (Error, KeyError):
        name = {it: text for text, it in onnx.TensorProto.DataType.items()}.get(code, code)
        raise Error(f"the element type {name} is not supported") from None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
