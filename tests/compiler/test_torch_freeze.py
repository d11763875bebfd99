"""`options={"freeze": True}`: weights are constants, and each row of the docs' table holds."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import rockfuse.torch
from torch_eager import assert_same, assert_same_values, builds, compiled, observe

pytestmark = pytest.mark.filterwarnings("error:rockfuse")
slow = pytest.mark.slow
FREEZE = {"freeze": True}


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        return x * self.scale + self.shift


def frozen(model, **keywords):
    return compiled(model, options=FREEZE, fullgraph=True, **keywords)


def network():
    layers = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval()


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@torch.no_grad()
def test_one_program_takes_only_the_image_at_any_size(dtype):
    model = network().to(dtype, memory_format=torch.channels_last)
    ours = frozen(model, dynamic=True)
    with builds() as built:
        for shape in [(2, 8, 6, 7), (3, 8, 9, 5)]:
            image = [torch.randn(shape).to(dtype, memory_format=torch.channels_last)]
            assert_same(observe(ours, image), observe(model, image))
    assert [len(program.inputs) for program in built] == [1]


@slow
@pytest.mark.parametrize("target", ["gfx1100", "sm_90"])
@torch.no_grad()
def test_a_batch_norm_folds_to_a_scale_and_a_shift(target):
    image = torch.randn(2, 8, 6, 6).half()
    found = rockfuse.torch.explain(network()[:3].half(), image, target=target, freeze=True)
    (program,) = found.programs
    assert (len(program.inputs), len(program.weights)) == (1, 3)


@slow
@torch.inference_mode()
def test_autocast_and_weights_that_were_made_in_inference_mode():
    model, image = network(), torch.randn(2, 8, 6, 6)
    with torch.autocast("cpu", torch.bfloat16), builds() as built:
        assert_same_values(frozen(model)(image), model(image))
    assert [len(program.inputs) for program in built] == [1]


@slow
@torch.no_grad()
def test_a_recurrent_layer_and_a_count():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 8), nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.lstm(x)[0][x[..., 0] > 0])

    model = Model()
    ours = frozen(model)
    for x in torch.randn(2, 5, 3, 4):
        assert_same_values(ours(x), model(x))


@torch.no_grad()
def test_each_instance_has_its_own_weights_and_frees_its_program():
    x, first, second = torch.randn(3, 4), Affine(), Affine()
    call = frozen(lambda model, x: model(x))
    with builds() as built:
        for model in (first, second, first, second):
            assert_same_values(call(model, x), model(x))
    assert [len(program.inputs) for program in built] == [1, 1]
    program = weakref.ref(built.pop())
    del model, second
    gc.collect()
    assert program() is None


CHANGES = {
    "loaded": lambda model: model.load_state_dict(Affine().state_dict()),
    "in place": lambda model: model.shift.add_(1),
    "replaced": lambda model: setattr(model, "scale", nn.Parameter(torch.randn(4))),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_thaws(change):
    x, model = torch.randn(3, 4), Affine()
    (ours := frozen(model))(x)
    CHANGES[change](model)
    with pytest.warns(UserWarning, match="a frozen weight has changed"):
        assert_same_values(ours(x), model(x))
    with builds() as built:
        CHANGES[change](model)
        assert_same_values(ours(x), model(x))
    assert not built


@slow
@torch.no_grad()
def test_many_weights_are_checked_in_turns():
    x, model = torch.randn(3, 4), nn.Sequential(*(Affine() for _ in range(17)))
    (ours := frozen(model))(x)
    model[-1].shift.add_(1)
    with pytest.warns(UserWarning, match="a frozen weight has changed"):
        results = [ours(x) for _ in range(2)]
    assert_same_values(results[-1], model(x))


@torch.no_grad()
def test_a_change_that_pytorch_does_not_count_needs_a_reset():
    x, model = torch.randn(3, 4), Affine()
    before = (ours := frozen(model))(x)
    model.scale.data.add_(1)
    assert torch.equal(ours(x), before)
    torch.compiler.reset()
    assert_same_values(ours(x), model(x))


def test_gradients_reach_the_weights():
    x, model = torch.randn(3, 4), Affine()
    with pytest.warns(UserWarning, match="freezes no graph that has gradients"):
        frozen(model)(x).sum().backward()
    assert_same_values(model.scale.grad, x.sum(0))


@slow
@torch.no_grad()
def test_buffers_that_the_graph_writes_stay_inputs():
    model = nn.BatchNorm1d(4)
    twin, ours = copy.deepcopy(model), frozen(model)
    for x in torch.randn(3, 6, 4):
        assert_same_values(ours(x), twin(x))
    assert_same_values(model.running_var, twin.running_var)
    assert model.num_batches_tracked == 3


@slow
@torch.no_grad()
def test_pytorch_still_sees_the_weights_themselves():
    function = lambda model, x: (torch.special.i0e(model.scale) + model(x), model.shift[1:])  # noqa: E731
    x, model = torch.randn(3, 4), Affine()
    with pytest.warns(UserWarning, match="special_i0e"):
        y, part = frozen(function)(model, x)
    assert_same_values(y, function(model, x)[0])
    assert part.data_ptr() == model.shift[1:].data_ptr()
