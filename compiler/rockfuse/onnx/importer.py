"""Walks an ONNX graph: folds what is known at import, and converts the rest."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from rockfuse.graph.graph import Graph
from rockfuse.graph.ops.places import rounded
from rockfuse.graph.primitives import convert, emit
from rockfuse.graph.reference import reference
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import (
    arithmetic,
    attention,
    computed_sizes,
    control_flow,
    detection,
    einsum,
    folding,
    fourier,
    microsoft,
    opsets,
    quantization,
    random,
    recurrent,
    refusals,
    resizing,
    sampling,
    shapes,
    windows,
)
from rockfuse.onnx.formulas import Formula
from rockfuse.onnx.inputs import InputShapes
from rockfuse.onnx.read_backs import Key, ReadBacks
from rockfuse.onnx.reading import STANDARD_DOMAINS, ModelSource, Step, read, reads, steps_of
from rockfuse.onnx.selections import NoSelectError, Selected, Selections, whole
from rockfuse.onnx.values import (
    Converter,
    Known,
    NeedsValueError,
    Node,
    Sizes,
    Unsigned,
    Value,
    as_tensor,
    element_type,
    held_as,
    of_elements,
)
from rockfuse_dialects.sizes import Size, Symbol
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import Array, DType

CONVERTERS: dict[str, Converter] = {
    **(arithmetic.OPS | shapes.OPS | windows.OPS | resizing.OPS | recurrent.OPS | attention.OPS),
    **(detection.OPS | einsum.OPS | fourier.OPS | random.OPS | sampling.OPS | computed_sizes.OPS),
    **quantization.OPS,
}
# ONNX's reference ignores some attributes or opsets of these, or picks other pixels. On constants
# they are converted too, so that an op means the same whether or not it is folded.
_FOLDED_BY_CONVERTER = {
    *(windows.OPS | resizing.OPS | recurrent.OPS | fourier.OPS | sampling.OPS),
    *"BatchNormalization Dropout GroupNormalization LogSoftmax LRN Selu Softmax".split(),
}
# Weights that are stored in 8 bits are to stay so.
_NEVER_FOLDED = {*random.OPS, *quantization.OPS}
# What a node that does not fit its inputs raises, in our code or in NumPy.
_FAULTS = (Error, ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


def import_model(
    source: ModelSource,
    input_shapes: Mapping[str, Sequence[Size | str]],
    fixed: Mapping[str, Array] | None = None,
) -> Graph:
    """`fixed` gives inputs that are to be constants. With it, more may be asked for."""
    model = read(source)
    steps = steps_of(model)
    constants = _constants(model.graph)
    constants |= {name: Known(np.asarray(array)) for name, array in (fixed or {}).items()}
    _check_ops(steps, set(constants))
    inputs = [info for info in model.graph.input if info.name not in constants]
    declared = InputShapes.of(inputs, input_shapes, steps)
    # The outputs of the NonZero nodes that are no part of a select.
    counted: set[str] = set()

    def walk(shapes: InputShapes, ranges: Mapping[Key, Symbol]) -> _Walk:
        while True:
            read_backs = ReadBacks(ranges, fixes_inputs=fixed is not None)
            try:
                return _Walk(model, steps, constants, shapes, read_backs, counted)
            except NoSelectError as error:
                counted.update(error.names)

    # A second walk starts from what the first found out about the sizes, and so can prove more.
    first = walk(declared, {})
    conditions = first.graph.conditions
    fitted, ranges = declared.fitted(conditions), first.read_backs.fitted(conditions)
    return first.graph if fitted == declared and not ranges else walk(fitted, ranges).graph


class _Walk:
    """An import with given input shapes."""

    def __init__(
        self,
        model: onnx.ModelProto,
        steps: Sequence[Step],
        constants: Mapping[str, Value],
        inputs: InputShapes,
        read_backs: ReadBacks,
        counted: Collection[str],
    ) -> None:
        self.graph, self.inputs, self._model = Graph(), inputs, model
        self.read_backs, self._counted = read_backs, counted
        self._may_select = any(step.proto.op_type == "ScatterND" for step in steps)
        # A map for the model's graph, and one for each subgraph that the walk is in.
        self._values: ChainMap[str, Value | Selected] = ChainMap(dict(constants))
        self._selections = Selections(_converted)
        self._used = {name for step in steps for name in reads(step.proto)}
        self._used |= {info.name for info in model.graph.output}
        for info in model.graph.input:
            if info.name in inputs.shapes:
                self._add_input(info)
        for step in steps:
            self._add_step(step)
        for info in model.graph.output:
            self._add_output(info.name)

    def _add_input(self, info: onnx.ValueInfoProto) -> None:
        shape, dtype = self.inputs.shapes[info.name], element_type(info.type.tensor_type.elem_type)
        tensor = self.graph.input(info.name, shape, dtype)
        self._values[info.name] = Unsigned(tensor) if dtype == dtypes.UINT8 else tensor

    def _add_step(self, step: Step) -> None:
        proto = step.proto
        where = f"{proto.op_type} node {proto.name or ', '.join(proto.output[:1])!r}"
        try:
            given = [self._value(name) if name else None for name in proto.input]
            inputs = list(map(whole, given))
            node = Node(proto, step.opset, inputs, self.graph, self._used, self.read_backs)
            if proto.domain == microsoft.DOMAIN:
                if selection := self._selections.behind(given):
                    raise NoSelectError(selection)
                results: Sequence[Value | Selected] = _listed(microsoft.OPS[proto.op_type](node))
            else:
                results = self._results(opsets.checked(node), given)
        except NeedsValueError as error:
            raise NeedsValueError(f"{where}: {error}", error.inputs) from None
        except _FAULTS as error:
            raise Error(f"{where}: {error}") from error
        if self._used.intersection(proto.output[len(results) :]):
            raise Error(f"{where}: only its first {len(results)} outputs are supported")
        self._values.update(zip(proto.output, results, strict=False))

    def _results(
        self, node: Node, given: Sequence[Value | Selected | None]
    ) -> Sequence[Value | Selected]:
        if selection := self._selections.behind(given):
            return self._selections.results(node, given, selection)
        kind, name = node.proto.op_type, node.proto.output[0]
        may_select = kind == "NonZero" and self._may_select and name not in self._counted
        if may_select and not isinstance(given[0], Known) and node[0].ndim:
            return [self._selections.select(node[0], name)]
        if kind in control_flow.OPS:
            return control_flow.OPS[kind](node, self._subgraph)
        for number, sizes in computed_sizes.read_sizes(node).items():
            self._values[node.proto.input[number]] = sizes  # so that they are read only once
            node = replace(node, inputs=[*node.inputs[:number], sizes, *node.inputs[number + 1 :]])
        return _results(computed_sizes.with_known_elements(shapes.with_fixed_ends(node)))

    def _subgraph(self, body: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) != len(body.input):
            raise Error(f"its subgraph takes {len(body.input)} inputs, not {len(arguments)}")
        steps, outer = steps_of(self._model, body), self._values
        self._used |= {name for step in steps for name in reads(step.proto)}
        self._used |= {info.name for info in body.output}
        given = dict(zip((info.name for info in body.input), arguments, strict=True))
        self._values = outer.new_child({**_constants(body), **given})
        try:
            values = self._values.items()
            _check_ops(steps, {name for name, value in values if isinstance(value, Known | Sizes)})
            for step in steps:
                self._add_step(step)
            return [self._selections.plain(self._value(info.name)) for info in body.output]
        finally:
            self._values = outer

    def _add_output(self, name: str) -> None:
        value = self._selections.plain(self._value(name))
        result = as_tensor(value, self.graph)
        if value.dtype == dtypes.UINT8:
            result = emit("convert", [result], result.shape, dtypes.UINT8, rounds=True)
        self.graph.output(name, result)

    def _value(self, name: str) -> Value | Selected:
        if name not in self._values:
            raise Error(f"nothing in the model gives {name!r}")
        return self._values[name]


def _constants(graph: onnx.GraphProto) -> dict[str, Value]:
    return {tensor.name: Known(_array(tensor)) for tensor in graph.initializer}


def _array(initializer: onnx.TensorProto) -> Array:
    if initializer.data_location == onnx.TensorProto.EXTERNAL:
        raise Error(f"the data of {initializer.name!r} is in another file: pass the model's path")
    return numpy_helper.to_array(initializer)


def _can_fold(proto: onnx.NodeProto) -> bool:
    has_subgraph = any(own.type == onnx.AttributeProto.GRAPH for own in proto.attribute)
    return (
        proto.domain in STANDARD_DOMAINS
        and onnx.defs.has(proto.op_type)
        and not has_subgraph
        and proto.op_type not in _NEVER_FOLDED
    )


def _check_ops(steps: Sequence[Step], known: set[str]) -> None:
    missing: Counter[str] = Counter()
    supported = dict.fromkeys(STANDARD_DOMAINS, CONVERTERS.keys() | control_flow.OPS.keys())
    supported[microsoft.DOMAIN] = set(microsoft.OPS)
    for proto, _ in steps:
        is_branch = proto.op_type == "If" and proto.domain in STANDARD_DOMAINS
        reads_known = proto.op_type in ("Shape", "Size") or known.issuperset(reads(proto))
        if (is_branch and known.issuperset(proto.input)) or (_can_fold(proto) and reads_known):
            known.update(proto.output)
        elif proto.op_type not in supported.get(proto.domain, ()):
            missing[f"{proto.domain}.{proto.op_type}".lstrip(".")] += 1
    if missing:
        raise refusals.unsupported(missing)


def _results(node: Node) -> Sequence[Value]:
    given = [value for value in node.inputs if value is not None]
    is_known = all(isinstance(value, Known | Sizes) for value in given)
    if not is_known or node.proto.op_type in _NEVER_FOLDED or shapes.fills_much(node):
        return _converted(node)
    if all(isinstance(value, Known) for value in given):
        return _folded(node)
    found = folding.on_sizes(node)
    if found is None:
        return _converted(node)
    return [_sizes(node, number, *result) for number, result in enumerate(found)]


def _folds_by_converter(node: Node) -> bool:
    kind = node.proto.op_type
    if kind in ("Pow", "ReduceL2"):
        return opsets.result_type(node, 0) in (dtypes.INT32, dtypes.INT64)
    if kind in ("Concat", "Reshape"):
        return node.opset < 5
    return kind in _FOLDED_BY_CONVERTER


def _folded(node: Node) -> list[Known]:
    if _folds_by_converter(node):
        graph = Graph()
        results = _converted(replace(node, graph=graph))
        for number, result in enumerate(results):
            graph.output(str(number), as_tensor(result, graph))
        pairs = zip(reference(graph, {}).values(), results, strict=True)
        arrays = [array.astype(result.dtype) for array, result in pairs]
    else:
        given = [value.array if isinstance(value, Known) else None for value in node.inputs]
        arrays = folding.evaluate(node, given)
    return [
        Known(array.astype(opsets.result_type(node, number) or array.dtype, copy=False))
        for number, array in enumerate(arrays)
    ]


def _sizes(node: Node, number: int, elements: Array, dtype: DType) -> Value:
    """Unless each element is a plain size, kernels compute the array, should anything read it."""
    if not any(element is None or isinstance(element, Formula) for element in elements.flat):
        return of_elements(elements, dtype)
    at_run_time: Tensor | Error
    try:
        at_run_time = as_tensor(_converted(node)[number], node.graph)
        if at_run_time.dtype == dtypes.FLOAT32:  # a later Floor must see each step's rounding
            at_run_time = rounded(at_run_time)
    except _FAULTS as error:
        at_run_time = Error(f"{node.proto.op_type} of an open size: {error}")
    return Sizes(elements, dtype, at_run_time)


def _converted(node: Node) -> list[Value]:
    if node.proto.op_type not in CONVERTERS:
        raise Error(
            "it is supported only on values that are known at import: "
            "if these follow an open size, give the input a fixed shape"
        )
    results = _listed(CONVERTERS[node.proto.op_type](node))
    return [
        _as_declared(node, number, result) if isinstance(result, Tensor) else result
        for number, result in enumerate(results)
    ]


def _listed(results: Value | Sequence[Value]) -> Sequence[Value]:
    return results if isinstance(results, Sequence) else [results]


def _as_declared(node: Node, number: int, result: Tensor) -> Value:
    """Integers wrap to the type that ONNX gives the result. Floats keep theirs, for autocast."""
    dtype = opsets.result_type(node, number)
    if dtype is None or dtype.kind not in "iu":
        return result
    result = convert(result, held_as(dtypes.as_dtype(dtype)))
    if dtype != dtypes.UINT8:
        return result
    only_moves = node.proto.op_type in shapes.OPS and node.get("reduction", "none") == "none"
    return Unsigned(result if only_moves else result & 0xFF)
