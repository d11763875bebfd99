"""What flows through an ONNX graph: tensors, and arrays that are known at import."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Node as GraphNode
from rockfuse.graph.nodes import ancestors
from rockfuse.graph.numpy_views import concrete
from rockfuse.graph.primitives import as_element
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Shape, Size, Symbol
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import Array, DType


class NeedsValueError(Error):
    """An op needs at import what these inputs of the model give only when it runs."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


@dataclass(frozen=True)
class Known:
    """`array` holds with each symbol at its bound, and each of `tripled` with one at thrice that.

    So shape arithmetic runs on plain numbers, and a result that follows a symbol shows it.
    """

    array: Array
    tripled: Mapping[Symbol, Array]

    @staticmethod
    def of_sizes(sizes: Shape) -> Known:
        symbols = {Symbol(it.name, it.max) for it in sizes if isinstance(it, Symbol)}
        bounds = {it.name: it.max for it in symbols}
        tripled = {it: np.array(concrete(sizes, bounds | {it.name: 3 * it.max})) for it in symbols}
        return Known(np.array(concrete(sizes, bounds), np.int64), tripled)

    def sizes(self) -> list[Size]:
        found: list[Size] = self.array.ravel().tolist()
        for symbol, other in self.tripled.items():
            for place, (usual, more) in enumerate(zip(self.array.flat, other.flat, strict=True)):
                if more != usual:
                    if (
                        more != 3 * usual
                        or usual % symbol.max
                        or usual < 0
                        or found[place] != usual
                    ):
                        raise Error(
                            f"a size is no multiple of {symbol}; give the input a fixed shape"
                        )
                    found[place] = symbol * int(usual // symbol.max)
        return found


Value = Tensor | Known


class Node:
    """One ONNX node. `node[i]` is an input as a tensor, and None where it is left out."""

    def __init__(
        self, proto: onnx.NodeProto, opset: int, inputs: Sequence[Value | None], graph: Graph
    ) -> None:
        self.proto, self.opset, self.inputs, self.graph = proto, opset, inputs, graph
        self._attributes = {
            it.name: _plain(helper.get_attribute_value(it)) for it in proto.attribute
        }

    def get(self, name: str, default: Any = None) -> Any:
        return self._attributes.get(name, default)

    def __getitem__(self, number: int) -> Any:
        value = self.inputs[number] if number < len(self.inputs) else None
        return None if value is None else as_tensor(value, self.graph)

    @property
    def tensors(self) -> list[Tensor]:
        return [self[number] for number in range(len(self.inputs))]

    def known(self, number: int) -> Known | None:
        value = self.inputs[number] if number < len(self.inputs) else None
        if isinstance(value, Tensor):
            nodes = (self.graph.nodes[it] for it in ancestors(self.graph.nodes, [value.position]))
            names = [it.settings["name"] for it in nodes if it.kind == "input"]
            raise NeedsValueError(
                f"{self.proto.input[number]!r} must be known at import, but depends on data", names
            )
        return value

    def numbers(self, number: int, attribute: str = "", default: Any = None) -> Any:
        """A list that later opsets take as an input, and earlier ones as an attribute."""
        known = self.known(number)
        return self.get(attribute, default) if known is None else known.sizes()

    def full(self, shape: Sequence[Size], number: float, dtype: DType) -> Tensor:
        return self.graph.add(
            GraphNode("splat", (), tuple(shape), dtype, {"number": as_element(number, dtype)})
        )

    def wants(self, number: int) -> bool:
        return bool("".join(self.proto.output[number : number + 1]))


Converter = Callable[[Node], Tensor | Known | Sequence[Tensor]]


def as_tensor(value: Value, graph: Graph) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if any(not np.array_equal(value.array, other) for other in value.tripled.values()):
        raise Error("an open size is used as data; give the input a fixed shape")
    return graph.constant(value.array)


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
