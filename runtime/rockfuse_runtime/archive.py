"""The program file: a zip of a JSON manifest and the members that it lists, with checksums.

The manifest mirrors the dataclasses in program.py, so their fields are the format.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import struct
import types
import typing
import zipfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

import numpy as np

from rockfuse_runtime import files, format1, tensor_files
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error

FORMAT = "rockfuse program"
VERSION = 2
MANIFEST = "manifest.json"
# How much more than its file a program may take once it is unpacked.
MAX_GROWTH = 1 << 30

# Marks a field that is stored as a member of its own, which the manifest names.
OWN_MEMBER = {"own_member": True}

# What precedes a zip member ends in the lengths of its name and of its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")

Member = bytes | str | dict[str, Array]
T = TypeVar("T")
_field_types = cache(typing.get_type_hints)


def write(program: Any, path: str | os.PathLike[str]) -> None:
    digests = {}
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def store(name: str, content: Member) -> None:
            # Weights barely shrink, and can be mapped if they are stored as they are.
            bulky, digest = isinstance(content, dict), hashlib.sha256()
            entry = zipfile.ZipInfo(name)  # its fixed date makes equal programs equal files
            entry.compress_type = zipfile.ZIP_STORED if bulky else zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=bulky) as member:
                for piece in _serialize(content):
                    digest.update(piece)
                    member.write(piece)
            digests[name] = digest.hexdigest()

        described = describe(program, store)
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "sha256": {"program": _digest(described), **digests},
            "program": described,
        }
        store(MANIFEST, json.dumps(manifest, indent=1))


def _serialize(content: Member) -> Iterable[bytes | memoryview]:
    if isinstance(content, dict):
        return tensor_files.serialize(content)
    return [content.encode() if isinstance(content, str) else content]


def read(kind: type[T], path: str | os.PathLike[str]) -> T:
    try:
        file = Path(path).open("rb")  # noqa: SIM115  (its errors are told apart from the content's)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            _check_size(archive, os.fstat(file.fileno()).st_size)
            return _read(kind, archive, file)
    except _NewerError as newer:
        raise Error(
            f"{path} has format version {newer}, and this rockfuse reads up to version {VERSION}: "
            "upgrade rockfuse"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # zipfile, its decompressors and json each have errors of their own
        raise Error(f"{path} is damaged, or is no rockfuse program: {error}") from error


class _NewerError(Exception):
    pass


def _check_size(archive: zipfile.ZipFile, packed: int) -> None:
    if (unpacked := sum(it.file_size for it in archive.infolist())) > packed + MAX_GROWTH:
        raise ValueError(
            f"it would unpack to {unpacked:,} bytes, past the limit of {MAX_GROWTH:,} over its size"
        )


def _read(kind: type[T], archive: zipfile.ZipFile, file: BinaryIO) -> T:
    manifest = json.loads(archive.read(MANIFEST))
    if manifest["format"] != FORMAT or manifest["version"] < 1:
        raise ValueError(f"its format is {manifest['format']!r}, version {manifest['version']}")
    if manifest["version"] > VERSION:
        raise _NewerError(manifest["version"])
    digests = dict(manifest["sha256"])

    def checked(name: str, content: Any) -> Any:
        # Taking the digest out lets no member be unpacked twice.
        if digests.pop(name, None) != _digest(content):
            raise ValueError(f"the checksum of {name!r} is wrong, so the file was altered")
        return content

    def member(name: str) -> Array:
        return checked(name, _contents(archive, file, name))

    described = checked("program", manifest["program"])
    if manifest["version"] == 1:
        described = format1.convert(described)
    return typing.cast(T, _parse(kind, described, member))


def _contents(archive: zipfile.ZipFile, file: BinaryIO, name: str) -> Array:
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED:
        return np.frombuffer(archive.read(name), np.uint8)
    file.seek(entry.header_offset)
    lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return tensor_files.contents(file, file.tell() + sum(lengths), entry.file_size)


def _digest(content: Any) -> str:
    if not isinstance(content, np.ndarray):
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    digest = hashlib.sha256()
    for piece in tensor_files.pieces(content):
        digest.update(piece.data)
    return digest.hexdigest()


def describe(value: Any, store: Callable[[str, Member], None] | None = None, at: str = "") -> Any:
    """`value` as JSON data. Bulky fields go to `store`.

    Without one it gives a listing, which leaves them out and adds a record's `LISTED` properties.
    """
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
            store(name, item)
            described[field.name] = name
    if store is None:
        described |= {name: getattr(value, name) for name in getattr(value, "LISTED", ())}
    return described


def _parse(kind: Any, data: Any, member: Callable[[str], Array]) -> Any:
    """Checks `data` against the type `kind`, and builds it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        for option in arguments:
            if _suits(option, data):
                return _parse(option, data, member)
    if origin is tuple and isinstance(data, list):
        return tuple(_parse(arguments[0], item, member) for item in data)
    if origin is dict and isinstance(data, dict):
        return {key: _parse(arguments[1], item, member) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        values = {}
        for field in dataclasses.fields(kind):
            hint, item = _field_types(kind)[field.name], data[field.name]
            if field.metadata == OWN_MEMBER:
                values[field.name] = _decode(hint, member(item))
            else:
                values[field.name] = _parse(hint, item, member)
        return kind(**values)
    if type(data) is kind or (origin is Literal and data in arguments):
        return data
    raise TypeError(f"{data!r:.60} is no {getattr(kind, '__name__', kind)}")


def _suits(kind: Any, data: Any) -> bool:
    """Records that share a union differ in their `name`."""
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return bool(getattr(kind, "name", None) == data.get("name"))
    return type(data) is kind


def _decode(kind: Any, content: Array) -> Member:
    if kind is bytes:
        return content.tobytes()
    return content.tobytes().decode() if kind is str else tensor_files.parse(content)[0]
