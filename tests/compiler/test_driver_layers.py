"""Lines other than convolutions. The driver checks kernels against the float64 reference of a
line's graph, so here that reference meets PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rockfuse as rf
from command import rockfuse
from rockfuse.miopen import commands, jobs, layer, lines, rnn_problem

IMAGE = "-n 3 -c 4 -H 7 -W 6"


def problem(text):
    return jobs.read(next(lines.commands(text))).problem


class Data(dict):
    """Random float64 leaves by name, made when a graph first asks for them."""

    def run(self, graph):
        network, rng, given = graph.network(), np.random.default_rng(len(self)), {}
        for port in network.inputs:
            node = graph.nodes[port.node]
            if port.name not in self:
                values = rng.uniform(-1, 1, node.shape)
                values = abs(values) if "variance" in port.name or port.name == "rstd" else values
                self[port.name] = torch.tensor(values.astype(np.float32).astype(float))
                self[port.name].requires_grad_()
            given[port.name] = self[port.name].detach().numpy().astype(np.float32)
        return rf.reference(graph, given)

    def gradients(self, y, **wanted):
        found = torch.autograd.grad(y, list(wanted.values()), self["dy"])
        return dict(zip(wanted, found, strict=True))


def assert_close(actual, expected):
    for name, value in expected.items():
        ours = actual[name].ravel() if "scale" in name or "bias" in name else actual[name]
        theirs = value.detach().numpy()
        theirs = theirs.ravel() if ours.ndim == 1 else theirs
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6, err_msg=name)


def check_both_ways(line, function):
    found, data = problem(line), Data()
    forward = data.run(found.graph("forward"))
    y = data["y"] = function(data["x"])
    assert_close(forward, {"y": y})
    assert_close(data.run(found.graph("backward")), data.gradients(y, dx=data["x"]))


ACTIVATIONS = [
    lambda x: x * 1,
    torch.sigmoid,
    lambda x: 0.75 * torch.tanh(0.5 * x),
    F.relu,
    F.softplus,
    torch.abs,
    lambda x: F.relu(0.5 + 0.75 * x) ** 1.5,
    lambda x: F.hardtanh(x, 0, 0.5),
    lambda x: F.leaky_relu(x, 0.5),
    lambda x: F.elu(x, 0.5),
    lambda x: F.hardtanh(x, 0.5, 0.75),
]


@pytest.mark.parametrize("mode", range(len(ACTIVATIONS)))
def test_activ(mode):
    check_both_ways(f"activ {IMAGE} -m {mode} -A 0.5 -B 0.75 -G 1.5", ACTIVATIONS[mode])


@pytest.mark.parametrize(
    ("flags", "function"),
    [
        ("", lambda x: x.softmax(1)),
        ("-a 2 -L NHWC", lambda x: x.log_softmax(1)),
        ("-a 0 -m 0", lambda x: x.flatten(1).softmax(1).view(x.shape)),
        ("-a 2 -m 0", lambda x: x.flatten(1).log_softmax(1).view(x.shape)),
    ],
)
def test_softmax(flags, function):
    check_both_ways(f"softmax {IMAGE} {flags}", function)


def test_softmax_blends():
    actual = (data := Data()).run(problem(f"softmax {IMAGE} -F 1 -A 2 -B 3").graph())
    assert_close(actual, {"y": 2 * data["x"].softmax(1) + 3 * data["old_y"]})


@pytest.mark.parametrize(
    ("flags", "function"),
    [
        (f"{IMAGE} -y 3 -x 2 -v 2 -u 1 -p 1", lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 0))),
        (f"{IMAGE} -m avg -p 1 -q 1", lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        (f"{IMAGE} -m avg_in -p 1 -q 1 -u 2 -v 2", lambda x: F.avg_pool2d(x, 3, 2, 1)),
        (f"{IMAGE} -m avg -p 1 -z valid", lambda x: F.avg_pool2d(x, 3, 1)),
        (f"{IMAGE} -m avg -y 9 -x 6", lambda x: x.mean((2, 3), keepdim=True)),
        (
            f"{IMAGE} -z same -u 2 -v 2",
            lambda x: F.max_pool2d(F.pad(x, (0, 1, 1, 1), value=-9), 3, 2),
        ),
        (
            "-W 2x3x5x6x7,NDHWC -Z 2 -s 2 -o 1",
            lambda x: F.max_pool3d(x, (2, 3, 3), (2, 1, 1), (1, 0, 0)),
        ),
    ],
)
def test_pool(flags, function):
    check_both_ways(f"pool {flags}", function)


@pytest.mark.parametrize("saved", [0, 1])
@pytest.mark.parametrize("activation", [0, 3, 10])
@pytest.mark.parametrize("flags", ["-m 1", "-m 1 -D 2 -L NDHWC", "-m 0"])
def test_bnorm(flags, activation, saved):
    line, data = f"bnorm {IMAGE} {flags} -f {activation} -x 0.5 -y 0.75 -s {saved}", Data()

    def normalize(mean, variance, training):
        x = data["x"].flatten(1) if flags == "-m 0" else data["x"]
        vectors = (data["scale"].flatten(), data["bias"].flatten())
        y = F.batch_norm(x, mean.view(-1), variance.view(-1), *vectors, training)
        return ACTIVATIONS[activation](y).view(data["x"].shape)

    forward = data.run(problem(f"{line} --forw 1 -b 0 -r 1").graph())
    running = [data[name].detach().clone() for name in ("running_mean", "running_variance")]
    y = normalize(*running, True)
    assert_close(
        forward, {"y": y, "next_running_mean": running[0], "next_running_variance": running[1]}
    )
    data |= {name: torch.tensor(forward[name]) for name in ("mean", "rstd") if saved}
    backward = data.run(problem(f"{line} --forw 0 -b 1").graph())
    assert_close(
        backward, data.gradients(y, dx=data["x"], dscale=data["scale"], dbias=data["bias"])
    )

    inference = data.run(problem(f"{line} --forw 2 -I {saved}").graph())
    variance = data["rstd"] ** -2 - 1e-5 if saved else data["variance"]
    assert_close(inference, {"y": normalize(data["mean"].detach(), variance.detach(), False)})


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize(
    ("line", "function"),
    [
        (f"layernorm {IMAGE}", lambda x, *affine: F.layer_norm(x, (6,), *affine)),
        ("layernorm -n 5 -c 9 -e 0.1", lambda x, *affine: F.layer_norm(x, (9,), *affine, 0.1)),
        ("layernorm -X 2x3x4 -o 1", lambda x, *affine: F.layer_norm(x, (3, 4), *affine)),
        ("layernorm -X 3x4 -o 0", lambda x, *affine: F.layer_norm(x, (3, 4), *affine)),
        (
            f"groupnorm {IMAGE} -g 2",
            lambda x, scale, bias: F.group_norm(x, 2, scale.flatten(), bias.flatten()),
        ),
    ],
)
def test_layernorm_and_groupnorm(line, function, mode):
    found, data = problem(f"{line} -m {mode} -F 0"), Data()
    forward = data.run(found.graph("forward"))
    data |= {name: torch.tensor(forward[name]) for name in ("mean", "rstd")}
    backward = data.run(found.graph("backward"))
    if not mode:
        for name, start in (("scale", torch.ones), ("bias", torch.zeros)):
            data[name] = start(backward["dscale"].shape, dtype=torch.float64, requires_grad=True)
    y = function(data["x"], data["scale"], data["bias"])
    assert_close(forward, {"y": y})
    assert_close(
        backward, data.gradients(y, dx=data["x"], dscale=data["scale"], dbias=data["bias"])
    )


def test_gemm():
    graph = problem("gemm -b 2 -m 3 -k 4 -n 5 -A 2 -B 3 -F 7").graph()
    actual = (data := Data()).run(graph)
    y = torch.baddbmm(data["old_y"], data["a"], data["b"], beta=3, alpha=2)
    assert_close(actual, {"y": y, **data.gradients(y, da=data["a"], db=data["b"])})


@pytest.mark.parametrize(
    ("flags", "column_major"), [("", ""), ("-u 1", "a"), ("-v 1", "b"), ("-C 1 -u 1", "by")]
)
def test_gemm_layouts(flags, column_major):
    network = problem(f"gemm {flags}").graph().network()
    ports = (*network.inputs, *network.outputs)
    assert "".join(port.name for port in ports if port.layout.order == (0, 2, 1)) == column_major


@pytest.mark.parametrize(("layout", "lengths"), [(1, [5, 3, 3]), (2, [3, 6, 6]), (3, [2, 5, 5])])
def test_rnn_seq(layout, lengths):
    line = f"rnn_seq -m gru -n 3 -k 6 -W 4 -H 5 -r 1 -I {layout} -K {lengths[0]},{lengths[1]}"
    actual, utils = (data := Data()).run(problem(line).graph()), torch.nn.utils.rnn
    gru = torch.nn.GRU(4, 5, bias=False, bidirectional=True).double()
    weights = {name: data[name] for name, _ in gru.named_parameters()}
    if layout == 1:
        packed = utils.PackedSequence(data["x"], torch.tensor([3, 3, 3, 1, 1]))
    else:
        packed = utils.pack_padded_sequence(data["x"], lengths, layout == 3, enforce_sorted=False)
    y, hy = torch.func.functional_call(gru, weights, (packed, data["hx"]))
    y = y.data if layout == 1 else utils.pad_packed_sequence(y, layout == 3, total_length=6)[0]
    torch.autograd.backward([y, hy], [data["dy"], data["dhy"]])
    gradients = {f"d{name}": data[name].grad for name in ("x", "hx", *weights)}
    assert_close(actual, {"y": y, "hy": hy, **gradients})


def results(line, *arguments):
    (entry,) = rockfuse("driver", line, "--json", *arguments).json
    return entry["results"]


SAMPLED = [
    (f"bnormbfp16fp32 {IMAGE} -m 1 -b 1 -s 1 -f 3 -L NHWC", 1),
    (f"bnormfp16 {IMAGE} -m 0 -F 2", 1),
    (f"poolbfp16 {IMAGE} -m avg -p 1 -u 2", 2),
    (f"activfp16 {IMAGE} -m 6 -A 0.1 -G 2", 2),
    (f"softmaxfp16 {IMAGE} -A 2 -B 0.5", 2),
    ("layernormbfp16 -n 9 -c 40 -m 1", 2),
    (f"groupnormfp16 {IMAGE} -g 2 -m 1 -F 2", 1),
    ("gemmfp16 -b 2 -m 20 -n 24 -k 40 -u 1 -A 0.3 -F 5", 2),
    ("rnn_seq -m tanh -n 9 -k 4 -K 2,4,0,3 -W 8 -H 8 -I 3 -F 3", 2),
]


@pytest.mark.parametrize(("line", "directions"), SAMPLED)
def test_lines_verify_whole_and_on_a_sample(line, directions, monkeypatch):
    whole = results(line)
    assert [(run["passed"], run["sampled_points"]) for run in whole] == [(True, None)] * directions
    monkeypatch.setattr(layer, "_FULL_ELEMENTS", 0)
    monkeypatch.setattr(rnn_problem, "_FULL_MULTIPLY_ADDS", 0)
    assert all(run["passed"] and run["sampled_points"] for run in results(line))


@pytest.mark.parametrize("line", [line for line, _ in SAMPLED[:-1]])
def test_one_wrong_element_fails(line, monkeypatch):
    right = rf.DeviceArray.numpy

    def wrong(array):
        data = right(array).copy()
        data.flat[-1] += data.dtype.type(abs(data).max() / 16)
        return data

    monkeypatch.setattr(rf.DeviceArray, "numpy", wrong)
    assert " ok" not in rockfuse("driver", line, status=1).out


def test_a_root_is_checked_away_from_its_pole():
    assert all(run["passed"] for run in results("activ -n 64 -m 6 -A 0.3 -B 0.7 -G 0.1"))


def test_both_directions_are_saved_in_one_program(tmp_path):
    rockfuse("driver", "softmax -n 2 -c 3 -H 1 -W 1", "--compile-only", "-o", tmp_path / "a.rfp")
    ones = np.ones((2, 3, 1, 1), np.float32)
    outputs = rf.load(tmp_path / "a.rfp", "sim")(x=ones, y=ones, dy=ones)
    assert np.allclose(outputs["y"], 1 / 3) and np.allclose(outputs["dx"], -2)


SMALL = {
    "activ": [IMAGE],
    "bnorm": [f"{IMAGE} -m 1 {flags}" for flags in ("-s 1 -r 1", "-F 2", "-b 1", "-b 1 -m 0 -n 2")],
    "gemm": ["-m 20 -n 24 -k 40 -F 7 -A 0.3 -B 2"],
    "groupnorm": [f"{IMAGE} -m 1 -F 0"],
    "layernorm": [f"{IMAGE} -m 1"],
    "pool": [f"{IMAGE} -u 2 -p 1"],
    "rnn_seq": ["-m lstm -K 5,3 -W 8 -H 8"],
    "softmax": [f"{IMAGE} -a 2"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_every_suffix(name, one_target):
    for suffix in commands.by_name()[name].suffixes:
        for flags in SMALL[name]:
            runs = results(f"{name}{suffix} {flags}", "--target", one_target)
            assert runs and all(run["passed"] for run in runs)
