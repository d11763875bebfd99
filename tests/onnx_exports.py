"""Small models with open axes, as each of PyTorch's exporters writes them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import networks
from vision_networks import Detector, Interpolator


@dataclass(frozen=True)
class Export:
    """`inputs` gives each axis a number or a name. The first call is the exporter's example."""

    module: Callable[[], nn.Module]
    inputs: dict[str, tuple]
    calls: list[dict[str, int]]
    # The values of `dynamo` that can export it.
    exporters: tuple[bool, ...] = (False, True)

    def arrays(self, sizes):
        generator = torch.Generator().manual_seed(0)

        def drawn(name, shape):
            if name == "tokens":
                return torch.randint(VOCABULARY, shape, generator=generator)
            return torch.randn(shape, generator=generator)

        return {
            name: drawn(name, [sizes.get(size, size) for size in shape]).numpy()
            for name, shape in self.inputs.items()
        }

    def write(self, path, *, dynamo):
        torch.manual_seed(0)
        axes = {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in self.inputs.items()
        }
        options = {"dynamic_shapes": list(axes.values())} if dynamo else {"dynamic_axes": axes}
        example = tuple(map(torch.from_numpy, self.arrays(self.calls[0]).values()))
        with warnings.catch_warnings(action="ignore"):
            module, options = self.module().eval(), options | {"input_names": list(axes)}
            torch.onnx.export(module, example, path, dynamo=dynamo, verbose=False, **options)
        return path


VOCABULARY = 50


class Wav2Vec2(nn.Module):
    """The real strides, by which a frame takes 400 samples."""

    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.Wav2Vec2Config(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=24,
            conv_dim=(8,) * 7,
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
        )
        self.model = transformers.Wav2Vec2ForCTC(config)

    def forward(self, audio):
        return self.model(audio).logits


class WhisperDecoder(nn.Module):
    """One layer. It gives its result, and the cache with the new tokens."""

    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.WhisperConfig(
            vocab_size=VOCABULARY,
            d_model=16,
            **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
            **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
            **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 24),
            **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
            decoder_start_token_id=0,
            init_std=0.3,
        )
        self.decoder = transformers.WhisperModel(config).decoder

    def forward(self, tokens, encoded, keys, values):
        from transformers import DynamicCache, EncoderDecoderCache

        own = DynamicCache()
        own.update(keys[:, :, :0], values[:, :, :0], 0)
        own.layers[0].keys, own.layers[0].values = keys, values
        cache = EncoderDecoderCache(own, DynamicCache())
        result = self.decoder(tokens, encoder_hidden_states=encoded, past_key_values=cache)
        return result.last_hidden_state, own.layers[0].keys, own.layers[0].values


def calls(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


EXPORTS = {
    "vae": Export(
        lambda: networks.VaeDecoder(8, levels=2, blocks=1, groups=2),
        {"latents": ("batch", 4, "height", "width")},
        calls("batch height width", (2, 4, 6), (1, 1, 1), (1, 7, 5), (3, 2, 13)),
    ),
    "unet": Export(
        lambda: networks.UNet(4, levels=3, groups=2),
        {"image": ("batch", 3, "height", "width")},
        calls("batch height width", (2, 16, 24), (1, 5, 3), (1, 23, 13), (2, 10, 41)),
    ),
    "detector": Export(
        Detector,
        {"image": ("batch", 3, "height", "width")},
        calls("batch height width", (2, 32, 48), (1, 8, 8), (1, 64, 40), (3, 96, 128)),
        exporters=(False,),
    ),
    "interpolator": Export(
        Interpolator,
        dict.fromkeys(["first", "second"], ("batch", 3, "height", "width")),
        calls("batch height width", (2, 16, 24), (1, 2, 3), (1, 23, 13), (2, 36, 64)),
    ),
    "vocoder": Export(
        lambda: networks.Vocoder(16, mels=5, rates=(4, 2), kernels=(3, 7), dilations=(1, 3)),
        {"mels": ("batch", 5, "frames")},
        calls("batch frames", (2, 8), (1, 1), (3, 37)),
    ),
    "linear": Export(
        lambda: networks.StepwiseLinear(16),
        {"x": ("batch", "steps", 16)},
        calls("batch steps", (2, 8), (1, 1), (5, 131)),
    ),
    "wav2vec2": Export(
        Wav2Vec2,
        {"audio": ("batch", "samples")},
        calls("batch samples", (2, 4000), (1, 400), (1, 1237), (3, 7001)),
    ),
    "whisper": Export(
        WhisperDecoder,
        {
            "tokens": ("batch", "steps"),
            "encoded": ("batch", "frames", 16),
            **dict.fromkeys(["keys", "values"], ("batch", 2, "earlier", 8)),
        },
        calls(
            "batch steps frames earlier", (2, 3, 10, 5), (1, 4, 7, 0), (1, 1, 7, 4), (3, 1, 31, 447)
        ),
    ),
}
