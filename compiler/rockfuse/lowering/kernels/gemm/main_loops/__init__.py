"""A GEMM's main loops, one a file. The first that applies to an instruction is its default."""

from functools import cache

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.kernels.gemm.main_loop import GemmLoop, MainLoop
from rockfuse.lowering.kernels.gemm.main_loops.direct import Direct
from rockfuse.lowering.kernels.gemm.main_loops.double_buffered import DoubleBuffered
from rockfuse.lowering.kernels.gemm.main_loops.ping_pong import PingPong
from rockfuse.lowering.kernels.gemm.main_loops.pipelined import Pipelined
from rockfuse.lowering.kernels.gemm.main_loops.staged import Staged
from rockfuse.lowering.kernels.gemm.main_loops.wgmma import Wgmma
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.tiling.space import ConfigSpace

MAIN_LOOPS = (Staged(), Pipelined(), Direct(), DoubleBuffered(), Wgmma(), PingPong())


@cache
def config_space(chip: Chip) -> ConfigSpace[GemmLoop]:
    return ConfigSpace(chip, MAIN_LOOPS)


def multiply_block(product: BlockProduct) -> Tile:
    loop = config_space(product.kernel.chip).loop_of(product.config, product.precision)
    assert isinstance(loop, MainLoop)
    return loop.emit(product)
