import math
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import recurrences
import rockfuse as rf
import support
from recurrences import Case
from rockfuse.build import compilation
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.build.workers.pool import POOL
from rockfuse.build.workers.protocol import BuildKernel, PlanProgram
from rockfuse.miopen import jobs, lines
from rockfuse.simulator.device import Simulator
from rockfuse.tiling.recurrence import STRATEGIES


def check_drawn(target, number, **odds):
    seed = zlib.crc32(target.encode()) % 1000 * 2100 + number  # each target sees other cases
    case = recurrences.draw(seed, **odds)
    program = recurrences.check(case, target, seed)
    assert {it.solver for it in program.kernels} - {""} == {f"rnn_{case.strategy}"}


@pytest.mark.parametrize("number", range(6))
@pytest.mark.quick_one_in(5)
def test_random_network_matches_pytorch(target, number):
    check_drawn(target, number)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(100, 121))
def test_random_network_with_open_sizes_matches_pytorch(target, number):
    check_drawn(target, number, open_odds=1)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(6, 63))
def test_more_random_networks_match_pytorch(target, number):
    check_drawn(target, number)


@pytest.mark.parametrize("target", support.slow_except("gfx900", support.OLDER_TARGETS))
def test_chips_without_a_matrix_unit_run_an_lstm(target):
    recurrences.check(Case(dtype="float16", hidden=40), target)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["grid", "step"])
@pytest.mark.parametrize("target", support.OLDER_TARGETS)
def test_chips_without_a_matrix_unit_share_an_lstm_among_workgroups(target, strategy):
    recurrences.check(Case(dtype="float16", hidden=40, strategy=strategy), target)


OPEN = (rf.Dim("steps", 9), rf.Dim("batch", 40))
FUSED = [
    Case(dtype="float16", directions=2, layers=2, lengths=(5, 2, 3), with_state=True, dims=OPEN),
    Case("gru", "bfloat16", batch=19, width=19, hidden=40, directions=2, dims=OPEN[:1]),
    Case("tanh", width=1, hidden=5, bias=False, batch_first=True, dims=OPEN[1:]),
    Case("gru", layers=2, lengths=(5, 3, 3), packed=True, bias=False, recompute=True),
    Case(dtype="float16", steps=1, batch=1, width=150, hidden=96, recompute=True),
]


def fused_widths(program):
    return [it.config["input_width"] for it in program.kernels if "input_width" in it.config]


@pytest.mark.parametrize("case", FUSED)
@pytest.mark.quick_one_in(10)
def test_a_recurrence_forms_its_input_product(target, case):
    program = recurrences.check(case, target, fuse_rnn_inputs="always")
    widths = [case.width, case.directions * case.hidden][: case.layers]
    assert set(fused_widths(program)) == set(widths)


@pytest.mark.slow
def test_the_cost_model_fuses_only_an_input_whose_weights_stay_on_the_chip():
    g, case = rf.Graph(), Case(dtype="float16", width=60, hidden=128, layers=2, directions=2)
    x = g.input("x", (600, 1000, case.width), case.dtype)
    g.output("y", rf.lstm(x, recurrences.weights_of(case))[0])
    for choice, widths in {"auto": [60], "always": [60, 256], "never": []}.items():
        assert fused_widths(support.compile_with(g, "sm_90", fuse_rnn_inputs=choice)) == widths


@pytest.mark.parametrize(
    "case",
    [
        Case(dtype="float16", directions=2, lengths=(5, 2, 3), with_state=True, dims=OPEN),
        Case("gru", "bfloat16", "grid", batch=19, hidden=40, directions=2, dims=OPEN[:1]),
        Case("tanh", strategy="step", batch=1),
        Case(projection=3, strategy="batch", recompute=True),
    ],
)
@pytest.mark.quick_one_in(16)
def test_a_recurrence_sums_its_bias_gradients(target, case):
    recurrences.check(case, target, sum_in_recurrences="always")
    source = Source.of(recurrences.build(case, recurrences.inputs_of(case))[0])
    text = compilation.show(source, Options(target, sum_in_recurrences="always"), "solved")
    rnns = re.findall(r"resultSegmentSizes = array<i32: (\d), (\d), (\d),", text)
    forward, backward = (sum(map(int, states)) for states in rnns)
    assert backward - forward == 1


def test_only_a_sum_of_all_steps_moves_into_a_recurrence(one_target):
    def sums(_, x):
        y = rf.rnn(x, recurrences.weights_of(Case("tanh")))[0]
        return y.sum(0), y[1:].sum(0), y.sum(1), y.flip(0).sum((0, 2)), y.amax(0)

    graph, inputs = support.graph_of(sums, support.random((5, 5, 6)))
    program = support.compile_with(graph, one_target, sum_in_recurrences="always")
    for name, actual in support.run(program, inputs).items():
        support.assert_close(actual, rf.reference(graph, inputs)[name], 2e-5)


