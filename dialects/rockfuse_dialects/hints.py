"""Checks a decoded attribute against a type hint."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, get_args, get_origin

from rockfuse_dialects.transforms import Transform

# An integer's annotation is its least value.
Count = Annotated[int, 0]
Positive = Annotated[int, 1]

_WORDS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def misfits(path: str, value: object, hint: Any) -> Iterator[str]:
    """A sentence on each part of `value` that does not fit. `path` is what to call the whole."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return
    if origin in (typing.Union, UnionType):
        by_option = [list(misfits(path, value, option)) for option in arguments]
        yield from min(by_option, key=len)
    elif origin is tuple and isinstance(value, tuple):
        items = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(items) != len(value):
            yield f"{path} must have {len(items)} items, not {len(value)}"
        for number, (item, own) in enumerate(zip(value, items, strict=False)):
            yield from misfits(f"{path}[{number}]", item, own)
    elif hint is Transform and isinstance(value, Transform):
        yield from _of_record(path, vars(value), type(value))
    elif _is_record(hint) and isinstance(value, dict):
        yield from _of_record(path, value, hint)
    elif not _is_a(value, hint):
        yield f"{path} must be {_describe(hint)}, not {value!r}"


def _is_record(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint) or typing.is_typeddict(hint)


def _of_record(path: str, value: Mapping[str, object], record: type) -> Iterator[str]:
    hints, optional = _fields(record)
    for name, item in value.items():
        if name in hints:
            yield from misfits(f"{path}.{name}", item, hints[name])
        else:
            yield f"{path} has an unknown field {name!r}; it may have: {', '.join(hints)}"
    for name in hints:
        if name not in value and name not in optional:
            yield f"{path} lacks the field {name!r}"


@cache
def _fields(record: type) -> tuple[dict[str, Any], set[str]]:
    """The hint of each field, and the fields that may be left out."""
    hints = typing.get_type_hints(record, include_extras=True)
    if dataclasses.is_dataclass(record):
        fields = dataclasses.fields(record)
        return hints, {field.name for field in fields if field.default is not dataclasses.MISSING}
    optional = {name for name, hint in hints.items() if get_origin(hint) is NotRequired}
    return hints | {name: get_args(hints[name])[0] for name in optional}, optional


def _is_a(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin is Annotated:
        return _is_a(value, arguments[0]) and value >= arguments[1]
    if hint is float:
        return isinstance(value, int | float)
    if hint is int:
        return type(value) is int
    return not typing.is_typeddict(hint) and isinstance(value, origin or hint)


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if origin is Annotated:
        return f"{_describe(arguments[0])} of at least {arguments[1]}"
    if origin is dict or _is_record(hint):
        return "a dictionary"
    return "an array" if origin is tuple else _WORDS.get(hint) or f"a {hint.__name__.lower()}"
