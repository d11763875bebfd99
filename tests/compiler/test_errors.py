import numpy as np
import pytest

import rockfuse as rf
from rockfuse import api

W = np.zeros((4, 3, 3, 3), np.float16)


def finished(g, x):
    g.output("y", x.relu())
    return g


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda g, x: rf.conv2d(x, W[:, :2]), "conv2d: .* needs 2 input channels, .* has 3"),
        (lambda g, x: rf.conv2d(x, W.astype("f4")), r"float16 and float32.*\.to\(dtype\)"),
        (lambda g, x: rf.conv2d(x, W, stride=0), "stride must be an integer of at least 1"),
        (lambda g, x: rf.conv2d(x, W, dilation=9), "window spans 19.*only 8"),
        (lambda g, x: rf.conv2d(x, W, padding="full"), "same, valid"),
        (lambda g, x: rf.conv2d(x, W, fp16_alt=2), r"-1 \(default\), 0 \(off\) or 1"),
        (lambda g, x: rf.conv1d(x, W), "must each have 3 axes"),
        (lambda g, x: x + np.zeros(5, "f2"), "do not broadcast"),
        (lambda g, x: x @ x[..., :2, :], "cannot multiply"),
        (lambda g, x: x.reshape(5, -1), "cannot reshape"),
        (lambda g, x: x.sum(4), "dim 4 is out of range"),
        (lambda g, x: x + rf.Graph().input("z", (1,)), "different graphs"),
        (lambda g, x: rf.relu(W), "needs a tensor"),
        (lambda g, x: bool(x > 0), "rf.where"),
        (lambda g, x: g.input("z", (1,), "float61"), "did you mean 'float16'"),
        (lambda g, x: g.input("z", (None, 3)), "rf.Dim"),
        (lambda g, x: g.input("x", (1,)), "already has an input named 'x'"),
        (lambda g, x: g.input("z", (1, 2, 3), layout="nhwc"), "letters 'ncw'"),
        (lambda g, x: rf.Dim("n", max=7, min=5, multiple_of=4), "no multiple of 4"),
        (lambda g, x: rf.Dim("n", max=0), "max must be"),
        (lambda g, x: rf.compile(g), "no outputs"),
        (lambda g, x: rf.compile(x), "expected an rf.Graph"),
        (lambda g, x: rf.compile(finished(g, x), "gfx924"), "did you mean 'gfx942'"),
        (lambda g, x: rf.reference(x, {}), "needs an rf.Graph"),
        (lambda g, x: rf.load(g), "expected a compiled program"),
        (lambda g, x: rf.load(rf.compile(finished(g, x)), "gpu"), "auto, hip, cuda, sim"),
        (lambda g, x: rf.load(rf.compile(finished(g, x), "sm_90"), "sim"), "runs AMD kernels"),
    ],
)
def test_a_mistake_is_an_error_that_says_what_to_change(action, message):
    g = rf.Graph()
    with pytest.raises(rf.Error, match=message):
        action(g, g.input("x", (2, 3, 8, 8), "float16"))


@pytest.mark.skipif(api.local_gpu() is not None, reason="this machine has a GPU")
def test_without_a_gpu_auto_warns_once_and_a_named_device_is_refused():
    g = rf.Graph()
    program = rf.compile(finished(g, g.input("x", (4,))))
    api._warn_of_simulator.cache_clear()
    with pytest.warns(UserWarning, match="simulator") as warnings:
        assert rf.load(program).device.kind == rf.load(program).device.kind == "sim"
    assert len(warnings) == 1 and program.target == "gfx942"
    for device, advice in {"hip": "ROCM_PATH|/dev/kfd", "cuda": "install"}.items():
        with pytest.raises(rf.Error, match=advice):
            rf.load(program, device)
