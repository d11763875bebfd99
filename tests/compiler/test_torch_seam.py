"""What crosses between our programs and PyTorch is what eager has there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import random
from torch_eager import assert_same, check, compiled, observe

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found", "ignore:rockfuse leaves")
slow = pytest.mark.slow


def data(shape, place, seed=0):
    return torch.tensor(random(shape, seed=seed), device=place)


def named(cases, quick):
    return [
        pytest.param(cases[name], id=name, marks=() if name in quick else slow) for name in cases
    ]


def scale_rows(x):
    x[1:, ::2].mul_(3)
    return x + 1, x[2]


def write_through_a_view(x):
    y = x * 2
    row = y[1]
    row.copy_(x[0].exp())
    return y, row, y.as_strided((4,), (3,), 2)


def transpose_in_place(x):
    y = x.sin()
    y.t_()
    return y, y.view(-1, 2, 2)


STORAGE = {
    "views of one result": lambda x: (y := x * 2, y[0], y.T, y[1:, ::2], y.detach()),
    "views without their base": lambda x: (x + 1).split(1),
    "views of an input": lambda x: (x[1:].T, x.expand(2, -1, -1), x[0] * 2),
    "an expanded result": lambda x: (x.sum(0).expand(3, -1), x.sum().expand(2, 2)),
    "overlapping windows": lambda x: (x * 2)[1:].unfold(1, 3, 1),
    "as_strided before a slice": lambda x: (x * 2)[2:].as_strided((2, 3), (1, 5), 1) + 1,
    "as_strided past a slice": lambda x: (x * 2)[0].as_strided((9,), (2,)) + 1,
    "as_strided of a transpose": lambda x: x.T.exp()[1:].as_strided((5,), (1,)) + 1,
    "as_strided of a scatter": lambda x: (
        (x * 2)[1:].select_scatter(x[0], 0, 1).as_strided((9,), (1,), 0)
    ),
    "equal results stay apart": lambda x: (x * 2, x * 2, x.clone(), x.roll(0, 0), F.pad(x, (0, 0))),
    "a view that both sides read": lambda x: (y := (x * 2)[1:], y.lgamma() + y, y.diagonal()),
    "another type's view": lambda x: (y := x * 2, y[1:].view(torch.int32)),
    "a changed input": scale_rows,
    "a changed result": write_through_a_view,
    "changed strides": transpose_in_place,
}
QUICK = ["views of one result", "as_strided before a slice", "a changed input"]


@pytest.mark.parametrize("function", named(STORAGE, QUICK))
def test_storage(function, place):
    check(function, data((4, 6), place))


@slow
@pytest.mark.parametrize("function", named(STORAGE, ()))
def test_storage_with_open_sizes_and_an_offset(function, place):
    check(function, data((5, 6), place)[1:], dynamic=True)


@slow
@pytest.mark.parametrize("name", list(STORAGE)[:7])
def test_storage_in_training(name, place):
    check(STORAGE[name], data((4, 6), place).requires_grad_())


LAYOUTS = {
    "a shuffle": lambda x: F.channel_shuffle(x, 2),
    "logic": lambda x: torch.logical_and(x, x.contiguous()),
    "a rounded quotient": lambda x: x[:, :, :1].div(x.contiguous()[:1], rounding_mode="floor"),
    "unpooling": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "a log-sigmoid": lambda x: F.logsigmoid(x.mT),
    "batch norm": lambda x: F.batch_norm(x.mT, None, None, training=True),
}


@pytest.mark.parametrize("function", named(LAYOUTS, ["a shuffle"]))
def test_strides_that_tracing_gets_wrong(function, place):
    check(function, data((2, 4, 6, 4), place).permute(0, 3, 1, 2))


@slow
def test_clamp_takes_a_nan_from_its_limits(place):
    limits = torch.tensor([0, torch.nan, 1], device=place)
    check(lambda x, y: (x.clamp(min=y), x.clamp(max=y), y.clamp(0, 0.5)), data((3,), place), limits)


def test_an_inputs_offset_may_change_between_calls(place):
    function = lambda x: x.as_strided((2, 2), (2, 1), 0) + 1  # noqa: E731
    ours, x = compiled(function), data((8,), place)
    for part in (x[:4], x[4:]):
        assert_same(observe(ours, [part]), observe(function, [part]))


def check_module(module, *inputs, **keywords):
    names = [name for name, _ in module.named_parameters()]

    def function(values, *inputs):
        parameters = dict(zip(names, values, strict=True))
        return torch.func.functional_call(module, parameters, inputs, keywords)

    return check(function, list(module.parameters()), *inputs)


@slow
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformer_trains(batch_first, place):
    torch.manual_seed(0)
    module = nn.Transformer(16, 2, 1, 1, 24, 0.0, batch_first=batch_first, norm_first=batch_first)
    source, target = (data((3, 3, 16), place, seed).requires_grad_() for seed in range(2))
    mask = module.generate_square_subsequent_mask(3, device=place)
    left = check_module(module.to(place), source, target, None, mask, tgt_is_causal=True)
    assert not left or place != "cpu"


@slow
@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm_has_eagers_gradients(dim, place):
    v = data((4, 3, 5), place)
    g = torch.norm_except_dim(data(v.shape, place, 1), 2, dim)
    assert not check(
        lambda v, g: torch._weight_norm(v, g, dim), v.requires_grad_(), g.requires_grad_()
    )


BYTES = {
    "wrapping": lambda a, b: (a + b, a - b, a * b, -a, ~a, a + 200, (a - b).float(), a + b > 99),
    "comparing": lambda a, b: (
        a > b,
        a > -1,
        a == 511,
        a < 300,
        a >= 128,
        a < 127.5,
        a == b.char(),
    ),
    "with a scalar tensor": lambda a, b: (
        a > b.long().sum(),
        a.max() < b.char(),
        a.max() + b.int(),
    ),
    "converting": lambda a, b: (
        a.char(),
        a.half(),
        a.bool(),
        (a.long() * 7).byte().int(),
        a.short(),
    ),
    "reducing": lambda a, b: (a.sum(), a.sum(dtype=torch.uint8), a.max(0), a.argmin(), a.any()),
    "dividing": lambda a, b: (a / b, a // b, a % b, a / 300, a.div(b, rounding_mode="trunc")),
    "as a mask": lambda a, b: b.float().index_put(((a > 9).byte(),), b[0].float(), True),
    "powers": lambda a, b: (a**2, a.long() ** 7, a.int() ** (b % 9).int(), 3 ** (a % 40).long()),
    "other integers": lambda a, b: (a.short() * 300 > 0, a.char() + 100, a.char() * b.char() < 0),
}


@pytest.mark.parametrize("function", named(BYTES, ["wrapping", "comparing"]))
def test_integers(function, place):
    a = torch.tensor([0, 1, 44, 127, 128, 200, 255], dtype=torch.uint8, device=place)
    check(function, a, a.flip(0) | 1)


def test_bytes_are_read_by_our_kernels(place):
    image = torch.arange(0, 252, 7, dtype=torch.uint8, device=place).view(3, 4, 3)
    assert not check(lambda image: image.permute(2, 0, 1)[1:] / 255, image)


def test_a_window_of_minus_infinity_picks_its_first_pixel(place):
    x = data((1, 2, 5, 5), place)
    x[:, :, :3] = -torch.inf
    assert not check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x.requires_grad_())


RESIZES = {
    "a size that stays": ((1, 2, 3, 4), {"scale_factor": (1.3, 1.5)}),
    "a size that doubles": ((1, 2, 3, 4), {"scale_factor": 2.2}),
    "a boundary in float32": ((1, 1, 14), {"size": 46}),
    "a large image": ((1, 1, 3, 100), {"scale_factor": (1.3, 1.5)}),
    "exact": ((1, 2, 2, 3, 6), {"size": (3, 2, 141), "mode": "nearest-exact"}),
    "linear": ((1, 2, 3), {"scale_factor": 1.3, "mode": "linear"}),
    "bilinear": ((2, 4, 3, 5), {"scale_factor": (1.2, 1.7), "mode": "bilinear"}),
    "corners": ((2, 4, 3, 5), {"size": (1, 7), "mode": "bilinear", "align_corners": True}),
    "trilinear": ((1, 4, 2, 3, 5), {"scale_factor": 0.7, "mode": "trilinear"}),
    "bicubic": ((1, 4, 3, 5), {"scale_factor": (1.2, 1.7), "mode": "bicubic"}),
}


@pytest.mark.parametrize("case", named(RESIZES, ["a size that stays"]))
@pytest.mark.parametrize("channels_last", [False, pytest.param(True, marks=slow)])
def test_resizing_picks_eagers_pixels(case, channels_last, place):
    shape, options = case
    x = data(shape, place)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    left = check(lambda x: F.interpolate(x, **options), x.requires_grad_())
    assert not left or place != "cpu"


OPEN = {
    "resized": lambda x: F.interpolate(x.T[None], scale_factor=1.5, mode="linear"),
    "repeated": lambda x: F.interpolate(x.T[None], scale_factor=2.0),
    "resized to a size": lambda x: F.interpolate(x.T[None], 6),
    "reflected": lambda x: F.pad(x.T[None], (2, 1), "reflect"),
    "its end": lambda x: (x[-2:] * 2, x[-1] * 2, x[:-1].sum(0), x.roll(1, 0)),
    "indexed": lambda x: x[None][x[0].argmax()[None] * 0, x[1].argmax()[None] * 0 - 1],
    "an embedding": lambda x: F.embedding(torch.arange(len(x), device=x.device), x, -1),
    "counted": lambda x: (x.var(0), x.cumsum(0), x.argmax(), x.tril(), x / len(x), x.flip(0)),
    "pooled": lambda x: F.adaptive_avg_pool1d(x.T, 2) + F.max_pool1d(x.T, 3, 1, 1)[:, -2:],
}


@pytest.mark.parametrize("function", named(OPEN, ()))
def test_a_bound_is_no_size(function, place):
    ours = compiled(function, options={"max_size": 8})
    for rows in (5, 8, 11):
        x = data((rows, 3), place).requires_grad_()
        expected = observe(function, [x])

        def marked(x):
            torch._dynamo.maybe_mark_dynamic(x, 0)
            return ours(x)

        assert_same(observe(marked, [x]), expected)
