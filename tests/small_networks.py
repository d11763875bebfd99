"""Small PyTorch models with the ops that real ones have."""

import torch
import torch.nn.functional as F
from torch import nn


def seeded(kind, *arguments):
    torch.manual_seed(0)
    module = kind(*arguments)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(values, 0.5, 1.5)
    return module


class Cnn(nn.Module):
    SHAPE = (2, 3, 16, 16)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
        )
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.excite = nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        y = F.relu6(self.depthwise(x))
        x = x + y * torch.sigmoid(self.excite(F.adaptive_avg_pool2d(y, 1)))
        x = F.adaptive_avg_pool2d(x, 1)
        return self.head(x.view(x.size(0), -1))


class UNet(nn.Module):
    SHAPE = (1, 2, 8, 8)

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 8, 3, padding=1, padding_mode="reflect")
        self.norm = nn.GroupNorm(2, 8)
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)

    def forward(self, x):
        low = F.avg_pool2d(F.silu(self.norm(self.down(x))), 2)
        smooth = F.interpolate(low, scale_factor=2, mode="bilinear")
        coarse = F.interpolate(low, scale_factor=2)
        return torch.cat([x, self.up(low), smooth, coarse], 1).softmax(1)


class Speller(nn.Module):
    SHAPE = (5, 2, 6)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, bidirectional=True)
        self.gru = nn.GRU(16, 8)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        y = self.gru(self.lstm(x)[0])[0]
        return self.head(self.norm(y)).log_softmax(-1)
