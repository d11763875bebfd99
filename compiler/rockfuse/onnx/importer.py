"""Walks an ONNX graph: folds what is known at import, and converts the rest."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper
from onnx.reference import ReferenceEvaluator

from rockfuse.graph.graph import Dim, Graph, symbolic_first
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import arithmetic, recurrent, shapes, windows
from rockfuse.onnx.values import (
    Converter,
    Known,
    NeedsValueError,
    Node,
    Value,
    as_tensor,
    element_type,
)
from rockfuse_dialects.sizes import ShapeError, Size, Symbol, volume
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import unknown

CONVERTERS: dict[str, Converter] = {**arithmetic.OPS, **shapes.OPS, **windows.OPS, **recurrent.OPS}
FIRST_OPSET = 9
# The bound of an open size that the caller says nothing about, by what its name suggests.
_BATCH_BOUND, _STEPS_BOUND, _STEPS = 64, 1024, re.compile("seq|step|time|len|frame", re.IGNORECASE)
_STANDARD = ("", "ai.onnx")
_MAX_FOLDED_FILL = 4096

ModelSource: TypeAlias = onnx.ModelProto | str | os.PathLike[str]


def import_model(
    source: ModelSource, input_shapes: Mapping[str, Sequence[Size]], fixed: Mapping[str, Array]
) -> Graph:
    """`fixed` gives inputs that are to be constants."""
    model, graph = _read(source), Graph()
    opset = max(
        (it.version for it in model.opset_import if it.domain in _STANDARD), default=FIRST_OPSET
    )
    values: dict[str, Value] = {it.name: Known(_array(it), {}) for it in model.graph.initializer}
    values |= {name: Known(np.asarray(array), {}) for name, array in fixed.items()}
    _check_ops(model, set(values))
    inputs = {it.name: it for it in model.graph.input if it.name not in values}
    for name in input_shapes.keys() - inputs.keys():
        raise unknown("input", name, inputs)
    for name, info in inputs.items():
        shape = _input_shape(info, input_shapes.get(name))
        values[name] = graph.input(
            name, shape, element_type(info.type.tensor_type.elem_type), symbolic_first(shape)
        )

    used = {name for node in model.graph.node for name in node.input} | {
        it.name for it in model.graph.output
    }
    for proto in model.graph.node:
        where = f"{proto.op_type} node {proto.name or proto.output[0]!r}"
        try:
            given = [_value(values, name) if name else None for name in proto.input]
            for number, name in enumerate(proto.output):
                proto.output[number] = name if name in used or not number else ""
            results = _convert(Node(proto, opset, given, graph))
        except NeedsValueError as error:
            raise NeedsValueError(f"{where}: {error}", error.inputs) from None
        except (Error, ShapeError, ValueError, IndexError, TypeError, AttributeError) as error:
            raise Error(f"{where}: {error}") from error
        if any(proto.output[len(results) :]):
            raise Error(f"{where}: only its first {len(results)} outputs are supported")
        values.update(zip(proto.output, results, strict=False))
    for output in model.graph.output:
        result = as_tensor(_value(values, output.name), graph)
        graph.output(output.name, result, symbolic_first(result.shape))
    return graph


def _read(source: ModelSource) -> onnx.ModelProto:
    """A private copy, with its functions inlined."""
    if isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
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
    return inliner.inline_local_functions(model) if model.functions else model


def _array(initializer: onnx.TensorProto) -> Array:
    if initializer.data_location == onnx.TensorProto.EXTERNAL:
        raise Error(f"the data of {initializer.name!r} is in another file: pass the model's path")
    return numpy_helper.to_array(initializer)


def _value(values: Mapping[str, Value], name: str) -> Value:
    if name not in values:
        raise Error(f"nothing earlier in the model gives {name!r}")
    return values[name]


def _can_fold(proto: onnx.NodeProto) -> bool:
    has_subgraph = any(it.type == onnx.AttributeProto.GRAPH for it in proto.attribute)
    draws = proto.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    return (
        proto.domain in _STANDARD
        and onnx.defs.has(proto.op_type)
        and not has_subgraph
        and not draws
    )


def _check_ops(model: onnx.ModelProto, known: set[str]) -> None:
    missing: Counter[str] = Counter()
    for proto in model.graph.node:
        if _can_fold(proto) and (
            proto.op_type in ("Shape", "Size") or known.issuperset(filter(None, proto.input))
        ):
            known.update(proto.output)
        elif proto.domain not in _STANDARD or proto.op_type not in CONVERTERS:
            missing[f"{proto.domain}.{proto.op_type}".lstrip(".")] += 1
    if missing:
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
        raise Error(f"the model has ops that are not supported: {listed}")


def _input_shape(info: onnx.ValueInfoProto, given: Sequence[Size] | None) -> tuple[Size, ...]:
    if not info.type.HasField("tensor_type"):
        raise Error(f"input {info.name!r} is no tensor")
    dims = info.type.tensor_type.shape.dim
    declared = [
        it.dim_value if it.HasField("dim_value") and it.dim_value >= 0 else it.dim_param or "?"
        for it in dims
    ]
    if given is not None:
        pairs = zip(declared, given, strict=False)
        if dims and (
            len(given) != len(dims) or any(isinstance(a, int) and a != b for a, b in pairs)
        ):
            raise Error(
                f"input {info.name!r} has the shape {declared}, which {list(given)} does not fit"
            )
        return tuple(given)
    if sum(isinstance(it, str) for it in declared) > 1 or not info.type.tensor_type.HasField(
        "shape"
    ):
        raise Error(
            f"input {info.name!r} has the shape {declared}, and only one size can stay open: "
            "give the others with input_shapes, "
            f"or as in --input-shape {info.name}=1x3x224x224"
        )

    def opened(name: str) -> Dim:
        return Dim(
            name.replace("?", "batch"), _STEPS_BOUND if _STEPS.search(name) else _BATCH_BOUND
        )

    return tuple(opened(it) if isinstance(it, str) else it for it in declared)


def _convert(node: Node) -> Sequence[Value]:
    kind, known = node.proto.op_type, [it for it in node.inputs if isinstance(it, Known)]
    if len(known) == sum(it is not None for it in node.inputs) and not _fills_much(node):
        return _fold(node, known)
    if kind not in CONVERTERS:
        raise Error("it is supported only on values that are known at import")
    results = CONVERTERS[kind](node)
    return [results] if isinstance(results, Tensor | Known) else results


def _fills_much(node: Node) -> bool:
    if node.proto.op_type == "Range":
        return isinstance(node.numbers(1)[0], Symbol)
    if node.proto.op_type not in ("ConstantOfShape", "Expand"):
        return False
    shape = node.numbers(len(node.inputs) - 1)
    return volume(shape) > _MAX_FOLDED_FILL or any(isinstance(it, Symbol) for it in shape)


def _fold(node: Node, known: Sequence[Known]) -> list[Known]:
    names = list(filter(None, node.proto.input))
    # The evaluator heeds the opset of a graph, but not that of a lone node.
    ends = (map(helper.make_empty_tensor_value_info, it) for it in (set(names), node.proto.output))
    graph = helper.make_graph([node.proto], "folded", *map(list, ends))
    evaluator = ReferenceEvaluator(graph, opsets={"": node.opset})

    def run(symbol: Symbol | None) -> list[Array]:
        arrays = (it.tripled.get(symbol, it.array) if symbol else it.array for it in known)
        return list(map(np.asarray, evaluator.run(None, dict(zip(names, arrays, strict=True)))))

    usual, tripled = run(None), {symbol: run(symbol) for it in known for symbol in it.tripled}
    if any(
        a.shape != b.shape for other in tripled.values() for a, b in zip(usual, other, strict=True)
    ):
        raise Error("its shape follows an open size; give the input a fixed shape")
    return [
        Known(it, {key: other[i] for key, other in tripled.items()}) for i, it in enumerate(usual)
    ]
