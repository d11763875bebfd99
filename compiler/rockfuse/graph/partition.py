"""Cuts a network at its host nodes into parts, which each compile as a network of their own.

A node is computed by the first part that needs it, and kept if a later one does too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rockfuse.graph.nodes import Network, Node, Region, Terminal, ancestors
from rockfuse.graph.ports import extent_of, input_sizes, open_sizes_in, requirement_of, untold
from rockfuse_dialects.sizes import Condition, Expression, Shape, Size, is_open, symbols_in
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.host_steps import (
    Assign,
    Branch,
    HostStep,
    Loop,
    Move,
    NewSize,
    Read,
    Run,
    with_runs,
)
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.program import Port
from rockfuse_runtime.sizes import OpenSize, Requirement

# These cost no kernel, so each part has its own.
_FREE = ("input", "parameter", "constant", "splat", "iota", "size", "view", "detach", "recall")
# On constants, these are folded.
_FOLDED = ("view", "elementwise", "concat", "convert")


@dataclass(frozen=True)
class Script:
    """The host's share of a network. Its runs count parts, where a program's count launches."""

    steps: tuple[HostStep, ...]
    inputs: frozenset[str]
    kept: tuple[Port, ...]
    open_sizes: tuple[OpenSize, ...]
    requirements: tuple[Requirement, ...]


def partition(network: Network) -> tuple[list[Network], Script]:
    """The last part has all of the network's ports."""
    return _Partition(network).result()


@dataclass(eq=False)
class _Part:
    """`reads` and `writes` name the kept nodes. `sizes` are those that are set when it runs."""

    sizes: list[Expression]
    conditions: list[Condition]
    reads: dict[int, str] = field(default_factory=dict)
    writes: dict[int, str] = field(default_factory=dict)


@dataclass
class _Scope:
    """`homes` has the part that computes a node, or the name under which the host holds it."""

    sizes: list[Expression]
    homes: dict[int, _Part | str]
    unchecked: list[Condition]
    steps: list[HostStep] = field(default_factory=list)

    def checkable(self) -> list[Condition]:
        """Takes out the conditions whose sizes are all set."""
        known = set(symbols_in(self.sizes))
        ready = [one for one in self.unchecked if known >= {*symbols_in([one.left, one.right])}]
        self.unchecked = [one for one in self.unchecked if one not in ready]
        return ready


