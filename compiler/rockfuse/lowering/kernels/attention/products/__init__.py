"""How an attention's tiles reach the chip's multiply instruction: a file for each kind of those."""

from collections.abc import Sequence

from rockfuse.lowering.kernels.attention.block import Block
from rockfuse.lowering.kernels.attention.products.interface import Products, Stream
from rockfuse.lowering.kernels.attention.products.staged import Staged
from rockfuse.lowering.kernels.attention.products.wgmma import Wgmma

__all__ = ["Products", "Stream", "products_for"]


def products_for(block: Block, streams: Sequence[Stream]) -> Products:
    """It has begun to load the held rows and the first step's."""
    return (Wgmma if block.instruction.reads_lds else Staged)(block, streams)
