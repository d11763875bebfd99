"""PyTorch models that users run at many sizes. The defaults are the real widths.

Tests take tiny ones, as `VaeDecoder(8, levels=2, blocks=1, groups=2)`.
"""

import torch
import torch.nn.functional as F
from torch import nn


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
    """(batch, 3, h, w) to the same. Each level is resized to its skip, so odd sizes work."""

    def __init__(self, width=64, *, levels=4, groups=32):
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.encoders = nn.ModuleList(ResnetBlock(each, each, groups) for each in widths[:-1])
        self.downs = nn.ModuleList(nn.Conv2d(each, 2 * each, 3, 2, 1) for each in widths[:-1])
        self.middle = ResnetBlock(widths[-1], widths[-1], groups)
        self.decoders = nn.ModuleList(
            ResnetBlock(3 * each, each, groups) for each in reversed(widths[:-1])
        )
        self.head = nn.Conv2d(width, 3, 1)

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
