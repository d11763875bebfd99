"""Runs one of our ops as a program of its own, for a graph that another backend has compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from rockfuse.build.compilation import Source
from rockfuse.graph.graph import Dim, Graph
from rockfuse.graph.operation import map_tensors
from rockfuse.graph.tensor import Tensor
from rockfuse.torch.runner import Runner, Settings

_BOUND = 1 << 24

Converter = Callable[..., Sequence[Tensor]]


class _Operand(NamedTuple):
    """An open axis has its name in place of a size."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype


def run(converter: Converter, arguments: Sequence[Any], axes: Sequence[str]) -> list[torch.Tensor]:
    """`axes` has a letter for each leading axis of an argument that is open, and else a dot."""
    tensors: list[torch.Tensor] = []
    sizes: dict[str, int] = {}

    def described(value: Any, letters: str) -> Any:
        if isinstance(value, list):
            return tuple(described(item, letters) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value)
        named = zip(letters.ljust(value.ndim, "."), value.shape, strict=False)
        shape = (
            name if name != "." and size and sizes.setdefault(name, size) == size else size
            for name, size in named
        )
        return _Operand(tuple(shape), value.dtype)

    padded = [*axes, *[""] * (len(arguments) - len(axes))]
    signature = tuple(map(described, arguments, padded))
    built = _slot(converter, signature, tensors[0].device)
    if not built:
        built.append(Runner(_source(converter, signature, sizes), tensors[0].device, Settings()))
    for requirement in built[0].requirements:
        requirement.check(sizes)
    return built[0](tensors, built[0].prepare(sizes))


@lru_cache(64)
def _slot(*key: object) -> list[Runner]:
    """The first call fills it, and its sizes are the typical ones."""
    return []


def _source(converter: Converter, signature: tuple[Any, ...], sizes: dict[str, int]) -> Source:
    graph = Graph()
    dims: dict[Any, Any] = {name: Dim(name, _BOUND, typical=size) for name, size in sizes.items()}

    def declared(value: Any) -> Any:
        if not isinstance(value, _Operand):
            return value
        shape = [dims.get(size, size) for size in value.shape]
        return graph.input(f"input {len(graph.nodes)}", shape, value.dtype)

    for number, result in enumerate(converter(*map_tensors(declared, signature))):
        graph.output(f"output {number}", result)
    return Source.of(graph)
