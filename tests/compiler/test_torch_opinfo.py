"""The samples of PyTorch's own operator tests, through torch.compile and against eager."""

import random
from contextlib import suppress
from functools import cache
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_map_only

import rockfuse as rf
from torch_eager import TOLERANCES, assert_same, compiled, observe

pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
SHARES = 200
# Our generator draws other numbers than PyTorch's.
RANDOM = ("rand", "dropout", "bernoulli", "uniform", "normal", "multinomial", "exponential",
          "cauchy", "geometric", "rrelu", "fractional_max_pool", "_lowrank")  # fmt: skip


@cache
def cases():
    """Each op with each type that it takes, shuffled. The import alone takes seconds."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = [(op, dtype) for op in op_db for dtype in TYPES if op.supports_dtype(dtype, "cpu")]
    return random.Random(0).sample(found, len(found))


def draw(op, dtype, place, seed):
    """One of the op's samples, now and then with gaps between its elements; None if it has none."""
    chance = random.Random(f"{op.full_name} {dtype} {seed}")
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(place)
    torch.manual_seed(seed)
    samples = op.sample_inputs(place, dtype, requires_grad=differentiable, set_seed=False)
    if not (samples := list(islice(samples, 200))):
        return None
    sample = chance.choice(samples)
    if chance.random() < 0.25 and "strided" not in op.name:
        sample = sample.noncontiguous()
    return (sample.input, *sample.args), sample.kwargs


def widened(tensor):
    wide = tensor.detach().float() if tensor.dtype in TOLERANCES else tensor
    return wide.requires_grad_(tensor.requires_grad)


def grown(tensor):
    """Each axis longer than 1 repeats its first three elements, so that equal sizes stay equal."""
    values = tensor.detach()
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            values = values.index_select(axis, torch.arange(size + 3, device=tensor.device) % size)
    return values.requires_grad_(tensor.requires_grad)


def has_open_order(op, sample):
    """Unless it is told to be stable, PyTorch may put equal elements in any order."""
    (x, *_), keywords = sample
    sorts = op.name in ("sort", "msort", "argsort", "topk") and not keywords.get("stable")
    return sorts and x.detach().unique().numel() < x.numel()


def fault(op, dtype, place, seed=0, dynamic=False):
    """What is wrong, or None. What eager or PyTorch's tracing alone gets wrong is not ours.

    With `dynamic`, the compiled function is also called at other sizes, if the op takes them.
    """

    def function(*arguments, **keywords):
        return op.op(*arguments, **keywords)

    def with_answers(sample):
        expected, exact = observe(function, *sample), None
        if dtype in TOLERANCES:
            with suppress(Exception):
                exact = observe(function, *tree_map_only(torch.Tensor, widened, sample))
        return sample, expected, exact

    calls = []
    with suppress(Exception):
        sample = draw(op, dtype, place, seed)
        calls.append(with_answers(sample))
        # A GPU does not raise at an index out of range, and linear algebra needs regular matrices.
        if dynamic and place == "cpu" and "linalg" not in op.name:
            calls.append(with_answers(tree_map_only(torch.Tensor, grown, sample)))
    if not calls:
        return None
    is_random = any(word in op.name for word in RANDOM) or sample[1].get("dropout_p")
    values = not is_random and not op.has_nondeterministic_output and "empty" not in op.name
    values = values and not any(has_open_order(op, sample) for sample, _, _ in calls)

    def difference(backend):
        try:
            ours = compiled(function, backend, dynamic=dynamic)
            for sample, expected, exact in calls:
                assert_same(observe(ours, *sample), expected, TOLERANCES.get(dtype), exact, values)
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            return None if isinstance(cause, rf.Error) else f"{type(cause).__name__}: {cause}"
        return None

    found = difference("rockfuse")
    return found if found and not difference("aot_eager") else None


def assert_right(chosen, place, dynamic=False):
    faults = {(op.full_name, dtype): fault(op, dtype, place, 0, dynamic) for op, dtype in chosen}
    assert {case: found for case, found in faults.items() if found} == {}


def test_a_quick_share(place):
    assert_right(cases()[:24], place)


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_every_op_in_every_type(share, place):
    assert_right(cases()[share::SHARES], place)


@pytest.mark.slow
@pytest.mark.parametrize("share", range(0, SHARES, 10))
def test_a_share_with_open_sizes(share, place):
    assert_right(cases()[share::SHARES], place, dynamic=True)
