"""Python values as MLIR types and attributes, and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from mlir import ir

from rockfuse_dialects import size_text
from rockfuse_dialects.elements import ELEMENTS, element_bytes
from rockfuse_dialects.sizes import (
    Expression,
    Shape,
    Size,
    bound,
    is_open,
    product,
    typical_volume,
    volume,
)
from rockfuse_dialects.transforms import TRANSFORMS, Transform


def encode(value: Any) -> ir.Attribute:
    """Numbers, text, sequences, dictionaries and dataclasses."""
    match value:
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        case str():
            return ir.StringAttr.get(value)
        case tuple() | list():
            return ir.ArrayAttr.get([encode(item) for item in value])
        case dict():
            return ir.DictAttr.get({key: encode(item) for key, item in value.items()})
        case Expression():
            return encode({"open": size_text.declared(value)})
        case Transform():
            return encode({"kind": type(value).__name__.lower(), **vars(value)})
    return encode({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})


def decode(attribute: ir.Attribute) -> Any:
    """Undoes `encode`, giving tuples for sequences and dictionaries for other dataclasses."""
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(decode(item) for item in attribute)
    if not isinstance(attribute, ir.DictAttr):
        return attribute.value
    entries = (attribute[i] for i in range(len(attribute)))
    fields = {entry.name: decode(entry.attr) for entry in entries}
    if "open" in fields:
        return size_text.parse(fields["open"])
    return TRANSFORMS[fields.pop("kind")](**fields) if "kind" in fields else fields


def get(op: ir.OpView, name: str, default: Any = None) -> Any:
    return decode(op.attributes[name]) if name in op.attributes else default


def put(op: ir.OpView, **attributes: Any) -> None:
    for name, value in attributes.items():
        op.attributes[name] = encode(value)


def scalar_type(element: str) -> ir.Type:
    return _parsed_in(ir.Context.current, ELEMENTS[element].storage)


@cache
def _parsed_in(context: ir.Context, text: str) -> ir.Type:
    return ir.Type.parse(text, context)


def tensor_type(shape: Iterable[Size], element: str) -> ir.RankedTensorType:
    """Sizes are given at their bounds. Where one is open, the encoding holds the true shape."""
    shape = tuple(shape)
    if not is_open(*shape):
        return ir.RankedTensorType.get(list(shape), scalar_type(element))
    # MLIR counts elements in 64 bits, which the bounds of several open sizes together may pass.
    fits = volume(size for size in shape if size) < 1 << 62
    shown = [bound(size) if fits or not is_open(size) else 1 for size in shape]
    return ir.RankedTensorType.get(shown, scalar_type(element), encode(shape))


def shape_of(value: ir.Value) -> Shape:
    tensor = value.type
    return tuple(tensor.shape) if tensor.encoding is None else _open_shape(tensor.encoding)


_open_shape = lru_cache(4096)(decode)


def element_of(value: ir.Value) -> str:
    return str(value.type.element_type)


def exact_bytes(value: ir.Value) -> Size:
    return product(shape_of(value)) * element_bytes(element_of(value))


def typical_bytes(value: ir.Value) -> int:
    return typical_volume(shape_of(value)) * element_bytes(element_of(value))


def nbytes_of(value: ir.Value) -> int:
    """At most."""
    return volume(shape_of(value)) * element_bytes(element_of(value))
