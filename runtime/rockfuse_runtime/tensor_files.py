"""Tensors as safetensors, read and written a piece at a time so that no second copy is held.

The safetensors library holds whole files in memory, and its NumPy reader lacks bfloat16.
"""

from __future__ import annotations

import itertools
import json
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from rockfuse_runtime import files
from rockfuse_runtime.dtypes import SPELLINGS, Array, DType
from rockfuse_runtime.errors import Error, unknown

PIECE_BYTES = 1 << 24
_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {spelling.safetensors: dtype for dtype, spelling in SPELLINGS.items()}


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...


class _Mapping(mmap.mmap):
    """A mapped file, which can tell whether it has since been written over in place."""

    name: str
    _descriptor: int
    _stamp: tuple[int, int]

    @staticmethod
    def of(file: BinaryIO) -> _Mapping:
        mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.name, mapping._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(mapping, os.close, mapping._descriptor).atexit = False
        mapping._stamp = mapping._status()
        return mapping

    def check(self) -> None:
        if self._status() != self._stamp:
            raise Error(f"{self.name} was written over after it was read: load it again")

    def _status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def contents(file: BinaryIO, start: int, nbytes: int) -> Array:
    """Bytes of a file. More than one piece are mapped, and take memory only while in use."""
    if nbytes > PIECE_BYTES:
        return np.ndarray(nbytes, np.uint8, _Mapping.of(file), start)
    file.seek(start)
    return np.frombuffer(file.read(nbytes), np.uint8)


def pieces(array: Array) -> Iterator[Array]:
    """The bytes of an array in row-major order. Pages of a mapped file are dropped once used."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    mapping = owner if isinstance(owner, _Mapping) else None
    if mapping is not None:
        mapping.check()
    data = np.ravel(array).view(np.uint8)
    for start in range(0, data.size, PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


def header(
    tensors: Mapping[str, Shaped], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and each tensor's offset in it. Wide types go first, to be aligned."""
    entries: dict[str, object] = {_METADATA: metadata} if metadata else {}
    offsets, end = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
        shape, dtype = tensors[name].shape, tensors[name].dtype
        offsets[name], end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {
            "dtype": SPELLINGS[dtype].safetensors,
            "shape": shape,
            "data_offsets": [offsets[name], end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    return start, {name: len(start) + offset for name, offset in offsets.items()}


def serialize(tensors: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    start, offsets = header(tensors)
    yield start
    yield from (piece.data for name in offsets for piece in pieces(tensors[name]))


def save(path: str | os.PathLike[str], tensors: Mapping[str, Array]) -> None:
    with files.replacing(path) as file:
        file.writelines(serialize(tensors))


def load(path: str | os.PathLike[str]) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors, which are read-only, and the metadata."""
    try:
        with Path(path).open("rb") as file:
            if file.seekable():
                data = contents(file, 0, os.fstat(file.fileno()).st_size)
            else:
                data = np.frombuffer(file.read(), np.uint8)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    try:
        return parse(data)
    except Error as error:
        raise Error(f"{path} is damaged, or is no checkpoint: {error}") from None


def parse(data: Array) -> tuple[dict[str, Array], dict[str, str]]:
    """Views of `data`, and the metadata."""
    length = int.from_bytes(data[:8].tobytes(), "little")
    body, tensors, spans = data[8 + length :], {}, []
    try:
        if length > min(data.size - 8, _MAX_HEADER_BYTES):
            raise ValueError("its header is cut short")
        entries = json.loads(data[8 : 8 + length].tobytes())
        metadata = dict(entries.pop(_METADATA, None) or {})
        for name, entry in entries.items():
            if entry["dtype"] not in _TYPES:
                raise unknown(f"type of tensor {name!r},", entry["dtype"], _TYPES)
            (start, end), shape = entry["data_offsets"], tuple(entry["shape"])
            tensors[name] = body[start:end].view(_TYPES[entry["dtype"]]).reshape(shape)
            if tensors[name].shape != shape or start > end:
                raise ValueError(f"tensor {name!r} has an impossible shape")
            spans.append((start, end))
        joints = itertools.pairwise([(0, 0), *sorted(spans), (body.size, body.size)])
        if any(end != start for (_, end), (start, _) in joints):
            raise ValueError("its tensors do not fill it exactly")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Error(f"not valid safetensors: {error}") from None
    return tensors, metadata
