"""The graph that users build."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from numbers import Integral
from typing import Any

import numpy as np

from rockfuse.graph.conditions import Conditions
from rockfuse.graph.limits import check_node_count, check_shape
from rockfuse.graph.nodes import Network, Node, Region, Terminal
from rockfuse.graph.ports import check_sizes_are_told
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import (
    Condition,
    Expression,
    Shape,
    Size,
    Symbol,
    bound,
    is_open,
    round_up,
    symbols_in,
)
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.binding import check_counts
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.layout import Layout


class Dim(Expression):
    """An open size: a call may give it any multiple of `multiple_of` from `min` to `max`.

    Kernels are tuned for the `typical` value, which is `max` unless it is given.
    """

    def __init__(
        self, name: str, max: int, *, min: int = 1, multiple_of: int = 1, typical: int | None = None
    ) -> None:
        _check_name("a Dim", name)

        def checked(what: str, value: object, least: int, most: int = 2**31 - 1) -> int:
            if not isinstance(value, Integral) or not least <= int(value) <= most:
                limit = "2**31 - 1" if most == 2**31 - 1 else most
                raise Error(
                    f"Dim {name!r}: {what} must be an integer from {least} to {limit}, "
                    f"not {value!r}"
                )
            return int(value)

        most = checked("max", max, 1)
        least, step = checked("min", min, 0, most), checked("multiple_of", multiple_of, 1, most)
        usual = most if typical is None else checked("typical", typical, least, most)
        self.name, self.multiple_of, self.scale = name, step, 1
        self.min, self.max = round_up(least, step), most - most % step
        if self.min > self.max:
            raise Error(f"Dim {name!r}: no multiple of {step} lies from {least} to {most}")
        self.typical = sorted([self.min, round_up(usual, step), self.max])[1]
        super().__init__(Symbol(name, self.min, self.max, step, self.typical).size.terms)


@dataclass
class Scope:
    """What is added to a graph, or within it to an arm of a branch or to a loop's body."""

    conditions: Conditions
    host_nodes: list[int] = field(default_factory=list)
    # Once it has ended, the last value of each parameter that it updated.
    updates: dict[str, int] = field(default_factory=dict)

    def region(self, results: Sequence[int]) -> Region:
        return Region(tuple(results), tuple(self.host_nodes), self.conditions.listed())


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
        self._scope: Scope = Scope(Conditions())
        self._host_sizes: set[str] = set()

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
        if self._follows_data(*node.shape):
            raise Error(f"the shape of the input {name!r} cannot depend on the graph's data")
        order = _terminal_layout(node.shape, layout)
        self._scope.conditions.add_shape(node.shape)
        self._inputs[name] = Terminal(name, len(self.nodes), order)
        return self._add_widened(node)

    def _add_widened(self, node: Node) -> Tensor:
        """uint8 stays so in memory, and is given as int32."""
        added, settings = self.add(node), {"rounds": False, "unsigned": True}
        if node.dtype != dtypes.UINT8:
            return added
        return self.add(Node("convert", (added.position,), node.shape, dtypes.INT32, settings))

    def constant(self, array: Any, dtype: Any = None) -> Tensor:
        """A copy of `array` that is compiled into the program. float64 becomes float32."""
        is_unsigned = dtype is None and getattr(array, "dtype", None) == dtypes.UINT8
        data = as_weights(array, dtype)
        data = data.astype(dtypes.UINT8) if is_unsigned else data
        node = Node("constant", (), data.shape, data.dtype, {"name": self.keep(data)})
        return self._add_widened(node)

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
        settings = {"name": name, "start": self.keep(data)}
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
            longest = int(self.weights[name].max(initial=0))
            self.require(Condition(longest, "<=", largest, "no length may be past the steps"))
        elif counts.node.kind == "input" and not self._follows_data(largest):
            self._inputs[name] = replace(self._inputs[name], largest=largest)

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: Tensor(self, it.node) for name, it in self._parameters.items()}

    def _terminal_of(self, parameter: Tensor) -> Terminal:
        own = isinstance(parameter, Tensor) and parameter.graph is self
        if not own or parameter.node.kind != "parameter":
            raise Error(f"{parameter!r:.60} is no parameter of this graph: use graph.parameter")
        return self._parameters[parameter.node.settings["name"]]

    def keep(self, data: Array) -> str:
        """The name under which `weights` now has the data."""
        names = (f"c{number}" for number in count(len(self.weights)))
        name = next(name for name in names if name not in self.weights)
        self.weights[name] = data
        return name

    def output(self, name: str, tensor: Tensor, layout: str | Layout | None = None) -> None:
        _check_name("an output", name, self._outputs)
        if not isinstance(tensor, Tensor) or tensor.graph is not self:
            raise Error(f"output {name!r} must be a tensor of this graph, not {tensor!r:.60}")
        order = _terminal_layout(tensor.shape, layout)
        self._outputs[name] = Terminal(name, tensor.position, order)

    def require(self, condition: Condition) -> None:
        """Refuses it now if no call could meet it, and else at each call that does not."""
        self._scope.conditions.add(condition)

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return self._scope.conditions.listed()

    def add(self, node: Node) -> Tensor:
        check_shape(node.shape)
        if is_open(*node.shape):
            self._scope.conditions.add_shape(node.shape)
        if node.kind == "size":
            self._scope.conditions.add_value(node.settings["size"])
        check_node_count(len(self.nodes) + 1)
        self.nodes.append(node)
        return Tensor(self, len(self.nodes) - 1)

    def add_host_node(self, node: Node) -> Tensor:
        self._scope.host_nodes.append(len(self.nodes))
        return self.add(node)

    def host_size_name(self, stem: str) -> str:
        """A new name for a size that a host node sets."""
        taken = self._host_sizes | self._scope.conditions.symbols.keys()
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        self._host_sizes.add(name := next(name for name in names if name not in taken))
        return name

    def _follows_data(self, *sizes: Size) -> bool:
        return any(symbol.name in self._host_sizes for symbol in symbols_in(sizes))

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        """The conditions, host nodes and updates of the block go to the scope, not the graph."""
        outer, updates = self._scope, dict(self._updates)
        inner = self._scope = Scope(Conditions(outer.conditions))
        try:
            yield inner
        finally:
            changed = (new for name, new in self._updates.items() if new != updates.get(name))
            inner.updates = {terminal.name: terminal.node for terminal in changed}
            self._scope, self._updates = outer, updates

    def network(self) -> Network:
        if not self._outputs and not self._updates:
            raise Error("the graph has no outputs: name one with graph.output(name, tensor)")
        inputs, outputs = tuple(self._inputs.values()), tuple(self._outputs.values())
        parameters, updates = tuple(self._parameters.values()), tuple(self._updates.values())
        conditions, host_nodes = self.conditions, tuple(self._scope.host_nodes)
        ports = (inputs, outputs, parameters, updates)
        network = Network(tuple(self.nodes), *ports, conditions, host_nodes)
        names = (name for name in self._scope.conditions.symbols if name not in self._host_sizes)
        check_sizes_are_told(network, names)
        return network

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
        return isinstance(size, Expression) or (isinstance(size, Integral) and int(size) >= 0)

    if not isinstance(shape, tuple | list) or not all(map(valid, shape)):
        raise Error(
            f"the shape of {name!r} must be a tuple of sizes, not {shape!r}; "
            "for a size that varies, use rf.Dim('batch', max=...)"
        )
    return tuple(size if isinstance(size, Expression) else int(size) for size in shape)


def _terminal_layout(shape: Shape, text: str | Layout | None) -> Layout:
    return text if isinstance(text, Layout) else Layout.parse(text, len(shape))
