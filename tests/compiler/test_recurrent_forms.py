"""The ways in which workgroups share a recurrence, whichever of them the cost model would pick."""

import re
from dataclasses import replace

import numpy as np
import pytest

import recurrences
import rockfuse as rf
import support
from recurrences import Case
from rockfuse.simulator.device import Simulator
from rockfuse.tiling.recurrence import RING_SLOTS
from rockfuse.toolchain import machine_code

AROUND = RING_SLOTS + 3
OPEN = (rf.Dim("steps", 40), rf.Dim("batch", 40))
POLLS, BARRIER = {"polls": True, "split_k": 1}, {"polls": False, "split_k": 1}
# Too long a vector for a lane to poll all of it.
LONG = {"polls": True, "block_b": 16, "threads": 128, "waves_k": (1,)}


def compiled(case, target, config, gradients=False):
    graph, inputs = recurrences.build(case, recurrences.inputs_of(case), gradients)
    return support.compile_with(graph, target, rnn_config=tuple(config.items())), inputs


@pytest.mark.parametrize(
    ("case", "config"),
    [
        (Case("tanh", "float16", "grid", AROUND, 2, hidden=24), {"polls": True, "split_k": 2}),
        (Case("gru", "float16", "grid", AROUND, hidden=40), {"polls": True, "split_k": 2}),
        (Case(dtype="float16", strategy="step", steps=3, hidden=70), {"split_k": 4}),
        (Case(strategy="grid", steps=AROUND, hidden=36, projection=5, directions=2), POLLS),
        (Case("gru", "bfloat16", "grid", steps=AROUND, hidden=20, reset_first=True), POLLS),
        (Case(strategy="grid", lengths=(5, 2, 3), with_state=True, dims=OPEN), POLLS),
        (Case("gru", strategy="step", hidden=50, directions=2, dims=OPEN), {"split_k": 2}),
        (Case("gru", "float16", "grid", AROUND, 19, hidden=100), BARRIER | {"split_k": 4}),
        (Case(dtype="float16", strategy="grid", batch=35, hidden=36, projection=20), BARRIER),
    ],
)
@pytest.mark.quick_one_in(36)
def test_each_form_matches_pytorch(target, case, config):
    program = recurrences.check(case, target, rnn_config=tuple(config.items()))
    shown = [kernel.config for kernel in program.kernels if kernel.solver.startswith("rnn")]
    assert {(bool(it.get("polls")), it.get("split_k", 1)) for it in shown} == {
        (config.get("polls", False), config["split_k"])
    }


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("case", "split_k"),
    [
        (Case("tanh", "float16", "grid", steps=AROUND, batch=19, hidden=300), 1),
        (Case("tanh", "bfloat16", "grid", batch=70, hidden=600), 2),
    ],
)
@pytest.mark.slow
def test_a_long_vector_is_multiplied_as_it_arrives(target, case, split_k):
    program = recurrences.check(case, target, rnn_config=(*LONG.items(), ("split_k", split_k)))
    assert not [fault for kernel in program.kernels for fault in machine_code.faults(kernel)]


@pytest.mark.slow
@pytest.mark.parametrize("waves_k", [1, 2])
def test_polling_changes_no_bit_of_fp16_alts_results(waves_k):
    """With one wave along K, the vector is too long to poll whole."""
    case = Case("tanh", "float16", "grid", steps=AROUND, batch=5, hidden=300)
    config = LONG | {"block_b": 8, "slices": 10, "split_k": 1, "waves_k": (waves_k,)}
    polled, plain = (
        support.run(*compiled(case, "gfx90a", config | {"polls": polls}), fp16_alt=1)["y"]
        for polls in (True, False)
    )
    assert np.isfinite(polled).all()
    np.testing.assert_array_equal(polled, plain)


INTERLEAVED = (("interleaved", True),)
# Sequences that are worth loading ahead, at their typical size.
LARGE = (rf.Dim("steps", 4000, typical=4000), rf.Dim("batch", 40, typical=40))


