"""The `step` form that a grid RNN carries."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

import hip_occupancy
import recurrences
import rockfuse as rf
import support
from recurrences import Case
from rockfuse.build import compilation
from rockfuse.build.options import Options
from rockfuse.build.workers import protocol
from rockfuse.build.workers.pool import POOL
from rockfuse.inspection import facts
from rockfuse.miopen import jobs, lines
from rockfuse.simulator.device import Simulator
from rockfuse_runtime.loader import read_program
from rockfuse_runtime.program import NoRoom
from samples import SAMPLES

WIDE = Case(hidden=203, steps=3, batch=2)


class Cramped(Simulator):
    def grid_obstacle(self, *arguments, **options):
        return "it is cramped"


def check_steps(case, target, gradients=True):
    graph, inputs = recurrences.build(case, recurrences.inputs_of(case), gradients)
    program = rf.compile(graph, target)
    assert any(program.kernels[launch.kernel].cooperative for launch in program.launches)
    wanted = {0: rf.reference(graph, inputs)}
    if any(launch.alt_kernel is not None for launch in program.launches):
        # FP16 ALT drops three bits, so the twin of the steps is held to the twin of the grid.
        wanted[1] = rf.load(program, Simulator(target), fp16_alt=1).run(inputs)
    for fp16_alt, results in wanted.items():
        actual = rf.load(program, Cramped(target), fp16_alt=fp16_alt).run(inputs)
        for name, expected in results.items():
            support.assert_close(actual[name], expected, recurrences.TOLERANCES[case.dtype])


def test_the_step_form_reads_the_grids_weights():
    check_steps(replace(WIDE, cell="gru", directions=2, reset_first=True), "gfx1201", False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [it for it in range(36) if recurrences.draw(it).steps > 2])
def test_the_step_form_of_a_random_network_trains(seed):
    """For one or two steps, the cost model may take no grid to begin with."""
    case = recurrences.draw(seed)
    hidden = {"lstm": 301, "gru": 340}.get(case.cell, 588)
    case = replace(case, strategy="auto", hidden=hidden, layers=1, dropout=0)
    case = replace(case, width=hidden if case.skip_input else case.width)
    case = replace(case, projection=case.projection and 200)
    check_steps(case, [*support.FAMILIES[1:], "gfx90a"][seed % 4])


def test_a_grids_counters_do_not_grow_with_the_batchs_bound():
    g, hidden = rf.Graph(), 588
    x = g.input("x", (3, rf.Dim("batch", 1 << 30, typical=4), hidden), "float16")
    weights = {f"weight_{of}_l0": g.input(of, (hidden, hidden), "float16") for of in ("ih", "hh")}
    g.output("y", rf.rnn(x, weights)[0])
    assert 0 < rf.compile(g, "gfx1100").signal_bytes <= 1 << 20


def test_inspect_names_the_step_form_and_plans_its_scratch():
    program = read_program(SAMPLES.with_name("version 2") / "grid_rnn.rfp")
    rows = [row for _, row in facts.launch_rows(program)]
    assert {(row["solver"], row["without room"]) for row in rows if row["without room"]} == {
        ("rnn_grid", "rnn_step")
    }
    ends = [buffer.offset + buffer.nbytes for buffer in facts.memory_plan(program)]
    assert 0 <= program.workspace_bytes - max(ends) < 256


def test_after_a_barrier_has_given_up_calls_take_steps():
    graph, inputs = recurrences.build(WIDE, recurrences.inputs_of(WIDE), gradients=False)
    device = Simulator(
        "gfx90a", only=lambda kernel, count: range(1 if kernel.cooperative else count)
    )
    model = rf.load(rf.compile(graph, device.target), device)
    with pytest.raises(rf.Error, match="stopped waiting"):
        model.run(inputs)
    support.assert_close(model.run(inputs)["y"], rf.reference(graph, inputs)["y"], 2e-5)


# The multiprocessors of an MI300X, an RX 6800 XT, an RX 7900 XTX, a Radeon 8060S and an RX 9070 XT.
FULL_SIZE = {"gfx942": 304, "gfx1030": 36, "gfx1100": 48, "gfx1151": 20, "gfx1201": 32}
WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"


def check_forms(line, target):
    """Only the recurrent kernels are compiled. Gives how many of them are cooperative."""
    source = compilation.Source.of(jobs.read(line).problem.graph())
    plan = POOL.ask(protocol.PlanProgram(source.code, Options(target), {}))
    launches = plan.skeleton.launches
    recurrent = [launch for launch in launches if "rock.rnn" in plan.kernel_sources[launch.kernel]]
    assert recurrent
    for launch in recurrent:
        requests = [
            protocol.BuildKernel(plan.kernel_sources[form.kernel]) for form in launch.forms()
        ]
        first, *others = POOL.ask_all(requests)
        if first.cooperative:
            room = hip_occupancy.per_multiprocessor(first.code_object) * FULL_SIZE[target]
            assert math.prod(first.grid({})) <= room
            assert [alternative.when for alternative in launch.alternatives] == [(NoRoom(),)]
        (anywhere,) = (kernel for kernel in (first, *others) if not kernel.cooperative)
        assert hip_occupancy.per_multiprocessor(anywhere.code_object)
    return sum(bool(launch.alternatives) for launch in recurrent)


def test_a_short_step_is_polled_or_launched_where_a_barrier_costs_more():
    case = Case(hidden=203, steps=50, batch=2)
    graph, _ = recurrences.build(case, recurrences.inputs_of(case), gradients=False)
    (grid,) = (kernel for kernel in rf.compile(graph, "gfx942").kernels if kernel.cooperative)
    assert grid.config.get("polls")
    without = support.compile_with(graph, "gfx942", rnn_config=(("polls", False),))
    assert not any(kernel.cooperative for kernel in without.kernels)


@pytest.mark.parametrize("target", ["gfx1030", "gfx1100"])
def test_a_grid_counts_wgps(target):
    (line,) = lines.commands("rnnfp16 -m lstm -n 32 -k 25 -W 512 -H 512 -b 1 -c 1")
    assert check_forms(line, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", FULL_SIZE)
@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, id=f"{suite}-{line.number}")
        for suite in ("inference", "training")
        for line in lines.commands((WORKLOADS / f"deepbench_rnn_{suite}.txt").read_text())
    ],
)
def test_deepbench_fits_a_full_size_card_and_any_other(line, target):
    check_forms(line, target)
