"""A tile of one of a kernel's tensors. Loading it runs the tensor's prologue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlir import ir

from rockfuse.hardware.layouts import Layout
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Guards
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.tiles.shared_masks import share_masks
from rockfuse.lowering.emit.tiles.tile import Place, Tile, places
from rockfuse.lowering.emit.values import Value
from rockfuse_dialects import index, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import is_open
from rockfuse_dialects.transforms import Coordinates


@dataclass(frozen=True)
class GlobalTile:
    """From `origin` on, along the tensor's last axes.

    The very last is the one that gets summed, so it is zero from `limit` on, or else past its end.
    Past the end of another axis, the tile holds values that nobody may use.
    """

    kernel: KernelBuilder
    buffers: Mapping[ir.Value, Buffer]
    tensor: ir.Value
    origin: Coordinates
    limit: Index | None = None

    def window(self, *offsets: Index | int) -> GlobalTile:
        return replace(self, origin=self._moved(offsets))

    def locate(self, at: Coordinates) -> tuple[Coordinates, Guards, Guards]:
        """The tensor's coordinates, the guards past which it is zero, and those of the others."""
        shape, moved = shape_of(self.tensor), self._moved(at)
        limit = index.constant(shape[-1]) if self.limit is None else self.limit
        return moved, access.below(moved[-1:], [limit]), access.inside(moved[:-1], shape[:-1])

    def load(self, layout: Layout) -> Tile:
        return Tile(self.kernel, layout, list(map(self.fragment, self.prepared(layout))))

    def prepared(self, layout: Layout) -> list[Place]:
        """The places to load, whose masks lanes have now shared. All threads take part."""
        own = places(self.kernel, layout)
        for place in own if is_open(*shape_of(self.tensor)) else ():
            at, zeros, _ = self.locate(place.at)
            guards = zeros + access.stored_access(self.tensor, at).guards
            share_masks(self.kernel, guards, place.thread_tile)
        return own

    @property
    def buffer(self) -> Buffer | None:
        """The argument that it shows, unless it has a prologue or pads with more than zeros."""
        base, view = rock.split_view(self.tensor)
        paddings = view.locate(access.axes(view.shape))[1]
        return None if any(padding.fill for padding in paddings) else self.buffers.get(base)

    def fragment(self, place: Place, loaded: Mapping[ir.Value, Value] | None = None) -> Value:
        """What has been `loaded` of an argument is not read again."""
        at, zeros, unused = self.locate(place.at)
        tensors = Tensors(self.kernel, self.buffers, place.thread_tile, loaded)
        return tensors.read(self.tensor, at, 0.0, zeros, unused).astype(element_of(self.tensor))

    def _moved(self, offsets: tuple[Index | int, ...]) -> Coordinates:
        padded = (*[0] * (len(self.origin) - len(offsets)), *offsets)
        return tuple(start + offset for start, offset in zip(self.origin, padded, strict=True))