@pytest.mark.parametrize(
    ("case", "config", "fuse"),
    [
        (
            Case("tanh", "float16", batch=7, dims=(rf.Dim("steps", 9000, typical=9000),)),
            INTERLEAVED,
            "always",
        ),
        (Case("gru", "float16", batch=19, directions=2, dims=LARGE), INTERLEAVED, "always"),
        (Case(dtype="float16", lengths=(5, 2, 3), with_state=True, dims=LARGE), (), "never"),
        (Case(dtype="float16", batch=35, hidden=40, dims=OPEN), INTERLEAVED, "never"),
        (Case("tanh", "bfloat16", steps=1, batch=35), (*INTERLEAVED, ("block_b", 16)), "always"),
        (
            Case(dtype="float16", steps=4, batch=19, hidden=64),
            (*INTERLEAVED, ("block_b", 8)),
            "always",
        ),
        (Case(dtype="bfloat16", steps=6, directions=2, dims=LARGE), (), "always"),
    ],
)
@pytest.mark.quick_one_in(28)
def test_each_order_of_a_batch_kernels_loop_matches_pytorch(target, case, config, fuse):
    options = {"fuse_rnn_inputs": fuse, "sum_in_recurrences": fuse}
    config = config or (("interleaved", False),)
    program = recurrences.check(
        replace(case, strategy="batch"), target, rnn_config=config, **options
    )
    shown = [kernel.config for kernel in program.kernels if kernel.solver == "rnn_batch"]
    assert {"interleaved" in it for it in shown} == {dict(config)["interleaved"]}


@pytest.mark.parametrize("target", support.slow_except("gfx942", ["gfx942", "gfx90a", "gfx1201"]))
def test_a_chip_that_cannot_prefetch_keeps_loads_in_flight_for_more_than_a_step(target):
    g, case = rf.Graph(), Case(dtype="float16", hidden=64)
    x = g.input("x", (600, 1000, case.width), case.dtype)
    g.output("y", rf.lstm(x, recurrences.weights_of(case))[0])
    options = {"fuse_rnn_inputs": "never", "rnn_config": (("interleaved", False),)}
    program = support.compile_with(g, target, **options)
    kernel = next(it for it in program.kernels if it.solver == "rnn_batch")
    loop = machine_code.main_loop(kernel)
    assert loop.load_cover > loop.kinds["matrix"] / 2, "the loop has two steps"
    assert not machine_code.faults(kernel)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("split_k", [2, 1])
@pytest.mark.quick_one_in(4)
def test_a_state_of_all_ones_is_a_nan_like_any_other(one_target, dtype, split_k):
    """In the exchange those bits mean that a value has yet to arrive. Calls repeat bit for bit."""
    case = Case("tanh", dtype, "grid", steps=AROUND, hidden=24, with_state=True)
    program, inputs = compiled(case, one_target, {"polls": True, "split_k": split_k})
    model, spoilt = support.load(program), inputs["h0"].copy()
    spoilt[0, 1, 5:6].view(np.uint8)[:] = 0xFF
    clean = model.run(inputs)["y"]
    for _ in range(3):
        y = model.run({**inputs, "h0": spoilt})["y"]
        assert np.isnan(y[:, 1]).all() and not np.isnan(clean).any()
        np.testing.assert_array_equal(y[:, ::2], clean[:, ::2])


@pytest.mark.parametrize("config", [POLLS, BARRIER, POLLS | {"split_k": 2}])
@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.quick_one_in(6)
def test_a_workgroup_that_stalls_ends_in_an_error(config, has_started):
    """One that `has_started` has been counted at the first barrier, and then writes nothing."""
    case = Case("tanh", strategy="grid", steps=3, batch=1, hidden=8)
    program, inputs = compiled(case, "gfx1030", config | {"threads": 128, "waves_k": (4,)})
    device = Simulator("gfx1030", only=lambda kernel, count: range(count - kernel.cooperative))
    model = rf.load(program, device)
    counters = model._executor.signals.counters
    counters.write(np.full(counters.shape, has_started, np.int64))
    y = model.run({**inputs, "x": device.put(inputs["x"])})["y"]
    assert np.isnan(np.from_dlpack(y)).any()
    with pytest.raises(rf.Error, match="stopped waiting"):
        y.numpy()


@pytest.mark.parametrize("target", support.slow_except("gfx942", support.AMD_TARGETS))
def test_polls_go_past_the_caches_as_llvms_own_atomic_loads_do(target):
    """The simulator has no caches, and so cannot tell."""
    program, _ = compiled(Case("tanh", "float16", "grid", hidden=64), target, POLLS)
    kernel = next(it for it in program.kernels if it.cooperative)

    def policies(pattern):
        lines = re.findall(rf"^\s*{pattern}.*", kernel.assembly, re.MULTILINE)
        return {tuple(re.findall(r"\b(?:glc|dlc|sc[01]|scope:\w+)", line)) for line in lines}

    (atomic,) = policies("global_load") - {()}  # a compare-and-swap loop starts with a plain one
    assert policies("buffer_load") == {(), atomic}
    # Other chips write through to their one L2 cache by default.
    says_scope = target in ("gfx942", "gfx950") or target.startswith("gfx12")
    assert policies("buffer_store") == ({(), atomic} if says_scope else {()})
    # Only the barrier at the start writes the L2 cache back.
    assert kernel.assembly.count("buffer_wbl2") <= 1
