"""The main loop for chips that stage tiles through registers: every AMD chip, and plain FMA."""

from __future__ import annotations

from collections.abc import Iterator

from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.gemm.product import BlockProduct, Sums
from rockfuse.lowering.kernels.gemm.tiles import RegisterCopy, Swizzled
from rockfuse.lowering.kernels.gemm.waves import WaveTile
from rockfuse.tiling.configs import PRECISION_BYTES
from rockfuse_dialects import index


def multiply_block(product: BlockProduct) -> Iterator[Sums]:
    """The next tile's loads are in flight while this one is multiplied."""
    kernel, config, size = product.kernel, product.config, PRECISION_BYTES[product.precision]
    wave = WaveTile(kernel, config, product.precision, product.run_length)
    copy_a = RegisterCopy(product.a, config.block_k, size)
    copy_b = RegisterCopy(product.b, config.block_k, size, wave.columns.position)
    row_bytes = config.block_k * size
    lds_a, lds_b = Swizzled(row_bytes, copy_a.across), Swizzled(row_bytes, copy_b.across)
    start_a = kernel.lds.allocate(config.block_m * row_bytes)
    start_b = kernel.lds.allocate(config.block_n * row_bytes)

    def stage(a: list[Value], b: list[Value]) -> None:
        copy_a.stage([as_operand(values, wave.element) for values in a], lds_a, start_a)
        copy_b.stage([as_operand(values, wave.element) for values in b], lds_b, start_b)
        kernel.barrier()

    def multiply(sums: list[Value]) -> list[Value]:
        return wave.multiply(
            lambda row, byte: lds_a.address(row, byte) + start_a,
            lambda row, byte: lds_b.address(row, byte) + start_b,
            sums,
        )

    stage(copy_a.fetch(index.ZERO), copy_b.fetch(index.ZERO))
    sums = wave.zeros()
    if product.steps.high > 1:
        with kernel.loop(product.steps - 1, sums) as loop:
            upcoming = copy_a.fetch(loop.step + 1), copy_b.fetch(loop.step + 1)
            kernel.intrinsics.keep_order()
            loop.carried = multiply(loop.carried)
            kernel.barrier()
            stage(*upcoming)
        sums = loop.carried
    return wave.results(multiply(sums))


def as_operand(values: Value, element: str) -> Value:
    """FP16 ALT multiplies f16 tensors as bf16: the upper half of each value's f32 form."""
    if values.element == element:
        return values
    return (
        values.astype("f32").bitcast("i32").shift_right_unsigned(16).astype("i16").bitcast(element)
    )
