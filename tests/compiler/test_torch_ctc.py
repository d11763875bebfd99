"""The CTC loss under torch.compile, alone and at the end of a speech model."""

import copy

import pytest
import torch
import torch.nn.functional as F

import rockfuse.torch
from recognizer import Recognizer, batch_of
from torch_eager import assert_same_values, builds, compiled

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:no GPU was found"),
    pytest.mark.filterwarnings("error:rockfuse leaves", "error:rockfuse compiles again"),
]


def test_a_recognizer_trains_from_two_programs(place):
    def losses(model, function):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.05), []
        for seed, sizes in enumerate([(3, 14, 2), (5, 19, 3), (2, 27, 4), (4, 11, 2), (6, 22, 5)]):
            loss = function(*batch_of(*sizes, 4, 6, place, seed))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
            built.append(len(programs))
        return found

    torch.manual_seed(0)
    theirs, built = Recognizer(4, 8, 1, 6).to(place), []
    ours = rockfuse.torch.convert(copy.deepcopy(theirs))
    with builds() as programs:
        actual = losses(ours, compiled(ours, fullgraph=True))
    assert built == [2, 4, 4, 4, 4]
    assert actual == pytest.approx(losses(theirs, theirs), rel=2e-5)
    for pair in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same_values(*pair)
    for program in programs:  # the backward pass repeats neither recurrence
        kernels = [program.kernels[launch.kernel] for launch in program.launches]
        assert sum(it.solver.startswith("rnn") for it in kernels) == 1


def test_lengths_in_lists_may_change(place):
    loss = torch.nn.CTCLoss(zero_infinity=True)
    function = compiled(lambda *arguments: loss(*arguments), fullgraph=True)
    with builds() as programs:
        for steps, labels in [(7, 3), (9, 4), (11, 5), (12, 3)]:
            x = torch.randn(steps, 2, 5, device=place).log_softmax(2)
            targets = torch.randint(1, 5, (2, labels), device=place)
            arguments = x, targets, (steps, steps - 2), [labels, labels - 1]
            assert_same_values(function(*arguments), loss(*arguments), 1e-5)
    assert len(programs) == 2


def as_cudnn(x, targets, frames, labels):
    return torch._cudnn_ctc_loss(x, targets, frames, labels, 0, True, False)[0]


def as_miopen(x, targets, frames, labels):
    return torch.ops.aten.miopen_ctc_loss(x, targets, frames, labels, 0, True, False)[0]


def of_each(*arguments):
    return F.ctc_loss(*arguments, reduction="none")


def with_lists(x, targets, *_):
    return F.ctc_loss(x, targets, (7, 5, 1), (3, 1, 2), 0, "sum", zero_infinity=True)


def unbatched(x, targets, frames, labels):
    return F.ctc_loss(x[:, 0], targets[:3], frames[0], labels[0], reduction="none")


@pytest.mark.parametrize(
    ("function", "twin", "backend"),
    [
        (with_lists, with_lists, "rockfuse"),
        (unbatched, unbatched, "rockfuse"),
        (lambda *arguments: torch._ctc_loss(*arguments)[0], of_each, "rockfuse"),
        (as_cudnn, of_each, "rockfuse"),
        (as_miopen, of_each, "rockfuse"),
        (lambda *arguments: torch.ops.rockfuse.ctc(*arguments, 0, False)[0], of_each, "aot_eager"),
    ],
    ids=["lists", "unbatched", "_ctc_loss", "cudnn", "miopen", "standalone"],
)
def test_each_way_in(place, function, twin, backend):
    if function is as_miopen and not hasattr(torch.ops.aten, "miopen_ctc_loss"):
        pytest.skip("this PyTorch has no such op")
    torch.manual_seed(0)
    x = torch.randn(7, 3, 5, device=place).log_softmax(2).requires_grad_()
    others = [torch.tensor(it, device=place) for it in ([1, 1, 4, 2, 3, 2], [7, 5, 6], [3, 1, 2])]
    losses = [it(x, *others) for it in (compiled(function, backend, fullgraph=True), twin)]
    seed = torch.rand_like(losses[1])
    assert_same_values(*losses, 1e-5)
    assert_same_values(*(torch.autograd.grad(it, x, seed)[0] for it in losses), 2e-5)
