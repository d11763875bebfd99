"""Published networks, written as their usual implementations are. The defaults are the real sizes.

Tests take tiny ones, as `VaeDecoder(8, levels=2, blocks=1, groups=2)`.
"""

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def calibrated(module, x):
    """Fresh models hide faults: their statistics let signals die, and ConvNeXt's blocks are off."""
    for key, parameter in module.named_parameters():
        if key.endswith(("layer_scale", "bn3.weight")):
            parameter.fill_(0.1)
    if norms := [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
        module(x.float())
    return module.eval().half().float()


def _stem(width):
    return [
        nn.Conv2d(3, width, 7, 2, 3, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
    ]


def _classifier(width):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, outputs, stride, groups):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, groups=groups, bias=False)
        self.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
        self.bn1, self.bn2, self.bn3 = map(nn.BatchNorm2d, (width, width, outputs))
        self.shortcut = nn.Identity()
        if inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        y += self.shortcut(x)
        return y.relu_()


class ResNeXt(nn.Sequential):
    """ResNeXt-50 32x4d: (batch, 3, 224, 224) to (batch, 1000)."""

    def __init__(self, blocks=(3, 4, 6, 3), *, groups=32, group_width=4):
        layers, channels = _stem(64), 64
        for stage, count in enumerate(blocks):
            width, outputs = groups * group_width << stage, 256 << stage
            for block in range(count):
                stride = 2 if stage and not block else 1
                layers.append(Bottleneck(channels, width, outputs, stride, groups))
                channels = outputs
        super().__init__(*layers, *_classifier(channels))


def _preactivated(inputs, outputs, kernel):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution]


class DenseBlock(nn.ModuleList):
    def __init__(self, inputs, count, growth):
        super().__init__(
            nn.Sequential(
                *_preactivated(inputs + layer * growth, 4 * growth, 1),
                *_preactivated(4 * growth, growth, 3),
            )
            for layer in range(count)
        )

    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class DenseNet(nn.Sequential):
    """DenseNet-121: (batch, 3, 224, 224) to (batch, 1000)."""

    def __init__(self, blocks=(6, 12, 24, 16), *, growth=32):
        channels = 2 * growth
        layers = _stem(channels)
        for stage, count in enumerate(blocks):
            if stage:
                layers += [*_preactivated(channels, channels // 2, 1), nn.AvgPool2d(2)]
                channels //= 2
            layers.append(DenseBlock(channels, count, growth))
            channels += count * growth
        norm = nn.BatchNorm2d(channels)
        super().__init__(*layers, norm, nn.ReLU(inplace=True), *_classifier(channels))


class ResidualDenseBlock(nn.Module):
    def __init__(self, width, growth):
        super().__init__()
        self.growing = nn.ModuleList(
            nn.Conv2d(width + layer * growth, growth, 3, padding=1) for layer in range(4)
        )
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x):
        features = [x]
        for convolution in self.growing:
            joined = torch.cat(features, 1) if len(features) > 1 else x
            features.append(F.leaky_relu(convolution(joined), 0.2, inplace=True))
        return self.last(torch.cat(features, 1)) * 0.2 + x


class ResidualInResidual(nn.Sequential):
    def __init__(self, width, growth):
        super().__init__(*(ResidualDenseBlock(width, growth) for _ in range(3)))

    def forward(self, x):
        return super().forward(x) * 0.2 + x


class RrdbUpscaler(nn.Module):
    """ESRGAN's generator: (batch, 3, h, w) to (batch, 3, 4 h, 4 w)."""

    def __init__(self, width=64, *, blocks=23, growth=32):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.body = nn.Sequential(
            *(ResidualInResidual(width, growth) for _ in range(blocks)),
            nn.Conv2d(width, width, 3, padding=1),
        )
        self.ups = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(width, 3, 3, padding=1),
        )

    def forward(self, x):
        x = self.stem(x)
        x = x + self.body(x)
        for up in self.ups:
            x = F.leaky_relu(up(F.interpolate(x, scale_factor=2, mode="nearest")), 0.2)
        return self.head(x)


class EncoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, eps=1e-6),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        batch, tokens, _ = x.shape
        qkv = self.qkv(self.norm(x)).reshape(batch, tokens, 3, self.heads, -1)
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind(0))
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    """ViT-B/16: (batch, 3, 224, 224) to (batch, 1000)."""

    def __init__(self, width=768, *, layers=12, heads=12, patch=16, side=224):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (side // patch) ** 2 + 1, width))
        self.encoder = nn.Sequential(
            *(EncoderLayer(width, heads) for _ in range(layers)), nn.LayerNorm(width, eps=1e-6)
        )
        self.head = nn.Linear(width, 1000)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1)
        return self.head(self.encoder(x + self.positions)[:, 0])


