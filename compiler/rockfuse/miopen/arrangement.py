"""A tensor's layout as a driver line spells it: NHWC, NCHWc, or rocMLIR's NGC01."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rockfuse.graph.graph import Graph
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import Array, DType


@dataclass(frozen=True)
class Arrangement:
    """Either a `layout` of rockfuse's, or, where the group is an axis apart, an `order`.

    `order` arranges the axes that remain after the group is split off axis `grouped_axis`.
    """

    layout: str | None = None
    order: tuple[int, ...] = ()
    grouped_axis: int = 1
    groups: int = 1

    @staticmethod
    def parse(text: str, rank: int, groups: int, block: int, *, is_filter: bool) -> Arrangement:
        spatial, grouped = "dhw"[-rank:], "n" if is_filter else "c"
        letters = text.removesuffix("c") if text[:-1].isupper() else text
        letters = letters.lower().replace("k", "n" if is_filter else "c")
        letters = letters.translate(str.maketrans("012"[:rank] + "zyx", spatial + "dhw"))
        letters = letters or f"nc{spatial}"
        if groups == 1 or f"g{grouped}" in letters:
            letters = letters.replace("g", "", 1)
        axes = f"nc{spatial}".replace(grouped, f"g{grouped}" if "g" in letters else grouped)
        if sorted(letters) != sorted(axes):
            raise Error(
                f"{text!r} is no layout for {rank} spatial axes, such as N{spatial.upper()}C"
            )
        if "g" in letters:
            return Arrangement(None, tuple(map(axes.index, letters)), axes.index("g"), groups)
        return Arrangement(letters + (f"{block}c" if block > 1 else ""))

    def input(self, g: Graph, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if not self.order:
            return g.input(name, shape, dtype, self.layout)
        stored = [self._split(shape)[axis] for axis in self.order]
        return g.input(name, stored, dtype).permute(self._undo()).reshape(shape)

    def output(self, name: str, tensor: Tensor) -> None:
        if self.order:
            tensor = tensor.reshape(self._split(tensor.shape)).permute(self.order)
        tensor.graph.output(name, tensor, self.layout)

    def logical(self, array: Array, shape: tuple[int, ...]) -> Array:
        """An input's or output's array as (N, C, ...)."""
        return array.transpose(self._undo()).reshape(shape) if self.order else array

    def _split(self, shape: tuple[Any, ...]) -> tuple[int, ...]:
        at = self.grouped_axis
        return (*shape[:at], self.groups, shape[at] // self.groups, *shape[at + 1 :])

    def _undo(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]
