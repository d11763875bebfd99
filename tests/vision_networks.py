"""A detector in the style of YOLO, and a frame interpolator in that of RIFE, both small."""

import torch
from torch import nn
from torch.nn import functional as F


def convolution(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.SiLU())


class Suppression(torch.autograd.Function):
    """How detectors put NonMaxSuppression into an export. Tracing needs only some valid rows."""

    @staticmethod
    def forward(ctx, boxes, scores, limit, overlap, least_score):
        return torch.zeros(30, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, *operands):
        return graph.op("NonMaxSuppression", *operands)


def at_most(count, tensor, dim):
    return torch.minimum(torch.tensor(count), torch._shape_as_tensor(tensor)[dim])


class Detector(nn.Module):
    """Gives the best detections of a batch: boxes, scores and each one's image and class."""

    STRIDES, CLASSES, BINS = (4, 8), 5, 4

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(convolution(3, width, 2), convolution(width, width, 2))
        self.down, self.merge = convolution(width, width, 2), convolution(2 * width, width)
        outputs = 4 * self.BINS + self.CLASSES
        self.heads = nn.ModuleList(nn.Conv2d(width, outputs, 1) for _ in self.STRIDES)

    def decoded(self, head, features, stride):
        batch, _, height, width = features.shape
        sides, logits = head(features).flatten(2).split([4 * self.BINS, self.CLASSES], 1)
        shares = sides.reshape(batch, 4, self.BINS, -1).softmax(2)
        before, after = (shares * torch.arange(self.BINS)[:, None]).sum(2).chunk(2, 1)
        centres = torch.stack(
            torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        )
        centres = centres.flatten(1) + 0.5
        return torch.cat([centres - before, centres + after], 1) * stride, logits.sigmoid()

    def forward(self, image):
        fine = self.stem(image)
        coarse = self.down(fine)
        fine = self.merge(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1))
        levels = map(self.decoded, self.heads, (fine, coarse), self.STRIDES)
        boxes, scores = (torch.cat(parts, 2) for parts in zip(*levels, strict=True))

        best = scores.amax(1).topk(at_most(100, scores, 2)).indices[:, None]
        boxes = boxes.gather(2, best.expand(-1, 4, -1)).transpose(1, 2)
        scores = scores.gather(2, best.expand(-1, self.CLASSES, -1))
        settings = (torch.tensor([value]) for value in (10, 0.3, 0.6))
        selected = Suppression.apply(boxes, scores, *settings)
        images, classes, places = selected[:, 0], selected[:, 1], selected[:, 2]
        confidence, order = scores[images, classes, places].topk(at_most(25, selected, 0))
        return boxes[images, places][order], confidence, selected[order, :2]


def warped(image, flow):
    """`flow` is in pixels."""
    height, width = image.shape[2:]
    across = (torch.arange(width) + flow[:, 0]) * 2 / (width - 1) - 1
    down = (torch.arange(height)[:, None] + flow[:, 1]) * 2 / (height - 1) - 1
    grid = torch.stack([across, down], -1)
    return F.grid_sample(image, grid, padding_mode="border", align_corners=True)


class Interpolator(nn.Module):
    """Refines two flows and a mask from coarse to fine, and blends the frames that they warp."""

    def __init__(self, width=8):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(convolution(6, width, stride), nn.Conv2d(width, 5, 3, padding=1))
            for stride in (4, 2)
        )

    def forward(self, first, second):
        moved, state = (first, second), 0
        for block in self.blocks:
            change = block(torch.cat(moved, 1))
            state = state + 2 * F.interpolate(change, first.shape[2:], mode="bilinear")
            moved = warped(first, state[:, :2]), warped(second, state[:, 2:4])
        mask = state[:, 4:].sigmoid()
        return moved[0] * mask + moved[1] * (1 - mask)
