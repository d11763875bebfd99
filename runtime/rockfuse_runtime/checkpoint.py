"""A model's parameters as a safetensors file, in their logical shapes, as other tools read them."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rockfuse_runtime import binding, files
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error
from rockfuse_runtime.program import Port

VERSION = 1
_VERSION_KEY, _DIGEST_KEY = "rockfuse_checkpoint", "rockfuse_sha256"


def write(path: str | os.PathLike[str], state: Mapping[str, Array]) -> None:
    metadata = {_VERSION_KEY: str(VERSION), _DIGEST_KEY: _digest(state)}
    files.write(path, files.dump_tensors(state, metadata))


def read(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Also reads the files of other tools, which have no version and no checksum."""
    data = files.read(path)
    try:
        tensors = files.parse_tensors(data)
    except Error as error:
        raise Error(f"{path} is damaged, or is no checkpoint: {error}") from None
    metadata = files.header_of(data)[0].get("__metadata__") or {}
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
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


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
            binding.match_shape(label, port, array.shape, {}, {})
            arrays[port.name] = binding.convert(label, port, array)
    return arrays