class _Partition:
    def __init__(self, network: Network) -> None:
        self._network, self._nodes = network, network.nodes
        self._parts: list[_Part] = []
        self._kept: dict[str, Port] = {}
        self._sizes: list[Size] = input_sizes(network)
        self._prefix = "kept"
        while any(
            port.name.startswith(self._prefix) for ports in network.terminals for port in ports
        ):
            self._prefix += "_"
        self._free = _free_nodes(network.nodes)
        # For a branch or a loop, the nodes that take its results.
        self._takers: dict[int, list[int]] = {}
        for position, node in enumerate(network.nodes):
            if node.kind == "result":
                self._takers.setdefault(node.operands[0], []).append(position)

    def result(self) -> tuple[list[Network], Script]:
        network = self._network
        told = [symbol.size for symbol in symbols_in(self._sizes)]
        scope = _Scope(told, {}, list(network.conditions))
        requirements = tuple(map(requirement_of, scope.checkable()))
        self._add_host_nodes(network.host_nodes, scope)
        self._add_part([port.node for port in (*network.outputs, *network.updates)], scope)

        *early, last = self._parts
        working = [part for part in early if part.writes]
        networks = [self._network_of(part, is_last=part is last) for part in (*working, last)]
        steps = self._numbered(scope.steps, [*working, last])
        inputs, kept = frozenset(port.name for port in network.inputs), tuple(self._kept.values())
        return networks, Script(steps, inputs, kept, open_sizes_in(self._sizes), requirements)

    def _add_host_nodes(self, positions: Sequence[int], scope: _Scope) -> None:
        for position in positions:
            node = self._nodes[position]
            add = {"read": self._add_read, "branch": self._add_branch, "loop": self._add_loop}
            add[node.kind](position, scope)
            self._sizes += node.settings["sizes"]
            scope.sizes = [*scope.sizes, *node.settings["sizes"]]

    def _add_read(self, position: int, scope: _Scope) -> None:
        node = self._nodes[position]
        (array,) = self._keep(node.operands, scope)
        names = tuple(size.name for size in node.settings["sizes"])
        scope.steps.append(Read(array, names, node.label or "a size is read back"))

    def _add_branch(self, position: int, scope: _Scope) -> None:
        node, arms = self._nodes[position], []
        self._add_part(self._costly(node.operands, scope), scope)
        targets = self._name_results(position, scope)
        for arm, values in zip(node.settings["arms"], node.settings["values"], strict=True):
            inner = _Scope(scope.sizes, dict(scope.homes), list(arm.conditions))
            inner.steps.append(_assign(node, values, self._add_region(arm, inner), targets))
            arms.append(tuple(inner.steps))
        scope.steps.append(Branch(extent_of(node.settings["condition"]), arms[0], arms[1]))

    def _add_loop(self, position: int, scope: _Scope) -> None:
        node = self._nodes[position]
        body, carried = node.settings["body"], node.settings["carried"]
        count, (before, after) = len(carried), node.settings["values"]
        invariant = self._costly(node.operands[count:], scope)
        firsts = self._keep(node.operands[:count], scope, also=invariant)
        targets = self._name_results(position, scope)
        scope.steps.append(_assign(node, before, firsts, targets))

        homes = scope.homes | dict(zip(carried, targets, strict=False))
        inner = _Scope([*scope.sizes, *node.settings["sizes"]], homes, list(body.conditions))
        lasts = self._add_region(body, inner)
        # A row may be a carried value, whose name is about to pass to the next iteration's.
        types = enumerate(node.settings["results"][count:])
        rows = [self._name(f"{position}.row{n}", shape[1:], dtype) for n, (shape, dtype) in types]
        inner.steps.append(_assign(node, after, lasts, [*targets[:count], *rows]))
        stacks = tuple(map(Move, rows, targets[count:]))
        scope.steps.append(Loop(extent_of(node.settings["condition"]), tuple(inner.steps), stacks))

    def _add_region(self, region: Region, scope: _Scope) -> list[str]:
        self._add_host_nodes(region.host_nodes, scope)
        return self._keep(region.results, scope)

    def _name_results(self, position: int, scope: _Scope) -> list[str]:
        types = self._nodes[position].settings["results"]
        names = [self._name(f"{position}.{number}", *own) for number, own in enumerate(types)]
        for taker in self._takers.get(position, ()):
            scope.homes[taker] = names[self._nodes[taker].settings["number"]]
        return names

    def _name(self, suffix: str, shape: Shape, dtype: DType) -> str:
        name, layout = self._prefix + suffix, Layout.row_major(len(shape))
        self._kept[name] = Port(name, dtype.name, tuple(map(extent_of, shape)), layout)
        return name

    def _keep(self, positions: Sequence[int], scope: _Scope, also: Sequence[int] = ()) -> list[str]:
        """The names of arrays that hold these nodes, once a part has run for those it must."""
        missing = [position for position in positions if position not in scope.homes]
        part = self._add_part([*missing, *also], scope)
        for position in missing:
            scope.homes.setdefault(position, part)
        return [self._array_of(position, scope) for position in positions]

    def _array_of(self, position: int, scope: _Scope) -> str:
        home, node = scope.homes[position], self._nodes[position]
        if isinstance(home, str):
            return home
        return home.writes.setdefault(position, self._name(str(position), node.shape, node.dtype))

    def _needed(self, roots: Iterable[int], scope: _Scope) -> list[int]:
        """The nodes that cost a kernel, back to the first that are computed already."""
        needed = ancestors(self._nodes, roots, scope.homes.keys() - self._free)
        return [position for position in needed if position not in self._free]

    def _costly(self, roots: Iterable[int], scope: _Scope) -> list[int]:
        return [position for position in self._needed(roots, scope) if position not in scope.homes]

    def _add_part(self, roots: Sequence[int], scope: _Scope) -> _Part:
        part = _Part(scope.sizes, scope.checkable())
        needed = self._needed(roots, scope)
        part.reads = {at: self._array_of(at, scope) for at in needed if at in scope.homes}
        for position in (at for at in needed if at not in part.reads):
            scope.homes |= dict.fromkeys([position, *self._takers.get(position, ())], part)
        scope.steps.append(Run(len(self._parts), len(self._parts), (), ()))
        self._parts.append(part)
        return part

    def _network_of(self, part: _Part, *, is_last: bool) -> Network:
        whole, nodes = self._network, list(self._nodes)

        def terminal(position: int, name: str) -> Terminal:
            return Terminal(name, position, Layout.row_major(len(nodes[position].shape)))

        for position, name in part.reads.items():
            old = nodes[position]
            nodes[position] = Node("input", (), old.shape, old.dtype, {"name": name})
        outputs = whole.outputs if is_last else tuple(terminal(*it) for it in part.writes.items())
        updates = whole.updates if is_last else ()
        used = set(ancestors(nodes, (port.node for port in (*outputs, *updates))))
        inputs = [port for port in whole.inputs if is_last or port.node in used]
        inputs += [terminal(*pair) for pair in part.reads.items() if pair[0] in used]
        parameters = tuple(port for port in whole.parameters if is_last or port.node in used)

        # An empty input tells the compiler of each size that no other input has.
        given = [size for port in inputs for size in nodes[port.node].shape]
        symbols = {symbol.name: symbol for symbol in symbols_in(part.sizes)}
        for name in untold(given, symbols):
            port = f"{self._prefix}.{name}"
            nodes.append(Node("input", (), (0, symbols[name].size), dtypes.INT32, {"name": port}))
            inputs.append(terminal(len(nodes) - 1, port))
        return Network(tuple(nodes), tuple(inputs), outputs, parameters, updates)

    def _numbered(self, steps: Iterable[HostStep], working: list[_Part]) -> tuple[HostStep, ...]:
        """Fills in the runs, now that it is known what they write, and drops the idle ones."""

        def filled(run: Run) -> Run | None:
            part = self._parts[run.first]
            needs = tuple(map(requirement_of, part.conditions))
            if part not in working:
                return Run(0, 0, (), needs) if needs else None
            number = working.index(part)
            return Run(number, number + 1, tuple(part.writes.values()), needs)

        return with_runs(steps, filled)


def _free_nodes(nodes: Sequence[Node]) -> set[int]:
    known: set[int] = set()
    for position, node in enumerate(nodes):
        folds = node.kind in _FOLDED and known.issuperset(node.operands)
        if (folds or node.kind in ("constant", "splat")) and not is_open(*node.shape):
            known.add(position)
    return known | {position for position, node in enumerate(nodes) if node.kind in _FREE}


def _assign(
    node: Node, values: Sequence[Size], sources: Sequence[str], targets: Sequence[str]
) -> Assign:
    pairs = zip(node.settings["sizes"], values, strict=True)
    sizes = tuple(NewSize(size.name, extent_of(value)) for size, value in pairs)
    return Assign(sizes, tuple(map(Move, sources, targets)))