@pytest.mark.parametrize("number", range(7))
@pytest.mark.quick_one_in(9)
def test_one_step_has_its_gradients_without_a_recurrence(target, number):
    seed = 3000 + zlib.crc32(target.encode()) % 1000 * 7 + number
    case = recurrences.draw(seed, open_odds=0)
    lengths = case.lengths and (1,) * case.batch
    case = replace(case, steps=1, strategy="auto", lengths=lengths)
    program = recurrences.check(case, target, seed)
    launched = [program.kernels[launch.kernel] for launch in program.launches]
    assert sum(it.solver.startswith("rnn_") for it in launched) == case.layers


def test_a_cell_state_past_the_range_of_float16_has_its_gradients(one_target):
    """Gates that are wide open take c from the largest float16 to past it."""
    case = Case(dtype="float16", steps=24, batch=2, with_state=True)
    arrays = recurrences.inputs_of(case)
    arrays["c0"][:] = np.finfo("float16").max
    arrays["bias_ih_l0"][: 3 * case.hidden] = 30
    arrays["dc"][:] = 0
    graph, inputs = recurrences.build(case, arrays)
    actual = support.run(rf.compile(graph, one_target), inputs)
    expected = recurrences.pytorch(case, arrays)
    assert expected["c"].min() > 65520
    for name in ("y", "grad x", "grad weight_hh_l0", "grad bias_ih_l0"):
        support.assert_close(actual[name], expected[name], 5e-3)


@pytest.mark.parametrize(
    ("dtype", "steps", "options", "stored"),
    [
        ("float16", 32752, {}, "float16"),
        ("float16", 32753, {}, "float32"),
        ("float16", 5, {"wide_states": True}, "float32"),
        ("bfloat16", 1 << 20, {}, "bfloat16"),
    ],
)
def test_past_cell_states_are_narrow_only_where_they_fit(dtype, steps, options, stored):
    g, case = rf.Graph(), Case(dtype=dtype)
    x = g.input("x", (rf.Dim("steps", steps), case.batch, case.width), dtype)
    rf.lstm(x, recurrences.weights_of(case), **options)
    (node,) = (it for it in g.nodes if it.kind == "rnn")
    *_, (_, past), _ = node.settings["results"]
    assert past.name == stored


def large(cell, gradients):
    """The graph of batch 1000, 600 steps and 4 layers, without making its data."""
    line = f"rnn -m {cell} -n 1000 -k 600 -W 60 -H 128 -l 4 -r 1 -b 1 -c {int(not gradients)}"
    return jobs.read(next(lines.commands(line))).problem.graph()


def footprint(program):
    ports = (*program.inputs, *program.outputs)
    return program.workspace_bytes + sum(4 * math.prod(port.shape) for port in ports)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("cell", ["tanh", "gru", "lstm"])
def test_the_large_case_is_persistent_and_lean_and_does_not_spill(cell, target):
    inference, training = (rf.compile(large(cell, it), target) for it in (False, True))
    assert inference.workspace_bytes <= 4e9 and footprint(training) <= 0.7 * 25.2e9
    for kernel in (*inference.kernels, *training.kernels):
        assert not kernel.resources.spilled_registers and not kernel.rounds


def deepbench():
    """Of the rows that differ only in their steps, the longest."""
    found = {}
    for name in ("inference", "training"):
        path = Path(__file__).parents[2] / f"benchmarks/workloads/deepbench_rnn_{name}.txt"
        problems = (jobs.read(line).problem for line in lines.commands(path.read_text()))
        for problem in sorted(problems, key=lambda problem: problem.tokens[0]):
            found[f"{name}-{problem.cell}-{problem.hidden}-{problem.tokens[1]}"] = problem
    return [pytest.param(problem, id=name) for name, problem in found.items()]


@pytest.mark.slow
@pytest.mark.parametrize("problem", deepbench())
@pytest.mark.parametrize("target", ["gfx942", "gfx90a", "gfx1100"])
def test_no_recurrence_of_deepbench_spills(target, problem):
    """With their alternatives. The GEMMs around them would take most of the time to build."""
    plan = POOL.ask(PlanProgram(Source.of(problem.graph()).code, Options(target), {}))
    requests = [BuildKernel(text) for text in plan.kernel_sources if "rock.rnn" in text]
    assert requests
    assert not [it.name for it in POOL.ask_all(requests) if it.resources.spilled_registers]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_large_lstm_trains_in_less_than_half_of_cudnns_memory(target):
    case = Case(steps=600, batch=1000, width=60, hidden=128, layers=4, directions=2)
    g = rf.Graph()
    x = g.input("x", (case.steps, case.batch, case.width))
    weights = {name: g.input(name, it) for name, it in recurrences.weight_shapes(case).items()}
    g.output("y", y := rf.lstm(x, weights, recompute=True)[0])
    for number, gradient in enumerate(rf.grad(y, [x, *weights.values()], g.input("dy", y.shape))):
        g.output(f"gradient {number}", gradient)
    assert footprint(rf.compile(g, target)) <= 0.45 * 25.2e9


