import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from small_networks import Cnn, UNet, seeded
from support import assert_close, random

pytestmark = pytest.mark.filterwarnings("error:rockfuse leaves", "ignore:no GPU was found")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, **keywords):
    return torch.compile(function, backend="rockfuse", fullgraph=True, **keywords)


def data(shape, place, seed=0):
    return torch.tensor(random(shape, seed=seed), device=place)


def assert_alike(actual, expected, tolerance=2e-5):
    assert actual.dtype == expected.dtype
    assert_close(*(it.detach().cpu().double().numpy() for it in (actual, expected)), tolerance)


def results_and_gradients(function, *inputs):
    inputs = [it.detach().requires_grad_(it.is_floating_point()) for it in inputs]
    y = function(*inputs)
    wanted = [it for it in inputs if it.requires_grad]
    wanted += list(function.parameters()) if isinstance(function, nn.Module) else []
    return [y, *torch.autograd.grad(y, wanted, data(y.shape, y.device, 9).to(y.dtype))]


def check(function, *inputs, ours=None):
    actual = results_and_gradients(compiled(function) if ours is None else ours, *inputs)
    for pair in zip(actual, results_and_gradients(function, *inputs), strict=True):
        assert_alike(*pair)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_inference_keeps_values_and_strides(layout, place):
    module = seeded(Cnn).stem.eval().to(place, memory_format=layout)
    x = data(Cnn.SHAPE, place).contiguous(memory_format=layout)
    ours = compiled(module)
    with torch.no_grad():
        for _ in range(3):  # the later calls replay a graph, and must see the changed weights
            module[0].weight.mul_(1.5)
            assert_alike(ours(x), module(x))
        assert ours(x).stride() == module(x).stride()


def test_training_steps_follow_pytorch(place):
    theirs = seeded(Cnn).to(place)
    ours, labels = copy.deepcopy(theirs), torch.tensor([1, 4], device=place)
    for module, wrap in ((theirs, lambda it: it), (ours, compiled)):
        loss = wrap(lambda x, module=module: F.cross_entropy(module(x), labels))
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            loss(data(Cnn.SHAPE, place, step)).backward()
            optimizer.step()
    for name, expected in theirs.state_dict().items():
        assert_alike(ours.state_dict()[name], expected)


def test_a_unet_has_pytorchs_gradients(place):
    check(seeded(UNet).to(place), data(UNet.SHAPE, place))


def test_autocast(place):
    module, x = seeded(Cnn).eval().to(place), data(Cnn.SHAPE, place)
    exact = results_and_gradients(module, x)
    with torch.autocast(place, torch.bfloat16):
        ours, theirs = (results_and_gradients(it, x) for it in (compiled(module), module))
    assert [it.dtype for it in ours] == [it.dtype for it in theirs]
    assert ours[0].dtype == torch.bfloat16
    assert_alike(ours[0].float(), exact[0], 2e-2)
    assert_alike(ours[-1], exact[-1], 2e-2)


FUNCTIONS = {
    "activations": lambda x: F.gelu(x) + F.hardswish(x) * F.elu(x) - F.mish(x) + F.hardsigmoid(x),
    "layer norm": lambda x: F.layer_norm(x, (6,)).softmax(-1),
    "slices": lambda x: torch.cat([x[:, 1:, ::2], x[:, :1, 3:].flip(2)], 1)[1].T.repeat(2, 1),
    "reductions": lambda x: x.max(1).values.var(0) + x.amin((0, 1)).cumsum(0) + x.norm(),
    "pools": lambda x: F.adaptive_avg_pool2d(x, 4) + F.max_pool2d(x, 3, 1).mean(),
    "indexing": lambda x: x[:, x[0, :, 0].argmax()[None], x[1, 0].argmin()[None]] * 2,
    "no axes": lambda x: x.sum().max(0).values,
    "gather": lambda x: x.gather(2, x.argmax(2, keepdim=True)),
    "embedding": lambda x: F.embedding((x[1] > 0).long(), x[0, :, :, 0], padding_idx=1),
    "products": lambda x: torch.einsum("abij,abkj->abik", x, x.tanh()),
    "sorting": lambda x: x.topk(3, 2).values * x.sort(2).indices[:, :, :3],
    "warping": lambda x: F.grid_sample(x, x[..., :2], align_corners=True),
    "remainders": lambda x: x % 0.3 + torch.fmod(x * 9, x.flip(0)).tril(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, place):
    shape = (2, 3, 6) if name in ("indexing", "slices") else (2, 3, 6, 6)
    check(FUNCTIONS[name], data(shape, place))


def test_dropout_follows_the_seed_and_keeps_its_mask(place):
    function, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(64, 64, device=place)
    torch.manual_seed(1)
    y, later = function(x.requires_grad_()), function(x)
    torch.manual_seed(1)
    assert torch.equal(y, function(x)) and not torch.equal(y, later)
    assert 0.22 < (y == 0).float().mean() < 0.28
    assert_alike(torch.autograd.grad(y.sum(), x)[0], y)


def test_normal_noise_follows_the_seed(place):
    function, x = compiled(lambda x: x + torch.randn_like(x)), torch.ones(64, 64, device=place)
    torch.manual_seed(1)
    y = function(x)
    torch.manual_seed(1)
    assert torch.equal(y, function(x))
    assert abs(y.mean() - 1) < 0.06 and abs(y.std() - 1) < 0.05


def test_ops_that_we_lack_run_in_pytorch_with_one_warning(place):
    def function(x):
        highest = torch.lgamma((x * 2)[:, ::2].abs() + 1).cummax(1).values
        return highest.double().cos().float().relu()

    with warnings.catch_warnings(record=True, action="always") as caught:
        check(function, data((4, 6), place))
    (message,) = [str(it.message) for it in caught if "rockfuse leaves" in str(it.message)]
    assert all(it in message for it in ("lgamma", "digamma", "cummax", "float64"))
    assert "relu" not in message


def test_a_call_runs_on_the_callers_stream_and_can_be_captured(place):
    if place == "cpu":
        pytest.skip("needs a GPU")
    function = lambda x: (x @ x).softmax(1)  # noqa: E731
    ours, x, graph = compiled(function), data((64, 64), place), torch.cuda.CUDAGraph()
    ours(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert_alike(ours(x.mul_(0.5)), function(x))
    with torch.cuda.graph(graph):
        y = ours(x)
    x.neg_().tril_()
    graph.replay()
    assert_alike(y, function(x))


def test_an_unknown_option_is_named(place):
    with pytest.raises(Exception, match="did you mean 'allow_tf32'"):
        compiled(torch.relu, options={"allow_tf": True})(data((2,), place))
