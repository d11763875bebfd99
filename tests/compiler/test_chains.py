"""GEMMs that find the results of the one before in the cache: in one kernel, or run backwards."""

from dataclasses import astuple

import numpy as np
import pytest

import rockfuse as rf
import support
from rockfuse.tiling.configs import GemmConfig
from rockfuse.toolchain import machine_code
from support import random

ALWAYS = {"layout": "nhwc", "tolerance": 2e-3, "chain_gemms": "always"}


def last(y):
    return y.permute(0, 2, 3, 1)


def bottlenecks(ops, x, skip, spatial, expanding, reducing):
    y = ops.relu(ops.conv2d(ops.relu(ops.conv2d(x, spatial, padding=1)), expanding) + skip)
    return last(y), last(ops.relu(ops.conv2d(y, reducing)))


def arrays(*shapes):
    return [random(shape, "float16", seed) / 4 for seed, shape in enumerate(shapes)]


def bottleneck_arrays(batch=3, side=11, narrow=24, wide=168):
    images = [(batch, channels, side, side) for channels in (narrow, wide)]
    return arrays(*images, (narrow, narrow, 3, 3), (wide, narrow, 1, 1), (narrow, wide, 1, 1))


def gemms_of(program):
    kernels = (program.kernels[launch.kernel] for launch in program.launches)
    return [kernel.config.get("gemms", 1) for kernel in kernels if "block_m" in kernel.config]


def test_three_layers_with_a_residual_are_one_kernel(target):
    assert gemms_of(support.check(bottlenecks, *bottleneck_arrays(), target=target, **ALWAYS)) == [
        3
    ]


@pytest.mark.parametrize(
    ("chip", "config"),
    [
        ("gfx942", GemmConfig(64, 64, 64, 2, 2, 1, main_loop="pipelined")),
        ("gfx950", GemmConfig(64, 64, 64, 2, 2, 2, main_loop="direct")),
        ("gfx1201", GemmConfig(128, 64, 32, 2, 1, 2, main_loop="double_buffered")),
    ],
)
@pytest.mark.quick_one_in(2)
def test_each_main_loop_can_be_a_link(chip, config):
    options = ALWAYS | {"gemm_config": astuple(config)}
    assert gemms_of(support.check(bottlenecks, *bottleneck_arrays(), target=chip, **options)) == [3]


@pytest.mark.parametrize(
    "second",
    [
        lambda ops, y, w, wide: ops.conv2d(y, wide, padding=1),
        lambda ops, y, w, wide: ops.conv2d(y.flip(2), w),
        lambda ops, y, w, wide: ops.conv2d(y, w) + y.flip(3),
        lambda ops, y, w, wide: ops.conv2d(y, last(y)[0, :4, :4].reshape(16, 16, 1, 1)),
    ],
    ids=["window", "operand", "residual", "weights"],
)
def test_a_gemm_that_reads_other_rows_stays_apart(second, one_target):
    def layers(ops, x, w, wide):
        y = ops.relu(ops.conv2d(x, w))
        return last(y), last(second(ops, y, w, wide))

    given = arrays((2, 16, 12, 12), (16, 16, 1, 1), (16, 16, 3, 3))
    assert gemms_of(support.check(layers, *given, target=one_target, **ALWAYS)) == [1, 1]


def test_a_chain_takes_an_open_number_of_rows():
    """A forced config leaves its GEMMs without alternatives."""
    up, down = arrays((16, 72), (72, 24))
    g = rf.Graph()
    wide = rf.relu(g.input("x", (rf.Dim("rows", 1 << 20), 16)) @ g.constant(up, "float32"))
    g.output("y", wide @ g.constant(down, "float32"))
    config = (32, 32, 16, 2, 2)
    program = support.compile_with(g, "gfx942", chain_gemms="always", gemm_config=config)
    assert gemms_of(program) == [2]
    for x in (random((rows, 16)) for rows in (1, 32, 77)):
        expected = np.maximum(x.astype(float) @ up, 0) @ down
        support.assert_close(support.run(program, {"x": x})["y"], expected)


def test_a_link_moves_ahead_of_a_launch_that_it_does_not_need(one_target):
    def layers(ops, x, w):
        y = ops.relu(ops.conv2d(x, w))
        return last(ops.conv2d(y, w, stride=2)), last(ops.conv2d(y, w))

    given = arrays((2, 16, 12, 12), (16, 16, 1, 1))
    assert gemms_of(support.check(layers, *given, target=one_target, **ALWAYS)) == [2, 1]


@pytest.mark.parametrize(
    ("chip", "batch", "expected"),
    [
        ("sm_90", 128, [1, 2]),
        ("sm_90", 8, [1, 1, 1]),
        ("gfx942", 128, [1, 1, 1]),
        ("gfx942", 256, [1, 2]),
    ],
)
@pytest.mark.quick_one_in(3)
def test_it_is_for_what_overflows_the_cache_and_waits_for_memory(chip, batch, expected):
    shapes = [
        (batch, 64, 56, 56),
        (batch, 256, 56, 56),
        (64, 64, 3, 3),
        (256, 64, 1, 1),
        (64, 256, 1, 1),
    ]
    given = [np.broadcast_to(np.float16(0), shape) for shape in shapes]
    program = rf.compile(support.graph_of(bottlenecks, *given, layout="nhwc")[0], chip)
    assert gemms_of(program) == expected
    assert not any(map(machine_code.faults, program.kernels))


@pytest.mark.parametrize("rows", [20_011, rf.Dim("rows", 1 << 20, typical=100_000)])
def test_kernels_that_alternate_their_directions_reach_every_tile(rows):
    """This chip's cache has 4 MiB."""
    up, down = arrays((8, 64), (64, 8))
    g = rf.Graph()
    wide = rf.relu(g.input("x", (rows, 8)) @ g.constant(up, "float32"))
    g.output("y", rf.softmax(wide, -1) @ g.constant(down, "float32"))
    program = support.compile_with(g, "gfx1010", chain_gemms="never")
    assert any("descends" in kernel.source for kernel in program.kernels)
    for count in [rows] if isinstance(rows, int) else [1, 333, 9001]:
        x = random((count, 8))
        expected = rf.reference(g, {"x": x})["y"]
        support.assert_close(support.run(program, {"x": x})["y"], expected)
