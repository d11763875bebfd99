"""Nothing of ours runs outside the caller's stream while they capture it into a graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rockfuse.torch import runner, segments
from torch_eager import assert_same_values, compiled

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found", "ignore:rockfuse leaves")


@pytest.fixture
def gpu(place):
    if place == "cpu":
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return place


def captured(function, *inputs):
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        return graph, function(*inputs)


def assert_replays(graph, y, function, x):
    x.normal_()
    graph.replay()
    assert_same_values(y, function(x))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@torch.no_grad()
def test_upsampling_with_open_sizes_can_be_captured(mode, gpu):
    layers = [nn.Upsample(scale_factor=2, mode=mode), nn.Upsample(scale_factor=1.5, mode=mode)]
    module = nn.Sequential(nn.Conv2d(3, 8, 3), *layers, nn.LeakyReLU(0.2)).to(gpu)
    ours, x = compiled(module, dynamic=True), torch.randn(2, 3, 8, 10, device=gpu)
    ours(x)
    assert_replays(*captured(ours, x), module, x)


def test_work_on_cpu_scalars_can_be_captured(gpu):
    scale = torch.tensor(1.5)
    function = lambda x: x * (scale * 2).sqrt() + x.shape[0] ** 0.5  # noqa: E731
    ours, x = compiled(function, dynamic=True), torch.randn(4, 6, device=gpu)
    ours(x)
    assert_replays(*captured(ours, x), function, x)


def test_a_size_past_the_bound_and_a_graph_that_outlives_its_bound(gpu):
    function = lambda x: (x @ x.T.contiguous()[:, :1]).softmax(0)  # noqa: E731
    ours = compiled(function, dynamic=True, options={"max_size": 8})
    small, large = torch.randn(4, 6, device=gpu), torch.randn(20, 6, device=gpu)
    # Past the bound PyTorch runs it, and cannot start its BLAS library during a capture.
    ours(small), function(small)
    first = captured(ours, small)
    with pytest.warns(UserWarning, match="during a capture"):
        assert_replays(*captured(ours, large), function, large)
    ours(large)
    assert_replays(*first, function, small)


def test_the_current_device_stays(gpu):
    other = torch.cuda.device_count() - 1
    x = torch.randn(4, 6, device=f"cuda:{other}")
    for _ in range(3):
        assert_same_values(compiled(torch.tanh)(x), x.tanh())
        assert torch.cuda.current_device() == 0


def test_cpu_tensors_stay_in_pytorch_during_a_capture(monkeypatch):
    monkeypatch.setattr(segments, "is_capturing", lambda: True)
    monkeypatch.setattr(runner.Runner, "__init__", lambda *_: pytest.fail("a program was loaded"))
    function = lambda x: F.max_pool2d(x * 2, 2)[0].tanh()  # noqa: E731
    x = torch.randn(2, 1, 4, 4, requires_grad=True)
    ours, theirs = (torch.autograd.grad(f(x).sum(), x)[0] for f in (compiled(function), function))
    assert_same_values(ours, theirs)
