"""What compiled graphs have in common: programs that are built already, and the workspace."""

from __future__ import annotations

import hashlib
from weakref import WeakValueDictionary

import torch

from rockfuse import api
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.graph.nodes import Network
from rockfuse.graph.ports import input_sizes
from rockfuse_dialects.sizes import symbols_in
from rockfuse_runtime import Device, Program
from rockfuse_runtime.device import Stream
from rockfuse_runtime.workspace import Workspace

_programs: WeakValueDictionary[object, Program] = WeakValueDictionary()
_workspaces: WeakValueDictionary[tuple[Device, Stream], Workspace] = WeakValueDictionary()


def program_for(source: Source, options: Options, tune_on: str | None) -> Program:
    """Layers that repeat, and a graph that PyTorch traces again at other sizes, are built once."""
    key = (_digest(source), options, tune_on)
    if (program := _programs.get(key)) is None:
        program = _programs[key] = api.build(source, options, tune_on)
    return program


def forget_programs() -> None:
    _programs.clear()


def _digest(source: Source) -> bytes:
    """Of all but the typical sizes, which a network does not print."""
    assert isinstance(source.code, Network)
    symbols = symbols_in(input_sizes(source.code))
    ranges = [(symbol.name, symbol.min, symbol.max, symbol.multiple_of) for symbol in symbols]
    digest = hashlib.sha256(repr((source.code, ranges)).encode())
    for array in source.weights.values():
        digest.update(array.tobytes())
    return digest.digest()


def workspace_for(device: Device, stream: Stream) -> Workspace:
    """That of the programs which first ran on this stream, where they take turns anyway."""
    return _workspaces.setdefault((device, stream), _SharedWorkspace(device))


class _SharedWorkspace(Workspace):
    def take(self, nbytes: int, stream: Stream, *, captured: bool = False) -> int:
        """A caller's graph may replay beside any other work, so it uses its own pool of memory.

        The block is free again at once, but only to what the stream captures after our launches.
        """
        if captured:
            return torch.empty(nbytes, dtype=torch.uint8, device="cuda").data_ptr()
        return super().take(nbytes, stream)
