"""A model's parameters as a safetensors file, in their logical shapes, as other tools read them."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rockfuse_runtime import binding, files, tensor_files
from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error
from rockfuse_runtime.program import Port

VERSION = 1
_VERSION_KEY, _DIGEST_KEY = "rockfuse_checkpoint", "rockfuse_sha256"


def write(path: str | os.PathLike[str], state: Mapping[str, DeviceArray]) -> None:
    """The header goes in last, once the digest is known; its length does not depend on that."""
    digest = hashlib.sha256()

    def header() -> tuple[bytes, dict[str, int]]:
        metadata = {_VERSION_KEY: str(VERSION), _DIGEST_KEY: digest.hexdigest()}
        return tensor_files.header(state, metadata)

    offsets = header()[1]
    with files.replacing(path) as file:
        for name, array in sorted(state.items()):
            digest.update(_label(name, array))
            file.seek(offsets[name])
            for piece in array.pieces():
                digest.update(piece.data)
                file.write(piece.data)
        file.seek(0)
        file.write(header()[0])


def read(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Also reads the files of other tools, which have no version and no checksum."""
    tensors, metadata = tensor_files.load(path)
    if (version := metadata.get(_VERSION_KEY, str(VERSION))) != str(VERSION):
        raise Error(
            f"{path} has format version {version}, and this rockfuse reads version {VERSION}: "
            "upgrade rockfuse"
        )
    if _DIGEST_KEY in metadata and metadata[_DIGEST_KEY] != _digest(tensors):
        raise Error(f"{path} is damaged: its checksum is wrong, so the file was altered")
    return tensors


def _digest(state: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(state.items()):
        digest.update(_label(name, array))
        for piece in tensor_files.pieces(array):
            digest.update(piece.data)
    return digest.hexdigest()


def _label(name: str, array: tensor_files.Shaped) -> bytes:
    return json.dumps([name, array.dtype.name, array.shape]).encode()


def match(state: Mapping[str, Any], ports: Sequence[Port], *, strict: bool) -> dict[str, Array]:
    """The arrays for these parameters, each with the right shape and type."""
    if not isinstance(state, Mapping):
        raise Error(f"expected arrays by name, or a path, but got a {type(state).__name__}")
    if strict:
        binding.check_names("parameter", state, ports, all_needed=True)
    arrays = {}
    for port in ports:
        if port.name in state:
            label = f"parameter {port.name!r}"
            array = binding.on_host(label, state[port.name])
            binding.match_shape(label, port, array.shape, {})
            arrays[port.name] = binding.convert(label, port, array)
    return arrays
