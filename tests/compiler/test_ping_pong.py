"""Hopper's persistent loop. It has no simulator, so results are checked with --gpu alone."""

import random
from dataclasses import astuple, replace

import pytest

import convolutions
import rockfuse as rf
import support
from convolutions import Case
from rockfuse.hardware import chips
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.persistence import Rings, stride_of

CONFIGS = convolutions.configs(Case(), "sm_90", "ping_pong")


@pytest.fixture
def hopper(one_target):
    if one_target != "sm_90":
        pytest.skip("needs an H100 or an H200")
    return one_target


def test_a_large_layer_takes_it_untuned_and_a_small_one_does_not():
    def kernel(batch):
        g = rf.Graph()
        x, w = g.input("x", (batch, 256), "float16"), g.input("w", (1024, 256), "float16")
        g.output("y", rf.linear(x, w))
        return rf.compile(g, "sm_90").kernels[0]

    large, small = kernel(50000), kernel(200)
    assert large.config["main_loop"] == "ping_pong" and "setmaxnreg" in large.assembly
    assert large.workgroups[0] <= 132 and "main_loop" not in small.config


def test_all_its_configs_suit_a_large_problem():
    problem = GemmProblem(1, 100_000, 512, 512, "f16", 2, 100 << 20, may_persist=True)
    assert set(CONFIGS) <= set(config_space(chips.find("sm_90")).candidates(problem))


def test_a_workgroup_stays_in_its_column_where_that_costs_no_turn():
    assert stride_of(196 * 8, 8, 132) == 132
    assert stride_of(192 * 8, 8, 132) == 128
    assert stride_of(1000, 200, 132) == 132


def test_b_is_resident_if_it_leaves_a_some_stages():
    config = GemmConfig(128, 128, 64, 1, 1)
    assert Rings.of(config, 4, 1792, same_b=True) == Rings(10, 4, resident=True)
    assert Rings.of(config, 4, 1792, same_b=False) == Rings(7, 7)
    assert Rings.of(config, 11, 1792, same_b=True) == Rings(7, 7)


@pytest.mark.parametrize("seed", range(96))
def test_random_convolutions_match_pytorch(hopper, seed):
    """Every other case has wide rows, and so many of them that each team takes several tiles."""
    rng, case = random.Random(seed), convolutions.draw(seed, open_odds=0.4)
    case = replace(case, dtype="bfloat16") if case.dtype == "float32" else case
    splits = [1, 1, 1, 2, 50]
    if seed // 4 % 2:
        # The compiler would never leave a sum over so many pixels whole.
        splits = [50, 300] if case.direction == "backward_weight" else splits
        channels, filters = (rng.choice([16, 64, 96, 160]) for _ in range(2))
        case = Case(
            case.direction,
            case.dtype,
            batch=rng.choice([7, 12]),
            channels=channels,
            filters=filters,
            image=(rng.choice([90, 128]), 111),
            taps=(1, rng.choice([1, 3])),
            stride=(1, rng.choice([1, 1, 2])),
            layouts=("nhwc",) * 3,
        )
    config = rng.choice(convolutions.configs(case, hopper, "ping_pong"))
    config = astuple(replace(config, split_k=rng.choice(splits)))
    convolutions.check(case, hopper, seed, solver="implicit_gemm", gemm_config=config)


def with_moments(ops, x, w):
    return ops.batch_norm(ops.conv2d(x, w), None, None, training=True)


def with_sums(ops, x, w):
    y = ops.relu(ops.conv2d(x, w) + x[:, :1])
    return y.permute(0, 2, 3, 1), y.mean((0, 2, 3))


def with_a_prologue(ops, x, w):
    return ops.conv2d(ops.relu(x * w[0] + w[1]), w)


@pytest.mark.parametrize("function", [with_moments, with_sums, with_a_prologue])
@pytest.mark.parametrize("config", CONFIGS, ids=lambda it: f"{it.block_m}x{it.block_n}x{it.teams}")
def test_any_kernel_is_right_under_any_config(hopper, config, function):
    """Tuning and the bands of open sizes fix a config before all is fused."""
    x = support.random((5, 72, 130, 131), "float16")
    w = support.random((136, 72, 1, 1), "float16", 1)
    options = {"layout": "nhwc", "tolerance": 2e-3, "gemm_config": astuple(config)}
    support.check(function, x, w, target=hopper, **options)
