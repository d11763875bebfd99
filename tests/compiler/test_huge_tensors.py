"""The first and last workgroups of AMD kernels, on tensors past 2^31 elements or 4 GiB.

Such tensors are mapped but never touched, except for their first and last rows.
"""

import ctypes
import math
import re
from dataclasses import replace

import numpy as np
import pytest

import convolutions
import recurrences
import rockfuse as rf
import support
from convolutions import Case
from rockfuse.hardware import chips
from rockfuse.simulator.device import Simulator
from rockfuse.verification.accuracy import product_error
from rockfuse_runtime.program import resolve

NHWC, UNPADDED = ("nhwc",) * 3, ((0, 0), (0, 0))
MANY = Case(batch=8200, channels=64, filters=64, image=(64, 64), layouts=NHWC)
CASES = {
    "patches": Case(
        "forward", "float16", 4097, 2, 2, 1, (512, 512), (8, 8), (8, 8), padding=UNPADDED
    ),
    "large images": Case("forward", "float32", 5, 24, 1, 1, (4903, 5078), padding=((4, 4), (6, 6))),
    "forward": MANY,
    "backward data": replace(MANY, direction="backward_data", stride=(2, 2)),
    "depthwise": replace(MANY, channels=1, filters=1, groups=64),
}
ROWS = 32


def in_place(array):
    """The simulator's own memory as a NumPy array."""
    raw = (ctypes.c_char * array.nbytes).from_address(array.address)
    stored = np.frombuffer(raw, array.dtype).reshape(array.layout.stored_shape(array.shape))
    return array.layout.unpack(stored, array.shape)


def open_graph(case):
    g, settings = (
        rf.Graph(),
        {"stride": case.stride, "padding": case.padding, "groups": case.groups},
    )
    batch, channels, *image = case.shapes["x"]
    sides = (rf.Dim(name, 8192, typical=side) for name, side in zip("hw", image, strict=True))
    shape = (rf.Dim("n", 1 << 14, typical=batch), channels, *sides)
    w = g.input("w", case.shapes["w"], case.dtype, case.layouts[1])
    if case.direction == "forward":
        result = rf.conv2d(g.input("x", shape, case.dtype, case.layouts[0]), w, **settings)
    else:
        x = g.input("like", (*shape, 0), case.dtype).sum(-1)
        dy = g.input("y", rf.conv2d(x, w, **settings).shape, case.dtype, case.layouts[2])
        result = rf.conv_backward_data(shape, w, dy, **settings)
    g.output("result", result, case.layouts["xwy".index(case.result)])
    return g


def run_ends(case, target, workgroups, is_open):
    """Views of all three tensors, and what keeps them alive."""
    operands = dict.fromkeys(set("xwy") - {case.result})
    graph = open_graph(case) if is_open else convolutions.build(case, operands)[0]
    program = rf.compile(graph, target)
    if case.layouts == NHWC:
        assert not any(re.search("global_(load|store)", one.assembly) for one in program.kernels)

    def choose(_, count):
        taken = min(workgroups, count)
        return sorted({*range(taken), *range(count - taken, count)})

    model = rf.load(program, Simulator(target, only=choose))
    arrays = {
        port.name: model.device.empty(
            resolve(port.shape, program.typical_sizes), np.dtype(port.dtype), port.layout
        )
        for port in (*program.inputs, *program.outputs)
    }
    views = {
        name.replace("result", case.result): in_place(it)
        for name, it in arrays.items()
        if name != "like"
    }
    for seed, (name, view) in enumerate(views.items()):
        if name == "w" != case.result:
            view[...] = support.random(view.shape, case.dtype)
        elif name != "w":
            for part in (view[0, :, : 2 * ROWS], view[-1, :, -2 * ROWS :]):
                part[...] = (
                    np.nan if name == case.result else support.random(part.shape, case.dtype, seed)
                )
    out = {"result": arrays.pop("result")}
    model.run(arrays, out=out)
    return views, (arrays, out)


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_one_in(3)
def test_first_and_last_workgroups_match_pytorch(target, name, is_open):
    case = CASES[name]
    assert max(map(math.prod, case.shapes.values())) > 2**31
    views, _alive = run_ends(case, target, 4, is_open)
    # An end of an image is the same problem on fewer rows, as far as its outer rows go.
    small = replace(case, batch=1, image=(ROWS, case.image[1]))
    for sample in (0, -1):

        def end(name, rows, sample=sample):
            return views[name][None, sample, :, slice(-rows, None) if sample else slice(rows)]

        parts = {it: end(it, small.shapes[it][2]) for it in "xy"} | {"w": views["w"]}
        actual = parts.pop(case.result)
        squares = {key: it.astype(np.float64) ** 2 for key, it in parts.items()}
        sums = [convolutions.pytorch(small, it) for it in (parts, squares)]
        written = ~np.isnan(actual)
        assert written[0, sample, sample, sample] and written.sum() >= 64
        length = math.prod(case.shapes["w"][1:])
        assert product_error(actual[written], *(it[written] for it in sums), length) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_a_recurrent_layer_with_gates_past_2_gib(target):
    """A layer of the large LSTM, forward and backward, for its last sample."""
    case = recurrences.Case(steps=600, batch=1000, width=60, hidden=128, directions=2)
    arrays = recurrences.inputs_of(last := replace(case, batch=1))
    arrays["dh"][...] = arrays["dc"][...] = 0
    g = rf.Graph()
    x, dy = (g.input(it, (case.steps, case.batch, arrays[it].shape[2])) for it in ("x", "dy"))
    g.output("y", y := rf.lstm(x, recurrences.weights_of(case))[0])
    g.output("grad x", rf.grad(y, [x], dy)[0])
    program = rf.compile(g, target)
    assert max(it.nbytes for launch in program.launches for it in launch.arguments) > 2**31

    def choose(kernel, count):
        if kernel.solver.startswith("rnn"):
            return range(count - math.prod(kernel.workgroups[1:]), count)
        per_row = kernel.workgroups[-1]
        rows = (
            np.arange(case.batch - 1, case.steps * case.batch, case.batch)
            // kernel.config["block_m"]
        )
        tiles = [int(row * per_row + it) for row in rows for it in range(per_row)]
        # Chiplets take workgroups in turn, and each has one run of the tiles.
        chiplets = chips.find(target).chiplets
        run = count // chiplets
        return [it % run * chiplets + it // run if it < run * chiplets else it for it in tiles]

    model = rf.load(program, Simulator(target, only=choose))
    inputs = {it.name: model.device.empty(it.shape, np.float32) for it in program.inputs}
    for name, array in inputs.items():
        in_place(array)[:, -1:] = arrays[name]
    expected = recurrences.pytorch(last, arrays)
    for name, array in model.run(inputs).items():
        support.assert_close(in_place(array)[:, -1:], expected[name], 2e-5)
