"""The graph that users build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np

from rockfuse.graph.limits import check_node_count, check_shape
from rockfuse.graph.nodes import Network, Node, Terminal
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Shape, Size, Symbol, bound
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.binding import check_counts
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.layout import Layout


class Dim(Symbol):
    """A leading size, such as the batch, that may be anything from 1 to `max` in each call."""

    def __init__(self, name: str, max: int) -> None:
        _check_name("a Dim", name)
        if not isinstance(max, Integral) or not 1 <= max < 2**31:
            raise Error(f"Dim {name!r}: max must be an integer from 1 to 2**31 - 1, not {max!r}")
        super().__init__(name, int(max))


class Graph:
    """Declare inputs and constants, apply ops to them, and name the results as outputs.

    `seed` starts the random numbers that dropout draws.
    """

    def __init__(self, *, seed: int = 0) -> None:
        if not isinstance(seed, Integral):
            raise Error(f"seed must be an integer, not {seed!r}")
        self.seed: int = int(seed)
        # If set, an int64 scalar from which random numbers are drawn, in place of a parameter.
        self.random_state: Tensor | None = None
        self.nodes: list[Node] = []
        self.weights: dict[str, Array] = {}
        self._inputs: dict[str, Terminal] = {}
        self._outputs: dict[str, Terminal] = {}
        self._parameters: dict[str, Terminal] = {}
        self._updates: dict[str, Terminal] = {}
        self._bounds: dict[str, int] = {}

    def input(
        self,
        name: str,
        shape: Sequence[Size],
        dtype: Any = "float32",
        layout: str | Layout | None = None,
    ) -> Tensor:
        """`shape` is logical (N, C, H, W) whatever the `layout`, such as "nhwc" or "nchw4c".

        A uint8 input gives an int32 tensor.
        """
        _check_name("an input", name, self._inputs)
        node = Node("input", (), _as_shape(name, shape), dtypes.as_dtype(dtype), {"name": name})
        check_shape(node.shape)
        order = _terminal_layout(name, node.shape, layout)
        for size in node.shape:
            if (
                isinstance(size, Symbol)
                and self._bounds.setdefault(size.name, size.max) != size.max
            ):
                raise Error(
                    f"Dim {size.name!r} has max={size.max} here, "
                    f"but max={self._bounds[size.name]} in an earlier input"
                )
        self._inputs[name] = Terminal(name, len(self.nodes), order)
        if node.dtype != dtypes.UINT8:
            return self.add(node)
        settings = {"rounds": False, "unsigned": True}
        return self.add(
            Node("convert", (self.add(node).position,), node.shape, dtypes.INT32, settings)
        )

    def constant(self, array: Any, dtype: Any = None) -> Tensor:
        """A copy of `array` that is compiled into the program. float64 becomes float32."""
        data = as_weights(array, dtype)
        return self.add(Node("constant", (), data.shape, data.dtype, {"name": self._keep(data)}))

    def parameter(self, name: str, array: Any, dtype: Any = None) -> Tensor:
        """State that starts as `array`, and stays on the device from call to call."""
        _check_name("a parameter", name, self._parameters)
        if name == "__metadata__":
            raise Error(
                f"safetensors keeps the name {name!r} for itself: give the parameter another"
            )
        data = as_weights(array, dtype)
        # Convolutions read filters, and write their gradients, with the channels last.
        order = (0, *range(2, data.ndim), 1) if data.ndim > 2 else range(data.ndim)
        self._parameters[name] = Terminal(name, len(self.nodes), Layout(tuple(order)))
        settings = {"name": name, "start": self._keep(data)}
        return self.add(Node("parameter", (), data.shape, data.dtype, settings))

    def update(self, parameter: Tensor, value: Tensor) -> None:
        """`parameter` becomes `value` at the end of each call. Until then, ops read the old one."""
        terminal = self._terminal_of(parameter)
        if not isinstance(value, Tensor) or value.graph is not self:
            raise Error(f"the update of {terminal.name!r} must be a tensor of this graph")
        if (value.shape, value.dtype) != (parameter.shape, parameter.dtype):
            raise Error(f"{terminal.name!r} is {parameter.type}, but its update is {value.type}")
        self._updates[terminal.name] = replace(terminal, node=value.position)

    def updated(self, parameter: Tensor) -> Tensor:
        """What `parameter` will be after a call, by the updates so far."""
        terminal = self._terminal_of(parameter)
        return Tensor(self, self._updates.get(terminal.name, terminal).node)

    def limit(self, counts: Tensor, largest: Size) -> None:
        """Refuses counts outside 0 to `largest`: now if they are constant, or else at each call."""
        name = counts.node.settings.get("name", "")
        if counts.node.kind == "constant":
            check_counts("the lengths", self.weights[name], bound(largest))
        elif counts.node.kind == "input":
            self._inputs[name] = replace(self._inputs[name], largest=largest)

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: Tensor(self, it.node) for name, it in self._parameters.items()}

    def _terminal_of(self, parameter: Tensor) -> Terminal:
        own = isinstance(parameter, Tensor) and parameter.graph is self
        if not own or parameter.node.kind != "parameter":
            raise Error(f"{parameter!r:.60} is no parameter of this graph: use graph.parameter")
        return self._parameters[parameter.node.settings["name"]]

    def _keep(self, data: Array) -> str:
        name = f"c{len(self.weights)}"
        self.weights[name] = data
        return name

    def output(self, name: str, tensor: Tensor, layout: str | Layout | None = None) -> None:
        _check_name("an output", name, self._outputs)
        if not isinstance(tensor, Tensor) or tensor.graph is not self:
            raise Error(f"output {name!r} must be a tensor of this graph, not {tensor!r:.60}")
        order = _terminal_layout(name, tensor.shape, layout)
        self._outputs[name] = Terminal(name, tensor.position, order)

    def add(self, node: Node) -> Tensor:
        check_shape(node.shape)
        check_node_count(len(self.nodes) + 1)
        self.nodes.append(node)
        return Tensor(self, len(self.nodes) - 1)

    def network(self) -> Network:
        if not self._outputs and not self._updates:
            raise Error("the graph has no outputs: name one with graph.output(name, tensor)")
        inputs, outputs = tuple(self._inputs.values()), tuple(self._outputs.values())
        for terminal in outputs:
            for size in self.nodes[terminal.node].shape:
                if isinstance(size, Symbol) and self._bounds.get(size.name) != size.max:
                    raise Error(f"output {terminal.name!r} has the size {size}, which no input has")
        parameters, updates = tuple(self._parameters.values()), tuple(self._updates.values())
        return Network(tuple(self.nodes), inputs, outputs, parameters, updates)

    def __repr__(self) -> str:
        def listed(terminals: dict[str, Terminal]) -> str:
            return ", ".join(
                f"{it.name}: {Tensor(self, it.node).type}" for it in terminals.values()
            )

        return f"<Graph ({listed(self._inputs)}) -> ({listed(self._outputs)})>"

    def __str__(self) -> str:
        """A line for each of the user's ops, or for a run of one op, with its result's type."""
        computed = (it for it, node in enumerate(self.nodes) if node.label and node.operands)
        lines = [repr(self)[1:-1]]
        for label, run in groupby(computed, lambda it: self.nodes[it].label):
            lines.append(f"  {label} -> {Tensor(self, max(run)).type}")
        lines += [f"  parameter {name}: {it.type}" for name, it in self.parameters.items()]
        return "\n".join(lines)


def as_weights(array: Any, dtype: Any = None) -> Array:
    """A private copy of `array`, in a supported type."""
    try:
        data = np.asarray(array)
        check_shape(data.shape)
        wanted = dtypes.for_array(data) if dtype is None else dtypes.as_dtype(dtype)
        return np.array(data, dtypes.INT32 if wanted == dtypes.UINT8 else wanted, order="C")
    except MemoryError:
        raise Error("the host has too little memory for a copy of the array") from None
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise Error(f"expected a NumPy array, but got a {type(array).__name__}: {error}") from None


def _check_name(what: str, name: object, taken: Any = ()) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise Error(f"the name of {what} must be printable text, not {name!r:.60}")
    if name in taken:
        raise Error(f"the graph already has {what} named {name!r}")


def _as_shape(name: str, shape: Any) -> Shape:
    def valid(size: object) -> bool:
        return isinstance(size, Symbol) or (isinstance(size, Integral) and int(size) >= 0)

    if not isinstance(shape, tuple | list) or not all(map(valid, shape)):
        raise Error(
            f"the shape of {name!r} must be a tuple of sizes, not {shape!r}; "
            "for a size that varies, use rf.Dim('batch', max=...)"
        )
    return tuple(size if isinstance(size, Symbol) else int(size) for size in shape)


def _terminal_layout(name: str, shape: Shape, text: str | Layout | None) -> Layout:
    layout = text if isinstance(text, Layout) else Layout.parse(text, len(shape))
    outermost = next((axis for axis in layout.order if shape[axis] != 1), None)
    for axis, size in enumerate(shape):
        if isinstance(size, Symbol) and (axis != outermost or (axis == 1 and layout.block > 1)):
            raise Error(f"{name!r} has shape {shape}, but only its outermost size may be symbolic")
    return layout


def symbolic_first(shape: Shape) -> Layout:
    """The order in memory that lets any one axis be symbolic."""
    return Layout(
        tuple(sorted(range(len(shape)), key=lambda axis: not isinstance(shape[axis], Symbol)))
    )
