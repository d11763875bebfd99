"""AMD's pipelined main loops give PyTorch's results, through each way of feeding an operand."""

import random
from dataclasses import astuple, replace

import pytest

import convolutions
import rockfuse as rf
import support
from convolutions import Case
from rockfuse.tiling.configs import GemmConfig

LOOPS = {
    "gfx908": "pipelined",
    "gfx90a": "pipelined",
    "gfx942": "pipelined",
    "gfx950": "direct",
    "gfx1100": "double_buffered",
    "gfx1201": "double_buffered",
}
NHWC = ("nhwc",) * 3


@pytest.mark.parametrize("direction", convolutions.DIRECTIONS[:3])
@pytest.mark.parametrize(
    ("chip", "tile", "transposer"),
    [
        ("gfx942", (64, 64, 64, 2, 2, 1), "v_perm"),
        ("gfx950", (64, 64, 64, 2, 2, 2), "ds_read_b64_tr_b16"),
        ("gfx1201", (128, 64, 32, 2, 1, 2), "global_load_tr_b128"),
    ],
)
def test_a_padded_layer_with_ragged_tiles(chip, tile, transposer, direction):
    case = Case(direction, batch=4, channels=24, filters=96, image=(8, 9), layouts=NHWC)
    config = astuple(GemmConfig(*tile, main_loop=LOOPS[chip]))
    program = convolutions.check(case, chip, solver="implicit_gemm", gemm_config=config)
    assert (transposer in program.kernels[0].assembly) == (direction != "forward")


def test_a_transposed_b_keeps_the_order_of_32x32_mfma():
    case = Case("backward_weight", channels=16, filters=40, layouts=NHWC)
    config = astuple(GemmConfig(64, 64, 64, 2, 2, 2, instruction_m=32, main_loop="direct"))
    convolutions.check(case, "gfx950", solver="implicit_gemm", gemm_config=config)


@pytest.mark.parametrize("is_open", [False, True])
def test_the_order_for_chiplets_reaches_every_tile(is_open):
    """Neither eight chiplets nor groups of four rows divide these grids."""
    sizes = [(7 * 16, 11 * 16), (5, 20), (9 * 16 - 3, 3 * 16), (4 * 16, 17 * 16)][: 1 + 3 * is_open]
    m, n = (rf.Dim(name, 4096, typical=200) for name in "mn") if is_open else sizes[0]
    g = rf.Graph()
    g.output("c", g.input("a", (m, 8)) @ g.input("b", (8, n)))
    program = support.compile_with(g, "gfx942", gemm_config=(16, 16, 16, 1, 1))
    for rows, columns in sizes:
        a, b = support.random((rows, 8)), support.random((8, columns), seed=1)
        support.assert_close(support.run(program, {"a": a, "b": b})["c"], a.astype(float) @ b)


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.quick_one_in(4)
def test_the_order_for_a_long_and_large_b_reaches_every_tile(target, split_k):
    a, b = support.random((2, 35, 2050)), support.random((2, 2050, 75), seed=1)
    graph, inputs = support.graph_of(lambda _, a, b: a @ b, a, b)
    config = astuple(GemmConfig(16, 16, 16, 1, 1, split_k=split_k))
    program = support.compile_with(graph, target, gemm_config=config)
    (actual,) = support.run(program, inputs).values()
    support.assert_close(actual, a.astype(float) @ b)


@pytest.mark.parametrize(
    ("chip", "tile"),
    [
        ("gfx942", (160, 64, 64, 2, 2, 1)),
        pytest.param("gfx942", (192, 128, 64, 2, 2, 1), marks=pytest.mark.slow),
        pytest.param("gfx942", (128, 224, 64, 2, 2, 1), marks=pytest.mark.slow),
        pytest.param("gfx942", (64, 192, 64, 1, 4, 1), marks=pytest.mark.slow),
        pytest.param("gfx950", (224, 256, 64, 2, 4, 2), marks=pytest.mark.slow),
        pytest.param("gfx950", (256, 160, 64, 4, 2, 2), marks=pytest.mark.slow),
        pytest.param("gfx1100", (128, 128, 32, 2, 2, 2), marks=pytest.mark.slow),
    ],
)
def test_statistics_in_the_epilogue_of_any_tile(chip, tile):
    def layer(ops, x, w):
        return ops.batch_norm(ops.conv2d(x, w), None, None, training=True)

    x, w = support.random((4, 16, 24, 25), "float16"), support.random((72, 16, 1, 1), "float16", 1)
    config = astuple(GemmConfig(*tile, main_loop=LOOPS[chip]))
    options = {"layout": "nhwc", "tolerance": 2e-3, "gemm_config": config}
    program = support.check(layer, x, w, target=chip, **options)
    assert any({"conv2d", "batch_norm"} <= set(kernel.fused) for kernel in program.kernels)


def drawn(chip, seed):
    """Every other case has wide rows, which the fastest feeds need. Half have open sizes."""
    rng, case = random.Random(seed), convolutions.draw(seed, open_odds=0.5)
    if seed // 4 % 2:
        channels, filters = (rng.choice([16, 32, 48, 64]) for _ in range(2))
        layout = "n" + "dhw"[-len(case.image) :] + "c"
        dims = tuple(dim for dim in case.dims if dim.name not in ("channels", "filters"))
        case = replace(case, channels=channels, filters=filters, layouts=(layout,) * 3, dims=dims)
        case = replace(case, groups=min(case.groups, 2))
    if chip.startswith("gfx1") and case.dtype == "float32":  # WMMA has none
        case = replace(case, dtype="bfloat16")
    if chip == "gfx90a" and case.dtype == "float16" and case.direction.startswith("backward"):
        case = replace(case, exact_in_bf16=True)
    config = rng.choice(convolutions.configs(case, chip, LOOPS[chip]))
    return case, astuple(replace(config, split_k=rng.choice([1, 1, 2, 5])))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(32))
@pytest.mark.parametrize("chip", LOOPS)
def test_random_convolutions_match_pytorch(chip, number):
    seed = list(LOOPS).index(chip) * 1000 + number
    case, config = drawn(chip, seed)
    convolutions.check(case, chip, seed, solver="implicit_gemm", gemm_config=config)
