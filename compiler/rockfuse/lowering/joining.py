"""Makes one kernel of two, of which the second reads what the first writes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlir import ir
from mlir.dialects import func

from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.rewriting import MAIN, body_of, canonicalize, find_all, ops_named, top_level
from rockfuse_dialects import attributes, rock

_NAME_LABELS = 4
# New attributes for some of a kernel's stores, by their destinations.
Changes = Mapping[ir.Value, Mapping[str, Any]]


class Kernels:
    """A module's kernels by name. Those that compute alike share a function."""

    def __init__(self, module: ir.Operation) -> None:
        self._module, self._names = module, dict[str, str]()
        functions = ops_named(top_level(module), "func.func")
        self._functions = {attributes.get(one, "sym_name"): one for one in functions}
        self._bodies: dict[str, Body] = {}

    def __getitem__(self, name: str) -> Body:
        if name not in self._bodies:
            self._bodies[name] = Body.of(self._functions[name])
        return self._bodies[name]

    def begin(self, signature: list[ir.Type]) -> ir.OpView:
        with ir.InsertionPoint(top_level(self._module)):
            function = func.FuncOp("kernel", (signature, []), visibility="private")
        function.add_entry_block()
        return function

    def finish(self, function: ir.OpView, labels: list[str]) -> str:
        """Names it after the user's ops, and what it computes."""
        attributes.put(function, fused=labels)
        text = function.operation.get_asm(use_local_scope=True, assume_verified=True)
        if text in self._names:
            function.erase()
            return self._names[text]
        stem = re.sub(r"\W|^(?=\d)", "_", "_".join(labels[:_NAME_LABELS]), flags=re.ASCII)[:80]
        name = self._names[text] = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        attributes.put(function, sym_name=name)
        self._functions[name] = function
        return name

    def drop_uncalled(self) -> None:
        calls = find_all(self._functions[MAIN].operation, "func.call".__eq__)
        for name in self._functions.keys() - {MAIN, *(attributes.get(c, "callee") for c in calls)}:
            self._functions.pop(name).erase()


@dataclass(frozen=True)
class Call:
    """A kernel takes what it reads, and then a buffer for each of its stores."""

    name: str
    body: Body = field(compare=False)
    reads: tuple[ir.Value, ...]
    writes: tuple[ir.Value, ...]

    @staticmethod
    def of(op: ir.OpView, kernels: Kernels) -> Call:
        name, buffers = attributes.get(op, "callee"), tuple(op.operands)
        count = len(buffers) - len(kernels[name].stores)
        return Call(name, kernels[name], buffers[:count], buffers[count:])

    @property
    def arguments(self) -> dict[ir.Value, ir.Value]:
        """What the kernel knows each buffer that it reads as."""
        return dict(zip(self.reads, body_of(self.body.function).arguments, strict=False))

    def build(self) -> ir.OpView:
        return func.CallOp([], self.name, [*self.reads, *self.writes])


def links(first: Call, second: Call) -> dict[ir.Value, ir.OpView]:
    """For arguments of the second, the store of the first. Empty if a buffer has several."""
    arguments = second.arguments
    pairs = zip(first.writes, first.body.stores, strict=True)
    found = [(arguments[buffer], store) for buffer, store in pairs if buffer in arguments]
    return dict(found) if len(dict(found)) == len(found) else {}


def labels_of(*calls: Call) -> list[str]:
    """The user's ops that they compute."""
    labels = (label for call in calls for label in attributes.get(call.body.function, "fused"))
    return list(dict.fromkeys(labels))


def join(
    first: Call,
    second: Call,
    kernels: Kernels,
    changes: tuple[Changes, Changes] = ({}, {}),
    dropped: Collection[ir.Value] = (),
) -> Call:
    """The `dropped` buffers are no longer written."""
    pairs = zip(first.writes, first.body.stores, strict=True)
    passed = {buffer: store.operands[0] for buffer, store in pairs}
    reads = tuple(dict.fromkeys([*first.reads, *(b for b in second.reads if b not in passed)]))
    writes = (*(buffer for buffer in first.writes if buffer not in dropped), *second.writes)
    function = kernels.begin([buffer.type for buffer in (*reads, *writes)])
    block = body_of(function)
    sources = dict(zip(reads, block.arguments, strict=False))
    destinations = iter(list(block.arguments)[len(reads) :])

    def inline(call: Call, changed: Changes) -> dict[ir.Value, ir.Value]:
        own = list(body_of(call.body.function).arguments)
        local = {it: sources[buffer] for buffer, it in zip(call.reads, own, strict=False)}
        for buffer, argument in zip(call.writes, own[len(call.reads) :], strict=True):
            if buffer not in dropped or call is second:
                local[argument] = next(destinations)
        for op in list(body_of(call.body.function))[:-1]:
            if all(operand in local for operand in op.operands):
                twin = rock.clone(op, [local[operand] for operand in op.operands])
                local.update(zip(op.results, twin.results, strict=True))
                if rock.name_of(op) == "rock.store":
                    attributes.put(twin, **changed.get(op.operands[1], {}))
        return local

    with ir.InsertionPoint(block):
        computed = inline(first, changes[0])
        sources |= {buffer: computed[value] for buffer, value in passed.items()}
        inline(second, changes[1])
        end = func.ReturnOp([])
    for store in ops_named(block, "rock.store"):
        store.move_before(end)
    canonicalize(block)
    name = kernels.finish(function, labels_of(first, second))
    return Call(name, kernels[name], reads, writes)
