"""From a file to a flat list of nodes, in an order in which they can run."""

from __future__ import annotations

import graphlib
import heapq
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from rockfuse.graph.limits import MAX_NODES
from rockfuse_runtime import Error

STANDARD_DOMAINS = ("", "ai.onnx")
_DEFAULT_OPSET = 9
_MAX_CALL_DEPTH = 100

ModelSource: TypeAlias = onnx.ModelProto | str | os.PathLike[str]


class Step(NamedTuple):
    """A node, with the opset of the model or the function that it stood in."""

    proto: onnx.NodeProto
    opset: int


def read(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        model = source
    elif isinstance(source, str | os.PathLike):
        try:
            model = onnx.load(source, format="protobuf")
        except OSError as error:
            raise Error(f"cannot read {error.filename or source}: {error.strerror}") from error
        except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
            raise Error(f"{source} is no whole ONNX model: {error}") from error
    else:
        raise Error(f"expected an ONNX model or its path, but got a {type(source).__name__}")
    if not model.graph.output:
        raise Error("the ONNX model has no outputs")
    return model


def steps_of(model: onnx.ModelProto, branch: onnx.GraphProto | None = None) -> list[Step]:
    """Those of the model's graph, or of a branch within it."""
    return _sorted(list(_inlined(model, model.graph if branch is None else branch)))


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and every name that its subgraphs use."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        names += [name for inner in attribute.g.node for name in reads(inner)]
        names += [output.name for output in attribute.g.output]
    return names


def _opset(owner: onnx.ModelProto | onnx.FunctionProto, default: int) -> int:
    versions = (entry.version for entry in owner.opset_import if entry.domain in STANDARD_DOMAINS)
    return max(versions, default=default)


def _inlined(model: onnx.ModelProto, graph: onnx.GraphProto) -> Iterator[Step]:
    """ONNX's own inliner drops default attributes, and skips functions of another opset."""
    functions = {(own.domain, own.name, own.overload): own for own in model.functions}
    numbers = itertools.count()

    def expand(nodes: Iterable[onnx.NodeProto], opset: int, depth: int) -> Iterator[Step]:
        for node in nodes:
            if (number := next(numbers)) > MAX_NODES:
                raise Error(f"the model is past the limit of {MAX_NODES:,} nodes")
            function = functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                yield Step(node, opset)
            elif depth == _MAX_CALL_DEPTH:
                raise Error(f"function {function.name!r} calls itself, or is {depth} calls deep")
            else:
                body = _body(function, node, f"{function.name}#{number}/")
                yield from expand(body, _opset(function, opset), depth + 1)

    return expand(graph.node, _opset(model, _DEFAULT_OPSET), 0)


def _body(
    function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str
) -> Iterator[onnx.NodeProto]:
    """The function's nodes, with the names and the attributes of one call."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise Error(f"function {function.name!r} has fewer inputs or outputs than a call of it")
    attributes = {given.name: given for given in (*function.attribute_proto, *call.attribute)}
    names = {"": ""} | dict(itertools.zip_longest(function.input, call.input, fillvalue=""))
    for inner, outer in zip(function.output, call.output, strict=False):
        if outer and names.setdefault(inner, outer) != outer:
            yield helper.make_node("Identity", [names[inner]], [outer])
    for node in function.node:
        inputs, outputs = (
            [names.get(name, prefix + name) for name in group]
            for group in (node.input, node.output)
        )
        copy = onnx.NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload,
            name=node.name and prefix + node.name,
            input=inputs,
            output=outputs,
        )
        for attribute in node.attribute:
            given = (
                attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            )
            if given is not None and given.HasField("g"):
                raise Error(f"{node.op_type} is not supported within function {function.name!r}")
            if given is not None:
                copy.attribute.append(given)
                copy.attribute[-1].name = attribute.name
        yield copy


def _sorted(steps: Sequence[Step]) -> list[Step]:
    """Keeps the file's order wherever it works, since memory is planned along it."""
    producers: dict[str, int] = {}
    for number, step in enumerate(steps):
        for name in filter(None, step.proto.output):
            if producers.setdefault(name, number) != number:
                raise Error(f"two nodes of the model give {name!r}")
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for number, step in enumerate(steps):
        # A branch may give its result the name of its node's output.
        own = set(step.proto.output) - set(step.proto.input)
        needed = (name for name in reads(step.proto) if name in producers and name not in own)
        sorter.add(number, *(producers[name] for name in needed))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        name = next(filter(None, steps[error.args[1][0]].proto.output))
        raise Error(f"the model has a cycle: {name!r} depends on itself") from None
    ordered: list[Step] = []
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        ordered.append(steps[ready[0]])
        sorter.done(heapq.heappop(ready))
    return ordered
