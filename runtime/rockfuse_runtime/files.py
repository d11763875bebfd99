"""Writing files whole or not at all, and tensors as safetensors."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from rockfuse_runtime.dtypes import SPELLINGS, Array
from rockfuse_runtime.errors import Error, unknown


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an error."""
    final = Path(path)
    partial = final.parent / f".{secrets.token_hex(8)}.partial"
    try:
        try:
            with partial.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {final}: {error.strerror}") from error


def write(path: str | os.PathLike[str], data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error


def dump_tensors(tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    data = safetensors.numpy.save(dense, metadata)
    if not metadata:
        return data
    # The library orders metadata at random, but equal tensors should give equal files.
    header, start = header_of(data)
    text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + memoryview(data)[start:]


def header_of(data: bytes) -> tuple[dict[str, Any], int]:
    """The header of valid safetensors, and where the tensors start."""
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), start


def parse_tensors(data: bytes) -> dict[str, Array]:
    """Unlike safetensors' own NumPy reader, this one knows bfloat16."""
    dtypes = {spelling.safetensors: dtype for dtype, spelling in SPELLINGS.items()}
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise Error(f"not valid safetensors: {error}") from None
    tensors = {}
    for name, entry in entries:
        if entry["dtype"] not in dtypes:
            raise unknown(f"type of tensor {name!r},", entry["dtype"], dtypes)
        tensors[name] = np.frombuffer(entry["data"], dtypes[entry["dtype"]]).reshape(entry["shape"])
    return tensors
