import numpy as np
import pytest
import torch

import rockfuse as rf
import support
from rockfuse_runtime.layout import Layout


@pytest.fixture
def model(one_target):
    g = rf.Graph()
    x = g.input("x", (rf.Dim("batch", max=4), 6, 3, 5), layout="nhwc")
    g.output("y", x * 2 + g.input("shift", (5,)), layout="nhwc")
    return support.load(rf.compile(g, one_target))


X, SHIFT = support.random((2, 6, 3, 5)), support.random((5,), seed=1)


def test_host_arrays_in_give_host_arrays_out(model):
    np.testing.assert_array_equal(model(x=X, shift=SHIFT)["y"], X * 2 + SHIFT)
    out = np.full_like(X, np.nan)
    assert model.run({"x": torch.tensor(X), "shift": SHIFT}, out={"y": out})["y"] is out
    np.testing.assert_array_equal(out, X * 2 + SHIFT)


def test_device_arrays_stay_on_the_device_and_replay(model):
    x, shift = model.device.put(X, "nhwc"), model.device.put(SHIFT)
    out, stream = model(x=x, shift=shift), model.device.create_stream()
    for step in range(4):
        x.write(X + step)
        model.run({"x": x, "shift": shift}, out=out, stream=stream)
        np.testing.assert_array_equal(out["y"].numpy(), (X + step) * 2 + SHIFT)


def test_dlpack_shares_memory(model):
    y = model(x=model.device.put(X, "nhwc"), shift=SHIFT)["y"]
    shared = torch.from_dlpack(y)
    assert shared.data_ptr() == y.address
    assert shared.is_contiguous(memory_format=torch.channels_last)
    del y
    np.testing.assert_array_equal(shared.cpu().numpy(), X * 2 + SHIFT)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "missing input 'shift'"),
        ({"x": X, "shfit": SHIFT}, "did you mean 'shift'"),
        ({"x": X[:, :5], "shift": SHIFT}, r"\(2, 5, 3, 5\).*needs \(batch, 6, 3, 5\)"),
        ({"x": X.astype(np.float16), "shift": SHIFT}, "float16, but the program needs float32"),
        ({"x": np.concatenate([X] * 3), "shift": SHIFT}, "batch = 6.*1 to 4.*larger bound"),
        ({"x": X[:0], "shift": SHIFT}, "batch = 0"),
    ],
)
def test_bad_inputs_are_named(model, inputs, message):
    with pytest.raises(rf.Error, match=message):
        model.run(inputs)


def test_an_output_may_not_overlap_an_input(model):
    x = model.device.put(X, "nhwc")
    with pytest.raises(rf.Error, match="shares memory"):
        model.run({"x": x, "shift": SHIFT}, out={"y": x})


@pytest.mark.parametrize("text", ["nchw", "nhwc", "chwn", "nchw4c", "nhwc8c"])
def test_layouts_pack_and_unpack(text):
    layout = Layout.parse(text, 4)
    assert layout.pack(X).shape == layout.stored_shape(X.shape)
    np.testing.assert_array_equal(layout.unpack(layout.pack(X), X.shape), X)


def test_channel_blocks_lie_innermost():
    assert Layout.parse("nchw4c", 4).pack(X)[1, 1, 2, 3].tolist() == [*X[1, 4:, 2, 3], 0, 0]