def test_recomputing_the_gates_saves_memory():
    case = Case(steps=400, batch=16, hidden=32, layers=4, directions=2)
    stored, again = (
        rf.compile(recurrences.build(it, recurrences.inputs_of(it))[0], "gfx942").workspace_bytes
        for it in (case, replace(case, recompute=True))
    )
    # Of four layers' gates, what remains is one layer's, and the product that they are formed from.
    gates = case.steps * case.batch * case.directions * 4 * case.hidden * 4
    assert (stored - again) / gates > 1.9


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.quick_one_in(2)
def test_one_program_serves_1_to_600_steps(one_target, strategy):
    case = Case(batch=2, hidden=8, directions=2)
    weights = recurrences.weights_of(case)

    def compiled(steps):
        g = rf.Graph()
        x = g.input("x", (steps, case.batch, case.width))
        g.output("y", y := rf.lstm(x, weights, strategy=strategy)[0])
        g.output("dx", rf.grad(y, [x], y)[0])
        return g, rf.compile(g, one_target)

    def size(program):
        return len(program.launches), sum(len(it.assembly.splitlines()) for it in program.kernels)

    short, long = (size(compiled(steps)[1]) for steps in (60, 600))
    assert long[0] == short[0] and long[1] <= 1.2 * short[1]
    graph, program = compiled(rf.Dim("steps", max=600))
    for steps in (1, 2, 77, 600):
        inputs = {"x": support.random((steps, case.batch, case.width))}
        for name, actual in support.run(program, inputs).items():
            support.assert_close(actual, rf.reference(graph, inputs)[name], 2e-5)


@pytest.mark.parametrize(
    "case",
    [
        Case(dtype="float16", strategy="batch", steps=3, batch=19, hidden=192),
        Case("gru", "bfloat16", "grid", steps=3, batch=40, hidden=400),
        Case(strategy="step", steps=2, batch=70, hidden=150, projection=90),
    ],
    ids=STRATEGIES,
)
def test_wide_layers(one_target, case):
    recurrences.check(case, one_target)


def test_a_length_of_zero_keeps_the_state(one_target):
    case = Case("gru", lengths=(0, 5, 2), with_state=True, directions=2)
    graph, inputs = recurrences.build(case, recurrences.inputs_of(case))
    outputs = support.run(rf.compile(graph, one_target), inputs)
    assert not outputs["y"][:, 0].any() and not outputs["grad x"][:, 0].any()
    np.testing.assert_array_equal(outputs["h"][0], inputs["h0"][:, 0])
    np.testing.assert_array_equal(outputs["grad h0"][:, 0], inputs["dh"][:, 0])


def test_the_gates_are_accurate_over_their_whole_range(one_target):
    """With zero weights, one step of a plain layer is the tanh of its input."""
    x = np.outer(np.geomspace(1e-30, 1e30, 4096), [1, -1, 0.3, -0.7])[None].astype(np.float32)
    weights = {"weight_hh_l0": np.zeros((4, 4), np.float32)}
    graph, inputs = support.graph_of(lambda _, x: rf.rnn(x, weights, skip_input=True)[0], x)
    actual = support.run(rf.compile(graph, one_target), inputs)["y0"]
    np.testing.assert_allclose(actual, np.tanh(x.astype(np.float64)), rtol=3e-6)


def test_subnormal_gradients_pass_back_through_time_on_gfx90a():
    case = Case("tanh", "float16", steps=2, with_state=True)
    arrays = recurrences.inputs_of(case)
    arrays |= {name: arrays[name] * np.float16(2**-17) for name in ("dy", "dh")}
    graph, inputs = recurrences.build(case, arrays)
    program, expected = rf.compile(graph, "gfx90a"), rf.reference(graph, inputs)["grad h0"]
    support.assert_close(support.run(program, inputs)["grad h0"], expected, 2e-2)
    assert not support.run(program, inputs, fp16_alt=0)["grad h0"].any()


def test_a_barrier_that_others_never_reach_ends_in_an_error():
    case, absent = Case(strategy="grid", batch=1), [1]
    graph, inputs = recurrences.build(case, recurrences.inputs_of(case), gradients=False)
    device = Simulator(only=lambda kernel, count: range(count - len(absent) * kernel.cooperative))
    model = rf.load(rf.compile(graph, device.target), device)
    y = model.run({**inputs, "x": device.put(inputs["x"])})["y"]
    assert np.isnan(np.from_dlpack(y)).any()
    with pytest.raises(rf.Error, match="stopped waiting"):
        y.numpy()
    absent.clear()
    support.assert_close(model.run(inputs)["y"], rf.reference(graph, inputs)["y"], 2e-5)


