"""Through torch.compile, one program serves every size."""

import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import sympy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import rockfuse as rf
from networks import StepwiseLinear, UNet, VaeDecoder, Vocoder
from rockfuse.build import compilation
from rockfuse.torch import aten, runner
from rockfuse.torch.symbols import Translation, evaluator
from rockfuse_dialects.sizes import resolve
from small_networks import Cnn, seeded
from torch_eager import assert_same, assert_same_values, compiled, observe

pytestmark = pytest.mark.filterwarnings(
    "error:rockfuse leaves",
    "error:rockfuse compiles again",
    r"ignore:rockfuse leaves these ops to PyTorch. (aten\._scaled_dot_product[^;]*(; )?)+$",
    "ignore:no GPU was found",
)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def exact_eager():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def builds(monkeypatch):
    programs, build = [], compilation.build

    def counted(*arguments):
        programs.append(build(*arguments))
        return programs[-1]

    monkeypatch.setattr(compilation, "build", counted)
    return programs


def check(ours, function, *arguments):
    assert_same(observe(ours, arguments), observe(function, arguments))


def reasons_during(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "rockfuse compiles again")
        action()
    return [str(each.message) for each in caught if "compiles again" in str(each.message)]


# Whole models


def wav2vec2():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    without = "mask_time_prob layerdrop hidden_dropout attention_dropout activation_dropout"
    config = Wav2Vec2Config(
        vocab_size=8,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8, 8),
        conv_stride=(5, 2, 2),
        conv_kernel=(10, 3, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        final_dropout=0.0,
        **dict.fromkeys(without.split(), 0.0),
    )
    return Wav2Vec2ForCTC(config)


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    config = WhisperConfig(
        vocab_size=32,
        num_mel_bins=4,
        d_model=16,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=24,
        max_source_positions=11,
        max_target_positions=40,
        init_std=0.3,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    return WhisperForConditionalGeneration(config)


class WhisperDecoder(nn.Module):
    """All tokens at once, as in training."""

    def __init__(self):
        super().__init__()
        self.decoder, self.audio = whisper().model.decoder, nn.Parameter(torch.randn(2, 11, 16))

    def forward(self, x):
        tokens = (x.abs() * 9).long().clamp(max=31)
        return self.decoder(tokens, encoder_hidden_states=self.audio, use_cache=False)[0]


MODELS = {
    "linear": (lambda: StepwiseLinear(8), [(2, 5, 8), (3, 7, 8), (4, 4, 8), (17, 33, 8)]),
    "vae": (
        lambda: VaeDecoder(4, levels=2, blocks=1, groups=2),
        [(1, 4, 6, 8), (1, 4, 5, 7), (1, 4, 9, 3), (1, 4, 8, 8), (1, 4, 17, 12)],
    ),
    "unet": (
        lambda: UNet(4, levels=2, groups=2),
        [(2, 3, 8, 12), (2, 3, 13, 10), (2, 3, 9, 17), (2, 3, 16, 16), (2, 3, 5, 31)],
    ),
    "vocoder": (
        lambda: Vocoder(8, mels=4, rates=(8, 2), kernels=(3, 7), dilations=(1, 3)),
        [(1, 4, 6), (1, 4, 9), (1, 4, 2), (1, 4, 33), (1, 4, 101)],
    ),
    "wav2vec2": (wav2vec2, [(2, 200), (2, 333), (2, 401), (2, 1280), (2, 97)]),
    "whisper": (WhisperDecoder, [(2, 5), (2, 7), (2, 3), (2, 16), (2, 40)]),
}


def results_and_gradients(function, module, x):
    y = function(x)
    y = getattr(y, "logits", y)
    if not module.training:
        return [y]
    return [y, *torch.autograd.grad(y.sin().mean(), module.parameters(), materialize_grads=True)]


@pytest.mark.parametrize("dynamic", [pytest.param(None, marks=slow), True])
@pytest.mark.parametrize("training", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name != "linear")) for name in MODELS]
)
def test_a_model_builds_nothing_after_its_second_size(name, training, dynamic, builds, place):
    make, shapes = MODELS[name]
    module = make().to(place).train(training)
    ours, counts = compiled(module, dynamic=dynamic), []
    for shape in shapes:
        x = torch.randn(shape, device=place)
        with torch.set_grad_enabled(training):
            found = [results_and_gradients(function, module, x) for function in (ours, module)]
        for actual, expected in zip(*found, strict=True):
            assert_same_values(actual, expected)
        counts.append(len(builds))
    assert 0 < counts[1] == counts[-1]


@slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_whisper_builds_nothing_after_the_second_size_of_its_cache(dynamic, builds, place):
    model, mels = whisper().to(place).eval(), torch.randn(1, 4, 22, device=place)
    options = {"min_new_tokens": 18, "max_new_tokens": 18, "output_logits": True}
    expected = model.generate(mels, return_dict_in_generate=True, **options)
    torch.compiler.reset()
    model.model.decoder.compile(backend="rockfuse", dynamic=dynamic)
    counts = []
    model.proj_out.register_forward_hook(lambda *_: counts.append(len(builds)))
    actual = model.generate(mels, return_dict_in_generate=True, **options)
    assert_same_values(torch.cat(actual.logits), torch.cat(expected.logits))
    assert 0 < counts[2] == counts[-1]  # the first token has no cache


def test_a_batch_that_pytorch_traces_again_is_not_built_again(builds, place):
    """On the CPU, it traces a convolution's batches under 16 apart."""
    module = seeded(Cnn).stem.eval().to(place)
    ours = compiled(module, dynamic=True)
    for shape in [(20, 3, 6, 8), (5, 3, 7, 9), (70, 3, 8, 5)]:
        with torch.no_grad():
            check(ours, module, torch.randn(shape, device=place))
    (program,) = builds
    assert list(program.typical_sizes.values()) == [20, 6, 8]


# Arithmetic on sizes


class Rescaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.Upsample(scale_factor=2.0), nn.Upsample(scale_factor=0.7))
        self.gain = 0.3

    def forward(self, x):
        y = self.up(x.tanh()) * self.gain
        steps = y.shape[2]
        y = (y / steps**0.5 + steps / 3).clamp(max=steps / 2.9) * (steps > 7)
        return y + torch.full((steps,), math.sqrt(steps), dtype=x.dtype, device=x.device)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=slow)])
def test_arithmetic_in_floats_cuts_no_program(dtype, builds, place):
    module = Rescaled()
    ours = compiled(module, dynamic=True)
    for steps, module.gain in [(7, 0.3), (5, 0.3), (45, -0.5), (85, 2.5)]:  # 0.7 * 90 < 63
        check(ours, module, torch.randn(2, 3, steps, device=place, dtype=dtype).requires_grad_())
    assert len(builds) == 2


EXACT = [
    lambda h, w: (h + 1) // 2 * w - h % 3,
    lambda h, w: (h - w) // 3 + (h - w) % 5 + h * h // w + h % w,
    lambda h, w: torch.sym_max(h - 9, w) - torch.sym_min(h, 7) + h**2,
    lambda h, w: torch.sym_int(h * 2.0) + torch.sym_int(w * 1.5) + math.floor(h * 0.375 + 0.5),
    lambda h, w: math.ceil(h / 7) + math.floor((h - 40) / w) + math.ceil(h * 1.5 / 3.0),
]
ROUNDED = [
    lambda h, w: torch.sym_int(h * 0.7),
    lambda h, w: torch.sym_int((h - w) / 2) + round(h / 4),
    lambda h, w: math.ceil(h / 49 * 49) + torch.sym_int(h**0.5),
    lambda h, w: h // (2 * w - 41),
]


@pytest.mark.parametrize("function", EXACT + ROUNDED)
def test_a_size_translates_to_what_python_computes(function):
    environment, source = ShapeEnv(), torch._dynamo.source.ConstantSource
    h, w = (
        environment.create_symintnode(
            environment.create_symbol(hint, source(name), DimDynamic.DYNAMIC), hint=hint
        )
        for name, hint in (("h", 11), ("w", 13))
    )
    terms = []

    def open_size(term):
        terms.append(term)
        return rf.Dim(f"s{len(terms) - 1}", 1 << 24, min=2 * term.is_Symbol)

    size = Translation(rf.Graph(), {}, open_size).number(function(h, w))
    assert all(term.is_Symbol for term in terms) == (function in EXACT)
    on_host, chance = evaluator([h.node.expr, w.node.expr], terms), random.Random(0)
    for height in [*range(2, 200), (1 << 24) - 1]:
        width = chance.randrange(2, 99)
        point = {f"s{number}": value for number, value in enumerate(on_host(height, width))}
        assert resolve(size, point) == function(height, width)


def test_a_new_size_needs_no_sympy(monkeypatch, place):
    module = Rescaled()
    ours = compiled(module, dynamic=True)
    ours(torch.randn(2, 3, 7, device=place))
    x = torch.randn(4, 5, 19, device=place)
    with monkeypatch.context() as patch:
        for method in ("xreplace", "subs", "__hash__"):
            patch.setattr(sympy.Basic, method, lambda *_: pytest.fail("sympy was called"))
        y = ours(x)
    assert_same_values(y, module(x))


