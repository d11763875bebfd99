"""What an op's schema says in each opset, and old forms of ops in today's terms."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import onnx
from onnx import helper

from rockfuse.onnx.values import Known, Node, as_tensor
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType

# The converters were read against every version of their ops up to this opset.
_LAST_OPSET = 29
# Before these opsets, the ops took other inputs or attributes than their converters know.
_FIRST_OPSETS = {"Cast": 6, "Pad": 2, "Tile": 6, "Upsample": 7}


def checked(node: Node) -> Node:
    """The node with NumPy's broadcasting. Refuses what its opset does not define."""
    kind, own = node.proto.op_type, _schema(node.proto.op_type, node.opset)
    if own.since_version > _LAST_OPSET:
        raise Error(f"its form of opset {node.opset} is not supported: export for {_LAST_OPSET}")
    if node.opset > onnx.defs.onnx_opset_version():
        raise Error(f"onnx {onnx.__version__} does not know opset {node.opset}: upgrade it")
    if node.opset < _FIRST_OPSETS.get(kind, 1):
        raise Error(
            f"its form of opset {node.opset} is not supported: convert the model to opset "
            f"{_FIRST_OPSETS.get(kind, 1)} or later"
        )
    defined = own.attributes
    for attribute in node.proto.attribute:
        # ONNX leaves names with two underscores to tools.
        if attribute.name not in defined and not attribute.name.startswith("__"):
            raise Error(f"it has no attribute {attribute.name!r} in opset {node.opset}")
    for name, attribute in defined.items():
        if attribute.required and node.get(name) is None and name != "consumed_inputs":
            raise Error(f"it lacks the attribute {name!r}")
    # Exporters leave out the inputs that Resize 11 requires and does not read.
    needed = 1 if kind == "Resize" else own.min_input
    optional = [formal.option == own.FormalParameterOption.Optional for formal in own.inputs]
    if any(node.value(n) is None and optional[n : n + 1] != [True] for n in range(needed)):
        raise Error(f"it needs its first {needed} inputs")
    if node.get("is_test") == 0:
        raise Error(f"is_test=0, the training mode of opset {node.opset}, is not supported")
    return _broadcast_from_axis(node) if node.opset < 7 else node


def result_type(node: Node, number: int) -> DType | None:
    """An output's element type, where an attribute gives it or it is that of an input."""
    kind, own = node.proto.op_type, _schema(node.proto.op_type, node.opset)
    if kind == "Cast":
        if node.get("to") not in helper.get_all_tensor_dtypes():
            raise Error(f"{node.get('to')!r} is no element type")
        return helper.tensor_dtype_to_np_dtype(node.get("to"))
    if kind == "ConstantOfShape" and node.get("value") is not None:
        dtype: DType = node.get("value").dtype
        return dtype
    wanted = own.outputs[min(number, len(own.outputs) - 1)].type_str
    for formal, value in zip(own.inputs, node.inputs, strict=False):
        if formal.type_str == wanted and value is not None:
            return value.dtype
    return None


@cache
def _schema(kind: str, opset: int) -> Any:
    """ONNX Runtime's optimizer writes some ops into opsets before their first."""
    later = range(max(opset, 1), onnx.defs.onnx_opset_version())
    found = next((it for it in later if onnx.defs.has(kind, it)), onnx.defs.onnx_opset_version())
    return onnx.defs.get_schema(kind, found)


def _broadcast_from_axis(node: Node) -> Node:
    """Before opset 7, the second operand lined up with `axis`, and a slope with the channels."""
    first, second = node.value(0), node.value(1)
    if first is None or second is None:
        return node
    axis = node.get("axis") if node.get("broadcast") else None
    if node.proto.op_type == "PRelu" and second.shape and second.shape == first.shape[1:2]:
        axis = 1
    if axis is None or all(size == 1 for size in second.shape):
        return node
    missing = len(first.shape) - len(second.shape) - axis - len(first.shape) * (axis < 0)
    if not 0 <= missing <= len(first.shape) - len(second.shape):
        raise Error(f"{second.shape} does not fit into {first.shape} from axis {axis} on")
    widened = (..., *[None] * missing)
    if isinstance(second, Known):
        return replace(node, inputs=[first, Known(second.array[widened])])
    return replace(node, inputs=[first, as_tensor(second, node.graph)[widened]])