@pytest.mark.parametrize(
    ("target", "release"),
    [("sm_90", r"fence\.\w+\.gpu;\s+atom"), ("gfx942", "buffer_wbl2 sc1")],
)
def test_a_workgroup_releases_its_writes_before_it_arrives_at_the_barrier(target, release):
    case = Case(strategy="grid", batch=1)
    graph = recurrences.build(case, recurrences.inputs_of(case), gradients=False)[0]
    (kernel,) = (it for it in rf.compile(graph, target).kernels if it.cooperative)
    arrivals = re.findall(r"atom\.global\.add|global_atomic_add", kernel.assembly)
    assert arrivals and len(re.findall(release, kernel.assembly)) == len(arrivals)


WEIGHTS = recurrences.weights_of(Case())
STATE = np.zeros((1, 3, 16), np.float32)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda x: rf.lstm(x.flatten(0, 1), WEIGHTS, batch_sizes=[6, 4, 5]),
            "from 4 to 5 at step 2",
        ),
        (
            lambda x: rf.lstm(x[0], WEIGHTS, batch_sizes=[2, 2]),
            r"4 tokens, but the input is \(3, 6\)",
        ),
        (
            lambda x: rf.lstm(x, WEIGHTS, (STATE, STATE[:, :2])),
            r"c is float32\[1, 2, 16\].*\(1, 3, 16\)",
        ),
        (lambda x: rf.lstm(x, WEIGHTS, STATE), r"the pair \(h, c\)"),
        (lambda x: rf.lstm(x, WEIGHTS, lengths=[5, 6, 1]), "sample 1 has length 6.* has 5 steps"),
        (lambda x: rf.lstm(x, WEIGHTS, lengths=[5, 1]), r"batch of 3.*\(2,\)"),
        (lambda x: rf.lstm(x[..., :4], WEIGHTS), r"weight_ih_l0 is float32\[64, 6\].*\[64, 4\]"),
        (lambda x: rf.lstm(x, {**WEIGHTS, "bias_ih_l1": STATE}), "weight_hh_l1 is missing"),
        (lambda x: rf.lstm(x, {"kernel": STATE}), "'kernel' is no name like"),
        (lambda x: rf.gru(x, WEIGHTS), r"must be \(3 \* hidden"),
        (lambda x: rf.lstm(x, WEIGHTS, skip_input=True), "skip_input needs"),
        (lambda x: rf.lstm(x, WEIGHTS, batchfirst=True), "did you mean 'batch_first'"),
        (
            lambda x: rf.grad(rf.grad(rf.lstm(x, WEIGHTS)[0].sum(), x)[0].sum(), x),
            "no second derivative",
        ),
    ],
)
def test_a_mistake_is_refused_as_the_graph_is_built(action, message):
    with pytest.raises(rf.Error, match=message):
        action(rf.Graph().input("x", (5, 3, 6)))


def test_a_length_past_the_sequence_is_refused_before_any_launch(tmp_path):
    case, launched = Case(lengths=(5, 4, 1), dims=(rf.Dim("steps", 8),)), []
    graph, inputs = recurrences.build(case, recurrences.inputs_of(case), gradients=False)
    rf.compile(graph, "gfx942").save(tmp_path / "net.rfp")
    model = rf.load(tmp_path / "net.rfp", Simulator(only=lambda kernel, _: launched.append(kernel)))
    for lengths in (np.int32([5, 4, 7]), model.device.put(np.int32([5, 4, 7]))):
        with pytest.raises(rf.Error, match="sample 2 has length 7, but the sequence has 5 steps"):
            model.run({**inputs, "lengths": lengths})
    assert not launched


def test_a_problem_too_large_for_the_device_is_refused_at_load(one_target):
    g = rf.Graph()
    g.output("h", rf.lstm(g.input("x", (100_000, 50_000, 6)), WEIGHTS, strategy="step")[1][0])
    with pytest.warns(UserWarning, match="the largest card"):
        program = rf.compile(g, one_target)
    with pytest.raises(rf.Error, match=r"needs 1,4[\d,]+ bytes .* has [\d,]+: use a smaller batch"):
        support.load(program)


def test_a_strategy_that_does_not_fit_is_refused():
    case = Case(strategy="batch", hidden=1024)
    with pytest.raises(rf.Error, match="'batch' does not fit a layer of 1024 units"):
        rf.compile(recurrences.build(case, recurrences.inputs_of(case))[0], "gfx1100")