def test_sizes_that_no_tensor_shows(builds, place):
    def function(x, count, shift):
        return x.sum(0) * shift + torch.arange(count, device=x.device)[:, None]

    ours = compiled(function, dynamic=True)
    for rows, count, shift in [(3, 5, -4), (6, 2, 9), (2, 11, 0)]:
        check(ours, function, torch.randn(rows, 4, device=place).requires_grad_(), count, shift)
    assert len(builds) == 2


# Bounds, and second compiles


def centred(x):
    return (x - x.mean(1, keepdim=True)).tanh()


def with_open_steps(steps, place, **limits):
    x = torch.randn(2, steps, 4, device=place)
    torch._dynamo.mark_dynamic(x, 1, **limits)
    return x


def test_a_size_grows_past_max_size_and_that_is_said_once(builds, place):
    ours = compiled(centred, options={"max_size": 8})

    def calls():
        for steps in (3, 8, 9, 5, 17):
            assert_same_values(ours(x := with_open_steps(steps, place)), centred(x))

    (reason,) = reasons_during(calls)
    assert reason.endswith("L['x'].size()[1] is 9, and its program takes 2 to 8")
    assert [list(program.symbols.values()) for program in builds] == [[8], [16], [32]]


def test_marked_limits_and_known_multiples_reach_the_program(builds, place):
    def function(x):
        torch._check(x.shape[1] % 4 == 0)
        return centred(x)

    ours, x = compiled(centred), with_open_steps(12, place, min=8, max=5000)
    assert_same_values(ours(x), centred(x))
    ours = compiled(function, dynamic=True)
    for steps in (12, 40):
        assert_same_values(ours(x := torch.randn(2, steps, 3, device=place)), centred(x))
    (marked,), (_, checked, _) = (program.open_sizes for program in builds)
    assert (marked.min, marked.max, marked.typical) == (8, 5000, 12)
    assert checked.multiple_of == 4


def test_only_the_size_that_an_op_needs_is_compiled_for(builds, monkeypatch, place):
    def tanh(x):
        rf.unbind(x, 1)
        return x.tanh()

    monkeypatch.setitem(aten._OPS, "tanh", tanh)
    ours = compiled(centred, dynamic=True)

    def calls():
        for shape in [(2, 3), (7, 3), (2, 4), (9, 5), (5, 4)]:
            check(ours, centred, torch.randn(shape, device=place))

    (reason,) = reasons_during(calls)
    assert "each value of L['x'].size()[1]: aten.tanh" in reason
    assert [len(program.open_sizes) for program in builds] == [1, 1, 1]


def test_a_call_that_fails_a_condition_gets_a_program_of_its_own(builds, monkeypatch, place):
    def tanh(x):
        if not isinstance(x.shape[0], int):
            rf.narrow(x, 0, 0, 4)
        return x.tanh()

    monkeypatch.setitem(aten._OPS, "tanh", tanh)
    ours = compiled(centred, dynamic=True)

    def calls():
        for rows in (6, 3, 9, 3):
            check(ours, centred, torch.randn(rows, 5, device=place))

    (reason,) = reasons_during(calls)
    assert "4 elements from 0 on do not fit" in reason
    assert [len(program.open_sizes) for program in builds] == [2, 0]


# The workspace


def mixed(x):
    return (x @ x.T).softmax(1) @ x


def test_the_passes_share_a_workspace_and_threads_take_turns(monkeypatch, place):
    workspaces, executor = [], runner.Executor

    def recorded(*arguments, workspace):
        workspaces.append(workspace)
        return executor(*arguments, workspace=workspace)

    monkeypatch.setattr(runner, "Executor", recorded)
    ours = compiled(mixed, dynamic=True)
    inputs = [torch.randn(rows, 4, device=place).requires_grad_() for rows in range(5, 60, 7)]
    check(ours, mixed, inputs[0])

    def gradient(function, x):
        stream = torch.cuda.Stream() if x.is_cuda else None
        with torch.cuda.stream(stream):
            return torch.autograd.grad(function(x).square().sum(), x)[0].cpu()

    expected = [gradient(mixed, x) for x in inputs]
    with ThreadPoolExecutor(3) as threads:
        for pair in zip(threads.map(lambda x: gradient(ours, x), inputs), expected, strict=True):
            assert_same_values(*pair)
    forward, backward = workspaces
    assert forward is backward and forward.nbytes


def test_a_capture_at_a_new_size_outlives_the_workspace(place):
    if place == "cpu":
        pytest.skip("needs a GPU")
    ours, graph = compiled(mixed, dynamic=True), torch.cuda.CUDAGraph()
    small, x, large = (torch.randn(rows, 4, device=place) for rows in (5, 301, 2000))
    ours(small)
    with torch.cuda.graph(graph):
        y = ours(x)
    assert_same_values(ours(large), mixed(large))
    x.normal_()
    graph.replay()
    assert_same_values(y, mixed(x))
