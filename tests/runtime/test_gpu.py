"""Sharing a real GPU with PyTorch. These run with --gpu."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import recurrences
import rockfuse as rf
import support
from recurrences import Case


@pytest.fixture(autouse=True)
def needs_a_gpu(place):
    if place == "cpu":
        pytest.skip("needs a GPU")


def wide_lstm(dtype="float16"):
    case = Case(dtype=dtype, hidden=512, width=16, batch=4, steps=8)
    graph, inputs = recurrences.build(case, recurrences.inputs_of(case), gradients=False)
    program = rf.compile(graph)
    assert any(kernel.cooperative for kernel in program.kernels)
    return program, inputs, rf.reference(graph, inputs)["y"]


def test_a_replayed_chain_of_kernels_keeps_its_order():
    g = rf.Graph()
    x = g.input("x", (256, 256))
    for _ in range(20):
        x = (x @ x.transpose(0, 1) / 16).softmax(1) * 64 - x
    g.output("y", x.tanh())
    program = rf.compile(g)
    model, data = rf.load(program), [support.random((256, 256), seed=seed) for seed in range(2)]
    expected = [rf.load(program)(x=x)["y"] for x in data]
    placed = model.device.put(data[0])
    out = model(x=placed)
    for turn in range(50):
        model.run({"x": placed.write(data[turn % 2])}, out=out)
        np.testing.assert_array_equal(out["y"].numpy(), expected[turn % 2])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("cooperative", [True, False])
def test_both_forms_of_a_grid_rnn_replay(cooperative, dtype, monkeypatch):
    program, inputs, expected = wide_lstm(dtype)
    if not cooperative:
        monkeypatch.setattr(rf.load(program).device, "launches_cooperatively", False)
    model = rf.load(program)
    for _ in range(4):
        support.assert_close(model.run(inputs)["y"], expected, recurrences.TOLERANCES[dtype])


def test_a_model_runs_inside_the_callers_capture():
    program, inputs, expected = wide_lstm()
    model, graph = rf.load(program), torch.cuda.CUDAGraph()
    tensors = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
    x, tensors["x"] = tensors["x"], torch.zeros_like(tensors["x"])
    with torch.cuda.graph(graph):
        y = model.run(tensors, stream=torch.cuda.current_stream())["y"]
    tensors["x"].copy_(x)
    graph.replay()
    torch.cuda.synchronize()
    support.assert_close(y.numpy(), expected, 5e-3)


def test_another_threads_capture_survives_a_models_whole_life():
    program, inputs, expected = wide_lstm()

    def whole_life():
        model = rf.load(program)
        device, stream = model.device, model.device.create_stream()
        for _ in range(3):
            support.assert_close(model.run(inputs, stream=stream)["y"], expected, 5e-3)
        del model
        gc.collect()
        device.trim()

    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other_thread, torch.cuda.graph(graph):
        y = x * 2
        other_thread.submit(whole_life).result()
        y = y + 1
    graph.replay()
    assert y.tolist() == [3] * 8


def test_a_thread_keeps_its_current_device():
    program, inputs, _ = wide_lstm()
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        model = rf.load(program)
        model.run(inputs)
        assert torch.cuda.current_device() == last
    if model.device.kind == "cuda":

        def context_after_a_call():
            model.run(inputs)
            return int(model.device.api.cuCtxGetCurrent()[1])

        with ThreadPoolExecutor(1) as fresh_thread:
            assert fresh_thread.submit(context_after_a_call).result() == 0
