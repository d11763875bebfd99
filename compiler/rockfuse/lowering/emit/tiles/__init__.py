"""Register tiles that carry their layouts. GEMMs, rnns and reductions are written over these."""

from rockfuse.lowering.emit.tiles.conversion import to_layout
from rockfuse.lowering.emit.tiles.global_tile import GlobalTile
from rockfuse.lowering.emit.tiles.mma import Accumulator, as_operand, mma
from rockfuse.lowering.emit.tiles.reduction import reduce, reduce_in_registers, reduce_together
from rockfuse.lowering.emit.tiles.shared_tile import SharedTile
from rockfuse.lowering.emit.tiles.tile import Place, Tile, fragments_of, holding, places, positions
from rockfuse.lowering.emit.tiles.transposed_tile import TransposedTile

__all__ = [
    "Accumulator",
    "GlobalTile",
    "Place",
    "SharedTile",
    "Tile",
    "TransposedTile",
    "as_operand",
    "fragments_of",
    "holding",
    "mma",
    "places",
    "positions",
    "reduce",
    "reduce_in_registers",
    "reduce_together",
    "to_layout",
]
