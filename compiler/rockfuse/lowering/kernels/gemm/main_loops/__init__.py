"""A GEMM's main loops, one a file."""

from collections.abc import Iterator

from rockfuse.lowering.kernels.gemm.main_loops import staged, wgmma
from rockfuse.lowering.kernels.gemm.product import BlockProduct, Sums


def multiply_block(product: BlockProduct) -> Iterator[Sums]:
    return (wgmma if product.instruction.family == "wgmma" else staged).multiply_block(product)