class ResnetBlock(nn.Module):
    def __init__(self, inputs, outputs, groups):
        super().__init__()
        self.body = nn.Sequential(
            nn.GroupNorm(groups, inputs, eps=1e-6),
            nn.SiLU(),
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.GroupNorm(groups, outputs, eps=1e-6),
            nn.SiLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.shortcut(x) + self.body(x)


class AttentionBlock(nn.Module):
    """One head, by which each pixel attends to all."""

    def __init__(self, width, groups):
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, eps=1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        pixels = self.norm(x).flatten(2).transpose(1, 2).unsqueeze(1)
        mixed = F.scaled_dot_product_attention(
            self.query(pixels), self.key(pixels), self.value(pixels)
        )
        return x + self.out(mixed.squeeze(1)).transpose(1, 2).reshape(x.shape)


class VaeDecoder(nn.Sequential):
    """Stable Diffusion's: (batch, 4, h, w) to (batch, 3, 8 h, 8 w), with four levels.

    The levels are 4, 4, 2 and 1 times `width` wide; fewer levels keep the last of these.
    """

    def __init__(self, width=128, *, levels=4, blocks=3, groups=32, attention=True):
        widths = [width * factor for factor in (4, 4, 2, 1)[-levels:]]
        channels = widths[0]
        layers = [nn.Conv2d(4, channels, 3, padding=1), ResnetBlock(channels, channels, groups)]
        if attention:
            layers.append(AttentionBlock(channels, groups))
        layers.append(ResnetBlock(channels, channels, groups))
        for level, outputs in enumerate(widths):
            if level:
                layers.append(nn.Upsample(scale_factor=2.0))
                layers.append(nn.Conv2d(channels, channels, 3, padding=1))
            for _ in range(blocks):
                layers.append(ResnetBlock(channels, outputs, groups))
                channels = outputs
        super().__init__(
            *layers,
            nn.GroupNorm(groups, channels, eps=1e-6),
            nn.SiLU(),
            nn.Conv2d(channels, 3, 3, padding=1),
        )


class UNet(nn.Module):
    """(batch, channels, h, w) to the same. Each level is resized to its skip, so odd sizes work."""

    def __init__(self, width=64, *, levels=4, groups=32, channels=3):
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        self.encoders = nn.ModuleList(ResnetBlock(each, each, groups) for each in widths[:-1])
        self.downs = nn.ModuleList(nn.Conv2d(each, 2 * each, 3, 2, 1) for each in widths[:-1])
        self.middle = ResnetBlock(widths[-1], widths[-1], groups)
        self.decoders = nn.ModuleList(
            ResnetBlock(3 * each, each, groups) for each in reversed(widths[:-1])
        )
        self.head = nn.Conv2d(width, channels, 1)

    def forward(self, x):
        x = self.stem(x)
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for decoder in self.decoders:
            skip = skips.pop()
            x = decoder(torch.cat([F.interpolate(x, size=skip.shape[2:]), skip], 1))
        return self.head(x)


class DilatedBlock(nn.Module):
    def __init__(self, width, kernel, dilations):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.LeakyReLU(0.1),
                nn.Conv1d(width, width, kernel, dilation=each, padding=kernel // 2 * each),
                nn.LeakyReLU(0.1),
                nn.Conv1d(width, width, kernel, padding=kernel // 2),
            )
            for each in dilations
        )

    def forward(self, x):
        for branch in self.branches:
            x = x + branch(x)
        return x


class Vocoder(nn.Module):
    """HiFi-GAN V1's generator: (batch, mels, frames) to (batch, 1, 256 frames).

    Each upsampling halves the width.
    """

    def __init__(
        self, width=512, *, mels=80, rates=(8, 8, 2, 2), kernels=(3, 7, 11), dilations=(1, 3, 5)
    ):
        super().__init__()
        self.stem = nn.Conv1d(mels, width, 7, padding=3)
        self.ups, self.blocks = nn.ModuleList(), nn.ModuleList()
        for rate in rates:
            self.ups.append(nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2))
            width //= 2
            self.blocks.append(
                nn.ModuleList(DilatedBlock(width, kernel, dilations) for kernel in kernels)
            )
        self.head = nn.Conv1d(width, 1, 7, padding=3)

    def forward(self, x):
        x = self.stem(x)
        for up, blocks in zip(self.ups, self.blocks, strict=True):
            x = up(F.leaky_relu(x, 0.1))
            first, *others = (block(x) for block in blocks)
            x = sum(others, first) / len(blocks)
        return torch.tanh(self.head(F.leaky_relu(x)))


class StepwiseLinear(nn.Linear):
    """(batch, steps, width) to the same."""

    def __init__(self, width=1024):
        super().__init__(width, width)
