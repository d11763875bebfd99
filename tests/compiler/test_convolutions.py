import zlib
from dataclasses import astuple, replace

import numpy as np
import pytest

import convolutions
import rockfuse as rf
import support
from convolutions import Case
from rockfuse.tiling.configs import GemmConfig


def check_drawn(target, number, **odds):
    seed = zlib.crc32(target.encode()) % 1000 * 4000 + number  # each target sees other cases
    case = convolutions.draw(seed, **odds)
    convolutions.check(case, target, seed, **convolutions.draw_options(case, target, seed))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1000, 1040))
def test_random_convolution_with_open_sizes_matches_pytorch(target, number):
    check_drawn(target, number, open_odds=1)


@pytest.mark.parametrize("number", range(24))
@pytest.mark.quick_one_in(5)
def test_random_convolution_matches_pytorch(target, number):
    check_drawn(target, number)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(24, 300))
def test_more_random_convolutions_match_pytorch(target, number):
    check_drawn(target, number)


@pytest.mark.parametrize(("target", "number"), [("gfx1201", 272), ("gfx942", 172)])
def test_cases_that_llvm_first_gives_a_waterfall_loop(target, number):
    check_drawn(target, number)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("direction", convolutions.DIRECTIONS[:3])
@pytest.mark.quick_one_in(2)
def test_the_tolerance_catches_an_off_by_one(direction, dtype):
    """A window that starts one late, and a sum that stops one short, among thousands of terms."""
    case = Case(direction, dtype, batch=8, channels=256, filters=256, image=(16, 16))
    arrays = convolutions.operands(case)

    def error(case_run, arrays_run):
        result = convolutions.pytorch(case_run, arrays_run)
        return convolutions.error(case, arrays, result.astype(arrays[first].dtype))

    first = next(iter(arrays))
    shortened = arrays[first].copy()
    shortened[-1, -1, -1, -1] = 0
    assert error(case, arrays) <= 1
    assert error(replace(case, padding=((1, 1), (0, 2))), arrays) > 1
    assert error(case, {**arrays, first: shortened}) > 1


@pytest.mark.parametrize("out_dtype", ["int32", "float32", "int8"])
def test_int8_results(target, out_dtype):
    case = Case(dtype="int8", channels=16, layouts=("nchw4c",) * 3)
    arrays = convolutions.operands(case)
    arrays["w"] = np.sign(arrays["w"]) * (np.abs(arrays["w"]) > 120).astype(np.int8)
    graph, inputs = convolutions.build(case, arrays, out_dtype=out_dtype)
    actual, expected = (
        support.run(rf.compile(graph, target), inputs),
        convolutions.pytorch(case, arrays),
    )
    assert 0.1 < (np.abs(expected) > 128).mean() < 0.9
    expected = expected.clip(-128, 127) if out_dtype == "int8" else expected
    np.testing.assert_array_equal(actual["result"], expected.astype(out_dtype), strict=True)


@pytest.mark.parametrize("direction", convolutions.DIRECTIONS[:3])
def test_depthwise_takes_the_direct_kernel(target, direction):
    case = Case(direction, channels=1, filters=1, groups=24, layouts=("nhwc",) * 3)
    assert "direct" in {kernel.solver for kernel in convolutions.check(case, target).kernels}


def test_a_long_weight_gradient_is_split_and_repeats_bit_for_bit(target):
    case = Case("backward_weight", "bfloat16", batch=8, image=(32, 32), layouts=("nhwc",) * 3)
    program, inputs = convolutions.check(case, target), convolutions.operands(case)
    assert len(program.launches) > 1
    assert not any("atom" in kernel.assembly for kernel in program.kernels)
    first, second = (support.run(program, inputs)["result"].tobytes() for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("chip", "dtype", "direction", "instruction"),
    [
        ("gfx942", "float16", "forward", "v_mfma_f32_32x32x8_f16"),
        ("gfx942", "bfloat16", "backward_weight", "v_mfma_f32_32x32x8_bf16"),
        ("gfx950", "float16", "backward_data", "v_mfma_f32_32x32x16_f16"),
        ("gfx950", "bfloat16", "forward", "v_mfma_f32_32x32x16_bf16"),
    ],
)
def test_a_convolution_on_32x32_mfma(chip, dtype, direction, instruction):
    case = Case(direction, dtype, channels=40, filters=136, layouts=("nhwc",) * 3)
    config = astuple(GemmConfig(128, 128, 32, 2, 2, instruction_m=32))
    program = convolutions.check(case, chip, solver="implicit_gemm", gemm_config=config)
    assert any(instruction in kernel.assembly for kernel in program.kernels)
