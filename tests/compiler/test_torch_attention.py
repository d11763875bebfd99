"""Each of PyTorch's attention ops becomes our kernels, and gives what eager's own kernel gives."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from rockfuse.torch import attention as ours
from rockfuse.torch.runner import Runner
from support import random
from torch_eager import assert_same_values, check, compiled
from written_attentions import FUSED, UNFUSED, arrays, scores

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")
slow = pytest.mark.slow
aten = torch.ops.aten


@pytest.fixture
def directions(monkeypatch):
    """Those of the attention nodes in the programs that get built."""
    found, build = set(), Runner.__init__

    def spy(self, source, *arguments):
        nodes = [node for node in source.code.nodes if node.kind == "attention"]
        found.update(node.settings["direction"] for node in nodes)
        build(self, source, *arguments)

    monkeypatch.setattr(Runner, "__init__", spy)
    return found


ALL = {"forward", "query", "key_value"}


def data(shape, place, seed=0, dtype=torch.float32):
    return torch.tensor(random(shape, seed=seed), device=place).to(dtype).requires_grad_()


def heads(place, dtype=torch.float32, key_heads=4, queries=5, keys=6, widths=(8, 8)):
    """Split from tokens, as a model has them."""
    shapes = [(queries, 4, widths[0]), (keys, key_heads, widths[0]), (keys, key_heads, widths[1])]
    made = (data((2, *shape), place, seed, dtype) for seed, shape in enumerate(shapes))
    return [x.detach().transpose(1, 2).requires_grad_() for x in made]


def padding_mask(place):
    """The second row is masked whole."""
    mask = data((2, 1, 5, 6), place).detach() > -0.5
    mask[:, :, 1] = False
    return mask


CASES = {
    "plain": lambda place, dtype: (heads(place, dtype), {}),
    "causal": lambda place, dtype: (heads(place, dtype, keys=5), {"is_causal": True, "scale": 0.7}),
    "masked": lambda place, dtype: ([*heads(place, dtype), padding_mask(place)], {}),
    "shared heads": lambda place, dtype: (heads(place, dtype, 2), {"enable_gqa": True}),
    "learnt bias": lambda place, dtype: ([*heads(place, dtype), data((5, 6), place, 3, dtype)], {}),
    "narrow values": lambda place, dtype: (heads(place, dtype, widths=(16, 8)), {}),
}
BACK_ENDS = ["FLASH_ATTENTION", "MATH", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
QUICK = [("masked", "FLASH_ATTENTION"), ("learnt bias", "MATH")]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "back_end"),
    [
        pytest.param(name, back_end, marks=() if (name, back_end) in QUICK else slow)
        for name in CASES
        for back_end in BACK_ENDS
    ],
)
def test_each_back_end_is_fused_both_ways(name, back_end, place, directions):
    inputs, options = CASES[name](place, torch.float32 if place == "cpu" else torch.float16)

    def function(*inputs):
        return F.scaled_dot_product_attention(*inputs, **options)

    with sdpa_kernel(getattr(SDPBackend, back_end)):
        try:
            function(*inputs)
        except RuntimeError:
            pytest.skip("PyTorch has no such kernel")
        assert not check(function, *inputs)
    assert directions == ALL


OPS = {
    "for_cpu": lambda *xs: aten._scaled_dot_product_flash_attention_for_cpu(*xs, is_causal=True),
    "flash": lambda *xs: aten._scaled_dot_product_flash_attention(*xs, is_causal=True),
    "efficient": lambda *xs: aten._scaled_dot_product_efficient_attention(*xs, None, True, 0, True),
    "cudnn": lambda *xs: aten._scaled_dot_product_cudnn_attention(*xs, None, True, 0, True),
}


@slow
@pytest.mark.parametrize("name", OPS)
def test_the_log_sum_exp_is_eagers(name, place, directions):
    if (name == "for_cpu") != (place == "cpu"):
        pytest.skip("PyTorch has no such kernel")
    assert not check(lambda *xs: OPS[name](*xs)[:2], *heads(place, torch.float16))
    assert directions == ALL


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_see_the_mask_that_dropout_drew(dynamic, place, directions):
    """With the unit vectors as values, the output is the weights."""
    query, key, _ = heads(place, keys=16, queries=24)
    value = torch.eye(16, device=place).repeat(2, 4, 1, 1).requires_grad_()
    function = compiled(
        lambda *xs: F.scaled_dot_product_attention(*xs, dropout_p=0.25), dynamic=dynamic
    )
    y, dy = function(query, key, value), data((2, 4, 24, 16), place, 9)
    assert 0.2 < (y == 0).float().mean() < 0.3
    assert not torch.equal(y == 0, function(query, key, value) == 0)

    expected = (query @ key.mT / math.sqrt(8)).softmax(-1) * (y != 0) / 0.75 @ value
    assert_same_values(y, expected)
    both = (torch.autograd.grad(end, (query, key, value), dy) for end in (y, expected))
    for pair in zip(*both, strict=True):
        assert_same_values(*pair)
    assert directions == ALL


@slow
def test_our_ops_give_the_same_where_pytorch_runs_them(place):
    seeds = torch.arange(40, dtype=torch.int32, device=place).view(2, 4, 5, 1) * 7919

    def function(*xs):
        return ours.attention(*xs, seeds, 0.25, True, 1, None, True, [0, 2, 1, 3])

    assert not check(function, *heads(place, key_heads=2), data((2, 4, 5, 6), place, 3))


@slow
@pytest.mark.parametrize("trains", [False, True])
def test_a_transformer_layer_leaves_nothing(trains, place, directions):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).to(place).train(trains)
    with nullcontext() if trains else torch.no_grad():
        assert not check(layer, data((2, 7, 16), place).requires_grad_(trains))
    assert directions == (ALL if trains else {"forward"})


@slow
@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_leaves_nothing_in_inference(need_weights, place, directions):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).to(place).eval()
    padding = torch.arange(7, device=place) >= torch.tensor([[7], [4]], device=place)
    with torch.no_grad():
        x = data((2, 7, 16), place).detach()
        # Dynamo may take another path through the module than eager does, with other strides.
        function = lambda x: [  # noqa: E731
            y.contiguous() for y in layer(x, x, x, padding, need_weights) if y is not None
        ]
        assert not check(function, x)
    assert directions == {"forward"} or need_weights


@slow
def test_one_program_serves_every_length(place, directions):
    function = compiled(lambda *xs: F.scaled_dot_product_attention(*xs), dynamic=True)
    for queries, keys in [(5, 6), (37, 3), (2, 90)]:
        inputs = heads(place, queries=queries, keys=keys)
        assert_same_values(function(*inputs), F.scaled_dot_product_attention(*inputs))
        assert directions == ({"forward"} if queries == 5 else set())
        directions.clear()


def by_einsum(ops, q, k, v, bias, seen):
    logits = torch.einsum("b h i d, b h j d -> b h i j", q, k) * 0.3
    logits = logits.masked_fill(~seen, -1e9)
    logits += bias
    weights = F.dropout(F.softmax(logits, dim=-1, dtype=torch.float32).to(q.dtype), 0.0)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


def with_a_changed_query(ops, q, k, v, bias, seen):
    q = q + 1
    weights = scores(q.detach(), k.detach()).softmax(-1)
    q.mul_(2)
    return weights @ v, q


WRITTEN = FUSED | UNFUSED | {"einsum": by_einsum, "changed": with_a_changed_query}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "einsum" else slow) for name in WRITTEN]
)
def test_written_attention_is_fused_in_training(name, place, directions):
    inputs = [torch.tensor(array, device=place) for array in arrays()]
    inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    assert not check(lambda *xs: WRITTEN[name](torch, *xs), *inputs)
    assert (directions == ALL) == (name in (*FUSED, "einsum"))


@slow
@pytest.mark.parametrize("name", ["divided", "least", "merged heads", "baddbmm"])
def test_written_attention_is_fused_in_inference(name, place, directions):
    inputs = [torch.tensor(array, device=place) for array in arrays()]
    assert not check(lambda *xs: WRITTEN[name](torch, *xs), *inputs)
    assert directions == {"forward"}


@slow
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5"])
def test_transformers_models_with_eager_attention(name, trains, place, directions):
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
    others = {"intermediate_size": 32, "d_ff": 32, "d_kv": 16, "use_cache": False}
    config = transformers.AutoConfig.for_model(name, **sizes, **others)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    model = (model.encoder if name == "t5" else model).to(place).eval()
    x, seen = data((2, 9, 32), place), torch.arange(18, device=place).view(2, 9) < 15
    with torch.set_grad_enabled(trains):
        check(lambda x, seen: model(inputs_embeds=x, attention_mask=seen)[0], x, seen, dynamic=True)
    assert directions == (ALL if trains else {"forward"})
