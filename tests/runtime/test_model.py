import gc
import sys
from concurrent.futures import ThreadPoolExecutor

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
        ({"x": X, "shift": SHIFT, "more": X}, "unknown input 'more'"),
        ({"x": X, "shift": None}, "input 'shift' is a NoneType, not an array"),
        ({"x": X, "shift": [1, 2, 3, 4, [5]]}, "input 'shift'"),
        ({"x": X, "shift": SHIFT * 1j}, "complex64"),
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


def strided(array):
    return np.repeat(array, 2, -1)[..., ::2]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "strided": strided,
    "reversed": lambda it: it[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "misaligned": misaligned,
    "other-endian": lambda it: it.astype(it.dtype.newbyteorder()),
    "float64": lambda it: it.astype(np.float64),
    "other-endian float64": lambda it: it.astype(">f8"),
    "list": lambda it: it.tolist(),
    "strided tensor": lambda it: torch.from_numpy(strided(it)),
    "float64 tensor": lambda it: torch.tensor(it).double(),
    "tensor that needs a gradient": lambda it: torch.tensor(it, requires_grad=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_as_people_pass_them(model, form):
    y = model(x=FORMS[form](X), shift=FORMS[form](SHIFT))["y"]
    np.testing.assert_array_equal(y, X * 2 + SHIFT)


@pytest.mark.parametrize("form", ["strided", "reversed", "read-only", "other-endian", "float64"])
def test_such_arrays_go_to_the_device_and_into_a_graph(model, form):
    np.testing.assert_array_equal(model.device.put(FORMS[form](X)).numpy(), X)
    g = rf.Graph()
    g.output("y", g.input("x", (5,)) + FORMS[form](SHIFT))
    np.testing.assert_array_equal(rf.reference(g, {"x": SHIFT})["y"], SHIFT * 2)


def test_names_stay_text(one_target, tmp_path):
    names = [
        'a "quoted" name',
        "back\\slash {0} %s",
        "\u5165\u529b \U0001f600",
        "../up",
        "self",
        "<b>",
    ]
    g, dim = rf.Graph(), rf.Dim('the "size" @\u00e9', max=4)
    for number, name in enumerate(names):
        state = g.parameter(name, np.float32(number))
        g.update(state, state + 1)
        g.output(name, g.input(name, (dim, 2)) + state)
    rf.compile(g, one_target).save(path := tmp_path / "it's a \u6a21\u578b.rfp")
    model = rf.load(path, support.load(rf.compile(g, one_target)).device)
    results = model(**dict.fromkeys(names, np.zeros((3, 2))))
    assert {name: it[2, 1] for name, it in results.items()} == dict(
        zip(names, range(6), strict=True)
    )
    model.save_state_dict(path)
    model.load_state_dict(path)
    assert list(model.state_dict()) == names


def test_threads_share_a_model(one_target):
    g = rf.Graph()
    g.output("y", (g.input("x", (rf.Dim("n", max=8), 64)) * 2).softmax(1).cumsum(1))
    model = support.load(rf.compile(g, one_target))

    def calls(seed):
        x, stream = support.random((seed + 1, 64), seed=seed), model.device.create_stream()
        expected = rf.reference(g, {"x": x})["y"]
        for _ in range(30):
            support.assert_close(model.run({"x": x}, stream=stream)["y"], expected)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(calls, range(6)))


@pytest.mark.slow
def test_10000_calls_leak_nothing(model):
    def calls(count):
        for number in range(count):
            model(x=X[: 1 + number % 2], shift=SHIFT)
        gc.collect()
        return sys.getallocatedblocks(), model.device.allocated_bytes

    before, after = calls(500), calls(10_000)
    assert after[0] - before[0] < 1000 and after[1] <= before[1]
