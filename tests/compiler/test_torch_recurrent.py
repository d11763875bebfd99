import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import rockfuse as rf
import rockfuse.torch
from support import assert_close, random

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found", "ignore:LSTM with projections")


def pair(kind, place, *sizes, **options):
    """Ours, and PyTorch's in float64 with the same weights."""
    torch.manual_seed(0)
    theirs, ours = (getattr(it, kind)(*sizes, **options) for it in (nn, rockfuse.torch))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(place), theirs.double()


def results_and_gradients(module, x, state, lengths, differentiate):
    like = next(module.parameters())
    x, *state = (it.to(like).requires_grad_() for it in (x, *state))
    packed = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
    with torch.set_grad_enabled(differentiate):
        results = module(packed, tuple(state) if len(state) == 2 else next(iter(state), None))
    results = [it for it in tree_leaves(results) if it is not None and it.is_floating_point()]
    if not differentiate:
        return results
    seeds = [torch.tensor(random(it.shape, seed=7)).to(like) for it in results]
    return results + list(torch.autograd.grad(results, [x, *state, *module.parameters()], seeds))


def check(ours, theirs, shape, states=(), lengths=None, differentiate=True):
    x, *state = (torch.tensor(random(it, seed=i)) for i, it in enumerate([shape, *states]))
    found = (results_and_gradients(it, x, state, lengths, differentiate) for it in (ours, theirs))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual.detach().cpu().numpy(), expected, 2e-5)


def test_lstm_with_packed_sequences_and_a_state(place):
    modules = pair("LSTM", place, 5, 8, 2, bidirectional=True, proj_size=4)
    check(*modules, (6, 3, 5), [(4, 3, 4), (4, 3, 8)], lengths=[2, 6, 4])


def test_gru_batch_first(place):
    check(*pair("GRU", place, 5, 8, batch_first=True, bias=False), (3, 4, 5))


def test_relu_rnn_without_a_batch(place):
    check(*pair("RNN", place, 5, 8, nonlinearity="relu"), (4, 5), [(1, 8)])


def test_one_compile_serves_any_steps_and_any_batch(place):
    ours, theirs = pair("LSTM", place, 4, 8)
    for steps, batch in ((1, 3), (600, 3), (17, 2), (1025, 1), (2, 70)):
        check(ours, theirs, (steps, batch, 4), differentiate=False)
    assert len(ours._passes) == 1
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(clone.weight_hh_l0, ours.weight_hh_l0)


def test_swapping_the_module_keeps_the_losses(place):
    def losses(module):
        like, found = next(module.parameters()), []
        optimizer = torch.optim.Adam(module.parameters(), 0.02)
        for step in range(8):
            x = torch.tensor(random((5 + step, 4 - step % 2, 6), seed=step)).to(like)
            loss = (module(x)[0] - x.roll(1, 0)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    ours, theirs = map(losses, pair("LSTM", place, 6, 6))
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_the_backward_pass_sees_the_dropout_mask_of_its_own_call(place):
    """Without biases a ReLU network is homogeneous, so x . dy/dx is y for any one mask."""
    ours, _ = pair("RNN", place, 8, 8, 2, nonlinearity="relu", bias=False, dropout=0.5)
    x = torch.tensor(random((4, 3, 8)), device=place, requires_grad=True)
    first, second = ours(x)[0].sum(), ours(x)[0].sum()
    assert first != second
    assert (torch.autograd.grad(first, x)[0] * x).sum().item() == pytest.approx(first.item(), 1e-4)


def test_autocast_and_a_compiled_parent(place):
    ours, theirs = pair("GRU", place, 8, 8)
    x = torch.tensor(random((4, 2, 8)))
    with torch.autocast(place, torch.bfloat16), torch.no_grad():
        y = torch.compile(lambda x: ours(x * 2)[0], backend="rockfuse")(x.to(place))
    assert y.dtype == torch.bfloat16
    assert_close(y.float().cpu().numpy(), theirs(x.double() * 2)[0], 2e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.zeros(3, 2, 5)], r"\(steps, batch, 4\)"),
        ([torch.zeros(3, 2, 4), (torch.zeros(1, 3, 8),) * 2], r"\(1, 2, 8\)"),
        ([torch.zeros(3, 2, 4).double()], "float64"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(rf.Error, match=message):
        rockfuse.torch.LSTM(4, 8)(*arguments)
