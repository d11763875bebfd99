"""DETR with ResNet-50, and Whisper tiny, from transformers: all layers, with seeded weights."""

import pytest
import torch

import rockfuse.torch
from torch_eager import assert_same_values, builds, compiled

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:no GPU was found", "error:rockfuse leaves"),
]


def detr(small):
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model = transformers.DetrForObjectDetection(config).eval()
    for name, buffer in model.named_buffers():  # a frozen norm starts as the identity
        if name.endswith("layer.2.normalization.weight"):
            buffer.uniform_(0.1, 0.3)
    height, width = (40, 72) if small else (800, 1066)
    mask = (torch.arange(width) < width * 5 // 8).long().expand(1, height, width).contiguous()

    def detect(pixels, mask):
        found = model(pixels, mask)
        return found.logits, found.pred_boxes, found.encoder_last_hidden_state

    return model, detect, [torch.randn(1, 3, height, width), mask]


def whisper(small):
    import transformers

    config = transformers.WhisperConfig(max_source_positions=12 if small else 1500)
    model = transformers.WhisperForConditionalGeneration(config).eval()

    def transcribe(mels, tokens):
        found = model(mels, decoder_input_ids=tokens)
        return found.logits, found.encoder_last_hidden_state

    mels = torch.randn(1, 80, 2 * config.max_source_positions)
    return model, transcribe, [mels, torch.randint(config.vocab_size, (1, 5))]


@pytest.mark.parametrize(("make", "target"), [(detr, "gfx942"), (whisper, "gfx1100")])
def test_at_full_size_it_is_one_program(make, target):
    _, function, inputs = make(small=False)
    with torch.no_grad():
        found = rockfuse.torch.explain(function, *inputs, target=target, fullgraph=True)
    assert found.left == [] and len(found.programs) == 1


@pytest.mark.parametrize("make", [detr, whisper])
def test_a_small_input_gives_what_eager_does(make, place):
    torch.manual_seed(0)
    model, function, inputs = make(small=True)
    model.to(place)
    inputs = [it.to(place) for it in inputs]
    with torch.no_grad(), builds() as programs:
        for pair in zip(
            compiled(function, fullgraph=True)(*inputs), function(*inputs), strict=True
        ):
            assert_same_values(*pair)
    assert len(programs) == 1
