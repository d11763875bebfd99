"""The program file: a zip of a JSON manifest and the members that it lists, with checksums.

The manifest mirrors the dataclasses in program.py, so their fields are the format.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import types
import typing
import zipfile
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

from rockfuse_runtime import files
from rockfuse_runtime.errors import Error

FORMAT = "rockfuse program"
VERSION = 1
MANIFEST = "manifest.json"

# Marks a field that is stored as a member of its own, which the manifest names.
OWN_MEMBER = {"own_member": True}

T = TypeVar("T")
_field_types = cache(typing.get_type_hints)


def write(program: Any, path: str | os.PathLike[str]) -> None:
    members: dict[str, bytes] = {}
    described = describe(program, members.__setitem__)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in members.items()},
        "program": described,
    }
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {MANIFEST: json.dumps(manifest, indent=1).encode(), **members}.items():
            # Weights barely shrink. A fixed date makes equal programs equal files.
            method = zipfile.ZIP_STORED if name == "weights" else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), data, method)


def read(kind: type[T], path: str | os.PathLike[str]) -> T:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            if manifest["version"] > VERSION:
                raise Error(
                    f"{path} has format version {manifest['version']}, and this rockfuse reads "
                    f"up to version {VERSION}: upgrade rockfuse"
                )

            def member(name: str) -> bytes:
                data = archive.read(name)
                if hashlib.sha256(data).hexdigest() != manifest["sha256"][name]:
                    raise ValueError(f"the checksum of {name} is wrong")
                return data

            return typing.cast(T, _parse(kind, manifest["program"], member))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise Error(f"{path} is damaged, or is no rockfuse program: {error}") from error


def describe(value: Any, store: Callable[[str, bytes], None] | None = None, at: str = "") -> Any:
    """`value` as JSON data. Bulky fields go to `store`, or are left out if there is none."""
    if isinstance(value, tuple):
        return [describe(item, store, f"{at}{number}/") for number, item in enumerate(value)]
    if not dataclasses.is_dataclass(value):
        return value
    described = {}
    for field in dataclasses.fields(value):
        item, name = getattr(value, field.name), at + field.name
        if field.metadata != OWN_MEMBER:
            described[field.name] = describe(item, store, f"{name}/")
        elif store is not None:
            if isinstance(item, dict):
                item = files.dump_tensors(item)
            store(name, item.encode() if isinstance(item, str) else item)
            described[field.name] = name
    return described


def _parse(kind: Any, data: Any, member: Callable[[str], bytes]) -> Any:
    """Checks `data` against the type `kind`, and builds it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        records = list(filter(dataclasses.is_dataclass, arguments))
        kind = next(
            (it for it in arguments if type(data) is it), records[0] if records else arguments[0]
        )
        return _parse(kind, data, member)
    if origin is tuple and isinstance(data, list):
        return tuple(_parse(arguments[0], item, member) for item in data)
    if origin is dict and isinstance(data, dict):
        return {key: _parse(arguments[1], item, member) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        values = {}
        for field in dataclasses.fields(kind):
            hint, item = _field_types(kind)[field.name], data[field.name]
            if field.metadata == OWN_MEMBER:
                decode = {bytes: bytes, str: bytes.decode}.get(hint, files.parse_tensors)
                values[field.name] = decode(member(item))  # type: ignore[operator]
            else:
                values[field.name] = _parse(hint, item, member)
        return kind(**values)
    if type(data) is kind or (origin is Literal and data in arguments):
        return data
    raise TypeError(f"{data!r:.60} is no {getattr(kind, '__name__', kind)}")
