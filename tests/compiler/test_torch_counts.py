"""Sizes that depend on data under torch.compile: read back once, and then open."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rockfuse as rf
import rockfuse.torch
from torch_eager import assert_same, builds, compiled, observe

# No op is left to PyTorch, and nothing compiles again.
pytestmark = pytest.mark.filterwarnings("error:rockfuse")
slow = pytest.mark.slow
convolves = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="PyTorch 2.11 cannot trace a CPU convolution over a count"
)


def check_calls(function, calls, **keywords):
    ours = compiled(function, fullgraph=True, **keywords)
    first, *others = calls
    assert_same(observe(ours, first), observe(function, first))
    with builds() as built:
        for arguments in others:
            assert_same(observe(ours, arguments), observe(function, arguments))
    assert not built


def masks(*shape):
    """Of some elements, none, one and all."""
    order = torch.randperm(torch.Size(shape).numel()).view(shape)
    return [order < count for count in (order.numel() // 2, 0, 1, order.numel())]


def assigned(x, mask):
    y = x.clone()
    y[mask] = y[mask].tanh() * 2
    return y


def with_a_view(x, mask):
    y = x[mask[:, 0, 0]].exp()
    return y, y[:, 1].T, x[1]


def case(name, function, *marks):
    return pytest.param(function, id=name, marks=marks)


@pytest.mark.parametrize(
    "function",
    [
        case("nonzero", lambda x, mask: (found := (x * mask).nonzero(), found * 2), slow),
        case("masked_select", lambda x, mask: x.masked_select(mask[0, :, :1]), slow),
        case("where", lambda x, mask: x[torch.where(mask)], slow),
        case("inner axes", lambda x, mask: x[:, mask[0]].softmax(1), slow),
        case("transposed", lambda x, mask: x.permute(2, 1, 0)[mask[0, 0]] + 1, slow),
        case("transposed, inner", lambda x, mask: x.permute(2, 1, 0)[:, mask[0, :, 0]], slow),
        case("mean", lambda x, mask: x[mask].mean(), slow),
        case("product", lambda x, mask: x[mask[..., 0]] @ x[0].T, slow),
        case("two counts", lambda x, mask: x[mask][:, None] * x[~mask], slow),
        case("joined", lambda x, mask: torch.cat([x[mask], x[0, 0], x[~mask]]).cumsum(0), slow),
        case("twice", lambda x, mask: (y := x[mask])[y > 0], slow),
        case("scatter", lambda x, mask: x.masked_scatter(mask, x.flip(0) * 2), slow),
        case("sorted", lambda x, mask: x[mask].sort().values, slow),
        case("item", lambda x, mask: x[0] * mask.sum().item(), slow),
        case("zeros", lambda x, mask: x.new_zeros(mask.sum().item(), 5) + x[0, 0], slow),
        case("prefix", lambda x, mask: x[:, : mask.sum().item()].exp(), slow),
        case("suffix", lambda x, mask: x[..., mask.sum().item() :].exp(), slow),
        case("assigned", assigned, slow),
        case("views", with_a_view, slow),
    ],
)
def test_one_program_serves_each_count(function):
    x = torch.randn(3, 4, 5, requires_grad=True)
    check_calls(function, [(x, mask) for mask in masks(3, 4, 5)])


@slow
@pytest.mark.parametrize("shape", [(), (1,), (0, 3)])
def test_masks_of_one_element_or_none(shape):
    x = torch.randn(shape, requires_grad=True)
    calls = [(x, torch.full(shape, value)) for value in (False, True)]
    check_calls(lambda x, mask: (x.masked_select(mask), mask.nonzero()), calls)


def masked_loss(logits, labels):
    kept = labels >= 0
    return F.cross_entropy(logits[kept], labels[kept], reduction="sum")


def test_a_loss_over_a_mask_reads_one_count_back():
    logits, labels = torch.randn(2, 6, 5, requires_grad=True), torch.randint(5, (2, 6))
    some, none, *others = [(logits, labels.where(mask, -1)) for mask in masks(2, 6)]
    check_calls(masked_loss, [none, some, *others])
    found = rockfuse.torch.explain(masked_loss, *some, fullgraph=True, target="sm_90")
    assert (len(found.programs), found.left) == (3, [])


class Synthesizer(nn.Module):
    """Repeats each phoneme for as many frames as it predicts."""

    def __init__(self, expand):
        super().__init__()
        self.embedding, self.duration = nn.Embedding(10, 8), nn.Linear(8, 1)
        self.decoder, self.expand = nn.Conv1d(8, 4, 3, padding=1), expand
        self.vocoder = nn.ConvTranspose1d(4, 1, 4, stride=2, padding=1)

    def forward(self, phonemes):
        hidden = self.embedding(phonemes)
        durations = (self.duration(hidden)[..., 0].sigmoid() * 5).long() + 1
        frames = self.expand(hidden, durations)
        torch._check(frames.shape[1] > 1)
        return self.vocoder(self.decoder(frames.mT).relu()).tanh()


def by_repeating(hidden, durations):
    return hidden.repeat_interleave(durations[0], dim=1)


def by_alignment(hidden, durations):
    ends = durations.cumsum(1)[:, None]
    frames = torch.arange(ends.max())[:, None]
    return ((frames < ends) & (frames >= ends - durations[:, None])).float() @ hidden


@slow
@convolves
@pytest.mark.parametrize("expand", [by_repeating, by_alignment])
def test_a_synthesizer_speaks_any_sentence(expand):
    sentences = [(torch.randint(10, (1, length)),) for length in (5, 5, 3, 11)]
    with torch.no_grad():
        check_calls(Synthesizer(expand), sentences, dynamic=True)


@slow
@convolves
@pytest.mark.parametrize("expand", [by_repeating, by_alignment])
def test_a_synthesizer_trains(expand):
    model = Synthesizer(expand)
    speak = lambda weights, phonemes: torch.func.functional_call(model, weights, phonemes)  # noqa: E731
    calls = [(dict(model.named_parameters()), torch.randint(10, (1, 5))) for _ in range(3)]
    check_calls(speak, calls)


@slow
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_repeats_may_be_zero_but_not_negative(dtype):
    x, function = torch.randn(4, 3, requires_grad=True), lambda x, n: x.repeat_interleave(n, 0)
    repeats = torch.tensor([[0, 2, 0, 3], [0, 0, 0, 0], [1, 0, 0, 0], [9, 1, 70, 0]], dtype=dtype)
    check_calls(function, [(x, row.clone()) for row in repeats])
    with pytest.raises(rf.Error, match="must not be negative"):
        compiled(function, fullgraph=True)(x, torch.tensor([3, -1, 2, 0], dtype=dtype))


def test_counts_that_must_be_equal_are_checked():
    ours, x = compiled(lambda x: x[x > 0] * x[x < 0], fullgraph=True), torch.tensor([1, -2, 3, -4])
    assert ours(x).tolist() == [-2, -12]
    with pytest.raises((rf.Error, RuntimeError), match=r"but the graph needs|assertion failed"):
        ours(torch.tensor([1, -2, 3, 4]))


@slow
def test_a_size_from_an_op_of_pytorch_is_open_too():
    calls = [(torch.randint(most, (20,)),) for most in (5, 1, 50)]
    with pytest.warns(UserWarning, match=r"to PyTorch: aten._unique2.default$"):
        check_calls(lambda x: (x.unique() * 0.5).softmax(0), calls)


@slow
def test_a_limit_may_turn_negative():
    function, x = lambda x, end: x[: end.sum().item()] * 2, torch.randn(6, requires_grad=True)
    ours = compiled(function, fullgraph=True)
    with pytest.warns(UserWarning, match="compiles again"):
        for end in (2, 9, -2, -9, 0):
            arguments = x, torch.tensor([end, 0])
            assert_same(observe(ours, arguments), observe(function, arguments))
