"""What the attention kernels ask of the matrix unit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from mlir import ir

from rockfuse.hardware.layouts import Layout
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.kernels.attention.block import Block
from rockfuse.tiling.attention import slab_width
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import bound


@dataclass(frozen=True, eq=False)
class Stream:
    """A tensor whose rows go by. They are compared with those of `held`, or `summed`, or both."""

    tensor: ir.Value
    held: ir.Value | None = None
    summed: bool = False
    # Whether the comparison is with the output's gradient.
    of_gradient: bool = False

    @property
    def width(self) -> int:
        return bound(shape_of(self.tensor)[-1])


class Products(ABC):
    """A product may be asynchronous, so its tile must pass through `wait` before any other use."""

    # That of a comparison.
    scores: Layout

    def __init__(self, block: Block) -> None:
        self._block, self._kernel, self._config = block, block.kernel, block.config
        self._instruction = block.instruction

    @abstractmethod
    def step(self, number: Index) -> AbstractContextManager[None]:
        """Within it, products read this step's rows. A barrier parts it from the next."""

    def prefetch(self) -> None:  # noqa: B027
        """Marks where a step has time to spare for loads of later ones."""

    @abstractmethod
    def compare(self, stream: Stream) -> Tile:
        """Each held row times each streamed one."""

    @abstractmethod
    def zeros(self, stream: Stream) -> Tile:
        """Sums for the workgroup's slice of the stream's width."""

    @abstractmethod
    def add(self, weights: Tile, stream: Stream, sums: Tile) -> Tile:
        """The sums, plus the streamed rows by these weights, which lie as scores do."""

    def wait(self, tiles: Sequence[Tile], pending: int = 0) -> list[Tile]:
        """The tiles, once all but the `pending` latest products are done."""
        return list(tiles)

    @abstractmethod
    def for_epilogue(self, sums: Tile) -> Tile:
        """In fragments that each suit one store."""

    def _compared_width(self, stream: Stream) -> int:
        return slab_width(stream.width, self._instruction)

    def _slice_width(self, stream: Stream) -> int:
        return self._config.slice_width(stream.width, self._instruction)
